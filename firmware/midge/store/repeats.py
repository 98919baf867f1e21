"""Repeats: messages that cost 11 bytes more than their payload.

Readings come on a few topics, for the same backlogs. The first of its sort in a segment is
written in full, and is the template of the later ones. A repeat holds only how far back its
template is, its number, the seconds since the template, and its payload. Reading one makes a
full record of it again, so the rest of the store knows only one form of message.
"""

from binascii import crc32
from struct import pack_into, unpack_from

from midge.compat import TYPE_CHECKING, const
from midge.kernels import copy
from midge.store.records import (
    CRC_RESIDUE,
    KEPT,
    MESSAGE,
    TARGETS_AT,
    TEMPLATE,
    length_of,
    number_at,
    put_number,
    seal,
    shared_end,
)

if TYPE_CHECKING:
    from typing import Protocol

    class Source(Protocol):
        """What repeats need of the log."""

        def buffered(self, index: int, offset: int) -> memoryview | None: ...
        def load(self, index: int, offset: int, view: memoryview) -> None: ...


REPEAT = const(0x40)  # The kind's top two bits. Its lowest five are part of the number.
REPEAT_KEPT = const(0x20)
REPEAT_BYTES = const(11)
FULL_BYTES_MAX = const(384)  # A longer message is always written in full.
TAIL_AT = const(7)  # A repeat's header ends here.
SHARED_AT = const(21)  # From here to shared_end(), a message must be the same as its template.
SEQ_MASK = const(0x1FF)
_REACH_BITS = const(12)  # A repeat starts in the same 4 KiB of its segment as its template.
_TEMPLATES_MAX = const(32)
_OFFSET_BITS = const(18)  # A location has a segment's index above these.


def template_of(repeat: memoryview, offset: int) -> int:
    """Return the offset of the template, given the repeat as it is stored and its own offset."""
    return offset - (repeat[4] << 4 | repeat[3] >> 4)


def seq_after(seq: int, data: memoryview, at: int) -> int:
    """Return the number of the repeat at data[at], given any from its template's up to its own."""
    return seq + (((data[at + 2] << 4 | data[at + 3] & 15) - seq) & SEQ_MASK)


def write_repeat(record: memoryview, seq: int, distance: int, seconds: int) -> None:
    """Write a repeat's header, but for its length, over a message's kind."""
    record[2] = REPEAT | (REPEAT_KEPT if record[2] & KEPT else 0) | (seq & SEQ_MASK) >> 4
    pack_into("<HH", record, 3, distance << 4 | seq & 15, seconds)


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
    def __init__(self, log: "Source") -> None:
        self._log = log
        self._buffer = memoryview(bytearray(FULL_BYTES_MAX))  # A template, and then its repeat.
        self._location = -1  # Where the template in the buffer came from.
        # These are the template's.
        self.kind = self.seq = self.uptime = self.date = self.shared_end = 0
        self._offsets: dict[int, int] = {}  # The head's templates, by a checksum of each.
        self._reach = 0  # Which 4 KiB of the head they are in.
        self._key = 0  # The checksum of the message that find() saw last.

    def forget(self) -> None:
        """Call this when a segment is erased."""
        self._location = -1

    def start_segment(self) -> None:
        self._offsets.clear()

    def expand(self, repeat: memoryview, index: int, offset: int) -> memoryview | None:
        """Return a repeat in full, but with the length that it is stored in. None means damage."""
        template = template_of(repeat, offset)
        if index << _OFFSET_BITS | template != self._location:
            # The log's window must stay where it is, as the repeat is in it.
            record = self._log.buffered(index, template) or self._load(index, template, offset)
            if not self._take(record, index, template):
                return None
        if self.shared_end + len(repeat) - TAIL_AT > FULL_BYTES_MAX:
            return None
        self._describe(repeat)
        return self._finish(repeat)

    def _describe(self, repeat: memoryview) -> None:
        """Give the template in the buffer a repeat's kind, number and time."""
        self._buffer[2] = self.kind | KEPT if repeat[2] & REPEAT_KEPT else self.kind
        put_number(self._buffer, 3, seq_after(self.seq, repeat, 0))
        seconds = repeat[5] | repeat[6] << 8
        date = self.date and self.date + seconds
        pack_into("<II", self._buffer, 13, self.uptime + seconds, date)

    def _finish(self, repeat: memoryview) -> memoryview:
        """Add a repeat's length and tail to the template in the buffer, and return the whole."""
        self._buffer[0], self._buffer[1] = repeat[0], repeat[1]
        end = copy(self._buffer, self.shared_end, repeat, TAIL_AT, len(repeat))
        return self._buffer[:end]

    def find(self, data: memoryview, kind: int, offset: int) -> int:
        """Return the offset of a template in the head that probably shares this data, or 0."""
        if offset >> _REACH_BITS != self._reach:
            self._offsets.clear()
            self._reach = offset >> _REACH_BITS
        self._key = crc32(data, kind) >> 2 | 1
        return self._offsets.get(self._key, 0)

    def note_written(self, offset: int) -> None:
        """Let later messages repeat the one that find() saw last, now that it is in the log."""
        if len(self._offsets) < _TEMPLATES_MAX or self._key in self._offsets:
            try:
                self._offsets[self._key] = offset
            except MemoryError:
                return  # The next message on this topic is written in full too.

    def _load(self, index: int, offset: int, end: int) -> memoryview | None:
        """Read a record that ends by some offset straight into the buffer."""
        buffer, self._location = self._buffer, -1
        if offset <= 0 or end - offset < TARGETS_AT:
            return None
        try:
            self._log.load(index, offset, buffer[: end - offset])
        except OSError:
            return None
        record = buffer[: length_of(buffer)]
        return record if len(record) == length_of(buffer) and crc32(record) == CRC_RESIDUE else None

    def _take(self, record: memoryview | None, index: int, offset: int) -> bool:
        """Make a record the template, unless it is damaged."""
        self._location = -1
        if not (record and TARGETS_AT < len(record) <= FULL_BYTES_MAX):
            return False
        self.kind = (record[2] or record[-5]) & ~KEPT | MESSAGE
        self.seq, self.shared_end = number_at(record, 3), shared_end(record)
        self.uptime, self.date = unpack_from("<II", record, 13)
        copy(self._buffer, 0, record, 0, len(record))
        self._location = index << _OFFSET_BITS | offset
        return True
