"""Rebuilds a store's RAM from its segments, at start-up only.

The first pass checks every record and replays the catalog. The second, knowing
each backlog's final position, counts what is still queued and indexes what is
retained. Nothing is written until both are done.
"""

from array import array
from binascii import crc32
from struct import unpack_from

from midge.clock import random_id
from midge.compat import TYPE_CHECKING, Callable, const
from midge.errors import StoreError
from midge.monitor import Monitor
from midge.store.backlog import Backlog
from midge.store.catalog import key_of
from midge.store.log import CRC_RESIDUE, DAMAGED, HEADER_BYTES
from midge.store.moving import move
from midge.store.records import (
    CHECKPOINT,
    CHUNK,
    DEFINE,
    DELETE,
    FRAME_BYTES,
    KEPT,
    LARGE,
    RECEIPT,
    TARGETS_AT,
    UNSUBSCRIBE,
    has_payload,
    number_at,
    topic_of,
    weight_of,
)
from midge.store.rows import discard
from midge.store.segments import read_headers
from midge.store.store import Store

if TYPE_CHECKING:
    Replay = Callable[[memoryview, int, int], int]

_SEGMENTS_MIN = const(16)  # With fewer, the reserve and one backlog's quota take them all.
_FILES_AT_FIRST = const(8)
_DEFINE_BYTES = const(13)  # What a DEFINE adds to the shortest STATE, the name and the settings.
_ANY = const(0x3FFFFFFF)
# A store may have any number of sessions and of clients' losses. Their kind and name start so.
_OF_CLIENTS = b"S", b"GS", b"G-"
_COPIES = const(3)  # A log typically has so many copies of a catalog record.
_TOO_LARGE = (
    "the store holds more sessions, filters or retained topics than this heap does; the rest stay "
    "on flash, unused, until a start that has room"
)
_SEALED = b"\0\0\0"  # This is written over a bad record, so that it is reported once.


class Recovery:
    def __init__(
        self, store: Store, monitor: Monitor, room: tuple[int, int, int] | None = None
    ) -> None:
        """Load at most so many clients' backlogs, bytes of filters and retained topics."""
        self._backlogs_max, self._filter_bytes, self._retained_max = room or (_ANY, _ANY, _ANY)
        self._store = store
        self._log = store.log
        self._catalog = store.catalog
        self._monitor = monitor
        self._checkpointing: set[int] = set()  # Segments with only an unfinished checkpoint.
        self._bad_tails: list[tuple[int, int]] = []
        self._lost_segments = 0
        self._states: dict[int, int] = {}  # Where each backlog's last STATE is.
        self._named: dict[bytes, Backlog] = {}  # The backlogs by kind and name.

    def read(self) -> None:
        """Bring RAM up to date with the segments, changing none of them."""
        log = self._log
        self._checkpointing, losses = read_headers(log)
        for text in losses:
            self._monitor.event("store/damaged", text + "; its records are lost", True)
        self._lost_segments = len(losses)
        if not log.order:
            log.close_head()
        ends = [0] * len(log.order)
        for place, index in enumerate(log.order):
            log.seq = log.bases[place]
            log.offset = self._walk(place, log.segment_bytes, self._replay_catalog)
            self._check_tail(index, log.offset, index == log.order[-1])
            ends[place] = log.offset
        while log.order and log.order[-1] in self._checkpointing:
            log.doomed.append(log.order[-1])
            log.forget(len(log.order) - 1, len(log.order))
            log.close_head()
        log.garbage = len(log.order) * log.segment_bytes
        for backlog in self._catalog.backlogs.values():
            if backlog.id in self._states:
                record = log.read(*divmod(self._states[backlog.id], log.segment_bytes))
                assert record
                log.widen(len(record) + len(backlog.name + backlog.settings) + _DEFINE_BYTES)
                _read_state(backlog, record)
            backlog.newest = min(backlog.flight) - 1 if backlog.flight else backlog.position
            backlog.cursor.jump(backlog.newest)
            log.seq = max(log.seq, backlog.position, backlog.shed_to)
            self._catalog.size += self._catalog.size_of(backlog)
        for place in range(len(log.order)):
            self._walk(place, ends[place], self._replay_messages)
        for backlog in self._catalog.backlogs.values():
            backlog.flight = {seq: weight for seq, weight in backlog.flight.items() if weight}
        if self._lost_segments or not log.fits(0):
            # Records that are gone may have been seen by a peer. Never give their numbers again.
            log.seq += log.segment_bytes * (1 + self._lost_segments)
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
            log.write(index, offset, _SEALED)
        medium.sync()
        log.retire()
        log.identity = log.identity or random_id()
        if log.order:
            self._store.commit()  # This wins back what the cut took from the reserve.
        if medium.extent > medium.count:
            self._shrink()
        if not log.order or self._lost_segments:
            log.reserve(0)
        log.monitor = self._monitor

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
                raise
            self._monitor.event("store/failed", "cannot add to the store: %s" % error, True)
            if medium.wears:
                medium.count = min(medium.count, medium.extent)
        log.add_free(extent, medium.extent)
        for index in medium.absent:
            discard(log.free, index)

    def _walk(self, place: int, end: int, replay: "Replay") -> int:
        """Pass a segment to replay() in bufferfuls, and return where it stopped.

        Both passes work with offsets: a call for each field would double a board's start-up.
        """
        self._store.progress()
        log, index, offset = self._log, self._log.order[place], HEADER_BYTES
        while offset < end:
            data = log.pending[: end - offset]  # This buffer is idle until the first append.
            log.medium.read(index, offset, data)
            if done := replay(data, place, offset):
                offset += done
            elif (record := log.read(index, offset)) and len(record) > len(data):
                log.widen(len(record))
            else:
                break
        return offset

    def _replay_catalog(self, data: memoryview, place: int, offset: int) -> int:
        log, index, released = self._log, self._log.order[place], self._catalog.released
        start, end = 0, len(data)
        while start + FRAME_BYTES <= end:
            stop = start + (data[start] | data[start + 1] << 8)
            if not start + FRAME_BYTES <= stop <= end or crc32(data[start:stop]) != CRC_RESIDUE:
                break
            kind = data[start + 2]
            if kind <= RECEIPT:
                if kind == RECEIPT and not log.read(index, offset + stop):
                    break
                backlog_id = data[start + 3] | data[start + 4] << 8
                if backlog_id in released:
                    released[backlog_id] = _released_in(data[start:stop])
                else:
                    self._states[backlog_id] = index * log.segment_bytes + offset + start
            elif kind < CHUNK and self._apply(data[start:stop], log.bases[place]):
                self._checkpointing.discard(index)
            start = stop
        return start

    def _check_tail(self, index: int, end: int, is_head: bool) -> None:
        log = self._log
        room = log.segment_bytes - end
        start = bytes(log.peek(index, end, min(room, len(_SEALED))))
        # The head is about to be appended to, so all of its tail has to be erased.
        if self._is_erased(index, end, room if is_head else len(start)):
            return
        if is_head:
            log.close_head()
        if start != _SEALED and room >= FRAME_BYTES:
            self._bad_tails.append((index, end))
            # One flipped bit in a length leaves the next record one bit away from where it says.
            size = start[0] | start[1] << 8
            sizes = [size] + [size ^ 1 << bit for bit in range(16)]
            if any(size and log.read(index, end + size) for size in sizes):
                self._monitor.event("store/damaged", DAMAGED % (index, end), True)
            else:
                text = "dropped an incomplete record in segment %d, at %d, as a power cut leaves"
                self._monitor.event("store/torn", text % (index, end), True)

    def _is_erased(self, index: int, offset: int, size: int) -> bool:
        for at in range(offset, offset + size, 256):
            count = min(256, offset + size - at)
            if bytes(self._log.peek(index, at, count)) != b"\xff" * count:
                return False
        return True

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

    def _replay_messages(self, data: memoryview, place: int, offset: int) -> int:
        log, backlogs = self._log, self._catalog.backlogs
        index, limit = log.order[place], log.bases[place + 1] if place + 1 < len(log.bases) else 0
        start = stop = seq = live = 0
        last = len(data) - FRAME_BYTES
        while stop <= last:
            start = stop
            weight, kind = data[start] | data[start + 1] << 8, data[start + 2]
            if not FRAME_BYTES <= weight <= last + FRAME_BYTES - start:
                break
            stop += weight
            if kind < CHUNK:
                continue
            seq = number_at(data, start + 3)
            if kind == CHUNK or 0 < limit <= seq:
                continue
            if kind & LARGE:
                weight = weight_of(data[start:stop])
            queued = 0
            at = start + TARGETS_AT
            end = at + 3 * (data[at - 6] | data[at - 5] << 8)
            while at < end:
                backlog, options = backlogs.get(data[at] | data[at + 1] << 8), data[at + 2]
                if backlog is not None and options & 3 and seq > backlog.position:
                    queued = weight
                    backlog.add(seq, weight, options)
                elif backlog is not None and backlog.holds(seq, options):
                    queued = weight
                    backlog.add(seq, weight, options)
                    if seq in backlog.flight:
                        backlog.flight[seq] = weight if options & 3 else -weight
                elif seq > self._catalog.released.get(data[at] | data[at + 1] << 8, seq):
                    queued = weight
                at += 3
            if kind & KEPT:
                live += weight if self._retain(data[start:stop], index, offset + start) else queued
            else:
                live += queued
        log.seq = max(log.seq, seq)
        log.garbage -= live
        return stop

    def _retain(self, record: memoryview, index: int, offset: int) -> bool:
        """Replay a retained message. Return False if it clears its topic."""
        retained, topic = self._store.retained, topic_of(record)
        weight = weight_of(record) if has_payload(record) else 0
        slot, old = retained.find(topic)
        if weight and not old and retained.count >= self._retained_max:
            retained.is_whole = False
        elif old or weight:
            move = retained.plan(topic, slot, index, offset)
            retained.replace(move, weight_of(old) if old else 0, weight)
        return weight > 0


def _released_in(record: memoryview) -> int:
    """Return the number up to which a state says that its backlog holds nothing."""
    skipped = unpack_from("<H", record, 11)[0] if len(record) > 15 else 0
    return min([number_at(record, 21 + 6 * n) - 1 for n in range(skipped)] + [number_at(record, 5)])


def _read_state(backlog: Backlog, record: memoryview) -> None:
    backlog.position = number_at(record, 5)
    backlog.shed_to, backlog.flight, backlog.marks = 0, {}, ()
    if len(record) > 15:
        skipped, marks = unpack_from("<HH", record, 11)
        numbers = [number_at(record, 15 + 6 * n) for n in range(1 + skipped + marks)]
        backlog.shed_to, backlog.marks = numbers[0], numbers[1 + skipped :]
        backlog.flight = dict.fromkeys(numbers[1 : 1 + skipped], 0)
