"""Rebuilds a store's RAM from its segments, at start-up only.

The first pass replays the catalog. The second, in counting.py, needs each backlog's final
position. Both go by a segment's summary where they can. Nothing is written until both are done.
"""

from array import array
from struct import unpack_from

from midge.compat import Callable, const
from midge.errors import StoreError
from midge.monitor import Monitor
from midge.store.backlog import GAP_SHIFT, Backlog
from midge.store.catalog import key_of
from midge.store.counting import Counter
from midge.store.log import DAMAGED, HEADER_BYTES, MARK_BYTES
from midge.store.moving import move
from midge.store.records import (
    CHECKPOINT,
    DEFINE,
    DELETE,
    FRAME_BYTES,
    UNSUBSCRIBE,
    number_at,
)
from midge.store.rows import discard
from midge.store.segments import count_vanished, is_blanked, is_followed, may_be_torn, read_headers
from midge.store.store import Store
from midge.store.summary import Summary

_SEGMENTS_MIN = const(16)  # With fewer, the reserve and one backlog's quota take them all.
_FILES_AT_FIRST = const(8)
_NO_SPACE = const(28)  # ENOSPC
_DEFINE_BYTES = const(13)  # What a DEFINE adds to the shortest STATE, the name and the settings.
_CHECKED_AT_START = const(32)  # On raw flash, older segments are checked after the start.
_NUMBERS_A_BYTE = const(1024)  # Each start may skip thousands, and add only one short record.
_ANY = const(0x3FFFFFFF)
# A store may have any number of sessions and of clients' losses. Their kind and name start so.
_OF_CLIENTS = b"S", b"GS", b"G-"
_COPIES = const(3)  # A log typically has so many copies of a catalog record.
_TOO_LARGE = (
    "the store holds more sessions, filters or retained topics than this heap does; the rest stay "
    "on flash, unused, until a start that has room"
)
_VANISHED = "a part of the log has been overwritten"
_OVERWRITTEN = DAMAGED + ", as it was overwritten"
_SEALED = b"\0\0\0"  # This is written over a bad record, so that it is reported once.


class Recovery:
    def __init__(
        self, store: Store, monitor: Monitor, room: tuple[int, int, int] | None = None
    ) -> None:
        """Load at most so many clients' backlogs, bytes of filters and retained topics."""
        self._backlogs_max, self._filter_bytes, retained_max = room or (_ANY, _ANY, _ANY)
        self._store = store
        self._log = store.log
        self._catalog = store.catalog
        self._monitor = monitor
        self._summary = Summary(store.log)
        self._checkpointing: set[int] = set()  # Segments with only an unfinished checkpoint.
        self._bad_tails: list[tuple[int, int]] = []
        self._untrue: list[int] = []  # Segments that have changed since they were finished.
        self._lost_segments = 0
        self._is_head_short = False  # The log may once have had more records than it has.
        self._counter = Counter(store, retained_max)
        self._displaced: list[int] = []  # Segments whose gap was closed while they were unreadable.
        self._states: dict[int, int] = {}  # Where each backlog's last STATE is.
        self._named: dict[bytes, Backlog] = {}  # The backlogs by kind and name.

    def read(self) -> None:
        """Bring RAM up to date with the segments, changing none of them."""
        log = self._log
        self._checkpointing, losses = read_headers(log)
        unplaced = len(log.unreadable)
        vanished = count_vanished(log) if log.order else 0
        if vanished > len(losses) + unplaced:
            losses.append(_VANISHED)
        for text in losses:
            self._monitor.event("store/damaged", text + "; its records are lost", True)
        self._lost_segments = max(len(losses), vanished)
        self._replay_catalog()
        self._load_states()
        log.garbage = len(log.order) * log.segment_bytes
        place = 0
        while place < len(log.order):
            place += self._try(self._counter.count, place)
        for backlog in self._catalog.backlogs.values():
            backlog.flight = {seq: weight for seq, weight in backlog.flight.items() if weight}
        if self._lost_segments or self._is_head_short:
            # Records that are gone may have been seen by a peer. Never give their numbers again.
            lost = self._lost_segments + (bool(log.order) and log.order[-1] in log.unreadable)
            log.seq += log.segment_bytes * (1 + lost * _NUMBERS_A_BYTE)
            log.close_head()
        log.synced_seq = log.seq
        if self._catalog.unloaded or not self._store.retained.is_whole:
            self._monitor.event("store/too_large", _TOO_LARGE, True)

    def repair(self) -> None:
        """Make the segments ready for writing."""
        log, medium = self._log, self._log.medium
        if medium.count < _SEGMENTS_MIN:
            least = _SEGMENTS_MIN * log.segment_bytes
            raise StoreError("the store needs at least %d bytes; raise store.size" % least)
        self._provide()
        for index, offset in self._bad_tails:
            if index not in log.unreadable:  # Or its records may only have seemed to end.
                log.write(index, offset, _SEALED)
        medium.sync()
        for index in self._untrue:
            if index not in log.unreadable:
                self._summary.cancel(index)
        log.retire()
        for index in list(log.unreadable):
            self._catalog.note_gap(index)
        returned = self._find_returned()
        if len(log.order) > 1:
            log.mark_followed(log.order[-2])
        if log.order:
            self._store.commit(False)  # This wins back what the cut took from the reserve.
        if medium.extent > medium.count:
            self._shrink()
        if self._lost_segments:
            log.reserve(0)
        while len(log.order) < 2:  # Each of the two would tell of the other's loss.
            log.close_head()
            log.reserve(0)
        log.monitor, self._store.is_busy = self._monitor, True
        for index in returned:
            self._rescue(index)

    def _find_returned(self) -> list[int]:
        """Return the segments that can be read again, and keep compaction away from them."""
        log, returned = self._log, list(self._displaced)
        for backlog in self._catalog.backlogs.values():
            for index in backlog.gaps or ():
                if index in log.unreadable or index in returned:
                    continue
                if index in list(log.order):
                    returned.append(index)
                else:
                    backlog.set_gap(index, None)  # It has turned out to be a free one.
        for index in returned:
            log.unreadable[index] = False
        return returned

    def _rescue(self, index: int) -> None:
        from midge.store.rescue import rescue  # Few boards will ever need it.

        log, is_in_order = self._log, index not in self._displaced
        if rescue(self._store, index, is_in_order) and not log.unreadable[index]:
            self._store.commit()
            del log.unreadable[index]
            if not is_in_order:
                log.doomed.append(index)
                log.retire()

    def _shrink(self) -> None:
        """Fit the store into its size and delete the surplus files, or raise and lose nothing."""
        store, log, medium = self._store, self._log, self._log.medium
        if len(log.order) + store.reserve() > medium.count:
            store.compact()
            least = len(log.order) + store.reserve()
            if least > medium.count:
                raise StoreError(
                    "what the store holds needs a size of %d bytes; "
                    "raise store.size, or drain it first" % (least * log.segment_bytes)
                )
        log.free[:] = array("H", (index for index in log.free if index < medium.count))
        log.close_head()
        log.reserve(0)  # Its header tells the next start that the surplus files are not missing.
        for place, index in enumerate(log.order):
            if index >= medium.count:
                store.progress()
                move(log, store.retained, place, log.segment_bytes)
                log.sync()
                discard(log.free, index)
        medium.provide(medium.count)

    def _provide(self) -> None:
        log, medium = self._log, self._log.medium
        extent = medium.extent
        try:
            medium.provide(max(extent, medium.count if medium.wears else _FILES_AT_FIRST))
        except OSError as error:
            if medium.extent - len(medium.absent) < _FILES_AT_FIRST:
                if error.errno == _NO_SPACE:
                    raise StoreError("the disk is too full for a store; free some space") from None
                raise
            self._monitor.event("store/failed", "cannot add to the store: %s" % error, True)
            if medium.wears:
                medium.count = min(medium.count, medium.extent)
        log.add_free(extent, medium.extent)
        for index in medium.absent:
            discard(log.free, index)

    def _try(self, replay: Callable[[int], int], place: int) -> int:
        """Replay from a place as far as it can be read. Return how many places that was."""
        self._store.progress()
        try:
            return replay(place)
        except OSError:
            if self._log.order[place] not in self._log.unreadable:
                raise
        return 1

    def _replay_catalog(self) -> None:
        log, place, replay = self._log, 0, self._replay_segment
        # The store goes on from the first segment that has no summary, or has not been checked.
        is_all_checked = len(log.order) <= _CHECKED_AT_START or not log.medium.wears
        self._store.summary_base = log.bases[-1] if log.order and is_all_checked else 0
        while place < len(log.order):
            place += self._try(replay, place)
        is_end_unknown = bool(log.order) and log.order[-1] in log.unreadable
        while log.order and log.order[-1] in self._checkpointing:
            # A start that loaded less may have kept this segment, which would now be missed.
            if log.order[-1] in log.unreadable or is_followed(log, log.order[-2:][0]):
                break
            log.doomed.insert(0, log.order[-1])  # The newest counts the rest, so it goes first.
            log.forget(len(log.order) - 1, len(log.order))
            is_end_unknown = True
            if log.order:
                count_vanished(log)
        if is_end_unknown:  # The offset is another segment's, and the next head would record it.
            self._is_head_short, log.offset = True, HEADER_BYTES

    def _replay_segment(self, place: int) -> int:
        """Replay one segment's catalog records. Return 1, or 0 if it has left the order."""
        log, index, base = self._log, self._log.order[place], self._log.bases[place]
        is_head, before = place + 1 == len(log.order), log.seq
        log.seq = max(before, base)
        summary = self._summary
        may_wait = log.medium.wears and place + _CHECKED_AT_START < len(log.order)
        has_summary = summary.read(place)
        is_stored = has_summary and ((may_wait and not summary.catalog) or summary.is_true(place))
        if is_stored:
            self._is_head_short = is_head
        else:
            self._counter.unsummarised.add(index)
            self._store.summary_base = min(self._store.summary_base, base)
            summary = Summary(log)
            summary.survey(place)
            summary.make_room()
            is_changed = has_summary or is_blanked(log, place, summary.end)
            if is_changed:  # Blank bytes would pass for the end of the records.
                self._untrue.append(index)
                self._bad_tails.append((index, summary.end))
                self._monitor.event("store/damaged", _OVERWRITTEN % (index, summary.end), True)
            is_whole = not is_changed and self._check_tail(index, summary.end, is_head)
            self._is_head_short = is_head and not is_whole
        if before > summary.last and not is_head:
            self._displaced.append(index)
            self._lost_segments += 1  # This has a new head count the segments afresh.
            log.forget(place, place + 1)
            return 0
        if not is_stored and place + 2 >= len(log.order):  # These two seldom have a summary.
            self._counter.remember(place, summary)
        elif (
            is_stored and not (summary.catalog or summary.values) and log.owns(place, summary.last)
        ):
            self._counter.add_to_run(place, summary)
        log.seq, log.offset = max(log.seq, summary.last), summary.end
        log.widen(summary.longest)
        for offset in summary.catalog:
            record = log.read(index, offset)
            if record and self._apply(record, base):
                self._checkpointing.discard(index)
        states, released = summary.states, self._catalog.released
        for at in range(0, len(states), 2):
            if states[at] not in released:
                self._states[states[at]] = index * log.segment_bytes + states[at + 1]
            elif record := log.read(index, states[at + 1]):
                released[states[at]] = _released_in(record)
        return 1

    def _load_states(self) -> None:
        log = self._log
        for backlog in self._catalog.backlogs.values():
            location = self._states.get(backlog.id)
            if location and (record := log.read(*divmod(location, log.segment_bytes))):
                length = len(record)
                _read_state(backlog, record)
                log.widen(length + len(backlog.name + backlog.settings) + _DEFINE_BYTES)
            backlog.newest = min(backlog.flight) - 1 if backlog.flight else backlog.position
            backlog.cursor.jump(backlog.newest)
            log.seq = max(log.seq, backlog.position, backlog.shed_to)
            self._catalog.size += self._catalog.size_of(backlog)

    def _check_tail(self, index: int, end: int, is_head: bool) -> bool:
        """Tell whether only erased bytes follow a segment's whole records. Report any others."""
        log = self._log
        room = log.segment_bytes - end
        start = bytes(log.peek(index, end, min(room, len(_SEALED))))
        # The head is about to be appended to, so all of its tail has to be erased.
        if log.is_erased(index, end, max(len(start), (room - MARK_BYTES) * is_head)):
            return True
        if start != _SEALED and room >= FRAME_BYTES:
            self._bad_tails.append((index, end))
            # One flipped bit in a length leaves the next record one bit away from where it says.
            size = start[0] | start[1] << 8
            sizes = [size] + [size ^ 1 << bit for bit in range(16)]
            has_more = any(size and log.read(index, end + size, False) for size in sizes)
            if has_more or not (is_head or may_be_torn(log, index)):
                self._monitor.event("store/damaged", DAMAGED % (index, end), True)
            else:
                text = "dropped an incomplete record in segment %d, at %d, as a power cut leaves"
                self._monitor.event("store/torn", text % (index, end), True)
        return False

    def _apply(self, record: memoryview, base: int) -> bool:
        """Replay one catalog record. Return whether it told us anything new."""
        catalog, trie, kind = self._catalog, self._catalog.trie, record[2]
        if kind == CHECKPOINT:
            catalog.checkpoint_base = number_at(record, 3)
            return True
        backlog_id = record[3] | record[4] << 8
        backlog = catalog.backlogs.get(backlog_id)
        if kind == DEFINE:
            return self._define(backlog_id, record, base)
        if not backlog:
            if kind == DELETE:
                catalog.released.pop(backlog_id, 0)
                return catalog.unloaded.pop(backlog_id, 0) > 0
            return backlog_id in catalog.unloaded and self._leave(record)
        if kind == DELETE:
            self._delete(backlog)
        else:
            compiled, subscription = bytes(record[10:-4]), unpack_from("<BI", record, 5)
            if kind == UNSUBSCRIBE:
                trie.remove(compiled, backlog_id)
            elif trie.get(compiled, backlog_id) == subscription:
                return False
            elif trie.get(compiled, backlog_id) or self._has_room_for(backlog, compiled):
                trie.add(compiled, backlog_id, *subscription)
            else:
                catalog.unloaded[backlog_id] = 0
                return self._leave(record)
            catalog.single[backlog] = base
        return True

    def _has_room_for(self, backlog: Backlog, compiled: bytes) -> bool:
        most = self._filter_bytes
        most += 0 if backlog.kind == b"S" else 2048  # Links and queues come first.
        spare = min(32, most // 512)  # New clients need room, and the trie may never grow.
        return self._filter_bytes == _ANY or self._catalog.trie.make_room(compiled, spare, most)

    def _leave(self, record: memoryview) -> bool:
        """Leave a record on flash. The reserve must still allow for a start that loads it."""
        self._catalog.size += len(record) // _COPIES
        return True

    def _define(self, backlog_id: int, record: memoryview, base: int) -> bool:
        catalog = self._catalog
        skipped, marks = unpack_from("<HH", record, 11)
        at = 21 + 6 * (skipped + marks)
        end = at + 3 + unpack_from("<H", record, at + 1)[0]
        kind, name = bytes(record[at : at + 1]), bytes(record[at + 3 : end])
        settings = bytes(record[end:-4])
        backlog = catalog.backlogs.get(backlog_id)
        if backlog and (backlog.kind, backlog.name) != (
            kind,
            name,
        ):  # The old one's deletion was lost.
            self._delete(backlog)
            backlog = None
        is_clients = kind in _OF_CLIENTS or kind + name[:1] in _OF_CLIENTS
        is_crowded = is_clients and len(catalog.backlogs) >= self._backlogs_max
        if not backlog and (is_crowded or backlog_id in catalog.unloaded):
            catalog.unloaded[backlog_id] = key_of(kind, name)
            catalog.released[backlog_id] = _released_in(record)
            return self._leave(record)
        news = not backlog or backlog.settings != settings
        if not backlog:
            if kind + name in self._named:  # The old one's deletion was lost.
                self._delete(self._named[kind + name])
            backlog = self._named[kind + name] = catalog.create(backlog_id)
        backlog.kind, backlog.name, backlog.settings = kind, name, settings
        _read_state(backlog, record)
        self._states.pop(backlog_id, 0)
        if news:
            catalog.single[backlog] = base
        elif catalog.single.get(backlog, base) != base:
            del catalog.single[backlog]
        return news

    def _delete(self, backlog: Backlog) -> None:
        del self._named[backlog.kind + backlog.name]
        self._catalog.trie.remove_all(backlog.id)
        self._catalog.forget(backlog)


def _released_in(record: memoryview) -> int:
    """Return the number up to which a state says that its backlog holds nothing."""
    return min([seq - 1 for seq in _read_skipped(record)[0]] + [number_at(record, 5)])


def _read_skipped(record: memoryview) -> tuple[list[int], dict[int, int]]:
    """Return a state's messages in flight, and its gaps."""
    count = unpack_from("<H", record, 11)[0] if len(record) > 15 else 0
    numbers, gaps = [number_at(record, 21 + 6 * n) for n in range(count)], {}
    while len(numbers) > 1 and numbers[-2] >> GAP_SHIFT:
        after = numbers.pop()
        gaps[numbers.pop() & 0xFFFF] = after
    return numbers, gaps


def _read_state(backlog: Backlog, record: memoryview) -> None:
    flight, gaps = _read_skipped(record)
    backlog.position, backlog.flight = number_at(record, 5), dict.fromkeys(flight, 0)
    backlog.shed_to, backlog.marks = 0, ()
    if gaps or backlog.gaps:
        backlog.gaps = gaps
    if len(record) > 15:
        skipped, marks = unpack_from("<HH", record, 11)
        backlog.shed_to = number_at(record, 15)
        backlog.marks = [number_at(record, 21 + 6 * (skipped + n)) for n in range(marks)]
