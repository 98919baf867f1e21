"""The store: everything that outlives a power cut, behind one commit().

Each change first makes room, which is all that can fail, and only then
touches the log and RAM together. room.py says how room is found.
"""

from struct import pack

from midge.clock import Clock
from midge.compat import TYPE_CHECKING, Buffer, Iterator, const
from midge.errors import StoreError
from midge.limits import Limits
from midge.message import Message
from midge.monitor import Monitor
from midge.store import records
from midge.store.backlog import NONE, Backlog
from midge.store.catalog import DEFINE_BYTES, pack_definition, pack_filter
from midge.store.chunks import CHUNK_OVERHEAD, DATA_AT, first_chunk_of
from midge.store.cursor import Cursor
from midge.store.draft import Draft
from midge.store.records import pack_number, read_message, record_size
from midge.store.repeats import REPEAT_BYTES
from midge.store.room import FROM_RESERVE, Room
from midge.store.rows import place_in
from midge.store.summary import Summary
from midge.topics.trie import Trie

if TYPE_CHECKING:
    from midge.store.draft import Receipt as Receipt
    from midge.store.medium import Medium

_CHUNK_BYTES_MIN = const(64)


class Store(Room):
    def __init__(
        self, medium: "Medium", trie: Trie, clock: Clock, limits: Limits, monitor: Monitor
    ) -> None:
        super().__init__(medium, trie, limits, monitor)
        # A state record lists the messages in flight and as many marks twice over.
        self.window = max(1, min(limits.window, self.log.record_bytes // 32))
        self.clock = clock
        self._draft = Draft(self.log, clock)

    def needs_commit(self) -> bool:
        """Tell whether something that may be acknowledged or shown is not yet durable."""
        return self.log.urgent

    def request_commit(self) -> None:
        """Have this turn commit, before anything is acknowledged."""
        self.log.urgent = True

    def last_seq(self) -> int:
        """Return the newest sequence number. Every later message gets a higher one."""
        return self.log.seq

    def take_seq(self, count: int = 1) -> int:
        """Use up numbers with no record, and return the last. A restart may give them out again."""
        self.log.seq += count
        return self.log.seq

    def next_seq(self, message: Message, targets: int, receipt: "Receipt") -> int:
        """Make room for a message, and return the number that add() will then give it."""
        size = records.message_size(message, targets, records.pack_extras(message))
        self._make_room(size + record_size((receipt[0].pack_state(receipt[1]),)), True, 0)
        return self.log.seq + 1

    def erases(self) -> int:
        """Return how many segments have been erased in the store's life."""
        return self.log.erases

    def committed_seq(self) -> int:
        """Return the sequence number up to which a power cut loses nothing."""
        return self.log.synced_seq

    def knows_every_value(self) -> bool:
        """Tell whether a topic that is not in the retained index surely has no value on flash."""
        return self.retained.is_whole and not self.log.unreadable

    def record_bytes(self) -> int:
        """Return the size of the largest record. A longer payload is stored as chunks."""
        return self.log.record_bytes

    def cursor(self, after: int) -> Cursor:
        """Return a reader of the records that follow a sequence number."""
        return Cursor(self.log, after)

    def skip_dead(self, after: int, segments: int) -> int:
        """Return the number after which to read on, past at most so many dead segments."""
        log, summary = self.log, Summary(self.log)
        first = max(0, place_in(log.bases, after + 1) - 1)
        try:
            for place in range(first, min(first + segments, len(log.order) - 1)):
                if not summary.read(place):
                    break
                if summary.share(place, self.catalog, self.retained) != NONE:
                    break
                after = log.bases[place + 1] - 1  # A packed segment's base is its first record.
        except OSError:
            pass  # A cursor passes over a segment that cannot be read.
        return after

    def message_at(self, seq: int) -> Message | None:
        """Return the message with this number, if the log still has it."""
        record = Cursor(self.log, seq - 1).read(seq) if 0 < seq <= self.log.seq else None
        return read_message(record) if record and record[2] & records.MESSAGE else None

    def chunks(self, message: Message) -> Iterator[memoryview]:
        """Yield a large message's payload. Each piece is valid until the store is next read."""
        if message.first_chunk:
            cursor = Cursor(self.log, message.first_chunk - 1)
            while record := cursor.read(message.seq):
                if record[2] == records.CHUNK and first_chunk_of(record) == message.first_chunk:
                    yield record[DATA_AT:-4]

    def payload(self, message: Message) -> bytes:
        """Return a copy of the whole payload, however large."""
        if message.first_chunk:
            return b"".join([bytes(piece) for piece in self.chunks(message)])
        return bytes(message.payload)

    def is_intact(self, message: Message) -> bool:
        """Tell whether all of a payload is there. Damage can take some of a large one."""
        return not message.first_chunk or sum(map(len, self.chunks(message))) == message.size

    def pin(self, first_chunk: int) -> None:
        """Keep a large payload until unpin(), even if its message is released meanwhile."""
        self.compactor.pinned.append(first_chunk)

    def unpin(self, first_chunk: int) -> None:
        self.compactor.pinned.remove(first_chunk)

    def add(
        self,
        message: Message,
        targets: dict[Backlog, int],
        kept: bool = False,
        receipt: "Receipt | None" = None,
        original: Message | None = None,
    ) -> None:
        """Append a message once for all its backlogs, and if kept as its topic's retained value.

        It is dated now, unless it is a copy of an original that was stored before. Its payload
        must not be borrowed from the store, as adding reads other records: call own() first.
        """
        self._draft.measure(message, targets, receipt)
        if self._draft.size > self.log.record_bytes and message.payload:
            return self._split(message, kept, original)
        self._draft.describe(message, kept, original)
        # The head may have room for the message only as a repeat, so that is tried first.
        if not (self._has_room(message) and self.log.fits(self._draft.write(message))):
            self._make_room(
                self._draft.size, message.qos > 0, 0 if targets or message.size else FROM_RESERVE
            )
            self._draft.write(message)
        if kept:
            self._retain(message)
        else:
            self._draft.finish(message)

    def _has_room(self, message: Message) -> bool:
        """Tell whether the head may take the draft with no I/O, at least as a repeat."""
        log, draft = self.log, self._draft
        return (
            log.unsynced + draft.size <= log.record_bytes
            and log.fits(draft.lead + REPEAT_BYTES + len(message.payload))
            and not self._failures
            and self._spare() >= 0
        )

    def _split(self, message: Message, kept: bool, original: Message | None) -> None:
        """Add the draft's message with its payload in chunks."""
        targets, receipt = self._draft.targets, self._draft.receipt
        payload, message.payload = message.payload, b""
        try:
            self.add_chunks(message, payload)
            self.add(message, targets, kept, receipt, original)
        finally:
            self.end_chunks(message)
            message.payload, message.first_chunk = payload, 0

    def _retain(self, message: Message) -> None:
        """Finish the draft, and make it its topic's value."""
        log, retained = self.log, self.retained
        slot, old = retained.find(message.topic)
        old_weight = records.weight_of(old) if old else 0
        dies = old and not self.catalog.is_queued(old, records.seq_of(old))
        change = retained.plan(message.topic, slot, log.order[-1], self._draft.offset)
        self._draft.finish(message)  # Nothing below needs heap.
        log.urgent |= message.qos > 0
        retained.has_new_copies |= bool(message.stamp)
        log.garbage += old_weight if dies else 0
        retained.replace(change, old_weight, message.size and message.weight)

    def add_chunks(self, message: Message, data: Buffer) -> None:
        """Append more of a large payload. Call end_chunks() afterwards, whatever happens."""
        log, data = self.log, memoryview(data)
        spared = self.headroom // 4 if message.size > log.segment_bytes else 0
        while data:
            self._make_room(CHUNK_OVERHEAD + _CHUNK_BYTES_MIN, message.qos > 0, spared)
            room = min(log.head_room(), log.record_bytes - log.unsynced)
            piece, data = data[: room - CHUNK_OVERHEAD], data[room - CHUNK_OVERHEAD :]
            if not message.first_chunk:
                message.first_chunk = 0  # The attribute may need heap, so it is made first.
                self.compactor.pinned.append(log.seq + 1)
                message.first_chunk = log.seq + 1
            self._append_chunk(message.first_chunk, piece)

    def end_chunks(self, message: Message) -> None:
        if message.first_chunk:
            self.compactor.pinned.remove(message.first_chunk)
            if not message.seq:
                self.log.garbage += message.size
                try:
                    self._make_room(CHUNK_OVERHEAD, False, FROM_RESERVE)
                    self._append_chunk(message.first_chunk, b"")
                except StoreError:
                    pass  # The empty chunk only shortens compaction's search for the message.

    def define(
        self, backlog: Backlog, kind: bytes, name: bytes, settings: bytes, is_vital: bool = False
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
                self._make_room(size, True, FROM_RESERVE)
            else:
                self._make_room(size, True, 0 if is_vital else self.headroom // 4, growth)
            parts = pack_definition(backlog, kind, name, settings)
            self._record(self._prepare(backlog, records.DEFINE, parts))
            backlog.kind, backlog.name, backlog.settings = kind, name, settings
            self.catalog.size += growth

    def subscribe(self, backlog: Backlog, compiled: bytes, options: int, tag: int) -> None:
        """Record a durable backlog's filter, and add it to the trie."""
        parts = pack_filter(backlog, compiled, options, tag)
        growth = 0 if self.catalog.trie.get(compiled, backlog.id) else record_size(parts)
        self._make_room(
            record_size(parts), True, self.headroom // 4 if growth else FROM_RESERVE, growth
        )
        end = self._prepare(backlog, records.SUBSCRIBE, parts)
        self.catalog.trie.add(compiled, backlog.id, options, tag)
        self._record(end)
        self.catalog.size += growth

    def unsubscribe(self, backlog: Backlog, compiled: bytes) -> None:
        parts = pack_filter(backlog, compiled, 0, 0)
        self._make_room(record_size(parts), False, FROM_RESERVE)
        end = self._prepare(backlog, records.UNSUBSCRIBE, parts)
        was_loaded = self.catalog.trie.remove(compiled, backlog.id)
        self._record(end)
        self.catalog.size -= record_size(parts) * was_loaded

    def delete(self, backlog: Backlog) -> None:
        """Drop a backlog and its messages. The caller then removes its filters from the trie."""
        if backlog.kind:
            parts = (pack("<H", backlog.id),)
            self._make_room(record_size(parts), False, FROM_RESERVE)
            share = self.catalog.size_of(backlog)
            self._record(self._prepare(backlog, records.DELETE, parts))
            self.catalog.size = max(0, self.catalog.size - share)
            backlog.kind = b""
        self.catalog.forget(backlog)
        self.is_short &= not backlog.size

    def drop_copy(self) -> bool:
        """Forget a retained value that another node has too. Return False if there is none."""
        topic = self.retained.next_copy()
        if topic:
            waiting, self._draft = self._draft, Draft(self.log, self.clock)
            try:  # The message that needs the room may be in the middle of add().
                self.add(Message(topic, b"", 0, True), {}, True)
            finally:
                self._draft = waiting
        return bool(topic)

    def _prepare(self, backlog: Backlog, kind: int, parts: tuple[bytes, ...]) -> int:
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

    def _append_chunk(self, first_chunk: int, data: Buffer) -> None:
        log = self.log
        log.append(records.CHUNK, (pack_number(log.seq + 1), pack_number(first_chunk), data))
        log.seq += 1
