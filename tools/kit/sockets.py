"""Clients that send bare packets over TCP. They need no thread, so there can be hundreds."""

import socket
from collections import deque
from contextlib import suppress
from typing import Self

from midge_host.common.waiting import PATIENCE_SECONDS
from tools.kit import packets
from tools.kit.packets import CONNACK, DISCONNECT, PINGRESP, PUBACK, PUBLISH, SUBACK, Delivery

Packet = tuple[int, bytes]  # The first byte, and the body.


class Socket:
    """Sends any bytes, and reads packets."""

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=PATIENCE_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send, self.close = self.socket.sendall, self.socket.close
        self._packets: deque[Packet] = deque()
        self._rest = b""

    def read(self) -> Packet | None:
        """Return the next packet, or None once the broker has closed."""
        with suppress(ConnectionResetError):
            while not self._packets and (data := self.socket.recv(1 << 16)):
                found, self._rest = packets.split(self._rest + data)
                self._packets += found
        return self._packets.popleft() if self._packets else None

    def exchange(self, data: bytes = b"") -> list[Packet | None]:
        """Send, and return all that comes before the answer to a ping; None marks a close."""
        self.send(data + packets.PING)
        found: list[Packet | None] = []
        while found[-1:] != [None] and (packet := self.read()) != (PINGRESP << 4, b""):
            found.append(packet)
        return found


class RawClient(Socket):
    """Connects at once. Whatever it does not expect raises ConnectionError."""

    def __init__(
        self,
        port: int,
        name: str = "",
        version: int = 5,
        login: tuple[str, str] | None = None,
        persistent: bool = False,
        may_be_refused: bool = False,
    ) -> None:
        super().__init__(port)
        self.version = version
        self.messages: list[Delivery] = []  # those that ask() and drain() have acknowledged
        user = (login[0].encode(), login[1].encode()) if login else None
        expiry = packets.FOREVER * persistent
        self.send(packets.connect(name.encode(), version, not persistent, 0, expiry, None, user))
        answer = self.expect(CONNACK)[1]
        if answer[1] and not may_be_refused:
            self.close()
            raise ConnectionRefusedError(f"the broker refused {name!r} with {answer[1]:#x}")
        self.is_present = bool(answer[0])
        # A broker with no room to store the session cuts its expiry to nothing.
        self.is_kept = not (answer[1] or answer.endswith(b"\x11\0\0\0\0"))

    def expect(self, *kinds: int) -> Packet:
        """Return the next packet, which must be of one of these kinds."""
        packet = self.read()
        if packet is None or packet[0] >> 4 == DISCONNECT:
            raise ConnectionResetError(f"the broker has closed the connection: {packet}")
        _require(packet[0] >> 4 in kinds, f"expected a packet of kind {kinds}, got {packet}")
        return packet

    def subscribe(self, topic_filter: bytes, qos: int = 0) -> None:
        self.send(packets.subscribe(self.version, [topic_filter], qos))
        self.expect_grant(topic_filter, qos)

    def expect_grant(self, topic_filter: bytes, qos: int) -> None:
        _require(self.expect(SUBACK)[1][-1] == qos, f"{topic_filter!r} was refused")

    def publication(
        self, topic: bytes, payload: bytes, packet_id: int = 0, retain: bool = False
    ) -> bytes:
        """Return a PUBLISH packet: at QoS 1 if it has a packet id."""
        return packets.publish(self.version, topic, payload, int(packet_id > 0), retain, packet_id)

    def expect_acknowledgement(self, packet_id: int) -> None:
        body = self.expect(PUBACK)[1]
        _require(packets.packet_id_of(body) == packet_id and body[2:] < b"\x80", f"PUBACK {body!r}")

    def receive(self) -> Delivery:
        """Return the next message, and leave it unanswered."""
        return Delivery(self.version, *self.expect(PUBLISH))

    def try_subscribe(self, topic_filter: bytes) -> bool:
        return self.ask(packets.subscribe(self.version, [topic_filter])) == 1

    def try_publish(self, topic: bytes, payload: bytes, retain: bool = False) -> bool:
        return self.ask(self.publication(topic, payload, 1, retain)) < 0x80

    def ask(self, data: bytes) -> int:
        """Return the reason code of the answer, having taken the messages that come before it."""
        self.send(data)
        while (packet := self.expect(PUBLISH, PUBACK, SUBACK))[0] >> 4 == PUBLISH:
            self._take(Delivery(self.version, *packet))
        return packet[1][-1] if len(packet[1]) > 2 else 0

    def drain(self, least: int = 0) -> list[tuple[bytes, bytes]]:
        """Acknowledge all that comes, and return every topic and payload once there are so many."""
        while len(self.messages) < least:
            self._take(self.receive())
        while found := self.exchange():
            for packet in found:
                if packet is None:
                    raise ConnectionResetError("the broker has closed the connection")
                self._take(Delivery(self.version, *packet))
        return [(message.topic, message.payload) for message in self.messages]

    def disconnect(self) -> None:
        """Say goodbye, and wait until the broker has let go of the connection."""
        self.send(packets.GOODBYE)
        while self.read():
            pass

    def _take(self, message: Delivery) -> None:
        self.messages.append(message)
        self.send(message.answer())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self.disconnect()
        self.close()


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ConnectionError(problem)
