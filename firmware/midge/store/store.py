"""The store: everything that outlives a power cut, behind one commit().

Each change first makes room, which is all that can fail, and only then
touches the log and RAM together. Messages and subscriptions leave a reserve of
segments free, so a full store can still take acknowledgements and deletions,
and can still be compacted.

The reserve is counted in copies of the catalog. A sweep needs two for its
checkpoint and one segment to copy into, and a commit's states need at most one
copy: that is the floor, and the store compacts at once when it is below it.
Two more copies are for the checkpoint that stays behind, so a finished sweep
always reaches the floor, however often the power fails on the way.

Above the reserve lies the headroom, which long backlogs leave alone. Half of it is
for retained values and the short backlogs of absent consumers, a quarter for sessions,
and the rest for consumers that keep up.
"""

import sys
from struct import pack

from midge.compat import TYPE_CHECKING, const
from midge.errors import StoreError, StoreFull
from midge.message import Message
from midge.store import records
from midge.store.backlog import DROP_OLDEST
from midge.store.catalog import DEFINE_BYTES, Catalog, pack_definition, pack_filter
from midge.store.chunks import CHUNK_OVERHEAD
from midge.store.compaction import Compactor
from midge.store.log import Log
from midge.store.records import pack_number, record_size
from midge.store.retained import RetainedIndex

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import TypeAlias

    from midge.clock import Clock
    from midge.compat import Buffer
    from midge.limits import Limits
    from midge.monitor import Monitor
    from midge.store.backlog import Backlog
    from midge.store.medium import Medium
    from midge.topics.trie import Trie

    # A backlog and its new marks, to be stored together with a message or not at all.
    Receipt: TypeAlias = tuple[Backlog, Sequence[int]]

_RECORD_OVERHEAD = const(256)  # beyond the packet: header, destinations and a receipt
_CHUNK_BYTES_MIN = const(64)
_AHEAD = const(2)  # segments: about what a busy turn writes
_RESERVE = const(-1)  # in place of the headroom to spare: a write that may even use the reserve
_FAILURES = OSError, RuntimeError  # the last is a full stack


def _dearness(backlog: "Backlog") -> int:
    """Order the backlogs by what it costs their owners if they give way."""
    return (backlog.when_full == DROP_OLDEST) - 2 * backlog.expendable


class Store:
    def __init__(
        self, medium: "Medium", trie: "Trie", clock: "Clock", limits: "Limits", monitor: "Monitor"
    ) -> None:
        self.log = log = Log(medium, limits.buffer_bytes + _RECORD_OVERHEAD)
        self.catalog = Catalog(log, trie)
        index = RetainedIndex
        if sys.maxsize >> 32:
            from midge.store.sieve import SketchedIndex

            index = SketchedIndex
        self.retained = index(log, min(limits.retained, medium.count * medium.segment_bytes // 64))
        self.compactor = Compactor(self.catalog, self.retained)
        self.size = medium.count * medium.segment_bytes
        self.is_short = False  # long backlogs are missing messages for want of it
        self.is_busy = False  # tidy() has work, however little garbage there is
        self._wanted = 0  # segments of headroom that a message has come close to needing
        self._is_wanted_guaranteed = False
        self.headroom = medium.count // 8  # segments
        # Told of each message that has given way, and whether it was Guaranteed.
        self.on_shed: Callable[[Backlog, bool], object] = lambda backlog, was_guaranteed: None
        # A state record lists the messages in flight and as many marks twice over.
        self.window = max(1, min(limits.window, log.record_bytes // 32))
        self.progress: Callable[[], object] = int  # called during long work, to feed a watchdog
        self._clock = clock
        self._monitor = monitor
        self._failures = 0  # in a row
        self._catalog_bytes_per_segment = log.segment_bytes * 7 // 8

    def has_room_for(self, message: Message, spared: int = 0) -> bool:
        """Make room for a message if that can be done, leaving so many segments of headroom."""
        size = _RECORD_OVERHEAD + len(message.topic) + (0 if message.upload else message.size)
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

    def add(
        self,
        message: Message,
        targets: "dict[Backlog, int]",
        kept: bool = False,
        receipt: "Receipt | None" = None,
    ) -> None:
        """Append a message once for all its backlogs, and if kept as its topic's retained value."""
        log = self.log
        extras = records.pack_extras(message)
        size = records.message_size(message, len(targets), extras)
        state = (receipt[0].pack_state(receipt[1]),) if receipt else ()
        lead = record_size(state) if receipt else 0
        if lead + size > log.record_bytes and message.payload:
            payload, message.payload = message.payload, b""
            try:
                self.add_chunks(message, payload)
                self.add(message, targets, kept, receipt)
            finally:
                self.end_upload(message)
                message.payload, message.upload = payload, 0
            return
        if self._failures or not log.is_reserved(lead + size) or self._spare() < 0:
            self._make_room(
                lead + size, message.qos > 0, 0 if targets or message.size else _RESERVE
            )
        at, offset, seq = log.unsynced, log.offset + lead, log.seq + 1
        if kept:
            slot, old = self.retained.find(message.topic)
            old_weight = records.weight_of(old) if old else 0
            move = self.retained.plan(message.topic, slot, log.order[-1], offset)
        if receipt:
            at = records.write_record(log.pending, at, records.RECEIPT, state)
        at = records.write_message(
            log.pending, at, seq, message, targets, extras, kept, self._clock
        )
        message.seq = seq
        log.advance(at)  # Nothing below needs heap, so RAM cannot fall behind the log.
        log.seq = seq
        if receipt:
            receipt[0].marks = receipt[1]
            log.garbage += lead
            log.urgent = True
        weight = size + (message.upload and message.size)
        for backlog in targets:
            backlog.add(seq, weight, targets[backlog], offset)
            if backlog.kind and targets[backlog] & 3:
                log.urgent = True
        if kept:
            log.urgent |= message.qos > 0
            self.retained.has_new_copies |= bool(message.stamp)
            self.retained.replace(move, old_weight, message.size and weight)

    def add_chunks(self, message: Message, data: "Buffer") -> None:
        """Append more of a large payload. Call end_upload() afterwards, whatever happens."""
        log, data = self.log, memoryview(data)
        spared = self.headroom // 4 if message.size > log.segment_bytes else 0
        while data:
            self._make_room(CHUNK_OVERHEAD + _CHUNK_BYTES_MIN, message.qos > 0, spared)
            room = min(log.segment_bytes - log.offset, log.record_bytes - log.unsynced)
            piece, data = data[: room - CHUNK_OVERHEAD], data[room - CHUNK_OVERHEAD :]
            if not message.upload:
                message.upload = 0  # Its place is made first, in case the heap has none.
                self.compactor.pinned.append(log.seq + 1)
                message.upload = log.seq + 1
            self._append_chunk(message.upload, piece)

    def end_upload(self, message: Message) -> None:
        if message.upload:
            self.compactor.pinned.remove(message.upload)
            if not message.seq:
                self.log.garbage += message.size
                try:
                    self._make_room(CHUNK_OVERHEAD, False, _RESERVE)
                    self._append_chunk(message.upload, b"")
                except StoreError:
                    pass  # the mark only shortens compaction's search for the message

    def define(
        self, backlog: "Backlog", kind: bytes, name: bytes, settings: bytes, is_vital: bool = False
    ) -> None:
        """Make a backlog durable under a one-byte kind, or change its settings.

        It must not have filters in the trie yet, unless it is durable already.
        A vital one may use all of the headroom.
        """
        if (backlog.kind, backlog.name, backlog.settings) != (kind, name, settings):
            growth = len(name + settings)
            size = record_size(pack_definition(backlog, kind, name, settings))
            growth += -len(backlog.name + backlog.settings) if backlog.kind else DEFINE_BYTES
            # A full store must let in the consumer that can drain it, whatever it now asks for.
            if (backlog.kind or is_vital) and self.reserve(growth) <= self.reserve():
                self._make_room(size, True, _RESERVE)
            else:
                self._make_room(size, True, 0 if is_vital else self.headroom // 4, growth)
            parts = pack_definition(backlog, kind, name, settings)
            self._record(self._prepare(backlog, records.DEFINE, parts))
            backlog.kind, backlog.name, backlog.settings = kind, name, settings
            self.catalog.size += growth

    def subscribe(self, backlog: "Backlog", compiled: bytes, options: int, tag: int) -> None:
        """Record a durable backlog's filter, and add it to the trie."""
        parts = pack_filter(backlog, compiled, options, tag)
        growth = 0 if self.catalog.trie.get(compiled, backlog.id) else record_size(parts)
        self._make_room(
            record_size(parts), True, self.headroom // 4 if growth else _RESERVE, growth
        )
        end = self._prepare(backlog, records.SUBSCRIBE, parts)
        self.catalog.trie.add(compiled, backlog.id, options, tag)
        self._record(end)
        self.catalog.size += growth

    def unsubscribe(self, backlog: "Backlog", compiled: bytes) -> None:
        parts = pack_filter(backlog, compiled, 0, 0)
        self._make_room(record_size(parts), False, _RESERVE)
        end = self._prepare(backlog, records.UNSUBSCRIBE, parts)
        was_loaded = self.catalog.trie.remove(compiled, backlog.id)
        self._record(end)
        self.catalog.size -= record_size(parts) * was_loaded

    def delete(self, backlog: "Backlog") -> None:
        """Drop a backlog and its messages. The caller then removes its filters from the trie."""
        if backlog.kind:
            parts = (pack("<H", backlog.id),)
            self._make_room(record_size(parts), False, _RESERVE)
            share = self.catalog.size_of(backlog)
            self._record(self._prepare(backlog, records.DELETE, parts))
            self.catalog.size = max(0, self.catalog.size - share)
            backlog.kind = b""
        self.catalog.forget(backlog)
        self.is_short &= not backlog.size

    def shed(self, backlog: "Backlog") -> bool:
        """Drop a backlog's oldest message that may be dropped. Return False if there is none."""
        guaranteed = backlog.size - backlog.direct_size
        if not backlog.shed():
            return False
        is_ring = backlog.when_full == DROP_OLDEST
        self._monitor.count("dropped/oldest" if is_ring else "dropped/gave_way")
        self.on_shed(backlog, backlog.size - backlog.direct_size < guaranteed)
        return True

    def drop_copy(self) -> bool:
        """Forget a retained value that another node has too. Return False if there is none."""
        topic = self.retained.next_copy()
        if topic:
            self.add(Message(topic, b"", 0, True), {}, True)
        return bool(topic)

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

    def tidy(self) -> bool:
        """Take a step of compaction if it is due. Return whether there is more to do.

        It keeps ahead of the messages, because from inside routing a Pico has no stack for it.
        """
        wanted, is_guaranteed = self._wanted, self._is_wanted_guaranteed
        self._wanted, self._is_wanted_guaranteed = 0, False
        if not self.compactor.sweeping:
            if is_guaranteed and self.log.garbage < self._worthwhile():
                self._give_way(self._worthwhile())
            if not self._is_sweep_due():
                self.is_busy = False
                return False
        self.is_busy = True
        self._step()
        while wanted and self.compactor.sweeping and self._spare() < self._least(wanted) - 1:
            self._step()
        return True

    def _is_sweep_due(self) -> bool:
        log = self.log
        # Raw flash lasts longest when swept late; files should not fill a disk with garbage.
        half = log.garbage > log.segment_bytes * max(8, len(log.order) // 2)
        ripe = half or log.garbage >= max(self.size // 16, log.segment_bytes)
        margin = max(log.medium.count // 16 * ripe, _AHEAD)
        spare = self._spare()
        # Once long backlogs have stopped, only the room for retained values is at stake.
        spare -= self.headroom if ripe or not self.is_short else self.headroom // 2
        late = log.garbage >= self._worthwhile() and spare <= margin
        return late or (half and not log.medium.wears)

    def _least(self, spared: int) -> int:
        """Return the headroom to leave just now. A sweep gives back what its checkpoint took."""
        if not self.compactor.sweeping or self.is_short:
            return spared
        return max(0, spared - 2 - 2 * (self.catalog.size // self._catalog_bytes_per_segment))

    def compact(self) -> None:
        """Give back all the room that can be had, however long it takes."""
        for _ in range(2):  # the first may only finish an earlier sweep
            self._step()
            while self.compactor.sweeping:
                self._step()

    def reserve(self, growth: int = 0) -> int:
        """Return how many segments messages must leave free, were the catalog to grow so much."""
        return 6 + 5 * ((self.catalog.size + growth) // self._catalog_bytes_per_segment)

    def is_pinched_by(self, growth: int) -> bool:
        """Tell whether the reserve for a larger catalog would take the last of the headroom."""
        return self.reserve(growth) > self.reserve() and self._spare(growth) < self.headroom // 2

    def _prepare(self, backlog: "Backlog", kind: int, parts: "tuple[bytes, ...]") -> int:
        """Do all that needs heap for a change to the catalog. _record() then makes it count."""
        log = self.log
        log.reserve(record_size(parts))
        self.catalog.single[backlog] = log.bases[-1]
        return records.write_record(log.pending, log.unsynced, kind, parts)

    def _record(self, end: int) -> None:
        log = self.log
        log.garbage += end - log.unsynced
        log.advance(end)
        log.urgent = True

    def _append_chunk(self, upload: int, data: "Buffer") -> None:
        log = self.log
        log.append(records.CHUNK, (pack_number(log.seq + 1), pack_number(upload), data))
        log.seq += 1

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
        except OSError:  # the disk is full, so this is all the store there is
            last = medium.extent
        log.add_free(extent, medium.extent)
        return last - extent

    def _retry(self) -> None:
        log, failures = self.log, self._failures
        # The head's block may be bad. Moving costs an erase, so it is tried ever more rarely.
        if log.unsynced and failures > 1 and not failures & (failures - 1):
            from midge.store.moving import move

            move(self, len(log.order) - 1, log.offset - log.unsynced)
        log.sync()
        self._regain_floor()  # compaction may be what failed, and the states need its room

    def _regain_floor(self) -> None:
        log, compactor = self.log, self.compactor
        floor = 4 + 3 * (self.catalog.size // self._catalog_bytes_per_segment)
        if len(log.free) < floor:
            self._spare()
            log.retire()
            while len(log.free) < floor and (
                compactor.sweeping or log.garbage >= log.segment_bytes // 4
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
        if self._failures or (spared == _RESERVE and not log.fits(size)):
            self.commit()
        if spared != _RESERVE and not self._find_room(size, guaranteed, spared, growth):
            raise StoreFull("the store is full; drain a backlog or raise store.size")
        try:
            log.reserve(size)
        except _FAILURES as error:
            raise self._failure(error)

    def _find_room(self, size: int, guaranteed: bool, spared: int, growth: int = 0) -> bool:
        log = self.log
        # While backlogs go without anyway, a sweep is left to the loop and pauses nobody.
        may_pause = not (self.is_short and spared == self.headroom)
        spared += size // log.segment_bytes
        # A head that was opened from the reserve takes no messages, or the reserve would erode.
        while (lack := self._least(spared) + (not log.fits(size)) - self._spare(growth)) > 0:
            wanted = max(self._worthwhile(), (lack - 1) * log.segment_bytes if spared else 0)
            if self.compactor.sweeping and not may_pause:
                return False
            if self.compactor.sweeping or log.garbage >= wanted:
                may_pause = True
                self._step()
            elif not (guaranteed and self._give_way(wanted)):
                return False
        return True

    def _worthwhile(self) -> int:
        """Return the least garbage that repays a sweep, which reads the whole log."""
        return len(self.log.order) * self.log.segment_bytes // 64

    def _give_way(self, wanted: int) -> bool:
        """Drop messages that were kept only as far as there is room, until so much is garbage."""
        log, before = self.log, self.log.garbage
        backlogs = self.catalog.backlogs.values()
        for backlog in sorted(backlogs, key=_dearness):
            if backlog.when_full == DROP_OLDEST and not backlog.expendable:
                self._drop_copies(wanted)
            keep = backlog.count_max  # a last-value queue has asked for so little that it keeps it
            while log.garbage < wanted and backlog.count > keep and self.shed(backlog):
                pass
        self._drop_copies(wanted)
        return log.garbage > before

    def _drop_copies(self, wanted: int) -> None:
        while self.log.garbage < wanted and self.drop_copy():
            pass

    def _step(self) -> None:
        self.commit()  # what compaction takes for dead must be dead after a cut too
        self.progress()
        self.is_busy = True
        try:
            self.compactor.step()
        except Exception as error:
            self.log.garbage += self.log.segment_bytes  # so that tidy() takes over, from the loop
            raise self._failure(error) if isinstance(error, _FAILURES) else error

    def _failure(self, error: Exception) -> StoreError:
        text = "cannot write to the store: %s" % error
        if not self._failures:
            self._monitor.event("store/failed", text, True)
        self._failures += 1
        self.log.has_failed |= isinstance(error, OSError)
        return StoreError(text)
