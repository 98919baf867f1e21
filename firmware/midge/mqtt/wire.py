"""MQTT's data types and properties. Clause numbers are those of MQTT 5."""

from struct import pack

from midge.compat import Any, const
from midge.kernels import check_text

MALFORMED = const(0x81)
PROTOCOL_ERROR = const(0x82)

PASSED = const(0)  # This key holds the encoded properties that go on to subscribers.
EXPIRY = const(0x02)
RESPONSE_TOPIC = const(0x08)
SUBSCRIPTION_ID = const(0x0B)
TOPIC_ALIAS = const(0x23)
STAMP = const(0x7F)  # Midge's own property, which only its nodes exchange.

_PASSING = b"\x01\x03\x08\x09\x26"
# The type of each property: a 0-or-1 Flag, 2 or 4 bytes, Varint, Text, Pair of texts, Binary.
_TYPES = b".F4T....TB.V.....4T2.TBF4FT.T..T.222FFP4FFF"


class ProtocolError(Exception):
    """The peer broke a rule or a limit. Has the reason code, and perhaps a counter's name."""


class Forbidden(Exception):
    """The client may not have that subscription."""


def varint(value: int) -> bytes:
    encoded = b""
    while value > 0x7F:
        encoded += pack("B", value & 0x7F | 0x80)
        value >>= 7
    return encoded + pack("B", value)


def sized(data: bytes) -> bytes:
    return pack(">H", len(data)) + data


def header(first: int, size: int) -> bytes:
    if size < 0x80:
        return pack("BB", first, size)
    return pack("BB", first, size & 0x7F | 0x80) + varint(size >> 7)


def publish_flags(qos: int, retain: bool, duplicate: bool) -> int:
    return duplicate << 3 | qos << 1 | retain


def packet(first: int, body: bytes) -> bytes:
    return header(first, len(body)) + body


class Reader:
    """Reads one packet, or the part of a long one that is in the buffer."""

    def __init__(self, buffer: memoryview) -> None:
        self.buffer = buffer
        self.at = self.end = 0
        self.more = 0  # So many bytes of the packet are still to come after end.

    def take(self, size: int) -> int:
        """Step over size bytes, and return where they start."""
        at = self.at
        if at + size > self.end:
            raise ProtocolError(0x95, "header_size") if self.more else ProtocolError(MALFORMED)
        self.at = at + size
        return at

    def byte(self) -> int:
        return self.buffer[self.take(1)]

    def short(self) -> int:
        at = self.take(2)
        return self.buffer[at] << 8 | self.buffer[at + 1]

    def varint(self) -> int:
        byte = self.byte()
        value, shift = byte & 0x7F, 7
        while byte > 0x7F:
            byte = self.byte() if shift < 28 else 0
            if not byte:  # 1.5.5: at most four bytes, and no padding
                raise ProtocolError(MALFORMED)
            value |= (byte & 0x7F) << shift
            shift += 7
        return value

    def binary(self) -> bytes:
        at = self.take(self.short())
        return bytes(self.buffer[at : self.at])

    def text(self) -> bytes:
        text = self.binary()
        if check_text(text, 0, len(text)) < 0:  # 1.5.4
            raise ProtocolError(MALFORMED)
        return text

    def packet_id(self) -> int:
        packet_id = self.short()
        if not packet_id:  # 2.2.1
            raise ProtocolError(PROTOCOL_ERROR)
        return packet_id

    def properties(self, allowed: bytes, repeatable: bytes = b"\x26") -> dict[int, Any]:
        found: dict[int, Any] = {}
        end = self.varint() + self.at
        passed = b""
        while self.at < end:
            start, key = self.at, self.byte()
            if key not in allowed:  # 2.2.2.2
                raise ProtocolError(MALFORMED)
            if key in found and key not in repeatable:
                raise ProtocolError(PROTOCOL_ERROR)
            found[key] = self.value(key)
            if key in _PASSING:
                passed += self.buffer[start : self.at]
        if self.at != end:
            raise ProtocolError(MALFORMED)
        if passed:
            found[PASSED] = passed
        return found

    def value(self, key: int) -> int | bytes:
        """Read the value of a property."""
        if key == STAMP:
            return self.binary()
        kind = _TYPES[key : key + 1]
        if kind == b"F":
            flag = self.byte()
            if flag > 1:
                raise ProtocolError(PROTOCOL_ERROR)
            return flag
        if kind == b"2":
            return self.short()
        if kind == b"4":
            return self.short() << 16 | self.short()
        if kind == b"V":
            return self.varint()
        if kind == b"P":
            self.text()
        return self.text() if kind in (b"T", b"P") else self.binary()

    def finish(self) -> None:
        if self.at < self.end or self.more:
            raise ProtocolError(MALFORMED)


def read_passed(properties: bytes) -> dict[int, Any]:
    """Parse a message's properties, which were checked when it arrived."""
    reader = Reader(memoryview(varint(len(properties)) + properties))
    reader.end = len(reader.buffer)
    return reader.properties(_PASSING)
