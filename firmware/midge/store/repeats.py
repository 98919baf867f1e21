"""Repeats: messages that cost 11 bytes more than their payload.

Readings come on a few topics, for the same backlogs. The first of its sort in a segment is
written in full, and is the template of the later ones. A repeat holds only how far back its
template is, its number, the seconds since the template, and its payload. Reading one makes a
full record of it again, so the rest of the store knows only one form of message.
"""

from binascii import crc32
from struct import pack_into, unpack_from

from midge.compat import Callable, const
from midge.kernels import copy
from midge.store.records import (
    CRC_RESIDUE,
    KEPT,
    LARGE,
    MESSAGE,
    TARGETS_AT,
    TEMPLATE,
    number_at,
    seal,
    shared_end,
)

REPEAT = const(0x40)  # The kind's top two bits. Its lowest five are part of the number.
REPEAT_KEPT = const(0x20)
REPEAT_BYTES = const(11)
FULL_BYTES_MAX = const(384)  # A longer message is always written in full.
_TAIL_AT = const(7)
_SHARED_AT = const(21)  # From here to shared_end(), a message must be the same as its template.
_SEQ_MASK = const(0x1FF)
_REACH_BITS = const(12)  # A repeat starts in the same 4 KiB of its segment as its template.
_TEMPLATES_MAX = const(32)


def template_of(repeat: memoryview, offset: int) -> int:
    """Return the offset of the template, given the repeat as it is stored and its own offset."""
    return offset - (repeat[4] << 4 | repeat[3] >> 4)


def seq_after(earlier: int, data: memoryview, at: int) -> int:
    """Return the number of the repeat at data[at], given any from its template's up to its own."""
    return earlier + (((data[at + 2] << 4 | data[at + 3] & 15) - earlier) & _SEQ_MASK)


def redirect(repeat: memoryview, distance: int, kept: bool) -> None:
    """Make a copy of a repeat fit for its new place."""
    kind = repeat[2] if kept else repeat[2] & ~REPEAT_KEPT
    pack_into("<BH", repeat, 2, kind, distance << 4 | repeat[3] & 15)


def write_template(buffer: memoryview, record: memoryview) -> int:
    """Write what a dead message's repeats still need of it, and return the length."""
    end = copy(buffer, 0, record, 0, shared_end(record))
    buffer[end] = record[2] or record[end]  # This byte keeps the message's kind.
    pack_into("<HB", buffer, 0, end + 5, TEMPLATE)
    return seal(buffer, 0, end + 1)


class Repeats:
    def __init__(self, load: Callable[[int, int, memoryview], None]) -> None:
        self._load = load
        self._buffer = memoryview(bytearray(FULL_BYTES_MAX))  # A template, and then its repeat.
        self._location = -1  # Where the template in the buffer came from.
        self._template = 0, 0, 0, 0, 0, 0  # Its kind, number, boot, uptime, date and shared_end().
        self._offsets: dict[int, int] = {}  # The head's templates, by a checksum of each.
        self._reach = 0  # Which 4 KiB of the head they are in.
        self._key = 0  # The checksum of the message that shorten() saw last, if it may be one.

    def forget(self) -> None:
        """Call this when a segment is erased."""
        self._location = -1

    def start_segment(self) -> None:
        self._offsets.clear()

    def expand(self, repeat: memoryview, index: int, offset: int) -> memoryview | None:
        """Return a repeat in full, but with the length that it is stored in. None means damage."""
        template = template_of(repeat, offset)
        if not self._fetch(index, template, offset - template):
            return None
        kind, seq, boot, uptime, date, at = self._template
        if at + len(repeat) - _TAIL_AT > FULL_BYTES_MAX:
            return None
        seq, seconds = seq_after(seq, repeat, 0), repeat[5] | repeat[6] << 8
        pack_into(
            "<HBHIIII", self._buffer, 0,
            len(repeat), kind | KEPT if repeat[2] & REPEAT_KEPT else kind, seq & 0xFFFF, seq >> 16,
            boot, uptime + seconds, date and date + seconds,
        )  # fmt: skip
        return self._buffer[: copy(self._buffer, at, repeat, _TAIL_AT, len(repeat))]

    def shorten(self, record: memoryview, seq: int, index: int, offset: int) -> int:
        """Turn a message for the head into a repeat, if it can be one. Return its length.

        The record must have room for its checksum, which the caller adds.
        """
        self._key = 0
        kind = record[2] & ~KEPT
        if len(record) > FULL_BYTES_MAX or kind & LARGE:
            return len(record)
        if offset >> _REACH_BITS != self._reach:
            self._offsets.clear()
            self._reach = offset >> _REACH_BITS
        at = shared_end(record)
        shared = record[_SHARED_AT:at]
        key = crc32(shared, kind) >> 2 | 1
        template = self._offsets.get(key)
        if template and self._fetch(index, template, offset - template):
            its_kind, its_seq, its_boot, its_uptime, its_date, _ = self._template
            boot, uptime, date = unpack_from("<III", record, 9)
            seconds = uptime - its_uptime
            if (
                (kind, boot, date) == (its_kind, its_boot, its_date and its_date + seconds)
                and 0 <= seconds <= 0xFFFF
                and seq - its_seq <= _SEQ_MASK
                and shared == self._buffer[_SHARED_AT:at]
            ):
                length = copy(record, _TAIL_AT, record, at, len(record))
                kind = REPEAT | (REPEAT_KEPT if record[2] & KEPT else 0) | (seq & _SEQ_MASK) >> 4
                distance = offset - template
                pack_into("<HBHH", record, 0, length, kind, distance << 4 | seq & 15, seconds)
                return length
        if at + 4 < len(record):  # With no payload it would grow when it became a bare template.
            self._key = key
        return len(record)

    def note_written(self, offset: int) -> None:
        """Let later messages repeat the one that shorten() saw last, now that it is in the log."""
        if self._key and (len(self._offsets) < _TEMPLATES_MAX or self._key in self._offsets):
            try:
                self._offsets[self._key] = offset
            except MemoryError:
                return  # The next message on this topic is written in full too.

    def _fetch(self, index: int, offset: int, room: int) -> bool:
        """Bring a template into the buffer, unless it is there already or damaged."""
        location, buffer = index << 18 | offset, self._buffer
        if location != self._location:
            self._location = -1
            if offset <= 0 or room < TARGETS_AT:
                return False
            try:
                self._load(index, offset, buffer[:room])
            except OSError:
                return False
            length = buffer[0] | buffer[1] << 8
            if not TARGETS_AT < length <= FULL_BYTES_MAX or crc32(buffer[:length]) != CRC_RESIDUE:
                return False
            kind = (buffer[2] or buffer[length - 5]) & ~KEPT | MESSAGE
            boot, uptime, date = unpack_from("<III", buffer, 9)
            self._template = kind, number_at(buffer, 3), boot, uptime, date, shared_end(buffer)
            self._location = location
        return True
