"""An append-only log of checksummed records, in a row of equal segments.

Once sync() returns, what was appended survives a power cut. An interrupted
record comes back whole or not at all. Knows nothing of what records mean.

Segments are ordered by their base number, and each owns the sequence numbers
from its base up to the next one's. Compaction keeps records in order, so log
order is always sequence order, and a copy outside its segment's range is
simply not there.
"""

from binascii import crc32
from struct import pack, unpack_from

from midge.compat import TYPE_CHECKING, Buffer, Iterator, Sequence, const
from midge.errors import StoreFull
from midge.kernels import copy
from midge.monitor import Monitor
from midge.store.records import FRAME_BYTES, pack_number, seq_of, write_record
from midge.store.rows import SPANS, discard, empty_row, splice

if TYPE_CHECKING:
    from midge.store.medium import Medium

MAGIC = b"Midg"
VERSION = const(1)
HEADER_BYTES = const(34)
_ZEROS = b"\0\0\0\0"
_READ_AHEAD_BYTES = const(2048)
CRC_RESIDUE = const(0x2144DF1C)  # Any data followed by its own CRC has this CRC.
DAMAGED = "a damaged record in segment %d, at %d; the rest of that segment is lost"


class Log:
    def __init__(self, medium: "Medium", record_bytes: int) -> None:
        self.medium = medium
        self.monitor: Monitor | None = None  # Set after recovery, which reports damage itself.
        self._damaged = -1
        self.segment_bytes = medium.segment_bytes
        self.record_bytes = min(record_bytes, medium.segment_bytes - HEADER_BYTES, 0xFFFE)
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
        self._head_bytes = medium.segment_bytes
        self.seq = 0  # The last number given out.
        self.synced_seq = 0
        self.epoch = 0  # This changes whenever records move.
        self.identity = 0  # A random number that the store keeps for life.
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
        if record_bytes > self.record_bytes:
            self.record_bytes = record_bytes
            self.pending = memoryview(bytearray(record_bytes))

    def fits(self, size: int) -> bool:
        return self.offset + size <= self._head_bytes

    def is_reserved(self, size: int) -> bool:
        """Tell whether reserve() would have nothing to do."""
        return self.unsynced + size <= self.record_bytes and self.fits(size)

    def close_head(self) -> None:
        """Have the next record start a new segment."""
        self._head_bytes = 0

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
            self.write_header(index, erases, self.seq, checkpointing)
            self.order.append(index)
            self.bases.append(self.seq)
            self.offset, self._head_bytes = HEADER_BYTES, self.segment_bytes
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
        if index == self._window_index:
            self._window_index = -1
        self.medium.write(index, offset, memoryview(data))

    def read(self, index: int, offset: int) -> memoryview | None:
        """Return the record there, valid until the next read; None at the end or if damaged."""
        if index == self._window_index and (record := self._buffered(offset - self._window_start)):
            return record
        return self._fetch(index, offset)

    def _fetch(self, index: int, offset: int) -> memoryview | None:
        if offset + FRAME_BYTES > self.segment_bytes:
            return None
        head = self.peek(index, offset, 2)
        size = head[0] | head[1] << 8
        if size in (0, 0xFFFF):  # The rest is sealed by recovery, or erased.
            return None
        if FRAME_BYTES <= size <= self.segment_bytes - offset and self._is_whole(
            index, offset, size
        ):
            return self.peek(index, offset, size)
        if self.monitor and index != self._damaged:
            self._damaged = index
            self.monitor.event("store/damaged", DAMAGED % (index, offset), True)
        return None

    def _buffered(self, at: int) -> memoryview | None:
        """The usual case of read(): a whole record that is in the window already."""
        room = self._window_end - self._window_start - at
        if at >= 0 and room >= FRAME_BYTES:
            size = self._window[at] | self._window[at + 1] << 8
            if FRAME_BYTES <= size <= room:
                record = self._window[at : at + size]
                if crc32(record) == CRC_RESIDUE:
                    return record
        return None

    def _is_whole(self, index: int, offset: int, size: int) -> bool:
        # In pieces, so that a damaged length cannot ask for more heap than there is.
        checksum, step = 0, len(self._window)
        for at in range(offset, offset + size, step):
            checksum = crc32(self.peek(index, at, min(step, offset + size - at)), checksum)
        return checksum == CRC_RESIDUE

    def peek(self, index: int, offset: int, size: int) -> memoryview:
        """Return raw bytes of a segment, through the read-ahead window."""
        if size > len(self._window):  # The record was written under larger limits.
            self._window = memoryview(bytearray(size))
            self._window_index = -1
        window = self._window
        at = offset - self.offset + self.unsynced
        if 0 <= at < self.unsynced and index == self.order[-1]:
            self._window_index = -1
            copy(window, 0, self.pending, at, at + size)
            return window[:size]
        start = self._window_start
        if index != self._window_index or offset < start or offset + size > self._window_end:
            ahead = _READ_AHEAD_BYTES if offset else 0  # Nothing is read after a header.
            count = max(size, min(ahead, len(window), self.segment_bytes - offset))
            self._window_index = -1
            self.medium.read(index, offset, window[:count])
            self._window_index, self._window_end = index, offset + count
            self._window_start = start = offset
        return window[offset - start : offset - start + size]

    def records(self, index: int) -> Iterator[tuple[int, memoryview]]:
        """Yield each whole record of a segment with its offset."""
        offset = HEADER_BYTES
        while record := self.read(index, offset):
            yield offset, record
            offset += len(record)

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
        """Return a segment's erase count, unless a cut took it or the segment was never used."""
        erases, complement = unpack_from("<ii", self.peek(index, 0, HEADER_BYTES), 16)
        return erases if ~complement == erases >= 0 else unknown

    def erase_free(self) -> tuple[int, int]:
        """Take a free segment, erased; return its index and how often it has been erased."""
        self.retire()
        if not self.free:
            raise StoreFull("the store has no free segment")
        index = self.free[0]
        if index not in self._tried:
            self._tried.append(index)
        splice(self.free, 0, 1)
        try:
            erases = self.erases_of(index, self.erases // self.medium.extent) + 1
            self._window_index = -1
            self.medium.erase(index)
            self.erases += 1
            return index, erases
        except Exception:
            self.free.append(index)
            raise

    def write_header(
        self, index: int, erases: int, base: int, checkpointing: bool, source: int = -1
    ) -> None:
        """Make a segment part of the log; a copy of another, only once that is retired.

        The checksum goes first and the magic last, and retire() clears them the other way
        round, so that magic with a bad checksum always means damage and never a power cut.
        """
        self.doomed.append(index)
        extent = min(self.medium.extent, self.medium.count)
        fields = pack("<BBHIii", VERSION, checkpointing, extent, self.identity, erases, ~erases)
        fields += bytes(self.peek(source, 4, 4)) if source >= 0 else _ZEROS
        fields += pack_number(base)
        for offset, data in (4, pack("<I", crc32(fields)) + fields), (0, MAGIC):
            self.write(index, offset, data)
            self.medium.sync()
        self._set_aside_worn(index)
        self.doomed.pop()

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
            if min(self.peek(index, 0, 8)) < 0xFF:  # A worn block may have taken no write.
                for offset in 0, 4:
                    self.write(index, offset, _ZEROS)
                    self.medium.sync()
            self.free.append(self.doomed.pop())


class Cursor:
    """Reads chunks and messages in order, and finds its place again after they have moved."""

    def __init__(self, log: Log, seq: int) -> None:
        self._log = log
        self.jump(seq)

    def jump(self, seq: int, head_offset: int = 0) -> None:
        """Go on after seq. An offset in the head segment, if known, saves the search."""
        self.seq = seq
        self._place = len(self._log.order) - 1
        self._offset = head_offset
        self._epoch = self._log.epoch if head_offset else -1

    def read(self, last: int) -> memoryview | None:
        """Return the next record, or None if there is no more up to number last."""
        log = self._log
        if self._epoch != log.epoch:
            self._seek()
        while self.seq < last:
            record = log.read(log.order[self._place], self._offset)
            if record:
                seq = seq_of(record)
                wanted = seq > self.seq and log.owns(self._place, seq)
                if wanted and seq > last:
                    break
                self._offset += len(record)
                if wanted:
                    self.seq = seq
                    return record
            elif self._place + 1 < len(log.order):
                self._place += 1
                self._offset = HEADER_BYTES
            else:
                break
        self.seq = max(self.seq, last)
        return None

    def _seek(self) -> None:
        bases = self._log.bases
        low, high = 0, len(bases)
        while high - low > 1:
            middle = (low + high) // 2
            if bases[middle] <= self.seq + 1:
                low = middle
            else:
                high = middle
        self._place, self._offset, self._epoch = low, HEADER_BYTES, self._log.epoch
