"""Finds each topic's retained message in the log, at one machine word of RAM a topic.

An entry is a record's location and eight bits of its topic's hash. Topics stay
on flash, so a look-up reads the records whose hash agrees. An entry keeps its
slot for life, which lets a scan pause and resume.
"""

from binascii import crc32

from midge.compat import TYPE_CHECKING, const
from midge.store.records import KEPT, MESSAGE, topic_of, weight_of

if TYPE_CHECKING:
    from collections.abc import Iterator

    from midge.store.log import Log

_BUCKET_ENTRIES = const(32)  # when the index is full


class RetainedIndex:
    def __init__(self, log: "Log", topics_max: int) -> None:
        self._log = log
        self.count = 0
        self.size = 0  # bytes of store that the values take
        self._buckets: list[list[int]] = [[]] * (topics_max // _BUCKET_ENTRIES + 1)

    def find(self, topic: bytes) -> "tuple[int, memoryview | None]":
        """Return the topic's slot and record, or -1 and None."""
        bucket, tag = self._hash(topic)
        for entry in self._buckets[bucket]:
            if entry & 0xFF == tag and entry:
                record = self._read(entry)
                if record and topic_of(record) == topic:
                    return self._buckets[bucket].index(entry), record
        return -1, None

    def slot_at(self, topic: bytes, index: int, offset: int) -> int:
        """Return the topic's slot if the record at this location is its value, or else -1."""
        bucket, tag = self._hash(topic)
        entries, entry = self._buckets[bucket], self._entry(index, offset, tag)
        return entries.index(entry) if entry in entries else -1

    def replace(
        self,
        topic: bytes,
        slot: int,
        old: "memoryview | None",
        index: int,
        offset: int,
        weight: int,
    ) -> None:
        """Make a record the value in place of what find() gave; with no weight, clear the topic."""
        if old:
            self._log.garbage += weight_of(old)
            self.size -= weight_of(old)
        self.size += weight
        if weight:
            self.put(topic, slot, index, offset)
        elif old:
            self._buckets[self._hash(topic)[0]][slot] = 0
            self.count -= 1

    def put(self, topic: bytes, slot: int, index: int, offset: int) -> None:
        """Point the topic's slot, or if that is -1 a new one, at a record."""
        bucket, tag = self._hash(topic)
        entries = self._buckets[bucket]
        if slot < 0:
            if 0 not in entries:  # one more block of heap; append() would double the list
                entries = self._buckets[bucket] = entries + [0, 0, 0, 0]
            slot = entries.index(0)
            self.count += 1
        entries[slot] = self._entry(index, offset, tag)

    def scan(self) -> "Iterator[memoryview]":
        """Yield every retained record, as it is at the time."""
        buckets = self._buckets
        for bucket in range(len(buckets)):
            for slot in range(len(buckets[bucket])):
                entry = buckets[bucket][slot]
                if entry:
                    record = self._read(entry)
                    if record and self._hash(topic_of(record)) == (bucket, entry & 0xFF):
                        yield record
                    else:  # damaged since start-up
                        buckets[bucket][slot] = 0
                        self.count -= 1

    def _hash(self, topic: bytes) -> tuple[int, int]:
        digest = crc32(topic) >> 2
        return (digest >> 8) % len(self._buckets), digest & 0xFF

    def _entry(self, index: int, offset: int, tag: int) -> int:
        return (index * self._log.segment_bytes + offset) << 8 | tag

    def _read(self, entry: int) -> "memoryview | None":
        record = self._log.read(*divmod(entry >> 8, self._log.segment_bytes))
        return record if record and record[2] & (MESSAGE | KEPT) == MESSAGE | KEPT else None
