"""The log's room: committing, the reserve, the headroom, and when to compact.

Messages and subscriptions leave a reserve of segments free, so a full store can
still take acknowledgements and deletions, and can still be compacted.

The reserve is counted in copies of the catalog. A pass of compaction needs two for its
checkpoint and one segment to copy into, and a commit's states need at most one
copy: that is the floor, and the store compacts at once when it is below it.
Two more copies are for the checkpoint that stays behind, so a finished pass
always reaches the floor, however often the power fails on the way.

Above the reserve lies the headroom, which long backlogs leave alone. Half of it is
for retained values and the short backlogs of absent consumers, a quarter for sessions,
and the rest for consumers that keep up.

Compaction takes a step a turn. A long backlog that outruns it in a nearly full store
misses messages, so that the rest of the site does not wait.
"""

from midge.compat import TYPE_CHECKING, Callable, const
from midge.errors import StoreError, StoreFull
from midge.limits import Limits
from midge.message import Message
from midge.monitor import Monitor
from midge.store.backlog import DROP_OLDEST, Backlog
from midge.store.catalog import Catalog
from midge.store.compaction import Compactor
from midge.store.log import Log
from midge.store.moving import move
from midge.store.records import MESSAGE_BYTES, RECEIPT, length_of
from midge.store.repeats import FULL_BYTES_MAX, REPEAT_BYTES
from midge.store.retained import RetainedIndex
from midge.store.rows import place_in
from midge.store.summary import Summary
from midge.topics.trie import Trie
from midge.trap import Trap

if TYPE_CHECKING:
    from midge.store.medium import Medium

RECORD_OVERHEAD = const(256)  # The most that a header, destinations and a receipt add to a packet.
_AHEAD = const(2)  # A busy turn writes about so many segments.
FROM_RESERVE = const(-1)  # In place of the headroom to leave: the write may even use the reserve.
_FAILURES = OSError, RuntimeError  # A RuntimeError means that the stack is full.
_RESERVE_MIN = const(6)
_SUMMARY_CHECKS = const(8)  # One commit checks so many summaries, or writes one.
_UNREADABLE = "segment %d cannot be read (%s); it is left as it is, and each start tries it again"


def _headroom(segments: int) -> int:
    return max(min(segments // 8, 9), segments // 24)


def _spool_share(size: int) -> int:
    """Headers and summaries take some of the rest, and compaction works in what is left."""
    return size // 16 * 15


def readings_that_fit(
    segments: int, payload_bytes: int, topic_bytes: int = 24, topics: int = 4
) -> int:
    """Estimate how many readings a spool keeps in a store of so many 4 KiB segments."""
    size = MESSAGE_BYTES + topic_bytes + payload_bytes
    if size <= FULL_BYTES_MAX:
        short = REPEAT_BYTES + payload_bytes
        count = max(topics, (4000 - topics * (size - short)) // short)
        size = short + (topics * (size - short) + count - 1) // count
    return _spool_share(max(0, segments - _RESERVE_MIN - _headroom(segments)) * 4096) // size


def _cost_of_dropping(backlog: Backlog) -> int:
    """Order the backlogs by what it costs their owners if they give way."""
    return (backlog.when_full == DROP_OLDEST) - 2 * backlog.expendable


class Room:
    """The half of a Store that knows nothing of how records are made."""

    era = 1  # This rises when changes are given up. No answer from an earlier era may leave.
    _is_disk_full = False  # The last file that was wanted could not be made.

    def __init__(self, medium: "Medium", trie: Trie, limits: Limits, monitor: Monitor) -> None:
        self.log = log = Log(medium, limits.buffer_bytes + RECORD_OVERHEAD)
        self.catalog = Catalog(log, trie)
        self.size = medium.count * medium.segment_bytes
        self.retained = RetainedIndex(log, min(limits.retained, self.size // 64))
        self.compactor = Compactor(self.catalog, self.retained)
        self.is_short = False  # Long backlogs are missing messages for want of room.
        self.is_busy = False  # tidy() has work, however little garbage there is.
        self._tidy_at = log.segment_bytes  # With less garbage, tidy() would find no work.
        self._wanted = 0  # A message has come close to needing so many segments of headroom.
        self._is_wanted_guaranteed = False
        self._has_summarised = False  # That was this turn's share of work.
        self._may_step = True  # Compaction has taken no step since a caller last committed.
        self.summary_base = 0  # Segments from this base on may lack a summary, or be unchecked.
        self.headroom = _headroom(medium.count)  # In segments.
        # This is told of each message that has given way, and whether it was Guaranteed.
        self.on_shed: Callable[[Backlog, bool], object] = lambda backlog, is_guaranteed: None
        self.progress: Callable[[], object] = int  # Long work calls this, to feed a watchdog.
        self._monitor = monitor
        self._trap = Trap(_FAILURES)
        self._failures = 0  # The writes that have failed in a row.
        self._catalog_bytes_per_segment = log.segment_bytes * 7 // 8
        log.on_unreadable = self._note_unreadable

    def has_room_for(self, message: Message, spared: int = 0) -> bool:
        """Make room for a message if that can be done, leaving so many segments of headroom."""
        size = RECORD_OVERHEAD + len(message.topic) + (0 if message.first_chunk else message.size)
        if self._spare() > spared + _AHEAD + size // self.log.segment_bytes:
            self.is_short &= spared != self.headroom
            return True
        has_room = self._find_room(size, message.qos > 0, spared)
        if has_room:
            self._wanted, self.is_busy = max(self._wanted, spared + _AHEAD), True
            self._is_wanted_guaranteed |= message.qos > 0
            self._give_way_early(message.size + REPEAT_BYTES, message.qos > 0, spared)
        if spared == self.headroom:
            self.is_short = not has_room
        return has_room

    def shed(self, backlog: Backlog) -> bool:
        """Drop a backlog's oldest message that may be dropped. Return False if there is none."""
        guaranteed = backlog.size - backlog.direct_size
        if not backlog.shed():
            return False
        is_ring = backlog.when_full == DROP_OLDEST
        self._monitor.count("dropped/oldest" if is_ring else "dropped/gave_way")
        self.on_shed(backlog, backlog.size - backlog.direct_size < guaranteed)
        return True

    def drop_copy(self) -> bool:
        raise NotImplementedError

    def commit(self, may_summarise: bool = True) -> None:
        """Make every change so far durable, or raise StoreError and keep them for next time."""
        with self._trap:
            if self._failures:
                self._retry()
            if self.catalog.changed:
                self.catalog.write_states()
            if self.catalog.has_copies_due() and self._spare() > 0:
                self.catalog.write_second_copies()
            self.log.sync()
            self._regain_floor()
        if self._trap.error is not None:
            raise self._failure(self._trap.error)
        self.log.urgent, self._failures, self._may_step = False, 0, True
        if may_summarise and self._is_summary_due():
            self._summarise()

    def needs_tidying(self) -> bool:
        """Tell cheaply whether tidy() may have work."""
        return self.is_busy or self.log.garbage >= self._tidy_at

    def used_bytes(self) -> int:
        """Estimate the bytes that are live. A message in several backlogs counts once."""
        log, catalog = self.log, self.catalog
        sizes = [backlog.size for backlog in catalog.backlogs.values()] + [self.retained.size]
        rough = (len(log.order) - 1) * log.segment_bytes + log.offset - log.garbage - catalog.size
        return catalog.size + min(sum(sizes), max(rough, max(sizes)))

    def usable_bytes(self) -> int:
        """Return the store's size, or as much of it as the disk has room for."""
        medium = self.log.medium
        more = 0 if self._is_disk_full and self.is_short else medium.free_bytes()
        return (
            min(medium.count, medium.extent + more // medium.segment_bytes) * medium.segment_bytes
        )

    def backlog_bytes_max(self) -> int:
        """Return how much of the store long backlogs may fill between them."""
        return self.size - self.reserve() * self.log.segment_bytes - self.headroom_bytes()

    def spool_bytes(self) -> int:
        """Return the quota of a backlog that may have most of the store."""
        return _spool_share(self.backlog_bytes_max())

    def headroom_bytes(self) -> int:
        return self.headroom * self.log.segment_bytes

    def mean_erases(self) -> int | None:
        """Return how often a segment has been erased, or None if the medium does not wear."""
        medium = self.log.medium
        return self.log.erases // medium.count if medium.wears else None

    def tidy(self) -> bool:
        """Take a step of compaction if it is due. Return whether there is more to do.

        It keeps ahead of the messages, because from inside routing a Pico has no stack for it.
        """
        wanted, guaranteed = self._wanted, self._is_wanted_guaranteed
        has_worked = self._has_summarised
        self._wanted, self._is_wanted_guaranteed, self._has_summarised = 0, False, False
        if not (self.compactor.is_running or self._is_pass_due()):
            self.is_busy = self._is_summary_due()
            if self.is_busy and not has_worked:
                self.commit()
            # While there is room to spare, look again only after a new head or some more garbage.
            has_time, step = self._spare() > self.headroom + _AHEAD, self.log.segment_bytes
            self._tidy_at = max(step, has_time * (self.log.garbage + step // 4))
            return self.is_busy
        if not has_worked:
            self._step()
        while wanted and self.compactor.is_running and self._spare() < self._least(wanted) - 1:
            if wanted == self.headroom + _AHEAD and self._may_go_without(guaranteed):
                break
            self._step()
        return True

    def _is_pass_due(self) -> bool:
        log = self.log
        # Raw flash lasts longest when compacted late; files should not fill a disk with garbage.
        half = log.garbage > log.segment_bytes * max(8, len(log.order) // 2)
        ripe = half or log.garbage >= max(self.size // 16, log.segment_bytes)
        margin = max(log.medium.count // 16 * ripe, _AHEAD)
        spare = self._spare()
        # Once long backlogs have stopped, only the room for retained values is at stake.
        spare -= self.headroom if ripe or not self.is_short else self.headroom // 2
        late = log.garbage >= self._worthwhile() and spare <= margin
        return late or (half and not log.medium.wears)

    def _least(self, spared: int) -> int:
        """Return the headroom to leave just now. A pass borrows some, and gives it back."""
        if not self.compactor.is_running or self.is_short:
            return spared
        guaranteed = 0
        for backlog in self.catalog.backlogs.values() if spared == self.headroom else ():
            guaranteed += backlog.size - backlog.direct_size
        # What one backlog releases counts as garbage even if another holds it. So a pass in a
        # nearly full store may win nothing, and long backlogs would keep what they had borrowed.
        if guaranteed > self.backlog_bytes_max() // 8 * 7:
            return spared
        checkpoint = 2 + 2 * (self.catalog.size // self._catalog_bytes_per_segment)
        return max(0, spared - spared // 4 - checkpoint)

    def compact(self) -> None:
        """Give back all the room that can be had, however long it takes."""
        for _ in range(2):  # The first may only finish an earlier pass.
            self.compactor.may_be_quick = False
            self._step()
            while self.compactor.is_running:
                self._step()

    def reserve(self, growth: int = 0) -> int:
        """Return how many segments messages must leave free, were the catalog to grow so much."""
        return _RESERVE_MIN + 5 * ((self.catalog.size + growth) // self._catalog_bytes_per_segment)

    def would_lose_headroom(self, growth: int) -> bool:
        """Tell whether the reserve for a larger catalog would take the last of the headroom."""
        return self.reserve(growth) > self.reserve() and self._spare(growth) < self.headroom // 2

    def _spare(self, growth: int = 0) -> int:
        """Return how many segments are free beyond the reserve, adding files as needed."""
        medium = self.log.medium
        spare = len(self.log.free) - self.reserve(growth)
        if medium.extent >= medium.count:
            return spare
        least = 1 + self._is_disk_full * (
            self.headroom + _AHEAD
        )  # Such a store keeps its headroom.
        more = medium.count - medium.extent if spare >= least else self._add_files(least - spare)
        return spare + more

    def _add_files(self, wanted: int) -> int:
        """Make so many, and return how many segments that and any later ones can bring."""
        log, medium = self.log, self.log.medium
        extent = medium.extent
        try:
            medium.provide(min(extent + wanted, medium.count))
            last = medium.count
        except OSError:  # The disk is full, so this is all the store there is.
            last = medium.extent
        self.is_short |= last < medium.count and not self._is_disk_full
        self._is_disk_full, self.headroom = last < medium.count, _headroom(last)
        log.add_free(extent, medium.extent)
        return last - extent

    def _retry(self) -> None:
        log, failures = self.log, self._failures
        # The head's block may be bad. Moving costs an erase, so it is tried ever more rarely.
        if log.unsynced and failures > 1 and not failures & (failures - 1):
            if log.order[-1] in log.unreadable:
                self._abandon_head()
            else:
                move(log, self.retained, len(log.order) - 1, log.offset - log.unsynced)
        log.sync()
        self._regain_floor()  # Compaction may be what failed, and the states need its room.

    def _abandon_head(self) -> None:
        """Give up what a head that cannot even be copied has refused, to be sent again."""
        log, catalog, at = self.log, self.catalog, 0
        while at < log.unsynced:
            record = log.pending[at:]
            backlog = catalog.backlogs.get(record[3] | record[4] << 8)
            if backlog and record[2] == RECEIPT:
                backlog.marks = ()  # They would have the message taken for one that is here.
            at += length_of(record)
        self.era += 1
        for backlog in catalog.backlogs.values():
            if backlog.kind:
                catalog.single[backlog] = 0
        log.offset, log.unsynced = log.offset - log.unsynced, 0

    def _note_unreadable(self, index: int, error: OSError) -> None:
        self._monitor.event("store/unreadable", _UNREADABLE % (index, error), True)
        if self.log.monitor:  # Recovery does this itself, once it knows the backlogs.
            self.catalog.note_gap(index)

    def _is_summary_due(self) -> bool:
        """A segment waits for half of the next, by when most retained values in it are old."""
        log = self.log
        back = 2 if 2 * log.offset > log.segment_bytes else 3
        return len(log.bases) >= back and log.bases[-back] >= self.summary_base

    def _summarise(self) -> None:
        log = self.log
        try:
            summary = Summary(log)
            for _ in range(_SUMMARY_CHECKS):
                place = place_in(log.bases, self.summary_base - 1)
                base = log.bases[place]
                self.summary_base = base + 1
                # A pass of compaction summarises the segments that it covers.
                is_covered = self.compactor.is_running and base < self.catalog.checkpoint_base
                if not summary.read(place):
                    if not is_covered and summary.is_missing(place):
                        summary.write(place, self.retained)
                        break
                elif not summary.is_true(place):
                    summary.survey(place)
                    log.report(log.order[place], summary.end)
                    summary.cancel(log.order[place])
                    break
                if not self._is_summary_due():
                    break
        except (OSError, RuntimeError, MemoryError):
            pass  # The segment does without.
        self.is_busy = self._has_summarised = True

    def _regain_floor(self) -> None:
        log, compactor = self.log, self.compactor
        floor = 4 + 3 * (self.catalog.size // self._catalog_bytes_per_segment)
        if len(log.free) < floor:
            self._spare()
            log.retire()
            compactor.may_be_quick = False
            while len(log.free) < floor and (
                compactor.is_running or log.garbage >= log.segment_bytes // 4
            ):
                self.progress()
                self.is_busy = True
                compactor.step()

    def _make_room(self, size: int, guaranteed: bool, spared: int, growth: int = 0) -> None:
        log = self.log
        if size > log.record_bytes:
            raise StoreFull(
                "a record of %d bytes is over the limit of %d" % (size, log.record_bytes)
            )
        self._tidy_at = log.segment_bytes
        if self._failures or (spared == FROM_RESERVE and not log.fits(size)):
            self.commit(False)
        if spared != FROM_RESERVE and not self._find_room(size, guaranteed, spared, growth):
            cure = "free some disk space" if self._is_disk_full else "raise store.size"
            raise StoreFull("the store is full; drain a backlog or " + cure)
        try:
            log.reserve(size)
        except _FAILURES as error:
            raise self._failure(error)

    def _find_room(self, size: int, guaranteed: bool, spared: int, growth: int = 0) -> bool:
        log = self.log
        is_for_long_backlog = spared == self.headroom
        spared += size // log.segment_bytes
        # A head that was opened from the reserve takes no messages, or the reserve would erode.
        while (lack := self._least(spared) + (not log.fits(size)) - self._spare(growth)) > 0:
            wanted = max(self._worthwhile(), (lack - 1) * log.segment_bytes if spared else 0)
            if self.compactor.is_running or log.garbage >= wanted:
                has_had_turn = self.compactor.is_running and not self._may_step
                if is_for_long_backlog and has_had_turn and self._may_go_without(guaranteed):
                    return False
                self._prepare_step()
                try:  # This is _step(), for which routing has no stack to spare.
                    self.compactor.step()
                except Exception as error:
                    raise self._fail(error)
            elif not self._give_way(wanted, guaranteed):
                return False
        return True

    def _worthwhile(self) -> int:
        """Return the least garbage that repays a pass, which reads the whole log."""
        return len(self.log.order) * self.log.segment_bytes // 64

    def _may_go_without(self, guaranteed: bool) -> bool:
        """Tell whether a message for a long backlog is missed, rather than wait for compaction."""
        for backlog in self.catalog.backlogs.values() if guaranteed else ():
            is_ring = backlog.when_full == DROP_OLDEST and backlog.count > backlog.count_max
            if is_ring or backlog.direct_size > self.log.segment_bytes:
                return False  # These give way first.
        return self.used_bytes() > self.backlog_bytes_max() // 4 * 3

    def _give_way_early(self, size: int, guaranteed: bool, spared: int) -> None:
        """Drop a little for each message, so that a pass is worthwhile by the time it is needed."""
        log = self.log
        is_due = log.garbage < self._worthwhile()
        if self.compactor.is_running:  # It drops what dies behind it, and so keeps up with a flood.
            is_due = guaranteed and self._spare() < spared and log.garbage < self.headroom_bytes()
        if is_due:
            self._give_way(log.garbage + size * (2 + len(log.order) // 128), guaranteed)

    def _give_way(self, wanted: int, guaranteed: bool) -> bool:
        """Drop messages that were kept only as far as there is room, until so much is garbage."""
        log, before = self.log, self.log.garbage
        backlogs = self.catalog.backlogs.values()
        if not guaranteed:  # A spool that fills the store turns over, as it would at its quota.
            for backlog in backlogs:
                if backlog.direct_size > self.size // 2:
                    while log.garbage < wanted and self.shed(backlog):
                        pass
                    break
            return log.garbage > before
        for backlog in sorted(backlogs, key=_cost_of_dropping):
            if backlog.when_full == DROP_OLDEST and not backlog.expendable:
                self._drop_copies(wanted)
            keep = backlog.count_max  # A last-value queue asks for so little that it keeps it.
            while log.garbage < wanted and backlog.count > keep and self.shed(backlog):
                pass
        self._drop_copies(wanted)
        return log.garbage > before

    def _drop_copies(self, wanted: int) -> None:
        while self.log.garbage < wanted and self.drop_copy():
            pass

    def _step(self) -> None:
        self._prepare_step()
        try:
            self.compactor.step()
        except Exception as error:
            raise self._fail(error)

    def _prepare_step(self) -> None:
        self.commit(False)  # What compaction takes for dead must be dead after a cut too.
        self.progress()
        self.is_busy, self._may_step = True, False

    def _fail(self, error: Exception) -> Exception:
        """Return what to raise for a step of compaction that has failed."""
        self.log.garbage += self.log.segment_bytes  # This has tidy() take over, from the loop.
        return self._failure(error) if isinstance(error, _FAILURES) else error

    def _failure(self, error: Exception) -> StoreError:
        text = "cannot write to the store: %s" % error
        if not self._failures:
            self._monitor.event("store/failed", text, True)
        self._failures += 1
        self.log.has_failed |= isinstance(error, OSError)
        return StoreError(text)
