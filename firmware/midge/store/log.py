"""An append-only log of checksummed records, in a row of equal segments.

Once sync() returns, what was appended survives a power cut. An interrupted
record comes back whole or not at all.

Segments are ordered by their base number, and each owns the sequence numbers
from its base up to the next one's. Compaction keeps records in order, so log
order is always sequence order, and a copy outside its segment's range is
simply not there.

An overwritten segment looks like a free one, so each head says how many segments
the log has. Marks at its end count those removed since, and say that it has a successor.
Blank bytes look like the end of the records, so each head also says how full the last one was.
"""

from binascii import crc32
from struct import pack, unpack_from

from midge.compat import TYPE_CHECKING, Buffer, Callable, Iterator, Sequence, const
from midge.errors import StoreFull
from midge.kernels import copy
from midge.monitor import Monitor
from midge.store.records import CRC_RESIDUE, FRAME_BYTES, length_of, pack_number, write_record
from midge.store.repeats import REPEAT, Repeats
from midge.store.rows import SPANS, discard, empty_row, splice

if TYPE_CHECKING:
    from midge.store.medium import Medium

MAGIC = b"Midg"
VERSION = const(2)
HEADER_BYTES = const(34)
_ZEROS = b"\0\0\0\0"
_READ_AHEAD_BYTES = const(2048)
MARK_BYTES = const(8)  # These end a head. Seven have a bit for each removal, and one is its own.
_REMOVALS_MAX = const(56)
_TAIL_BYTES_MIN = const(11)  # The marks, and the erased bytes that end the records.
_TAIL_BYTES_AT_FIRST = const(96)
_READ_TRIES = const(3)
_UNREADABLE_MAX = const(8)  # With more, it is the medium that has failed and not a segment.
DAMAGED = "a damaged record in segment %d, at %d; the rest of that segment is lost"


class Log:
    def __init__(self, medium: "Medium", record_bytes: int) -> None:
        self.medium = medium
        self.monitor: Monitor | None = None  # Set after recovery, which reports damage itself.
        self._damaged = -1
        self.segment_bytes = medium.segment_bytes
        self._record_bytes_max = min(medium.segment_bytes - HEADER_BYTES - _TAIL_BYTES_MIN, 0xFFFE)
        self.record_bytes = min(record_bytes, self._record_bytes_max)
        segments = max(medium.count, medium.extent)
        self.order = empty_row(segments)  # The segments in use, oldest first. The last is the head.
        self.bases = [0] * segments  # The base number of each of those.
        del self.bases[:]  # Unlike pop(), this leaves the list its room.
        self.free = empty_row(segments)
        self.doomed: list[int] = []  # Segments out of the order, whose headers still stand.
        self._tried: list[int] = []  # Segments taken from free since a header was last written.
        self.has_failed = False  # Whether the medium failed in that time, rather than the heap.
        self._failed_once: list[int] = []  # Segments that failed when they were last taken.
        self.offset = 0  # Where the head takes its next record.
        self._is_head_open = True
        self.tail_bytes = _TAIL_BYTES_AT_FIRST  # Left free for a segment's summary and marks.
        self.counted = self.removals = 0  # What the head's header and its marks say.
        # Compaction leaves these segments alone. True means that reading them has been given up.
        self.unreadable: dict[int, bool] = {}
        self.on_unreadable: Callable[[int, OSError], object] = lambda index, error: None
        self.repeats = Repeats(self)
        self.seq = 0  # The last number given out.
        self.synced_seq = 0
        self.epoch = 0  # This changes whenever records move.
        self.erases = 0  # The sum over all segments.
        self.garbage = 0  # At most so many bytes have died since the last pass started.
        self.urgent = False  # An acknowledgement may be waiting for the next sync.
        self.unsynced = 0  # The bytes that wait in pending.
        self.pending = memoryview(bytearray(self.record_bytes))
        self._window = memoryview(bytearray(self.record_bytes))
        self._window_index = -1
        self._window_start = self._window_end = 0

    def widen(self, record_bytes: int) -> None:
        """Allow for a record that is over the limits, if it is. Nothing may then be unsynced."""
        if record_bytes > len(self.pending):
            self.pending = memoryview(bytearray(record_bytes))
            self._window, self._window_index = memoryview(bytearray(record_bytes)), -1
            self.record_bytes = min(record_bytes, self._record_bytes_max)

    def fits(self, size: int) -> bool:
        end = self.offset + size + self.tail_bytes
        return self._is_head_open and (end <= self.segment_bytes or self.offset == HEADER_BYTES)

    def has_room(self, size: int) -> bool:
        """Tell whether reserve() would have nothing to do."""
        return self.unsynced + size <= self.record_bytes and self.fits(size)

    def head_room(self) -> int:
        return self.segment_bytes - self.tail_bytes - self.offset

    def close_head(self) -> None:
        """Have the next record start a new segment."""
        self._is_head_open = False

    def reserve(self, size: int, checkpointing: bool = False) -> None:
        """Do whatever I/O it takes for append() to have room for size bytes."""
        if size > self.record_bytes:  # A long name and a long state can add up to that.
            self.sync()
            self.widen(size)
        if not self.fits(size):
            self.close_head()  # A header can be written and yet report failure.
            self.sync()
            self.seq += 1
            index, erases = self.erase_free()
            self.write_header(index, erases, self.seq, len(self.order) + 1, checkpointing)
            self.order.append(index)
            self.bases.append(self.seq)
            self.offset, self._is_head_open = HEADER_BYTES, True
            self.repeats.start_segment()
            if len(self.order) > 1 and not checkpointing:  # A checkpoint may be undone.
                self.mark_followed(self.order[-2])
        elif self.unsynced + size > self.record_bytes:
            self.sync()

    def append(self, kind: int, parts: Sequence[Buffer]) -> None:
        """Add a record, whose room has been reserved."""
        self.advance(write_record(self.pending, self.unsynced, kind, parts))

    def advance(self, end: int) -> None:
        """Add the records that have been written to pending[unsynced:end], all at once."""
        self.offset += end - self.unsynced
        self.unsynced = end

    def sync(self) -> None:
        """Make appended records durable. After an OSError they are still there to try again."""
        if self.doomed:  # The head may be a copy, which counts only once its source has gone.
            self.retire()
        if self.unsynced:
            self.write(self.order[-1], self.offset - self.unsynced, self.pending[: self.unsynced])
            self.medium.sync()
            self.unsynced = 0
        self.synced_seq = self.seq

    def write(self, index: int, offset: int, data: Buffer) -> None:
        if index == self._window_index and offset < self._window_end:
            self._window_end = offset
        self.medium.write(index, offset, data)

    def read(self, index: int, offset: int, expands: bool = True) -> memoryview | None:
        """Return the record there, valid until the next read; None at the end or after a fault."""
        record = self.buffered(index, offset) or self._fetch(index, offset)
        if record and expands and record[2] & 0xC0 == REPEAT:
            return self.repeats.expand(record, index, offset) or self.report(index, offset)
        return record

    def buffered(self, index: int, offset: int) -> memoryview | None:
        """The usual case of read(): return a whole record if it is in the window already."""
        at = offset - self._window_start
        if index == self._window_index and at >= 0 and offset + FRAME_BYTES <= self._window_end:
            size = self._window[at] | self._window[at + 1] << 8
            if size >= FRAME_BYTES and offset + size <= self._window_end:
                record = self._window[at : at + size]
                if crc32(record) == CRC_RESIDUE:
                    return record
        return None

    def _fetch(self, index: int, offset: int) -> memoryview | None:
        if offset + FRAME_BYTES > self.segment_bytes:
            return None
        try:
            size = length_of(self.peek(index, offset, 2))
            if size in (0, 0xFFFF):  # The rest is sealed by recovery, or erased.
                return None
            # A long record is checked in pieces first, so that a damaged length takes no heap.
            if FRAME_BYTES <= size <= self.segment_bytes - offset and (
                size <= len(self._window)
                or self.checksum(index, offset, offset + size) == CRC_RESIDUE
            ):
                record = self.peek(index, offset, size)
                if crc32(record) == CRC_RESIDUE:
                    return record
        except OSError:
            if index in self.unreadable:
                return None
            raise
        return self.report(index, offset)

    def report(self, index: int, offset: int) -> memoryview | None:
        """Tell the owner of damage, and return what read() has for it."""
        if self.monitor and index != self._damaged and index not in self.unreadable:
            self._damaged = index
            self.monitor.event("store/damaged", DAMAGED % (index, offset), True)
        return None

    def checksum(self, index: int, start: int, end: int) -> int:
        checksum, step = 0, len(self._window)
        for at in range(start, end, step):
            checksum = crc32(self.peek(index, at, min(step, end - at)), checksum)
        return checksum

    def is_erased(self, index: int, offset: int, size: int) -> bool:
        for at in range(offset, offset + size, 256):
            count = min(256, offset + size - at)
            if bytes(self.peek(index, at, count)) != b"\xff" * count:
                return False
        return True

    def bufferful(self, index: int, offset: int) -> memoryview | None:
        """Return as many of a segment's synced bytes as one read gives, if there are any."""
        end = self.offset - self.unsynced if index == self.order[-1] else self.segment_bytes
        try:
            size = min(end - offset, len(self._window), _READ_AHEAD_BYTES)
            return self.peek(index, offset, size) if size > 0 else None
        except OSError:
            return None

    def peek(self, index: int, offset: int, size: int) -> memoryview:
        """Return raw bytes of a segment, through the read-ahead window."""
        if self.unsynced and self._is_pending(index, offset):
            self._window_index = -1
            view = self._window[:size]
            self.load(index, offset, view)
            return view
        if (
            index != self._window_index
            or offset < self._window_start
            or offset + size > self._window_end
        ):
            view = self._seek(offset, size)
            self.load(index, offset, view)
            self._window_index = index
        offset -= self._window_start
        return self._window[offset : offset + size]

    def _is_pending(self, index: int, offset: int) -> bool:
        return self.offset - self.unsynced <= offset < self.offset and index == self.order[-1]

    def _seek(self, offset: int, size: int) -> memoryview:
        """Empty the window, and return the part of it to fill from an offset."""
        self._window_index = -1
        if size > len(self._window):  # The record was written under larger limits.
            self._window = memoryview(bytearray(size))
        ahead = _READ_AHEAD_BYTES if offset >= HEADER_BYTES else 0
        size = max(size, min(ahead, len(self._window), self.segment_bytes - offset))
        self._window_start, self._window_end = offset, offset + size
        return self._window[:size]

    def load(self, index: int, offset: int, view: memoryview) -> None:
        """Fill a view from a segment. If that keeps failing, give the segment up, and raise."""
        if self.unsynced and self._is_pending(index, offset):
            at = offset - self.offset + self.unsynced
            copy(view, 0, self.pending, at, at + len(view))
            return
        tries = 0 if self.unreadable and self.unreadable.get(index) else _READ_TRIES
        while tries:
            try:
                return self.medium.read(index, offset, view)
            except OSError as error:
                tries -= 1
                if not tries and len(self.unreadable) < _UNREADABLE_MAX:
                    self.on_unreadable(index, error)
                    self.unreadable[index] = True
                    self._is_head_open &= not self.order or index != self.order[-1]
        raise OSError(5, "segment %d cannot be read" % index)

    def records(self, index: int) -> Iterator[tuple[int, memoryview]]:
        """Yield each whole record of a segment with its offset."""
        offset = HEADER_BYTES
        while record := self.read(index, offset):
            length = record[0] | record[1] << 8
            yield offset, record
            offset += length

    def owns(self, place: int, seq: int) -> bool:
        """Tell whether a record in the segment at this place in the order is the real one."""
        return place + 1 == len(self.bases) or seq < self.bases[place + 1]

    def forget(self, start: int, end: int) -> None:
        """Take the segments at these places out of the order."""
        span = SPANS[start:end]  # This comes first, so that a MemoryError changes neither row.
        splice(self.order, start, end)
        del self.bases[span]

    def add_free(self, start: int, end: int) -> None:
        for index in range(start, end):
            self.free.append(index)

    def erases_of(self, index: int, unknown: int) -> int:
        """Return a segment's erase count, unless it is lost, unreadable or was never written."""
        try:
            erases, complement = unpack_from("<ii", self.peek(index, 0, HEADER_BYTES), 16)
        except OSError:
            return unknown
        return erases if ~complement == erases >= 0 else unknown

    def erase_free(self) -> tuple[int, int]:
        """Take a free segment, erased; return its index and how often it has been erased."""
        self.retire()
        if self.medium.wears and len(self.free) > 1:
            # A fixed cycle could give one block all the short-lived records, so the worn wait.
            first, second = self.free[0], self.free[1]
            if self.erases_of(first, 0) > self.erases_of(second, 0) + 1:
                splice(self.free, 0, 1)
                self.free.append(first)
        while self.free:
            index = self.free[0]
            erases = self.erases_of(index, self.erases // self.medium.extent) + 1
            if index not in self.unreadable:
                break
            splice(self.free, 0, 1)
        else:
            raise StoreFull("the store has no free segment")
        if index not in self._tried:
            self._tried.append(index)
        splice(self.free, 0, 1)
        try:
            self._window_index = -1
            self.repeats.forget()
            self.medium.erase(index)
            self.medium.sync()  # Or a cut could leave a new header before old marks.
            self.erases += 1
            return index, erases
        except Exception:
            self.free.append(index)
            raise

    def write_header(
        self, index: int, erases: int, base: int, count: int, checkpointing: bool, source: int = -1
    ) -> None:
        """Make a segment part of the log; a copy of another, only once that is retired.

        The count is the log's number of segments if this is to be the head, and otherwise 0.
        The checksum goes first and the magic last, and retire() clears them the other way
        round, so that magic with a bad checksum always means damage and never a power cut.
        """
        self.doomed.append(index)
        extent = min(self.medium.extent, self.medium.count)
        filled, origin = 0, _ZEROS
        if source >= 0:
            origin = bytes(self.peek(source, 4, 4))
        elif self.order:
            filled, origin = self.offset >> 2, pack_number(self.bases[-1])[:4]
        fields = pack("<BBHHHii", VERSION, checkpointing, extent, count, filled, erases, ~erases)
        fields += origin + pack_number(base)
        for offset, data in (4, pack("<I", crc32(fields)) + fields), (0, MAGIC):
            self.write(index, offset, data)
            self.medium.sync()
        self._set_aside_worn(index)
        self.doomed.pop()
        if count:
            self.counted, self.removals = count, 0

    def mark_followed(self, index: int) -> None:
        """Record in a former head that it has a successor, whose loss can then be noticed."""
        end = self.segment_bytes
        try:
            if self.has_marks(index) and self.peek(index, end - 1, 1)[0]:
                self.write(index, end - 1, b"\0")
                self.medium.sync()
        except OSError:
            pass  # The head may have moved on because this block is bad.

    def has_marks(self, index: int) -> bool:
        """Tell whether a segment ends in marks. Records may fill a copy, or one of format 1."""
        start = self.segment_bytes - MARK_BYTES
        return self.was_head(index) or self.is_erased(index, start, MARK_BYTES - 1)

    def was_head(self, index: int) -> bool:
        """Tell whether a segment was written as the head. Format 1 does not say."""
        header = self.peek(index, 8, 8)
        return header[0] > 1 and any(header[4:])

    def count_removal(self) -> None:
        """Record that the log is about to lose a segment on purpose."""
        if self.counted - self.removals < len(self.order):
            return  # A cut came between the last mark and its removal.
        if self.removals == _REMOVALS_MAX or self.order[-1] in self.unreadable:
            if not self.free:
                return  # The next start may report a loss, which is better than a stuck store.
            self.close_head()
            self.reserve(0)
        removals = self.removals
        try:
            at = self.segment_bytes - MARK_BYTES + removals // 8
            self.write(self.order[-1], at, bytes((0xFE << removals % 8 & 0xFF,)))
            self.medium.sync()
        except OSError:  # The block may be bad, so the next try starts a new head.
            self.counted, self.removals = self.counted + _REMOVALS_MAX - removals, _REMOVALS_MAX
            raise
        self.removals += 1

    def _set_aside_worn(self, sound: int) -> None:
        """Stop using a segment that has failed twice running, while others have worked."""
        for index in self._tried if self.has_failed else (sound,):
            failed_before = index in self._failed_once
            if failed_before:
                self._failed_once.remove(index)
            if index != sound and not failed_before:
                self._failed_once.append(index)
            elif index != sound and self.monitor and discard(self.free, index):
                self.monitor.event("store/worn", "segment %d is worn out" % index, True)
        self._tried.clear()
        self.has_failed = False

    def retire(self) -> None:
        """Free the doomed segments. Their erase counts stay readable."""
        while self.doomed:
            index = self.doomed[-1]
            # A worn block may have taken no write.
            if index in self.unreadable or min(self.peek(index, 0, 8)) < 0xFF:
                for offset in 0, 4:
                    self.write(index, offset, _ZEROS)
                    self.medium.sync()
            self.free.append(self.doomed.pop())
