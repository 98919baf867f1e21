"""An MQTT 5 client on a bare socket, which is light enough to have hundreds of."""

from contextlib import suppress

from tests.mqtt.conftest import Socket
from tools.kit import packets


class Client(Socket):
    def __init__(self, port, name, is_lasting=True, login=None):
        super().__init__(port)
        expiry = packets.FOREVER * is_lasting
        self.send(packets.connect(name, 5, not is_lasting, 0, expiry, None, login))
        _, answer = self._next()
        self.is_present, self.is_in = answer[0], not answer[1]
        self.is_kept = self.is_in and not answer.endswith(b"\x11\0\0\0\0")
        self.messages = []

    def ask(self, data):
        """Return the reason code of the answer."""
        self.send(data)
        while (packet := self._next())[0] not in (0x40, 0x90):
            self._take(packet)
        return packet[1][-1] if len(packet[1]) > 2 else 0

    def subscribe(self, text):
        return self.ask(packets.subscribe(5, [text])) == 1

    def publish(self, topic, payload, retain=False):
        return self.ask(packets.publish(5, topic, payload, 1, retain)) < 0x80

    def drain(self, least=0):
        """Acknowledge all that comes, and return it once there are so many."""
        while len(self.messages) < least:
            self._take(self._next())
        while found := self.exchange():
            for packet in found:
                self._take(packet)
        return [(message.topic, message.payload) for message in self.messages]

    def _next(self):
        packet = self.read()
        if packet is None or packet[0] == 0xE0:
            raise ConnectionResetError(f"the broker has closed the connection: {packet}")
        return packet

    def _take(self, packet):
        self.messages.append(message := packets.Delivery(5, *packet))
        if message.qos:
            self.send(packets.acknowledge(packets.PUBACK, message.packet_id))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self.exchange(packets.GOODBYE)
        self.socket.close()
