"""MQTT packets, written from the specification with none of the broker's code."""

from struct import pack

CONNACK, PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP, SUBACK, UNSUBACK = 2, 3, 4, 5, 6, 7, 9, 11
PINGRESP, DISCONNECT = 13, 14
PING, PONG, GOODBYE = b"\xc0\0", b"\xd0\0", b"\xe0\0"
FOREVER = b"\x11\xff\xff\xff\xff"  # Session Expiry Interval


def number(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + number(value // 128)


def text(data: bytes) -> bytes:
    return pack(">H", len(data)) + data


def frame(first: int, body: bytes = b"") -> bytes:
    return bytes([first]) + number(len(body)) + body


def table(version: int, properties: bytes) -> bytes:
    return number(len(properties)) + properties if version == 5 else b""


def connect(
    name: bytes = b"",
    version: int = 5,
    clean: bool = True,
    keepalive: int = 0,
    properties: bytes = b"",
    will: "tuple[bytes, bytes, int, bytes] | None" = None,
    login: "tuple[bytes, bytes] | None" = None,
) -> bytes:
    """will is (topic, payload, flags as in PUBLISH, properties); login is (user, password)."""
    flags, tail = 2 * clean, text(name)
    if will:
        flags |= 4 | (will[2] & 6) << 2 | (will[2] & 1) << 5
        tail += table(version, will[3]) + text(will[0]) + text(will[1])
    if login:
        flags |= 0xC0
        tail += text(login[0]) + text(login[1])
    head = text(b"MQIsdp" if version == 3 else b"MQTT") + pack(">BBH", version, flags, keepalive)
    return frame(0x10, head + table(version, properties) + tail)


def publish(
    version: int,
    topic: bytes,
    payload: bytes = b"",
    qos: int = 0,
    retain: bool = False,
    packet_id: int = 1,
    properties: bytes = b"",
    duplicate: bool = False,
) -> bytes:
    head = text(topic) + (pack(">H", packet_id) if qos else b"") + table(version, properties)
    return frame(PUBLISH << 4 | duplicate << 3 | qos << 1 | retain, head + payload)


def subscribe(
    version: int, filters: "list[bytes]", options: int = 1, properties: bytes = b""
) -> bytes:
    body = b"".join([text(each) + bytes([options]) for each in filters])
    return frame(0x82, b"\0\1" + table(version, properties) + body)


def unsubscribe(version: int, topic_filter: bytes) -> bytes:
    return frame(0xA2, b"\0\1" + table(version, b"") + text(topic_filter))


def acknowledge(kind: int, packet_id: int, reason: bytes = b"") -> bytes:
    """Return a PUBACK, PUBREC, PUBREL or PUBCOMP."""
    return frame(kind << 4 | 2 * (kind == PUBREL), pack(">H", packet_id) + reason)


def packet_id_of(body: bytes) -> int:
    return body[0] << 8 | body[1]


def read_number(data: bytes, at: int) -> "tuple[int, int]":
    """Return a variable-length integer and where it ends; IndexError if it is cut short."""
    value = shift = 0
    while data[at + shift] >= 128:
        value |= (data[at + shift] - 128) << 7 * shift
        shift += 1
    return value | data[at + shift] << 7 * shift, at + shift + 1


def split(data: bytes) -> "tuple[list[tuple[int, bytes]], bytes]":
    """Return the whole packets in data as (first byte, body), and what is left."""
    found, at = [], 0
    while at < len(data):
        try:
            size, start = read_number(data, at + 1)
        except IndexError:
            break
        if start + size > len(data):
            break
        found.append((data[at], data[start : start + size]))
        at = start + size
    return found, data[at:]


class Delivery:
    """A PUBLISH packet, read from its body and the flags in its first byte."""

    def __init__(self, version: int, flags: int, body: bytes) -> None:
        self.qos, self.retain, self.duplicate = flags >> 1 & 3, bool(flags & 1), bool(flags & 8)
        at = 2 + (body[0] << 8 | body[1])
        self.topic = body[2:at]
        self.packet_id = body[at] << 8 | body[at + 1] if self.qos else 0
        at += 2 * bool(self.qos)
        size, at = read_number(body, at) if version == 5 else (0, at)
        self.properties, self.payload = body[at : at + size], body[at + size :]

    def answer(self) -> bytes:
        """Return what a receiver replies, which is nothing at QoS 0."""
        return acknowledge(PUBACK if self.qos == 1 else PUBREC, self.packet_id) if self.qos else b""
