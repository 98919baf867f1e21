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
from midge.store.retained import RetainedIndex
from midge.topics.trie import Trie

if TYPE_CHECKING:
    from midge.store.medium import Medium

RECORD_OVERHEAD = const(256)  # The most that a header, destinations and a receipt add to a packet.
_AHEAD = const(2)  # A busy turn writes about so many segments.
FROM_RESERVE = const(-1)  # In place of the headroom to leave: the write may even use the reserve.
_FAILURES = OSError, RuntimeError  # A RuntimeError means that the stack is full.


def _cost_of_dropping(backlog: Backlog) -> int:
    """Order the backlogs by what it costs their owners if they give way."""
    return (backlog.when_full == DROP_OLDEST) - 2 * backlog.expendable


class Room:
    """The half of a Store that knows nothing of how records are made."""

    def __init__(self, medium: "Medium", trie: Trie, limits: Limits, monitor: Monitor) -> None:
        self.log = log = Log(medium, limits.buffer_bytes + RECORD_OVERHEAD)
        self.catalog = Catalog(log, trie)
        self.size = medium.count * medium.segment_bytes
        self.retained = RetainedIndex(log, min(limits.retained, self.size // 64))
        self.compactor = Compactor(self.catalog, self.retained)
        self.is_short = False  # Long backlogs are missing messages for want of room.
        self.is_busy = False  # tidy() has work, however little garbage there is.
        self._wanted = 0  # A message has come close to needing so many segments of headroom.
        self._is_wanted_guaranteed = False
        self.headroom = medium.count // 8  # In segments.
        # This is told of each message that has given way, and whether it was Guaranteed.
        self.on_shed: Callable[[Backlog, bool], object] = lambda backlog, was_guaranteed: None
        self.progress: Callable[[], object] = int  # Long work calls this, to feed a watchdog.
        self._monitor = monitor
        self._failures = 0  # The writes that have failed in a row.
        self._catalog_bytes_per_segment = log.segment_bytes * 7 // 8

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

    def commit(self) -> None:
        """Make every change so far durable, or raise StoreError and keep them for next time."""
        log, catalog = self.log, self.catalog
        try:
            if self._failures:
                self._retry()
            if catalog.changed:
                catalog.write_states()
            if catalog.single and self._spare() > 0:
                catalog.write_second_copies()
            log.sync()
            self._regain_floor()
        except _FAILURES as error:
            raise self._failure(error)
        log.urgent, self._failures = False, 0

    def needs_tidying(self) -> bool:
        """Tell cheaply whether tidy() may have work."""
        return self.is_busy or self.log.garbage >= self.log.segment_bytes

    def used_bytes(self) -> int:
        """Estimate the bytes that are live. A message in several backlogs counts once."""
        log, catalog = self.log, self.catalog
        sizes = [backlog.size for backlog in catalog.backlogs.values()] + [self.retained.size]
        rough = (len(log.order) - 1) * log.segment_bytes + log.offset - log.garbage - catalog.size
        return catalog.size + min(sum(sizes), max(rough, max(sizes)))

    def backlog_bytes_max(self) -> int:
        """Return how much of the store long backlogs may fill between them."""
        return self.size - self.reserve() * self.log.segment_bytes - self.headroom_bytes()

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
        wanted, is_guaranteed = self._wanted, self._is_wanted_guaranteed
        self._wanted, self._is_wanted_guaranteed = 0, False
        if not self.compactor.is_running:
            if is_guaranteed and self.log.garbage < self._worthwhile():
                self._give_way(self._worthwhile())
            if not self._is_pass_due():
                self.is_busy = False
                return False
        self.is_busy = True
        self._step()
        while wanted and self.compactor.is_running and self._spare() < self._least(wanted) - 1:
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
        """Return the headroom to leave just now. A pass gives back what its checkpoint took."""
        if not self.compactor.is_running or self.is_short:
            return spared
        return max(0, spared - 2 - 2 * (self.catalog.size // self._catalog_bytes_per_segment))

    def compact(self) -> None:
        """Give back all the room that can be had, however long it takes."""
        for _ in range(2):  # The first may only finish an earlier pass.
            self._step()
            while self.compactor.is_running:
                self._step()

    def reserve(self, growth: int = 0) -> int:
        """Return how many segments messages must leave free, were the catalog to grow so much."""
        return 6 + 5 * ((self.catalog.size + growth) // self._catalog_bytes_per_segment)

    def would_lose_headroom(self, growth: int) -> bool:
        """Tell whether the reserve for a larger catalog would take the last of the headroom."""
        return self.reserve(growth) > self.reserve() and self._spare(growth) < self.headroom // 2

    def _spare(self, growth: int = 0) -> int:
        """Return how many segments are free beyond the reserve, adding files as needed."""
        medium = self.log.medium
        spare = len(self.log.free) - self.reserve(growth)
        if medium.extent >= medium.count:
            return spare
        return spare + (medium.count - medium.extent if spare > 0 else self._add_files(1 - spare))

    def _add_files(self, wanted: int) -> int:
        """Make so many, and return how many segments that and any later ones can bring."""
        log, medium = self.log, self.log.medium
        extent = medium.extent
        try:
            medium.provide(min(extent + wanted, medium.count))
            last = medium.count
        except OSError:  # The disk is full, so this is all the store there is.
            last = medium.extent
        log.add_free(extent, medium.extent)
        return last - extent

    def _retry(self) -> None:
        log, failures = self.log, self._failures
        # The head's block may be bad. Moving costs an erase, so it is tried ever more rarely.
        if log.unsynced and failures > 1 and not failures & (failures - 1):
            move(log, self.retained, len(log.order) - 1, log.offset - log.unsynced)
        log.sync()
        self._regain_floor()  # Compaction may be what failed, and the states need its room.

    def _regain_floor(self) -> None:
        log, compactor = self.log, self.compactor
        floor = 4 + 3 * (self.catalog.size // self._catalog_bytes_per_segment)
        if len(log.free) < floor:
            self._spare()
            log.retire()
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
        if self._failures or (spared == FROM_RESERVE and not log.fits(size)):
            self.commit()
        if spared != FROM_RESERVE and not self._find_room(size, guaranteed, spared, growth):
            raise StoreFull("the store is full; drain a backlog or raise store.size")
        try:
            log.reserve(size)
        except _FAILURES as error:
            raise self._failure(error)

    def _find_room(self, size: int, guaranteed: bool, spared: int, growth: int = 0) -> bool:
        log = self.log
        # While backlogs go without anyway, a pass is left to the loop and pauses nobody.
        may_pause = not (self.is_short and spared == self.headroom)
        spared += size // log.segment_bytes
        # A head that was opened from the reserve takes no messages, or the reserve would erode.
        while (lack := self._least(spared) + (not log.fits(size)) - self._spare(growth)) > 0:
            wanted = max(self._worthwhile(), (lack - 1) * log.segment_bytes if spared else 0)
            if self.compactor.is_running and not may_pause:
                return False
            if self.compactor.is_running or log.garbage >= wanted:
                may_pause = True
                self._step()
            elif not (guaranteed and self._give_way(wanted)):
                return False
        return True

    def _worthwhile(self) -> int:
        """Return the least garbage that repays a pass, which reads the whole log."""
        return len(self.log.order) * self.log.segment_bytes // 64

    def _give_way(self, wanted: int) -> bool:
        """Drop messages that were kept only as far as there is room, until so much is garbage."""
        log, before = self.log, self.log.garbage
        backlogs = self.catalog.backlogs.values()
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
        self.commit()  # What compaction takes for dead must be dead after a cut too.
        self.progress()
        self.is_busy = True
        try:
            self.compactor.step()
        except Exception as error:
            self.log.garbage += self.log.segment_bytes  # This has tidy() take over, from the loop.
            raise self._failure(error) if isinstance(error, _FAILURES) else error

    def _failure(self, error: Exception) -> StoreError:
        text = "cannot write to the store: %s" % error
        if not self._failures:
            self._monitor.event("store/failed", text, True)
        self._failures += 1
        self.log.has_failed |= isinstance(error, OSError)
        return StoreError(text)
