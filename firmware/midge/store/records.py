"""The bytes of the log's records. docs/store-format.md describes the same layout.

Every record is: length (2), kind (1), body, CRC-32 (4), little-endian. Chunks
and messages start their body with a sequence number.
"""

from binascii import crc32
from struct import pack, pack_into, unpack_from

from midge.compat import TYPE_CHECKING, Buffer, Sequence, const
from midge.kernels import copy
from midge.message import Message

if TYPE_CHECKING:
    from midge.clock import Clock


TEMPLATE = const(0)  # What a dead message's repeats still need of it. See repeats.py.
STATE = const(1)  # How far a backlog has been consumed.
RECEIPT = const(2)  # A STATE that counts only if the next record is whole.
DEFINE = const(3)  # A STATE, followed by the backlog's kind, name and settings.
SUBSCRIBE = const(4)
UNSUBSCRIBE = const(5)
DELETE = const(6)
CHECKPOINT = const(7)
CHUNK = const(8)  # A piece of a large payload.
MESSAGE = const(0x80)  # Its QoS is in the low two bits, and these flags are added.
_RETAIN = const(0x04)
KEPT = const(0x08)  # The message sets its topic's retained value, or if empty clears it.
_EXPIRES = const(0x10)
STAMPED = const(0x20)
LARGE = const(0x40)

# The properties of a restored message start with this, and with how far its number has moved (8).
RENUMBERED = const(0x7E)

CRC_RESIDUE = const(0x2144DF1C)  # Any data followed by its own CRC has this CRC.
FRAME_BYTES = const(7)
TARGETS_AT = const(27)
MESSAGE_BYTES = const(34)  # The most that a message for one backlog adds to its own bytes.


def record_size(parts: Sequence[Buffer]) -> int:
    size = FRAME_BYTES
    for part in parts:
        size += len(part)
    return size


def write_record(buffer: memoryview, start: int, kind: int, parts: Sequence[Buffer]) -> int:
    """Write a record whose body is these parts, and return where it ends."""
    end = _write_parts(buffer, start + 3, parts)
    pack_into("<HB", buffer, start, end + 4 - start, kind)
    return seal(buffer, start, end)


def _write_parts(buffer: memoryview, at: int, parts: Sequence[Buffer]) -> int:
    place = 0
    while place < len(parts):  # A `for` would put the frame on the heap.
        at = _write_part(buffer, at, parts[place])
        place += 1
    return at


def _write_part(buffer: memoryview, at: int, data: Buffer) -> int:
    return copy(buffer, at, data, 0, len(data))


def seal(buffer: memoryview, start: int, end: int) -> int:
    """Follow buffer[start:end] with its checksum, and return where that ends."""
    pack_into("<I", buffer, end, crc32(buffer[start:end]))
    return end + 4


def pack_number(number: int) -> bytes:
    """Return a 48-bit number, split so that a board needs no big integer for a small one."""
    return pack("<HI", number & 0xFFFF, number >> 16)


def put_number(record: memoryview, at: int, number: int) -> None:
    pack_into("<HI", record, at, number & 0xFFFF, number >> 16)


def number_at(record: memoryview, at: int) -> int:
    # By bytes, since unpack_from() allocates its result.
    high = record[at + 3] | record[at + 4] << 8 | record[at + 5] << 16
    return record[at] | record[at + 1] << 8 | record[at + 2] << 16 | high << 24


def length_of(record: memoryview) -> int:
    """Return the bytes that a record is stored in. A repeat has more once it is read."""
    return record[0] | record[1] << 8


def seq_of(record: memoryview) -> int:
    """Return the record's sequence number, or 0 for a kind that has none."""
    return number_at(record, 3) if record[2] >= CHUNK else 0


def pack_extras(message: Message) -> bytes:
    """Return what goes between a message's topic and its payload."""
    extras = message.properties
    if message.first_chunk:
        extras += pack_number(message.first_chunk) + pack("<I", message.size)
    if message.expiry >= 0:
        extras += pack("<I", max(0, message.expiry - message.age))
    if message.stamp:
        extras += pack("B", len(message.stamp)) + message.stamp
    return extras


def message_size(message: Message, targets: int, extras: bytes) -> int:
    return TARGETS_AT + 3 * targets + len(message.topic) + len(extras) + len(message.payload) + 4


def kind_of(message: Message, extras: bytes) -> int:
    kind = MESSAGE | message.qos | message.retain * _RETAIN
    if extras:
        kind |= LARGE * (message.first_chunk > 0) | _EXPIRES * (message.expiry >= 0)
        kind |= STAMPED * bool(message.stamp)
    return kind


def topic_at(record: memoryview) -> int:
    """Return where a message's destinations end. Each is a backlog id (2) and its options (1)."""
    return TARGETS_AT + 3 * (record[21] | record[22] << 8)


def shared_end(record: memoryview) -> int:
    """Return where a message's topic and properties end. Its repeats share all before that."""
    return topic_at(record) + (record[23] | record[24] << 8) + (record[25] | record[26] << 8)


def options_for(record: memoryview, backlog_id: int) -> int:
    """Return the options for a message's delivery to a backlog, or -1 if it does not name it."""
    if record[2] & MESSAGE:
        at = topic_at(record)
        while at > TARGETS_AT:
            at -= 3
            if record[at] | record[at + 1] << 8 == backlog_id:
                return record[at + 2]
    return -1


def topic_of(record: memoryview) -> bytes:
    at = topic_at(record)
    return bytes(record[at : at + (record[23] | record[24] << 8)])


def has_payload(record: memoryview) -> bool:
    if record[2] & (LARGE | _EXPIRES | STAMPED):
        return read_message(record).size > 0
    return shared_end(record) + 4 < len(record)


def weight_of(record: memoryview) -> int:
    """Return the bytes of store that a message takes, with its chunks."""
    return (record[0] | record[1] << 8) + (read_message(record).size if record[2] & LARGE else 0)


def read_message(record: memoryview, clock: "Clock | None" = None) -> Message:
    """Return the message in a record, borrowing its payload. A clock gives it its age."""
    message = Message(topic_of(record), b"", record[2] & 3, record[2] & _RETAIN > 0)
    at = shared_end(record)
    if record[2] & (LARGE | _EXPIRES | STAMPED) or record[25] or record[26]:
        at = _read_extras(record, at, message)
    message.payload = record[at:-4]
    message.size += len(message.payload)
    message.seq = number_at(record, 3)
    message.boot, message.uptime, message.date = unpack_from("<III", record, 9)
    if clock is not None:
        if age := clock.age(message.boot, message.uptime, message.date):
            message.age = age
        if not message.date and message.boot == clock.boot and clock.boot_date:
            message.date = clock.boot_date + message.uptime
    return message


def _read_extras(record: memoryview, at: int, message: Message) -> int:
    """Read the properties, which end at an offset, and on up to the payload. Return its start."""
    if record[25] or record[26]:
        message.properties = bytes(record[at - (record[25] | record[26] << 8) : at])
        if message.properties[0] == RENUMBERED:
            message.sent_as = number_at(record, 3) - unpack_from("<q", message.properties, 1)[0]
            message.properties = message.properties[9:]
    if record[2] & LARGE:
        message.first_chunk = number_at(record, at)
        message.size = unpack_from("<I", record, at + 6)[0]
        at += 10
    if record[2] & _EXPIRES:
        message.expiry = unpack_from("<I", record, at)[0]
        at += 4
    if record[2] & STAMPED:
        message.stamp = bytes(record[at + 1 : at + 1 + record[at]])
        at += 1 + record[at]
    return at
