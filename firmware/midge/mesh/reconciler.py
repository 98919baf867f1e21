"""Makes two neighbours' retained values agree, sending only those that differ.

Changes and deletions travel through the spool like any message. This covers
the rest: a new filter, an outage that nothing was saved for, a wiped store,
and two values that crossed on the wire. One end offers topics with a checksum
each, a batch at a time, and the other asks for the values that should win.

The parent's value wins, unless it has none or got it from this child. A copy
that was handed down and comes back up may be old, so it only fills a gap.

A child whose store is an old copy holds the values of its earlier starts in
doubt, and takes the parent's in their place. history.py finds that out.

A node that cannot keep every value asks again for each new subscriber, and
passes what comes only to those who have asked.
"""

from binascii import crc32

from midge.compat import TYPE_CHECKING, Any, Iterator, Sequence, const
from midge.errors import StoreError
from midge.forward.forwarder import Forwarder
from midge.forward.stamp import PARENT, came_from, cut_detour, hops, is_handed_back, read
from midge.mesh import history
from midge.message import Message
from midge.store.records import topic_of
from midge.topics.filters import check_topic, is_exact, is_exception, matches

if TYPE_CHECKING:
    from typing import Protocol

    from midge.forward.connection import NeighbourConnection

    class PeerConnection(NeighbourConnection, Protocol):
        is_open: bool
        knows_again: bool

        def tell(self, *fields: object) -> None: ...
        def fits(self, topic: bytes) -> bool: ...
        def forward(self, message: Message, spooled: bool, is_repair: bool = False) -> None: ...


# An offer says where each value comes from.
_MINE = const(0)  # The value comes from the side that offers it.
_YOURS = const(1)
_DOUBT = const(2)  # The parent sent the value while a child's may have been on the way up.

_TOPICS_MAX = const(32)  # If more topics than this wait to be offered, everything is offered.
_BATCH_BYTES = const(256)
_ENTRY_BYTES = const(10)
_ROUND_SECONDS = const(10)  # After this long a silence, the askers are taken to have every value.


class Reconciler:
    has_sent_retained = False
    fetch_asked = fetch_answered = 0  # fetch.py numbers its requests.
    _offers_all = _asks_all = _awaits_answer = _has_deleted = _was_offered = False
    child_boot = 0  # Only a parent sets this.
    _rounds = 0  # An old store is 1 once it has begun to offer everything, and 2 once it has ended.
    _again: bytes | None = None  # This filter is to be asked for. An empty one asks for all.
    _askers: list[int] | None = None  # None stands for everyone, as after an outage.
    _scan: Iterator[memoryview] | None = None
    _offered: Sequence[Any] | None = None  # This offer of the neighbour's awaits an answer.

    def __init__(self, forwarder: Forwarder, peer: "PeerConnection", age: int) -> None:
        self.age = age  # The parent finds the child's store so old.
        self._may_end_doubt = age > 0 and forwarder.leads_up and not self._is_restoring(forwarder)
        self.forwarder, self.peer, self._router = forwarder, peer, forwarder.router
        self._topics: dict[bytes, bool] = {}  # These are to be offered, and True means in doubt.
        self._owed: list[bytes] = []  # The values of these topics are to be sent.
        self._batch: list[tuple[bytes, int, int]] = []
        self._busy_at = self._router.clock.uptime  # Each question, offer or answer renews this.
        self._after = 0  # Nothing is compared until the spool has delivered up to this number.

    def offer(self, compiled: bytes = b"", in_doubt: bool = False) -> None:
        """Offer what a filter matches, or by default everything that the neighbour wants."""
        if compiled and is_exact(compiled) and len(self._topics) < _TOPICS_MAX:
            self._topics[compiled] = in_doubt or self._topics.get(compiled, False)
        else:
            self._offers_all = True
            self._asks_all |= in_doubt
        self._after = self.forwarder.backlog.newest

    def offer_afresh(self, compiled: bytes) -> None:
        """Serve a new subscriber beyond the link, also with values that have no copy here."""
        self.offer(compiled)
        self.forwarder.ask_neighbours(compiled)

    def ask_again(self, asker: int, compiled: bytes) -> None:
        router = self._router
        if not self._stays_busy():
            self._askers = []
        if self._askers is not None and asker not in self._askers:
            self._askers.append(asker)
        is_here = compiled and is_exact(compiled) and router.retainer.get(compiled)
        if router.store.retained.lacks_copies and not is_here:
            self._again = compiled if self._again in (None, compiled) else b""
            self.peer.wake()

    def on_spooled(self) -> None:
        """The neighbour may still be draining its spool, and offers only after that."""
        if self._askers is None and not self._was_offered:
            self._busy_at = self._router.clock.uptime

    def admits(self, message: Message, is_repair: bool) -> bool:
        """Tell whether a retained message from the neighbour is worth routing, and mark it so."""
        forwarder, topic = self.forwarder, message.topic
        leads_up, may_be_old = forwarder.leads_up, is_handed_back(message)
        self._has_deleted |= not message.size
        if self.child_boot and self._is_overtaken(message, is_repair):
            if is_repair:
                self._owed.append(topic)
            message.retain = False
            return message.size > 0 and not is_repair
        if (is_repair or may_be_old) and not forwarder.has_delivered(forwarder.deleted_at):
            # The value may have crossed its deletion, so compare again once that has arrived.
            self._asks_all, self._after = True, forwarder.backlog.newest
            return False
        ours = self._value(topic) if is_repair or may_be_old else None
        is_small = not (message.first_chunk or (ours and ours.first_chunk))
        if is_repair and is_small and (ours.payload if ours else b"") == message.payload:
            return False
        if may_be_old and ours and not (leads_up and PARENT in hops(ours)):
            self.offer(topic, leads_up)
            return False
        if not (leads_up or ours) and (may_be_old or is_repair) and self._is_outdated(message):
            return False
        is_back = leads_up and is_repair and cut_detour(message, forwarder.node_name)
        if is_back and ours and not (came_from(ours, PARENT) or self._is_old(ours)):
            return False  # The parent's copy may be old, and a child has the original.
        if ours and leads_up and self.age and hops(message) == [PARENT, forwarder.node_name]:
            message.stamp = b""  # It is this node's own value, and so no copy that may be dropped.
        forwarder.take_retained(message)
        if is_repair:
            message.is_repair = not message.is_passing
            if self._stays_busy() and self._router.store.retained.lacks_copies and not ours:
                message.audience = self._askers
        if (
            leads_up
            and not message.is_passing
            and (self.has_sent_retained or forwarder.backlog.count)
        ):
            self.offer(topic, True)
        return True

    def on_control(self, kind: str, entries: list[Any], asks_all: bool = False) -> None:
        limits = self._router.limits
        for entry in entries:
            topic = b"" + entry[0]
            if not check_topic(topic, limits.topic_bytes, limits.topic_levels):
                raise ValueError
        if kind == "offer" and self._offered is None:
            self._offered = [(topic, digest, whose) for topic, digest, whose in entries]
            self._offers_all |= bool(asks_all)
            if not self._stays_busy():
                self._askers = None
            self._was_offered = True
        elif kind == "ask" and self._awaits_answer:
            self._awaits_answer = False
            self._owed += [entry[0] for entry in entries]
        else:
            raise ValueError
        self._after = self.forwarder.backlog.newest

    def has_asked(self) -> bool:
        """Tell whether the neighbour has been told all that is wanted of it."""
        interest = self.forwarder.interest
        return self._again is None and (not interest or interest.is_idle())

    def is_idle(self) -> bool:
        """Tell whether the neighbour has been offered everything, and sent what it asked for."""
        is_gathering = self._topics or self._scan or self._offers_all or self._batch
        return not (is_gathering or self._awaits_answer or self._owed)

    def work(self) -> bool:
        forwarder = self.forwarder
        if self._again is not None and forwarder.interest and forwarder.interest.is_idle():
            if self.peer.knows_again:
                self.peer.tell("again", self._again)
            else:
                self._asks_all = True
            self._again = None
        if forwarder.has_sent_gap and not forwarder.backlog.unread():
            forwarder.has_sent_gap = False
            self.offer()
        is_due = self._offered is not None or self._asks_all or self._rounds or not self.is_idle()
        if not (is_due and forwarder.has_delivered(self._after)):
            return False
        for step in range(self._router.limits.turn_records):
            if self._router.clock.is_late(step):
                break
            if not self.peer.has_room(0):
                return False
            if self._owed:
                self._repair(self._owed.pop())
            elif self._offered is not None:
                self._answer(self._offered)
                self._offered = None
            elif self._awaits_answer or not self._gather():
                return False
        return True

    def _stays_busy(self) -> bool:
        """Prolong the round of asking. Return False if it had ended, and so starts anew."""
        last, uptime = self._busy_at, self._router.clock.uptime
        self._busy_at = uptime
        return uptime - last < _ROUND_SECONDS or self._offered is not None

    def _is_outdated(self, message: Message) -> bool:
        """Tell whether a child's value must not fill the gap that a dropped copy has left."""
        if is_handed_back(message) and hops(message)[-1] != PARENT:
            return True  # Only an ancestor's own value is safe, as that is never dropped.
        topic, neighbours = message.topic, self._router.neighbours
        return any(isinstance(one, Forwarder) and one.has_replaced(topic) for one in neighbours)

    def _is_overtaken(self, message: Message, is_repair: bool) -> bool:
        """Tell whether a value from one of the child's earlier starts is older than ours."""
        if not (is_repair or self.age):
            return False
        clock, ours = self._router.clock, self._value(message.topic)
        boot, uptime, date, seq, route = read(message, clock)
        if not ours or boot == self.child_boot:
            return False
        our_boot, our_uptime, our_date, our_seq, _ = read(ours, clock)
        if boot == our_boot:  # A store that was copied while it ran gives no other sign of it.
            is_later = (our_uptime, our_seq * (ours.qos > 0)) > (uptime, seq)
            return is_later and route == self.forwarder.hop
        if is_repair or came_from(ours, self.forwarder.hop):
            return self.age > 0 and our_date > date > 0
        return our_date >= date

    def _is_old(self, value: Message | None) -> bool:
        """Tell whether a value may have been replaced or deleted since this store was copied."""
        is_doubted = self.age and self.forwarder.leads_up
        return bool(is_doubted and value and value.boot not in (0, self._router.clock.boot))

    def _source_of_old(self, topic: bytes, whose: int) -> int:
        """A parent that had this value, and has none now, has seen it deleted."""
        export = self.forwarder.export
        was_sent = whose == _YOURS or any(not is_exception(f) and matches(f, topic) for f in export)
        return _DOUBT if was_sent and self.age == history.OUTDATED else _YOURS

    def _is_restoring(self, forwarder: Forwarder) -> bool:
        return history.joined(forwarder.backlog)[1] == history.RESTORING

    def _end_doubt(self) -> bool:
        """An empty offer is answered only after the values that the earlier ones have brought."""
        if self._rounds == 1:
            self.peer.tell("offer", (), False)
            self._rounds, self._awaits_answer = 2, True
        elif self._is_restoring(self.forwarder):
            self._rounds, self._may_end_doubt = 0, False
        else:
            router = self._router
            router.retainer.flush()
            try:
                join = router.clock.boot, history.OWN
                history.save(router.store, self.forwarder.backlog, join=join)
            except StoreError:
                pass  # The next connection compares them again.
            self.age, self._rounds = history.CURRENT, 0
        return False

    def _may_hand_back(self, topic: bytes) -> bool:
        message, interest = self._value(topic), self.forwarder.interest
        if not (message and interest and hops(message)[-1] == PARENT):
            return False
        return is_handed_back(message) or interest.keeps_fresh(message)

    def _value(self, topic: bytes) -> Message | None:
        message = self._router.retainer.get(topic)
        return message.own() if message and not message.expired() else None

    def _describe(self, topic: bytes) -> tuple[int, int]:
        """Return a checksum of the topic's value, 0 for none, and whose the value is."""
        message, digest = self._value(topic), 0
        if not message:
            return 0, _YOURS
        for piece in self._router.store.chunks(message):
            digest = crc32(piece, digest)
        digest = crc32(message.payload, digest) or 1
        is_yours = came_from(message, self.forwarder.hop) or is_handed_back(message)
        return digest, _YOURS if is_yours else _MINE

    def _gather(self) -> bool:
        """Take one step towards the next offer. Return False if there is nothing to offer."""
        topic, in_doubt = b"", False
        if self._topics:
            topic, in_doubt = self._topics.popitem()
        elif self._scan:
            for record in self._scan:
                topic = topic_of(record)
                break
            else:
                self._scan = None
        elif self._offers_all:
            self._offers_all = False
            self._rounds = int(self.age > 0 and self._may_end_doubt)
            self._router.retainer.flush()
            self._scan = self._router.store.retained.scan()
        elif not (self._batch or self._asks_all):
            return self._rounds > 0 and self._end_doubt()
        batch = self._batch
        if topic and self.age and self._is_old(self._value(topic)) and self._may_send(topic):
            digest, whose = self._describe(topic)
            if whose == _YOURS or self.forwarder.is_subscribed_to(topic):
                batch.append((topic, digest, self._source_of_old(topic, whose)))
        elif (
            topic and (in_doubt or self.forwarder.is_subscribed_to(topic)) and self._may_send(topic)
        ):
            digest, whose = self._describe(topic)
            is_copy = whose == _YOURS and self.forwarder.leads_up
            if in_doubt or (digest and (not is_copy or self._may_hand_back(topic))):
                batch.append((topic, digest, _DOUBT if in_doubt and whose else whose))
        is_last = not (self._topics or self._scan) and (batch or self._asks_all)
        if is_last or sum(len(entry[0]) + _ENTRY_BYTES for entry in batch) > _BATCH_BYTES:
            self.peer.tell("offer", batch, self._asks_all)
            self._batch, self._asks_all, self._awaits_answer = [], False, True
        return True

    def _answer(self, entries: Sequence[Any]) -> None:
        asked = []
        for topic, theirs, their_source in entries:
            ours, our_source = self._describe(topic)
            if ours == theirs:
                continue
            if self.forwarder.leads_up:
                if our_source == _YOURS or their_source == _MINE:
                    asked.append([topic])
            elif their_source != _DOUBT and (
                not ours or (their_source == _MINE and our_source == _YOURS)
            ):
                asked.append([topic])
            else:
                self._owed.append(topic)
        self.peer.tell("ask", asked)

    def _may_send(self, topic: bytes) -> bool:
        return self.peer.fits(topic) and not self.forwarder.hides(topic)

    def _repair(self, topic: bytes) -> None:
        store, forwarder = self._router.store, self.forwarder
        message = self._value(topic)
        if not message:
            # Where copies give way, having none does not mean that the value has been deleted.
            if forwarder.leads_up or (
                self._router.store.retained.lacks_copies and not self._has_deleted
            ):
                return
            message = Message(topic, b"", 0, True)
        elif not store.is_intact(message):
            return
        record = store.retained.find(topic)[1] if message.boot else None
        is_on_its_way = record and forwarder.backlog.options_in(record, message.seq) >= 0
        if self._may_send(topic) and not is_on_its_way:
            self.peer.forward(message, False, True)
