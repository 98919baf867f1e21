"""Gives back the room that dead records take, one segment a step.

A pass runs from the oldest segment to the last checkpoint. It packs the live
records of sparse segments into fresh ones, which take their place in the
order, so a message keeps its number and its neighbours. A source stays the
owner of its records until it is retired, so a cut can come anywhere.

Going oldest first is what makes it safe to drop a deletion: whatever it
deleted has gone already. A segment is therefore left alone only if nothing in
it could come back to life.

Leaving a segment alone wastes the unused end of the copy before it. When the
store is short of room and much is wasted, the next pass packs every segment.

What recovery had no heap to load is kept, unless it is plainly out of date.
"""

from midge.compat import Iterable, Iterator, const
from midge.store.catalog import Catalog
from midge.store.chunks import find_message, first_chunk_of
from midge.store.log import HEADER_BYTES
from midge.store.records import (
    CHUNK,
    DEFINE,
    DELETE,
    KEPT,
    RECEIPT,
    STATE,
    TARGETS_AT,
    number_at,
    read_message,
    seal,
    seq_of,
    topic_at,
    topic_of,
)
from midge.store.retained import RetainedIndex

_WEAR_LAG = const(8)  # A segment this many erases behind the mean has its records moved.
_VERDICTS_MAX = const(8)
_NO_SLOT = const(-1)
_UNLOADED = const(-2)  # In place of a slot: the record may be a value that the index lacks.


class Compactor:
    def __init__(self, catalog: Catalog, retained: RetainedIndex) -> None:
        self._log = catalog.log
        self._catalog = catalog
        self._retained = retained
        self.pinned: list[int] = []  # The first chunks of payloads on their way in or out.
        self.is_running = False
        self._resuming = True  # A cut may have left a pass unfinished.
        self._place = 0
        self._fill = 0  # Where the segment before _place takes more copies, or 0.
        self._wasted = 0  # The bytes that this pass has left unused at the ends of copies.
        self._packing = False
        self._verdicts: dict[int, bool] = {}  # By first chunk: whether the payload is needed.
        # _survivors() sets these three.
        self._must_rewrite = False  # A dead record could come back to life.
        self._has_catalog = False  # A catalog record is live.
        self._end = 0  # Where the segment's records end.

    def step(self) -> None:
        """Start a pass, or take it one segment further. The catalog must be committed."""
        log = self._log
        log.retire()
        if not self.is_running:
            if not self._resuming:
                self._catalog.checkpoint()
                log.garbage = 0
            self._resuming = False
            self._place = self._fill = self._wasted = 0
            self._verdicts.clear()
        self.is_running = log.bases[self._place] < self._catalog.checkpoint_base
        try:
            if self.is_running:
                self._compact_segment()
            else:
                count = log.medium.count
                unused = max(count - len(log.order), count // 8) * log.segment_bytes
                self._packing = 2 * self._wasted >= unused
                log.garbage += self._packing * self._wasted
        except Exception:
            self._place = self._fill = 0  # Half-made copies must go before their source does.
            raise

    def _compact_segment(self) -> None:
        log = self._log
        self._must_rewrite = self._has_catalog = False
        live = longest = 0
        for record, _ in self._survivors():  # A Pico's stack has no room for sum()'s frame.
            live += len(record)
            longest = max(longest, len(record))
        mean = log.erases // log.medium.extent
        lag = mean - log.erases_of(log.order[self._place], mean) if log.medium.wears else 0
        is_sparse = live * 8 < log.segment_bytes * 7
        if self._end == HEADER_BYTES + live and self._end + longest > log.segment_bytes:
            is_sparse = False  # Long records leave a gap at the end, and would do so in any copy.
        if self._must_rewrite or is_sparse or lag >= _WEAR_LAG or (self._packing and self._fill):
            if self._has_catalog and self._fill + live > log.segment_bytes:
                self._fill = 0  # A catalog record has no number at which to split a segment.
            self._rewrite(self._survivors() if live else ())
        else:
            self._place += 1
            self._wasted += self._fill and log.segment_bytes - self._fill
            self._fill = 0

    def _rewrite(self, survivors: Iterable[tuple[memoryview, int]]) -> None:
        log, place = self._log, self._place
        target, fill = log.order[place - 1], self._fill or log.segment_bytes
        base = erases = 0
        moves = []
        try:
            for found, slot in survivors:
                record = log.pending[: len(found)]  # This buffer is idle after a commit.
                record[:] = found
                if fill + len(record) > log.segment_bytes:
                    target, erases = log.erase_free()
                    base = log.bases[place] if self._has_catalog else seq_of(record)
                    fill = HEADER_BYTES
                if slot >= 0:
                    moves.append(self._retained.plan(topic_of(record), slot, target, fill))
                elif record[2] == RECEIPT:  # The message that made it count may not follow it.
                    record[2] = STATE
                    seal(record, 0, len(record) - 4)
                elif record[2] != CHUNK and record[2] & KEPT and slot == _NO_SLOT:
                    record[2] &= ~KEPT  # It is still queued, but no longer the retained value.
                    seal(record, 0, len(record) - 4)
                log.write(target, fill, record)
                fill += len(record)
            log.medium.sync()
        except Exception:
            if base:
                log.doomed.append(target)
            raise
        source = log.order[place]
        if base:
            log.write_header(target, erases, base, False, source)
            log.order[place], log.bases[place] = target, base
        else:
            log.forget(place, place + 1)
        log.epoch += 1  # From here to retire(), nothing needs heap.
        log.doomed.append(source)
        self._place += base > 0
        self._fill = fill
        for entries, slot, entry in moves:
            entries[slot] = entry
        log.retire()

    def _survivors(self) -> Iterator[tuple[memoryview, int]]:
        """Yield the live records at _place, each with its slot in the retained index, if any."""
        log, retained = self._log, self._retained
        index = log.order[self._place]
        for offset, record in log.records(index):
            kind, seq, slot = record[2], seq_of(record), _NO_SLOT
            self._end = offset + len(record)
            if not seq and self._catalog.unloaded and self._is_unloaded(record, index, offset):
                self._has_catalog = True
                yield log.peek(index, offset, len(record)), slot
            elif not seq or not log.owns(self._place, seq):
                self._must_rewrite |= seq > 0 or DEFINE <= kind <= DELETE
            elif kind == CHUNK:
                if self._needs_chunks(first_chunk_of(record), seq):
                    yield log.peek(index, offset, len(record)), slot  # The search moved the window.
            else:
                if kind & KEPT:
                    slot = retained.slot_at(topic_of(record), index, offset)
                    if slot < 0 and not retained.is_whole:
                        slot = slot if retained.find(topic_of(record))[1] else _UNLOADED
                        record = log.peek(index, offset, len(record))
                    self._must_rewrite |= slot == _NO_SLOT
                if slot != _NO_SLOT or self._is_queued(record, seq):
                    yield record, slot

    def _is_unloaded(self, record: memoryview, index: int, offset: int) -> bool:
        """Tell whether a catalog record says something that a checkpoint could not."""
        kind, backlog_id = record[2], record[3] | record[4] << 8
        if kind > DELETE or backlog_id not in self._catalog.unloaded:
            return False
        released = self._catalog.released.get(backlog_id)
        if kind < DEFINE and (released is None or number_at(record, 5) < released):
            return False  # There is a later state.
        return kind != RECEIPT or bool(self._log.read(index, offset + len(record)))

    def _is_queued(self, record: memoryview, seq: int) -> bool:
        at = topic_at(record)
        while at > TARGETS_AT:
            at -= 3
            backlog_id = record[at] | record[at + 1] << 8
            backlog = self._catalog.backlogs.get(backlog_id)
            if backlog is None:
                if seq > self._catalog.released.get(backlog_id, seq):
                    return True
            elif backlog.needs(seq, record[at + 2]):
                return True
        return False

    def _needs_chunks(self, first_chunk: int, seq: int) -> bool:
        if first_chunk in self.pinned:
            return True
        if first_chunk not in self._verdicts:
            if len(self._verdicts) == _VERDICTS_MAX:
                self._verdicts.clear()
            record = find_message(self._log, first_chunk, seq - 1)
            needed = bool(record and self._is_queued(record, seq_of(record)))
            if record and record[2] & KEPT and not needed:
                value = self._retained.find(topic_of(record))[1]
                is_unloaded = not (value or self._retained.is_whole)
                needed = is_unloaded or bool(
                    value and read_message(value).first_chunk == first_chunk
                )
            self._verdicts[first_chunk] = needed
        return self._verdicts[first_chunk]
