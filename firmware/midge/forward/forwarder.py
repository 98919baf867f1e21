"""One neighbour's spool and filters: a child's, the parent's or an upstream broker's.

A message leaves the spool only when the neighbour has acknowledged it, and
never goes back to the neighbour that it came from. A NeighbourConnection moves the packets.

What a durable subscriber wants waits through any outage, and so do Direct
messages on their way up. Everything else is forgotten with the connection.
"""

from midge.compat import TYPE_CHECKING, Any, Sequence, const
from midge.core.destination import DROP, KEEP, NOW, Destination
from midge.core.node import Node
from midge.core.subscriber import Subscriber
from midge.errors import MidgeError, StoreError, quoted
from midge.forward.handover import Handover
from midge.forward.interest import DIRECT, DURABLE, Interest, may_cross
from midge.forward.stamp import PARENT, is_handed_back, read
from midge.forward.traffic import Traffic
from midge.message import Message
from midge.store.backlog import SENT_AHEAD, SKIP
from midge.store.records import read_message
from midge.topics.filters import EITHER, compile_filter, filter_text, is_exception, matches

if TYPE_CHECKING:
    from midge.forward.connection import NeighbourConnection, SparingConnection
    from midge.forward.state import StateTopics
    from midge.link.link import Link

LASTING = const(0x20)  # This option bit makes a message outlive the connection.
GAP = b"$SYS/mesh/gap/"  # The last level names the node whose spool has missed messages.
_RELEASES_MAX = const(256)  # A power cut may undo this many. A peer's marks make that harmless.
# Numbers that are sent ahead stay this close to a stored one, and a start skips as many. So none
# is given out twice, even on a board whose random boot ids repeat.
_AHEAD_MAX = const(4096)


def _tell_neighbours(destination: Destination, compiled: bytes) -> None:
    for other in destination.router.neighbours:
        if isinstance(other, Forwarder) and other.interest and other is not destination:
            other.interest.changed(compiled, destination.id)


class Forwarder(Subscriber):
    online = False
    connection: "NeighbourConnection | None" = None
    sparing: "SparingConnection | None" = None  # This is the connection, if it can spare the flash.
    interest: Interest | None = None
    link: "Link | None" = None  # Only a connection to another Midge node runs over a link.
    peer_name = b""
    # The neighbour sends what these filters match without being asked. None means unknown.
    unasked: Sequence[bytes] | None = None
    has_sent_gap = False  # The spool has missed messages, and so perhaps retained values.
    gap_options = LASTING | 1
    _state: "StateTopics | None" = None
    connected_at = _delivered_to = 0  # These are sequence numbers.
    mark = (0, 0)  # The neighbour has all that this boot id sent, up to this number.
    newest_known = 0  # Any later message in the spool has overtaken those that were sent ahead.
    _releases = 0
    _saves_direct = False  # pick() tells plan() this about the message that is being routed.

    def __init__(
        self, node: Node, kind: bytes, name: bytes, settings: dict[str, Any] | None
    ) -> None:
        """Claim or create a spool. It leads down if there are no settings, and otherwise up."""
        router = node.router
        found = [backlog for backlog in node.backlogs(kind) if backlog.name == name]
        super().__init__(router, found[0] if found else None)
        if not found:
            try:
                node.store.define(self.backlog, kind, name, b"")
            except MidgeError:
                super().remove()
                raise
        if _tell_neighbours not in node.hooks.on_interest:
            node.hooks.on_interest.append(_tell_neighbours)
        self.leads_up = settings is not None
        self.node_name = node.name.encode()
        self.hop = PARENT if self.leads_up else name  # This names the neighbour in a stamp's route.
        # Any recovered message may be a deletion.
        self.deleted_at = self._recovered_to = self.backlog.newest
        self.traffic = Traffic()
        self.ahead: list[int] = []  # These numbers were sent ahead, and await an answer.
        self._arrived: list[int] = []  # These were answered, so a stored copy need not be sent.
        if self.leads_up and router.handover is None:
            router.handover = Handover(router)
        if self.leads_up and found:
            node.store.take_seq(_AHEAD_MAX)
        settings = settings or {}
        usual = node.store.spool_bytes() if self.leads_up else self.backlog.quota
        self.backlog.quota = settings.get("quota", usual)
        self.backlog.when_full = settings.get("when_full", SKIP)
        texts = settings.get("export", ["#"] * self.leads_up)
        self.export = [compile_filter(text.encode(), EITHER) for text in texts]
        if settings.get("state"):
            from midge.forward.state import StateTopics

            self._state = StateTopics(node.store, self.backlog, settings["state"])
        self.disconnect()
        for compiled in self.export:
            if not self.want(compiled, self.level(compiled)):
                text = "no room to export %s" % quoted(filter_text(compiled))
                router.monitor.event("link/filter_refused", text, True)
        router.neighbours.append(self)

    def connect(self, connection: "NeighbourConnection", delivered_to: int = 0) -> None:
        """Start sending, after the messages that the neighbour is known to have."""
        self.disconnect()
        self.connection, self.online = connection, True
        self.interest = Interest(self, connection)
        self.connected_at, self._delivered_to = self.router.store.last_seq(), delivered_to
        self.rewind()

    def disconnect(self) -> None:
        self.interest = self.link = self.sparing = None
        self.online = False
        self._recall()
        self.traffic.older = self.traffic.newer = self.router.clock.uptime, self.backlog.size
        for compiled, _, level in list(self.router.trie.filters(self.id)):
            if level != DURABLE:
                self.want(compiled, 0)
        self.connection = None  # This comes last, as a peer repeats the call while it is set.

    def remove(self) -> None:
        super().remove()
        self.router.neighbours.remove(self)

    def level(self, compiled: bytes) -> int:
        return (self.router.trie.get(compiled, self.id) or (0, 0))[1]

    def want(self, compiled: bytes, level: int) -> bool:
        """Note how much the neighbour wants a filter, if there is room. An exported one stays."""
        try:
            if level == DURABLE or compiled in self.export:
                self.subscribe(compiled, LASTING | 1, level)
            elif level:
                self.subscribe(compiled, int(level > DIRECT), level)
            else:
                self.unsubscribe(compiled)
        except MidgeError:
            return False
        return True

    def release(self, seq: int) -> None:
        """Let go of a message. A long drain does not wait for a commit after every window."""
        if seq in self.ahead:
            self.release_ahead(self.ahead.index(seq), 1)
        else:
            self._releases = (self._releases + 1) % _RELEASES_MAX
            self.backlog.release(seq, self._releases > 0 and self.backlog.unread())
        self.wake()

    def release_ahead(self, place: int, count: int) -> None:
        """Take the answers to so many of the numbers in self.ahead, from this place on."""
        numbers, handover = self.ahead[place : place + count], self.router.handover
        assert handover
        self._arrived += numbers
        handover.on_stored(self, numbers[0], numbers[-1])
        del self.ahead[place : place + count]

    def may_send_ahead(self, message: Message) -> bool:
        """Tell whether a message could go out now, unstored, and overtake nothing."""
        sparing = self.sparing
        return sparing is not None and self.is_caught_up(1) and sparing.may_send_ahead(message)

    def is_caught_up(self, count: int) -> bool:
        """Tell whether so many messages may take numbers with no record, and prepare for that."""
        backlog, store = self.backlog, self.router.store
        if backlog.unread() or self.interest is None or not self.interest.is_idle():
            return False
        if not store.last_seq() + count - _AHEAD_MAX <= backlog.newest <= store.committed_seq():
            return False
        # A mark for a number with no record says nothing about the messages of earlier starts.
        if recovered_to := self._recovered_to:
            if 0 < backlog.unsaved <= recovered_to or not self.has_delivered(recovered_to):
                return False
            self._recovered_to = 0
        self.newest_known = backlog.newest
        self._arrived.clear()  # The copies have all been read, or dropped.
        return True

    def may_queue(self, size: int) -> bool:
        return self.sparing is not None and self.sparing.may_queue(size)

    def _recall(self) -> None:
        """Stop waiting for answers to what was sent ahead, and have it stored."""
        if self.ahead and self.router.handover:
            self.router.handover.is_due = True
            self.ahead.clear()

    def has_delivered(self, seq: int) -> bool:
        """Tell whether every message up to this number has left the spool."""
        backlog = self.backlog
        is_sent = backlog.cursor.seq >= min(seq, backlog.newest)
        return is_sent and not (backlog.flight and min(backlog.flight) <= seq)

    def rewind(self) -> None:
        self._recall()
        self.backlog.rewind()
        self.wake()

    def wake(self) -> None:
        if self.connection is not None:
            self.connection.wake()

    def starve(self) -> bool:
        return True  # Only Direct messages go out unstored, and the connection closes itself.

    def pick(self, message: Message, options: int, origin: object) -> Destination | None:
        self._saves_direct = self.leads_up and options & LASTING > 0
        is_wanted = origin is not self and (self.online or options & LASTING)
        if not (is_wanted and may_cross(message.topic)):
            return None
        return None if message.is_repair and self.offer_instead(message) else self

    def offer_instead(self, repair: Message) -> bool:
        """Offer a repaired retained value in place of sending it, or return False."""
        return False

    def plan(self, message: Message, qos: int) -> int:
        if self._saves_direct:
            size = message.size + len(message.topic) + len(message.properties) + len(message.stamp)
            self.traffic.note(1, size, message.topic)
            if not self.online:
                self.traffic.note_size(self.router.clock.uptime, self.backlog.size)
        if qos or (message.retain and not message.size):
            return KEEP
        if message.first_chunk or message.size > 2 * self.router.limits.buffer_bytes:
            is_flowing = False
        elif message.topic.startswith(b"$SYS/node/") and self.link is not None:
            return NOW  # Behind the spool, a node that is catching up would seem silent.
        else:
            is_flowing = self._is_flowing(message)
        if not (self._saves_direct or message.retain):
            return super().plan(message, 0)
        if is_flowing and (self.has_room(0) or self.may_queue(message.size + len(message.topic))):
            return NOW
        return KEEP if self.online or self._saves_direct else DROP

    def _is_flowing(self, message: Message) -> bool:
        # A refusal could put what is in flight behind a retained value, and so undo it.
        waits = self.backlog.unread() or (message.retain and self.backlog.flight)
        return not (waits or (self.link is not None and self.link.is_stalled()))

    def tombstone(self, message: Message) -> int:
        self.deleted_at = self.router.store.last_seq() + 1
        return 0

    def exports_by_name(self, compiled: bytes) -> bool:
        """A bare # names nothing, and leaves each child to its own export."""
        is_bare = compiled in (b"\xfd", b"\xfc/\xfd") or compiled.startswith(b"$SYS/mesh/")
        return compiled in self.export and not is_bare

    def gap_topic(self) -> bytes:
        return GAP + self.node_name

    def lose(self, cause: str, topic: bytes, is_guaranteed: bool) -> None:
        """Record a message that was wanted beyond the link, and will not get there."""
        backlog = self.backlog
        self.router.monitor.blame(cause, backlog.name, topic)
        self.router.losses.note(backlog.kind, backlog.name, 1, is_guaranteed)
        self.router.losses.save()

    def ask_for_retained(self, asker: Destination, compiled: bytes) -> None:
        if (
            self.connection
            and asker is not self
            and may_cross(compiled)
            and compiled[:1] != b"\xfe"
        ):
            self.connection.ask_again(asker, compiled)

    def take_retained(self, message: Message) -> None:
        """Decide whether a value from the neighbour gets a copy here."""
        retainer, interest = self.router.retainer, self.interest
        if interest and message.size and not retainer.get(message.topic):
            is_fresh = interest.keeps_fresh(message)
            try:
                message.is_passing = not (is_fresh and retainer.has_room(message))
            except StoreError:
                return  # The flash is failing, which the router deals with.
            if message.is_passing:
                self.router.store.retained.lacks_copies |= is_fresh or bool(
                    interest.matching(message.topic)
                )

    def drop_copy(self, topic: bytes) -> None:
        self.router.retainer.drop(topic)

    def has_replaced(self, topic: bytes) -> bool:
        """Tell whether the neighbour is known to hold a value whose copy is no longer here."""
        return False

    def hides(self, topic: bytes) -> bool:
        """Tell whether not even the name of a topic may reach the neighbour."""
        is_excepted = any(is_exception(f) and matches(f[1:], topic) for f in self.export)
        return is_excepted or not may_cross(topic)

    def has_room(self, qos: int) -> bool:
        return self.connection is not None and self.connection.has_room(qos)

    def deliver(self, message: Message, options: int) -> None:
        assert self.connection
        self.connection.forward(message, False)

    def work(self) -> bool:
        for step in range(self.router.limits.turn_records):
            if self.router.clock.is_late(step):
                break
            is_pruning = False
            if self.interest is not None:
                if not self.interest.is_idle() and self.has_room(0) and self.interest.step():
                    continue
                is_pruning = self.interest.prune()
            if not (self.backlog.unread() and self._may_send_stored()):
                if not is_pruning:
                    return False
            elif (message := self._read_next()) is not None:
                assert self.connection
                self.connection.forward(message, True)
        return True

    def _may_send_stored(self) -> bool:
        # The answers to what was sent ahead decide which stored copies are due.
        has_room = self.has_room(1) and not self.ahead
        return has_room and not self.backlog.window_is_full(self.router.store.window)

    def _read_next(self) -> Message | None:
        """Read one record of the spool, and return its message if that is to be sent."""
        if self._state is not None and self._state.look_ahead():
            return None
        if record := self.backlog.next(1):
            message = read_message(record, self.router.clock)
            if not self._has_arrived(message) and self._is_due(message, self.backlog.options):
                return message
            self.backlog.release(message.seq)
        return None

    def _has_arrived(self, message: Message) -> bool:
        if self.backlog.options & SENT_AHEAD:
            message.sent_as = read(message, self.router.clock)[3]
            if message.sent_as in self._arrived:
                return True
        boot, number = self.mark
        is_marked = message.boot == boot and (message.sent_as or message.seq) <= number
        return is_marked or message.seq <= self._delivered_to

    def _is_due(self, message: Message, options: int) -> bool:
        lasts = options & LASTING and (options & 3 or self.leads_up)
        if message.seq <= self.connected_at and not lasts:
            self.lose("dropped/link_down", message.topic, options & 3 > 0)
            return False
        if message.topic.startswith(GAP) and not message.stamp:
            self.has_sent_gap = True
        may_be_old = message.retain and is_handed_back(message)
        if may_be_old and not self.router.retainer.get(message.own().topic):
            return False  # The value was deleted while it waited.
        if self._state is not None and self._state.is_superseded(message):
            self.router.monitor.count("dropped/superseded")
            return False
        return self._is_deliverable(message)
