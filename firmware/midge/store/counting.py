"""Recovery's second pass: counts what each backlog holds, and indexes what is retained.

The first pass hands over each summary that it sees. Those of a long outage are added up into
one, so that if the backlogs hold all of it, or none, no segment is read again.
"""

from midge.compat import const
from midge.store.backlog import ALL, SOME
from midge.store.records import TARGETS_AT, has_payload, seq_of, topic_at, topic_of, weight_of
from midge.store.store import Store
from midge.store.summary import Summary

_RUN_MIN = const(8)  # A shorter run of segments is not worth its heap.


class Counter:
    def __init__(self, store: Store, retained_max: int) -> None:
        self.unsummarised: set[int] = set()  # The segments with no summary, or a wrong one.
        self._store = store
        self._log = store.log
        self._catalog = store.catalog
        self._retained_max = retained_max
        self._summary = Summary(store.log)
        self._known: dict[int, Summary] = {}  # By the place of the first segment that each covers.
        self._run = -1  # The place of the last run.

    def remember(self, place: int, summary: Summary) -> None:
        """Keep a summary that took long to make."""
        self._known[place] = summary

    def add_to_run(self, place: int, summary: Summary) -> None:
        """Take note of a segment that has only messages for backlogs, and states."""
        log, run = self._log, self._known.get(self._run)
        if not run or self._run + run.segments != place:
            if run and run.segments < _RUN_MIN:
                del self._known[self._run]
            run = self._known[place] = Summary(log)
            run.segments, self._run = 0, place
        run.add(summary, log.bases[place] - log.bases[self._run])

    def count(self, place: int) -> int:
        """Count the segment at a place, or the run that starts there. Return how many that was."""
        log, index = self._log, self._log.order[place]
        summary = self._known.pop(place, None)
        if index in log.unreadable:
            return 1
        if not (summary and self._drop_released(summary, place)):
            summary = self._summary
            has_summary = index not in self.unsummarised and summary.read(place)
            if not (has_summary and self._drop_released(summary, place)):
                summary.survey(place, self._holds)
        for backlog_id, qos, count, size, last in summary.tallies:
            if backlog := self._catalog.backlogs.get(backlog_id):
                backlog.count += count
                backlog.size += size
                backlog.direct_size += 0 if qos else size
                backlog.newest = max(backlog.newest, log.bases[place] + last)
        room = summary.segments * log.segment_bytes
        is_dense = room // 8 * 7 <= summary.queued < room  # A pass would win nothing here.
        log.garbage -= room if is_dense else summary.queued
        for offset in summary.values:
            record = log.read(index, offset)
            if record and log.owns(place, seq_of(record)):
                is_counted = summary.queued and topic_at(record) > TARGETS_AT
                weight = self._retain(record, index, offset)
                log.garbage -= 0 if is_counted else weight
        return summary.segments

    def _drop_released(self, summary: Summary, place: int) -> bool:
        """Keep the tallies that are still held. Return False if the records have to decide."""
        catalog, base = self._catalog, self._log.bases[place]
        if not self._log.owns(place + summary.segments - 1, summary.last):
            return False
        for tally in tuple(summary.tallies):
            last = base + tally[4]
            if backlog := catalog.backlogs.get(tally[0]):
                share = backlog.share(tally[1], base, last)
            else:
                share = ALL * (last > catalog.released.get(tally[0], last))
            if share == SOME:
                return False
            if not share:  # If this counts too few bytes, compaction only starts sooner.
                summary.tallies.remove(tally)
                summary.queued = max([0] + [other[3] for other in summary.tallies])
        return True

    def _holds(self, place: int, key: int, seq: int, weight: int) -> bool:
        backlog = self._catalog.backlogs.get(key >> 2)
        if not self._log.owns(place, seq):
            return False
        if backlog is None:
            return seq > self._catalog.released.get(key >> 2, seq)
        if seq in backlog.flight:
            backlog.flight[seq] = weight if key & 3 else -weight
        return backlog.holds(seq, key)

    def _retain(self, record: memoryview, index: int, offset: int) -> int:
        """Replay a retained message. Return its weight, or 0 if it clears its topic."""
        retained, topic = self._store.retained, topic_of(record)
        weight = weight_of(record) if has_payload(record) else 0
        slot, old = retained.find(topic)
        if weight and not old and retained.count >= self._retained_max:
            retained.is_whole = False
        elif old or weight:
            old_weight = weight_of(old) if old else 0
            if old and not self._catalog.is_queued(old, seq_of(old)):
                self._log.garbage += old_weight
            change = retained.plan(topic, slot, index, offset)
            retained.replace(change, old_weight, weight)
        return weight
