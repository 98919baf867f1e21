"""Tells compaction which records are still needed.

What recovery had no heap to load is kept, unless it is plainly out of date.
"""

from midge.compat import Callable, const
from midge.store.catalog import Catalog
from midge.store.chunks import find_message, first_chunk_of
from midge.store.records import (
    CHUNK,
    DEFINE,
    DELETE,
    KEPT,
    RECEIPT,
    TEMPLATE,
    has_payload,
    length_of,
    number_at,
    read_message,
    seq_of,
    topic_of,
)
from midge.store.retained import RetainedIndex

DEAD = const(0)
QUEUED = const(1)  # A backlog holds the message, but it is not its topic's retained value.
NEEDED = const(2)  # The record must stay just as it is.

_VERDICTS_MAX = const(8)


class Liveness:
    def __init__(self, catalog: Catalog, retained: RetainedIndex, pinned: list[int]) -> None:
        self.keeps_deletions = False  # An older segment may hold a value that one has deleted.
        self.kept_deletions = 0  # About the bytes that have stayed for that reason.
        self._log = catalog.log
        self._catalog = catalog
        self._retained = retained
        self._pinned = pinned
        self._verdicts: dict[int, bool] = {}  # By first chunk: whether the payload is needed.

    def judge_for(self, record: memoryview) -> Callable[[memoryview, int, int], int]:
        """Return the record's judge, for the caller to ask: a Pico has no stack to spare.

        Given the record and its location, the judge returns DEAD, QUEUED or NEEDED. It may read
        the log, which invalidates the record.
        """
        return self._judge_chunk if record[2] == CHUNK else self.judge

    def judge(self, record: memoryview, index: int, offset: int) -> int:
        kind, seq, retained = record[2], seq_of(record), self._retained
        if not seq:
            return NEEDED if self._is_unloaded(record, index, offset) else DEAD
        verdict = QUEUED if self._catalog.is_queued(record, seq) else DEAD
        if kind & KEPT:
            topic, length = topic_of(record), length_of(record)
            if retained.locate(topic, index, offset):
                return NEEDED
            is_deletion = self.keeps_deletions and not has_payload(record)
            if (is_deletion or not retained.is_whole) and not retained.find(topic)[1]:
                self.kept_deletions += length * retained.is_whole
                return NEEDED
        return verdict

    def _is_unloaded(self, record: memoryview, index: int, offset: int) -> bool:
        """Tell whether a catalog record says something that a checkpoint could not."""
        kind, backlog_id = record[2], record[3] | record[4] << 8
        if not TEMPLATE < kind <= DELETE or backlog_id not in self._catalog.unloaded:
            return False
        released = self._catalog.released.get(backlog_id)
        if kind < DEFINE and (released is None or number_at(record, 5) < released):
            return False  # There is a later state.
        return kind != RECEIPT or bool(self._log.read(index, offset + len(record)))

    def _judge_chunk(self, chunk: memoryview, index: int, offset: int) -> int:
        first_chunk, seq = first_chunk_of(chunk), seq_of(chunk)
        if first_chunk in self._pinned:
            return NEEDED
        if first_chunk not in self._verdicts:
            if len(self._verdicts) == _VERDICTS_MAX:
                self._verdicts.clear()
            record = find_message(self._log, first_chunk, seq - 1)
            needed = bool(self._log.unreadable)  # The message may be in such a segment.
            if record:
                needed = self._catalog.is_queued(record, seq_of(record))
            if record and record[2] & KEPT and not needed:
                value = self._retained.find(topic_of(record))[1]
                is_unloaded = not (value or self._retained.is_whole)
                needed = is_unloaded or bool(
                    value and read_message(value).first_chunk == first_chunk
                )
            self._verdicts[first_chunk] = needed
        return NEEDED if self._verdicts[first_chunk] else DEAD
