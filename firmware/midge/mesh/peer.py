"""One connection to a neighbouring node: MQTT 5 PUBLISH and PUBACK both ways, and CBOR.

A spooled message names its place in the sender's log, and the receiver stores
that mark together with the message. On reconnecting, each end says its marks,
and the other skips what is already there. So a hop makes no duplicates.

After one refusal the receiver refuses everything until the sender has rewound
its spool and says so with DUP. That keeps the order without pausing the channel.

A peer that runs out of heap closes, and the next one starts again from the marks.
"""

from struct import pack

from midge.cbor import dumps, loads
from midge.compat import TYPE_CHECKING, Any, const
from midge.core.destination import Destination
from midge.core.node import Node
from midge.core.router import FULL
from midge.forward.interest import DURABLE, may_cross
from midge.forward.stamp import NEXT, UNCHANGED, Coder
from midge.kernels import check_text
from midge.link.link import Link
from midge.mesh.reconciler import Reconciler
from midge.message import Message
from midge.mqtt.connection import Connection
from midge.mqtt.wire import MALFORMED, STAMP, ProtocolError, Reader, packet
from midge.topics.filters import check_topic

if TYPE_CHECKING:
    from typing import Protocol

    from midge.mesh.overflow import Overflow
    from midge.mesh.spool import PeerSpool
    from midge.mqtt.fast_path import FastPath
    from midge.mqtt.outbox import Stream

    class Owner(Protocol):
        """The parent's or the child's half of the hello."""

        def on_control(self, peer: "Peer", kind: str, fields: list[Any]) -> None: ...
        def on_closed(self, peer: "Peer") -> None: ...


VERSION = const(1)
CHANNEL = const(0x21)

_PUBLISH = const(0x30)
_PUBACK = const(0x40)
_CONTROL = const(0xF0)
_DUP = const(0x08)
_REPAIR = const(3)  # In place of a QoS, this marks a retained value that the reconciler sends.
_PASS = const("sweep")  # This control packet begins or ends a pass over all filters.
_HEAD_BYTES = const(61)  # A PUBLISH has at most this much besides its topic, route and properties.
_QUEUE_BUFFERS = const(4)  # A burst may wait in so much RAM, which delays what follows it.
_PUBLISH_BYTES_MIN = const(14)
_LIMIT_MAX = const(0x3FFFFFFF)
_DIRECT, _NUMBERED = Message(b"", b""), Message(b"", b"", 1)  # Each stands for the first of a run.


def _listed(stamp: bytes) -> bytes:
    """Return a list of properties that holds only a stamp."""
    return pack(">BBH", 3 + len(stamp), STAMP, len(stamp)) + stamp


_UNCHANGED_LIST, _NEXT_LIST = _listed(UNCHANGED), _listed(NEXT)


def _check_filter(compiled: bytes) -> None:
    text = b"/" + compiled
    text = (text[:-1] if text.endswith(b"/\xfd") else text + b"/").replace(b"\xfc/", b"/")
    if not compiled or check_text(text, 0, len(text)) < 0:
        raise ValueError


class Peer(Connection):
    publish_properties = Connection.publish_properties + bytes((STAMP,))
    forwarder: "PeerSpool"  # start() sets the forwarder and the reconciler.
    reconciler: Reconciler
    started = merges = False
    knows_again = False  # The neighbour understands the control packet "again".
    is_drained = False  # The child has handed over all that it had spooled when it joined.
    _refusing = _refused = _stuck = _has_rewound = False
    _overflow: "Overflow | None" = None
    _unmentioned: set[bytes] | None = None  # The pass under way has yet to name these filters.
    _packet_id = 0
    _queued = 0  # At most so many Direct messages are waiting in borrowed RAM.

    def __init__(self, node: Node, link: Link, stream: "Stream", owner: "Owner") -> None:
        super().__init__(node, stream)
        self.link = link
        self.outbox.is_expendable = False  # A dropped peer would come back, and get no further.
        self.packet_slack = node.limits.buffer_bytes
        self._owner = owner

    def terms(self, forwarder: "PeerSpool", exports_all: bool) -> list[Any]:
        """Return what the neighbour's start() needs to know."""
        limits = self.node.limits
        largest = min(limits.packet_bytes, self.node.store.size // 2)  # More may never find room.
        bounds = largest, limits.buffer_bytes, limits.topic_bytes, limits.topic_levels
        marks = forwarder.backlog.marks, forwarder.direct_mark
        return [bounds, limits.topic_aliases, marks, exports_all]

    def start(self, forwarder: "PeerSpool", terms: list[Any], more: list[Any]) -> None:
        """Take the last fields of a join or a welcome. The first release sends no more."""
        bounds, aliases, marks, self._exports_all = terms
        unasked = [b"" + compiled for compiled in more[0]] if more else None
        for compiled in unasked or ():
            _check_filter(compiled)
        self.knows_again = bool(more)
        forwarder.unasked = unasked or (() if more or forwarder.leads_up else None)
        # A parent gets every filter, since a wide one may go no further or be refused upstream.
        self.merges = not forwarder.leads_up
        self._bounds = bounds = [bounds[n] & _LIMIT_MAX for n in range(4)]
        limits = self.node.limits
        # The fast path checks topics only against our own limits.
        is_as_wide = min(bounds[1] - _HEAD_BYTES, bounds[2]) >= limits.topic_bytes
        self.direct_bytes_max = bounds[0] * (is_as_wide and bounds[3] >= limits.topic_levels)
        self.aliases_max = min(aliases, limits.topic_aliases)
        self._unanswered: list[int] = []  # These are sequence numbers, in the order of sending.
        self._encoder, self._decoder = Coder(), Coder()
        delivered_to = max(self._find(*mark) if mark else 0 for mark in marks)
        age = forwarder.meet(pack("<4I", *bounds), more[1:])
        self.forwarder = forwarder
        self.reconciler = Reconciler(forwarder, self, age)
        self.started = True
        boot, seq = marks[0] or (0, 0)
        forwarder.mark = boot, seq if seq <= self.node.store.last_seq() else 0
        forwarder.connect(self, delivered_to)
        forwarder.sparing = self
        if forwarder.leads_up:  # A parent sends mostly answers, which take() reads in runs.
            self.fast_path, self.stop = self, 0
        forwarder.link, forwarder.reconciler = self.link, self.reconciler

    def _find(self, boot: int, seq: int) -> int:
        """Return seq if that record is still ours. A wiped or restored store reuses numbers."""
        message = self.node.store.message_at(seq)
        return seq if message and message.boot == boot and not message.sent_as else 0

    def tell(self, *fields: object) -> None:
        try:
            self.send(packet(_CONTROL, dumps(fields)), True)
        except MemoryError:
            self.starve()

    def fits(self, topic: bytes) -> bool:
        return check_topic(topic, self._bounds[2], self._bounds[3])

    def _carries(self, message: Message) -> bool:
        """Tell whether a message is within the neighbour's limits."""
        head = _HEAD_BYTES + len(message.topic) + len(message.stamp) + len(message.properties)
        fits = message.size <= self._bounds[0] and head <= self._bounds[1]
        return fits and check_topic(message.topic, self._bounds[2], self._bounds[3])

    def retry(self) -> None:
        """Rewind the spool after a refusal, once every later message has been answered."""
        if (self._refused or self._stuck) and not self._unanswered:
            self._refused, self._stuck, self._has_rewound = False, False, True
            self.forwarder.rewind()
        if self._overflow:
            try:
                self._overflow.retry()
            except MemoryError:
                self.starve()

    # The forwarder drives these methods; see NeighbourConnection.

    def wake(self) -> None:
        self.writable()

    def has_room(self, qos: int) -> bool:
        waits = qos and (self._refused or self._stuck)
        return self.is_open and not (waits or self.outbox.is_backed_up())

    def may_queue(self, size: int) -> bool:
        outbox = self.outbox
        is_short = outbox.waiting < _QUEUE_BUFFERS * self.node.limits.buffer_bytes
        if not (self.is_open and is_short and outbox.may_borrow(size)):
            return False
        self._queued += 1
        return True

    def may_send_ahead(self, message: Message) -> bool:
        if self._refused or self._stuck or self.link.is_stalled() or not self._carries(message):
            return False
        return self.has_room(1) or (self.is_open and self.outbox.may_borrow(message.size))

    def wants(self, compiled: bytes) -> bool:
        is_redundant = self._exports_all and compiled[:1] != b"$"
        return not is_redundant and len(compiled) <= self._bounds[2] + 2

    def advertise(self, compiled: bytes, level: int) -> None:
        self.tell("filter", compiled, level)

    def mark_pass(self, done: bool) -> None:
        self.tell(_PASS, done)

    def ask_again(self, asker: Destination, compiled: bytes) -> None:
        self.reconciler.ask_again(asker.id, compiled)

    def forward(self, message: Message, spooled: bool, is_repair: bool = False) -> None:
        try:
            if self.forwarder.interest is not None and not spooled:
                self.forwarder.interest.hurry()  # A reply may depend on a new filter.
            if self.is_open and self._carries(message):
                self._publish(message, spooled, is_repair or message.audience is not None)
            elif self.is_open:
                self._set_aside(message, spooled, is_repair)
        except MemoryError:  # The stamps and aliases of the two ends may differ now.
            self.starve()

    def _set_aside(self, message: Message, spooled: bool, is_repair: bool) -> None:
        self._stuck |= spooled  # This comes first, as the import may run out of heap.
        from midge.mesh.oversize import set_aside

        fits = self.fits(message.topic)
        if set_aside(self.forwarder, message, spooled, is_repair, fits) and spooled:
            self._stuck = False

    def may_send_run_ahead(self) -> bool:
        return self.has_room(1) and not self._has_rewound  # A run cannot say DUP.

    def forward_run(self, run: "FastPath", seq: int = 0) -> None:
        """Send messages that were published just now: Direct ones, or numbered from seq."""
        try:
            lists = self._number_run(seq, run.count) if seq else self._stamp_run()
            self.outbox.put(run.stage, run.restate(lists))
            self.outbox.flush()  # The link gathers the turn's frames itself.
            if self.outbox.waiting and not seq:  # They would be lost with the link.
                self._queued += run.count
        except MemoryError:  # The stamps of the two ends may differ now.
            self.starve()
        if self.outbox.waiting or self.outbox.broken:
            self.writable()

    def _stamp_run(self) -> bytes:
        """Return two lists of properties: for a run's first message, and for each of the rest."""
        return _listed(self._encoder.encode(_DIRECT, self.node.clock, 0, False)) + _UNCHANGED_LIST

    def _number_run(self, seq: int, count: int) -> bytes:
        """As _stamp_run(), for Guaranteed messages, whose answers are then awaited."""
        clock = self.node.clock
        _NUMBERED.boot, _NUMBERED.seq = clock.boot, seq
        _NUMBERED.uptime, _NUMBERED.date = clock.uptime, clock.date()
        stamp = self._encoder.encode(_NUMBERED, clock, 1, True)
        self._encoder.skip(count - 1)
        self._unanswered += list(range(seq, seq + count))
        return _listed(stamp) + _NEXT_LIST

    def take(self, peer: "Peer", at: int, end: int) -> int:
        """Be the connection's fast path, for a run of answers that accept their messages."""
        inbox, most = self.node.inbox, at + 4 * len(self._unanswered)
        self.stop = at
        if self.resume is None and self.is_open and not self._refused:
            end = min(end - 3, most)
            while at < end and inbox[at] == _PUBACK and inbox[at + 1] == 2:
                at += 4
            if at > self.stop:
                self._release((at - self.stop) >> 2)
                self.stop = at
        return self.stop

    def _release(self, count: int) -> None:
        numbers, forwarder = self._unanswered[:count], self.forwarder
        del self._unanswered[:count]
        if numbers == forwarder.ahead[:count]:
            forwarder.release_ahead(0, count)
            if forwarder.backlog.unread():
                self.writable()
        else:
            for seq in numbers:
                forwarder.release(seq)

    def _publish(self, message: Message, spooled: bool, is_repair: bool) -> None:
        if not spooled and message.topic.startswith(b"$SYS/node/") and self._is_crowded(message):
            return self.node.monitor.count("dropped/slow_subscriber")
        self.reconciler.has_sent_retained |= message.retain
        stamp = self._stamp(message, _REPAIR if is_repair else message.qos, spooled)
        flags = self._await_answer(message) if spooled else int(message.retain)
        self.send_publish(message, message.topic, flags, self._packet_id * spooled, stamp)

    def _is_crowded(self, report: Message) -> bool:
        """A health report does not wait for room, and so needs a limit of its own."""
        outbox, limits = self.outbox, self.node.limits
        most = limits.buffer_bytes + 2 * limits.send_bytes + outbox.permitted
        return outbox.waiting + report.size > most

    def _stamp(self, message: Message, qos: int, spooled: bool) -> bytes:
        stamp = self._encoder.encode(message, self.node.clock, qos, spooled)
        return pack(">BH", STAMP, len(stamp)) + stamp

    def _await_answer(self, message: Message) -> int:
        """Number a spooled message, and return its flags."""
        flags = message.retain | 2 | _DUP * self._has_rewound
        self._has_rewound = False
        self._packet_id = self._packet_id + 1 & 0xFFF | 0x4000  # Few of these need escaping.
        self._unanswered.append(message.seq)
        return flags

    # The MQTT connection drives these methods.

    def on_packet(self, first: int, reader: Reader) -> None:
        try:
            if first == _CONTROL and not reader.more:
                kind, *fields = loads(reader.buffer[reader.at : reader.end])
                self._on_control(kind, fields)
            elif first & 0xF0 == _PUBLISH and self.started:
                self.read_publish(first, reader)
            elif first == _PUBACK and self.started:
                reader.packet_id()  # Answers come in order, so the id is not needed.
                seq = self._unanswered.pop(0)
                self._refused |= reader.at < reader.end and reader.byte() >= 0x80
                self.forwarder.release(0 if self._refused else seq)
            else:
                raise ValueError
        except (ValueError, TypeError, LookupError):
            raise ProtocolError(MALFORMED) from None

    def _on_control(self, kind: str, fields: list[Any]) -> None:
        if self.started and kind == "filter":
            self._on_filter(*fields)
        elif self.started and kind == _PASS:
            self._on_pass(fields[0])
        elif self.started and kind == "again":
            if fields[0] != b"":
                _check_filter(fields[0])
            self.reconciler.offer_afresh(fields[0])
        elif self.started and kind in ("offer", "ask"):
            self.reconciler.on_control(kind, *fields)
        elif self.started and kind in ("fetch", "fetched"):
            from midge.mesh.fetch import on_control

            on_control(self.node, self.reconciler, kind, fields[0] + 0)
        else:
            self._owner.on_control(self, kind, fields)

    def _on_pass(self, done: bool) -> None:
        if done:
            for compiled in self._unmentioned or ():
                if not (self._overflow and compiled in self._overflow.stand_ins):
                    self.forwarder.want(compiled, 0)
            self.reconciler.offer_afresh(b"")
        else:
            self._overflow = None
            self.forwarder.note_join(self.reconciler.child_boot)
        filters = self.node.router.trie.filters(self.forwarder.id)
        self._unmentioned = None if done else {entry[0] for entry in filters}

    def _on_filter(self, compiled: bytes, level: int) -> None:
        _check_filter(compiled)
        if level & ~DURABLE:
            raise ValueError
        if self._unmentioned is not None:
            self._unmentioned.discard(compiled)
        elif level and (self._overflow or not self.forwarder.level(compiled)):
            self.reconciler.offer_afresh(compiled)
        if self._overflow or not self.forwarder.want(compiled, level):
            from midge.mesh.overflow import Overflow

            self._overflow = self._overflow or Overflow(self.forwarder, self.reconciler)
            if not self._overflow.want(compiled, level):
                self.close()

    def apply_properties(self, message: Message, properties: dict[int, Any]) -> None:
        super().apply_properties(message, properties)
        self._qos, self._mark, message.stamp = self._decoder.decode(
            properties[STAMP], self.forwarder.hop
        )

    def may_store_chunks(self, message: Message) -> bool:
        return self.node.router.admission.may_have_room(message, message.topic)

    def on_publish(self, message: Message, packet_id: int, duplicate: bool) -> None:
        if not message.stamp:
            raise ProtocolError(MALFORMED)
        if not packet_id:
            self._route(message, False)
            return
        self.reconciler.on_spooled()
        if duplicate or not self._refusing:
            self._refusing = not self._route(message, True)
        if self._refusing:
            self.send(pack(">BBHB", _PUBACK, 3, packet_id, FULL))
        else:
            self.send(pack(">BBH", _PUBACK, 2, packet_id), True)

    def _route(self, message: Message, spooled: bool) -> bool:
        """Return False if the message has to be sent again."""
        router, forwarder = self.node.router, self.forwarder
        if spooled and forwarder.has_taken(self._mark):
            return True
        message.qos = self._qos % _REPAIR if spooled else 0
        is_promise = spooled and (message.qos or (message.retain and not message.size))
        is_news = not message.retain or self.reconciler.admits(message, self._qos == _REPAIR)
        receipt = (forwarder.backlog, self._mark) if is_promise else None
        if is_news and may_cross(message.topic):
            if router.route(message, forwarder, True, receipt) == FULL:
                return False
            if spooled and not is_promise:
                forwarder.direct_mark = self._mark
        return True

    def work(self) -> bool:
        more = False
        if self.started and self.is_open:
            more = self.forwarder.work() | self.reconciler.work()
        was_blocked = self.outbox.is_backed_up()
        more |= super().work()
        if self._queued and self.is_open:
            self._queued = min(self._queued, self.outbox.waiting // _PUBLISH_BYTES_MIN)
        return more or (was_blocked and not self.outbox.is_backed_up())

    def closed(self, reason: int) -> None:
        super().closed(reason)
        if self._queued:  # They are not counted one by one as they leave, so some may have arrived.
            backlog = self.forwarder.backlog
            count, self._queued = self._queued, 0
            self.node.monitor.count("dropped/link_down", count)
            self.node.router.losses.note(backlog.kind, backlog.name, count, False)
        if self.started and self.forwarder.connection is self:
            self.forwarder.disconnect()
        self._owner.on_closed(self)
