"""Finds each topic's retained message in the log, at two machine words of RAM a topic.

An entry is a record's location and eight bits of its topic's hash. Topics stay
on flash, so a look-up reads the records whose hash agrees. An entry keeps its
slot for life, which lets a scan pause and resume. The outline of the slot's topic
spares a wildcard most of the reading.
"""

from binascii import crc32

from midge.compat import TYPE_CHECKING, Buffer, Iterator, const
from midge.store.records import KEPT, MESSAGE, STAMPED, topic_of
from midge.topics.outlines import OUTLINE_BYTES, draw, next_fit

if TYPE_CHECKING:
    from typing import TypeAlias

    from midge.store.log import Log

    # A bucket, a slot in it, and the entry to put there.
    Change: TypeAlias = tuple[list[int], int, int]
    # A bucket's number, a slot in it, and the entry that is there.
    Entry: TypeAlias = tuple[int, int, int]

_TAG_BITS = const(8)
_TAG_MASK = const(0xFF)
TOPIC_BYTES = const(10)  # A topic takes so much of a board's heap.
_BUCKETS_A_STEP = const(16)
_BUCKET_ENTRIES = const(32)  # A bucket has about so many when the index is full.


class RetainedIndex:
    lacks_copies = False  # Some values that other nodes have were dropped for want of room.
    is_whole = True  # Otherwise the heap is too small, and compaction keeps what is not in it.

    def __init__(self, log: "Log", retained_max: int) -> None:
        self._log = log
        self.count = 0
        self.size = 0  # The bytes of store that the values take.
        self._buckets: list[list[int]] = [[]] * (retained_max // _BUCKET_ENTRIES + 1)
        self._outlines = [bytearray()] * len(self._buckets)
        self.has_new_copies = True  # Some have come since the search for copies last started.
        self._search: Iterator[memoryview] = iter(())

    def find(self, topic: bytes) -> tuple[int, memoryview | None]:
        """Return the topic's slot and record, or -1 and None."""
        bucket, tag = self._hash(topic)
        for entry in self._buckets[bucket]:
            if entry & _TAG_MASK == tag and entry:
                record = self._read(entry)
                if record and topic_of(record) == topic:
                    return self._buckets[bucket].index(entry), record
        return -1, None

    def locate(self, topic: bytes, index: int, offset: int) -> "Entry | None":
        """Return the topic's entry if the record at this location is its value."""
        bucket, tag = self._hash(topic)
        entries, entry = self._buckets[bucket], self._entry(index, offset, tag)
        return (bucket, entries.index(entry), entry) if entry in entries else None

    def within(self, index: int) -> "Iterator[Entry]":
        """Yield the entries whose records are in a segment."""
        low, high = self._entry(index, 0, 1), self._entry(index + 1, 0, 0)
        for bucket, entries in enumerate(self._buckets):
            for entry in entries:
                if low <= entry < high:
                    yield bucket, entries.index(entry), entry

    def plan_move(self, entry: "Entry", index: int, offset: int = 0) -> "tuple[Entry, int]":
        """Prepare to point an entry at a copy of its record, by default at the same offset."""
        offset = offset or (entry[2] >> _TAG_BITS) % self._log.segment_bytes
        return entry, self._entry(index, offset, entry[2] & _TAG_MASK)

    def apply_moves(self, moves: "list[tuple[Entry, int]]") -> None:
        """This needs no heap. A topic that has had a new value since the plan keeps that."""
        for place in range(len(moves)):
            (bucket, slot, old), new = moves[place]
            if self._buckets[bucket][slot] == old:
                self._buckets[bucket][slot] = new

    def plan(self, topic: bytes, slot: int, index: int, offset: int) -> "Change":
        """Prepare to point the topic's slot, or if that is -1 a new one, at a record.

        All the heap is taken here, so that the index can follow the log without fail.
        """
        bucket, tag = self._hash(topic)
        entries = self._buckets[bucket]
        if slot < 0:
            if 0 not in entries:  # Add one block of heap. append() would double the list.
                outlines = self._outlines[bucket][: len(entries) * OUTLINE_BYTES]
                self._outlines[bucket] = outlines + bytes(4 * OUTLINE_BYTES)
                entries = self._buckets[bucket] = entries + [0, 0, 0, 0]
            slot = draw(self._outlines[bucket], entries.index(0), topic)
        return entries, slot, self._entry(index, offset, tag)

    def replace(self, change: "Change", old_weight: int, weight: int) -> None:
        """Make a record the value, in place of one of that weight. With none, clear the topic."""
        entries, slot, entry = change
        self.size += weight - old_weight
        self.count += (weight > 0) - (entries[slot] != 0)
        entries[slot] = entry if weight else 0

    def next_copy(self) -> bytes:
        """Return a topic whose value came from another node, or nothing. The caller clears it."""
        while True:
            for record in self._search:
                if record[2] & STAMPED:
                    self.lacks_copies = True
                    return topic_of(record)
            if not self.has_new_copies:
                return b""
            self._search, self.has_new_copies = self.scan(), False

    def scan(self) -> Iterator[memoryview]:
        """Yield every retained record, as it is at the time."""
        return (record for _, record in self.search(bytes(OUTLINE_BYTES)) if record)

    def search(self, wanted: Buffer) -> Iterator[tuple[bytes, memoryview | None]]:
        """Yield the topics and records that fit some outlines, and pauses, which have no record."""
        buckets, searched = self._buckets, 0
        for bucket in range(len(buckets) if self.count else 0):
            if not buckets[bucket]:
                continue
            slot = next_fit(self._outlines[bucket], 0, wanted)
            while 0 <= slot < len(buckets[bucket]):
                entry = buckets[bucket][slot]
                if entry:
                    record = self._read(entry)
                    topic = topic_of(record) if record else b""
                    if record and self._hash(topic) == (bucket, entry & _TAG_MASK):
                        yield topic, record
                    else:  # The record has been damaged since start-up.
                        buckets[bucket][slot] = 0
                        self.count -= 1
                slot = next_fit(self._outlines[bucket], slot + 1, wanted)
            searched += 1
            if not searched % _BUCKETS_A_STEP:
                yield b"", None

    def _hash(self, topic: bytes) -> tuple[int, int]:
        digest = crc32(topic) >> 2
        return (digest >> _TAG_BITS) % len(self._buckets), digest & _TAG_MASK

    def _entry(self, index: int, offset: int, tag: int) -> int:
        return (index * self._log.segment_bytes + offset) << _TAG_BITS | tag

    def _read(self, entry: int) -> memoryview | None:
        log, location = self._log, entry >> _TAG_BITS
        record = log.read(location // log.segment_bytes, location % log.segment_bytes)
        return record if record and record[2] & (MESSAGE | KEPT) == MESSAGE | KEPT else None
