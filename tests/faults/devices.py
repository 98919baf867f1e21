"""Clients that resend as the specification says, and note what they were promised."""

from struct import pack, unpack_from

from tests.faults.heap import Pipe
from tools.kit import packets

LOGIN = b"device", b"passwd"


def payload_for(number, size):
    return pack(">H", number) + bytes([number % 251]) * (size - 2)


def number_in(payload):
    number = unpack_from(">H", payload)[0]
    assert payload == payload_for(number, len(payload)), "message %d is torn" % number
    return number


class Books:
    def __init__(self):
        self.count = 0
        self.promised = set()  # acknowledged on data/
        self.single = set()  # sent at QoS 2 by a persistent session
        self.wills = set()  # of connections that were accepted, and said no goodbye
        self.values = {}  # the newest acknowledged, by topic

    def number(self):
        self.count += 1
        return self.count


class Device:
    def __init__(self, name, version, books):
        self.name, self.version, self.books = name, version, books
        self.pipe, self.connection = Pipe(), None
        self.is_in = self.has_session = False
        self.outgoing = self._unread = b""
        self.received = {}  # how often, by number
        self.filters = {}  # True if the session must have it, and False if it may
        self.unanswered = []  # packet id, number, topic, size, QoS, retain
        self._requests, self._releasing, self._unreleased = [], [], set()

    def connect(self, server, is_lasting, is_clean=False, will_size=0):
        """Start a connection. One that is open is left to be taken over."""
        if self.connection is not None:
            self.connection.outbox.stream = Pipe()
        self.pipe.read()
        self.pipe.is_open, self.is_in, self._unread, self._requests = True, False, b"", []
        self.connection = server.accept(self.pipe, {})
        is_clean = is_clean or not is_lasting
        self._is_lasting = is_lasting and (self.version == 5 or not is_clean)
        if is_clean:
            self.has_session, self.unanswered, self._releasing = False, [], []
            self.filters = dict.fromkeys(self.filters, False)
        self._will = will_size and self.books.number()
        will = will_size and (b"gone/" + self.name, payload_for(self._will, will_size), 2, b"")
        expiry = packets.FOREVER * is_lasting
        self.outgoing = packets.connect(self.name, self.version, is_clean, 0, expiry, will, LOGIN)

    def say_goodbye(self):
        self.books.wills.discard(self._will)
        self.outgoing += packets.GOODBYE
        self.is_in = False

    def lose_connection(self):
        self.connection, self.is_in, self.outgoing = None, False, b""

    def set_subscribed(self, text, is_wanted, qos=2):
        self.filters[text] = False
        self._requests.append((text, is_wanted))
        if is_wanted:
            self.outgoing += packets.subscribe(self.version, [text], qos)
        else:
            self.outgoing += packets.unsubscribe(self.version, text)

    def publish(self, topic, size, qos, retain):
        number = self.books.number()
        message = number, topic, size, qos, retain
        if qos:
            self.unanswered.append(message)
        if qos == 2 and self._is_lasting:
            self.books.single.add(number)
        self._send(message)

    def is_busy(self):
        return bool(self.unanswered or self._releasing or self._requests or self.outgoing)

    def listen(self):
        found, self._unread = packets.split(self._unread + self.pipe.read())
        for first, body in found:
            self._take(first, body)
        if not self.pipe.is_open:
            self.lose_connection()

    def _send(self, message, again=False):
        number, topic, size, qos, retain = message
        payload = payload_for(number, size)
        self.outgoing += packets.publish(
            self.version, topic, payload, qos, retain, number, b"", again
        )

    def _take(self, first, body):
        packet_id = unpack_from(">H", body)[0] if len(body) > 1 else 0
        if first == 0x20:
            self._enter(body[0], body[1])
        elif first >> 4 == 3:
            self._receive(packets.Delivery(self.version, first, body))
        elif first in (0x40, 0x50):
            self._conclude(packet_id, body[2:] < b"\x80", first == 0x50)
        elif first == 0x62:
            self._unreleased.discard(packet_id)
            self.outgoing += packets.acknowledge(packets.PUBCOMP, packet_id)
        elif first == 0x70:
            self._releasing.remove(packet_id)
        elif first in (0x90, 0xB0):
            text, is_wanted = self._requests.pop(0)
            if all(text != other for other, _ in self._requests):
                self.filters[text] = is_wanted and body[-1] < 0x80 and self._is_lasting
                if not is_wanted:
                    del self.filters[text]

    def _enter(self, is_present, code):
        if code:
            return
        assert is_present or not self.has_session, "the session of %s is lost" % self.name
        self.is_in, self.has_session = True, self._is_lasting
        if self._will:
            self.books.wills.add(self._will)
        if not is_present:
            self.filters, self.unanswered, self._releasing = {}, [], []
            self._unreleased.clear()
        for packet_id in self._releasing:
            self.outgoing += packets.acknowledge(packets.PUBREL, packet_id)
        for message in self.unanswered:
            self._send(message, again=True)

    def _receive(self, message):
        if message.topic[:1] != b"$" and message.payload:
            number = number_in(message.payload)
            if message.qos < 2 or message.packet_id not in self._unreleased:
                self.received[number] = self.received.get(number, 0) + 1
        if message.qos == 2:
            self._unreleased.add(message.packet_id)
        self.outgoing += message.answer()

    def _conclude(self, packet_id, is_accepted, needs_release):
        number, topic, _, _, retain = self.unanswered.pop(0)
        assert number == packet_id, "%d was answered before %d" % (packet_id, number)
        if is_accepted and retain:
            self.books.values[topic] = number
        elif is_accepted:
            self.books.promised.add(number)
        if is_accepted and needs_release:
            self._releasing.append(number)
            self.outgoing += packets.acknowledge(packets.PUBREL, number)
