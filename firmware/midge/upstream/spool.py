"""An upstream broker's spool, with all else that outlives a connection to it."""

import os
from binascii import hexlify

from midge.clock import random_id
from midge.compat import Any, Iterator, const, ticks_diff
from midge.core.dead_letters import ADDRESS, add_dead_letter, find_queue
from midge.core.destination import KEEP, NOW, Destination
from midge.core.kinds import UPSTREAM
from midge.core.node import Node
from midge.errors import MidgeError
from midge.forward import stamp
from midge.forward.forwarder import GAP, Forwarder
from midge.message import Message
from midge.mqtt.inbox import inbox_of
from midge.store.records import read_message
from midge.topics.filters import EITHER, compile_filter, matches
from midge.upstream.notes import TOPICS_MAX, Notes, Table
from midge.upstream.presence import Presence
from midge.upstream.suspects import Suspects
from midge.upstream.translation import Translator

# These facts say that the broker lacks retained values, as it lost them or the spool was full.
LOST = const("lost")
SKIPPED_FROM = const("skipped from")  # a sequence number

_FILTER_ASIDE_SECONDS = const(60)
_FILTERS_MAX = const(0xFFFF)  # The router has its own limit.
# An older message from a child is part of a backlog: its own, or else one from further down.
_LIVE_SECONDS = const(2)
_LAGGING_SECONDS = const(30)
_MARGIN_BYTES = const(512)
_WITNESS_BYTES = const(4096)


class PrivateSpool(Forwarder):
    """A spool that leads out of the mesh, and so takes nothing from an inbox inside it."""

    def __init__(self, node: Node, name: bytes, settings: dict[str, Any]) -> None:
        export = settings["export"] + [GAP.decode() + "+"]
        super().__init__(node, UPSTREAM, name, dict(settings, export=export, state=None))
        self.node, self.hop = node, stamp.UPSTREAM + name

    def pick(self, message: Message, options: int, origin: object) -> Destination | None:
        if message.topic.startswith(b"$") and self._is_for_inbox_inside(message.topic):
            return None
        return super().pick(message, options, origin)

    def _is_for_inbox_inside(self, topic: bytes) -> bool:
        router = self.router
        for reader in router.destinations.values() if inbox_of(topic) else ():
            for compiled, _, _ in () if reader.leads_up else router.trie.filters(reader.id):
                if matches(compiled, topic):
                    return True
        return False

    def give_up(self, message: Message, cause: str) -> bool:
        """Make a spooled message a dead letter. Return False if there is no room for it."""
        message.stamp = stamp.make(*stamp.read(message, self.node.clock))
        return add_dead_letter(self.router, message, self.backlog.name, cause.encode())


class Spool(PrivateSpool):
    translator_class = Translator
    direct_room = 0  # So many bytes of Direct messages may go out without being stored.
    lone_sends = 0  # So many more messages go one at a time, as one of them may be at fault.
    wary_until = 0  # After a refusal they go singly up to this uptime, so that none overtakes.
    was_paced = False
    _extra = 0  # The quota has been raised by so many bytes.
    slowed_until = 0  # It has dropped messages, so up to this uptime live ones keep the pace too.
    epoch = 0  # Subscription identifiers begin with this.
    resumes_until = 0  # Up to this uptime, a new connection carries on where the last ended.
    _allowed = _live = _paced_at = 0  # The first counts thousandths of a message.

    def __init__(self, node: Node, settings: dict[str, Any]) -> None:
        self.name, self.settings = settings["name"], settings
        self.notes = notes = Notes(node, self.name.encode())
        self.facts = facts = notes.table("fact")
        self.filters = notes.table("filter")  # The broker's session has these, at these levels.
        self.heard = notes.topic_table("heard")  # checksums of the retained values that it has sent
        self.deleted = notes.topic_table("deleted")  # topics whose deletion here it does not have
        self.contested = notes.table("contested")  # See Inbound, also for the echoes.
        self.echoes = notes.table("echo")
        self.heard_echoes = Table("", None)  # by packet id, in case our answers were lost
        self.filters.most, self.echoes.most = _FILTERS_MAX, 4 * TOPICS_MAX
        if not facts.get("client id"):  # Every broker takes up to 23 letters and digits.
            facts.put("identity", random_id() | 1)
            facts.put("client id", b"midge" + hexlify(os.urandom(8)))
        # All upstreams share a seal, as they may be joined to each other.
        first = [other for other in node.router.neighbours if isinstance(other, Spool)] + [self]
        self.translator = self.translator_class(node, settings, first[0].facts.get("identity"))
        self.presence = Presence(node, self.wake) if settings["presence"] else None
        self.topic_suspects = Suspects(node.clock, TOPICS_MAX, 0)
        self.filter_suspects = Suspects(node.clock, _FILTERS_MAX, _FILTER_ASIDE_SECONDS)
        self.unconfirmed: list[Message] = []  # These Direct messages go again, each in its place.
        self.witnessed: dict[int, None] = {}  # The broker has these already, ahead of their turn.
        self.drain_rate = settings["drain_rate"]
        super().__init__(node, self.name.encode(), settings)
        self.unasked = [compile_filter(text.encode(), EITHER) for text in settings["import"]]
        node.hooks.on_retain.append(self._on_retain)

    def plan(self, message: Message, qos: int) -> int:
        plan = super().plan(message, qos)
        if plan == NOW and message.size >= self.direct_room:
            plan = KEEP
        if plan == KEEP:
            self._prepare_to_keep(message)
        return plan

    def _prepare_to_keep(self, message: Message) -> None:
        # Messages that keep failing must not fill the spool so that no witness can enter.
        backlog, suspects = self.backlog, self.topic_suspects.known
        extra = _WITNESS_BYTES if suspects and message.topic not in suspects else 0
        backlog.quota, self._extra = backlog.quota + extra - self._extra, extra
        is_flowing = self.online and self.node.clock.uptime >= self.slowed_until
        if is_flowing and not (message.stamp and self._is_backlog(message)):
            self._live = min(self._live, backlog.count) + 1
        size = backlog.size + message.size + len(message.properties) + _MARGIN_BYTES
        if size > backlog.quota or self.node.store.is_short:  # Direct messages may give way too.
            self.facts.put(SKIPPED_FROM, self.facts.get(SKIPPED_FROM) or backlog.position or 1)

    def pause_ms(self) -> int:
        """Return how long the next stored message has to wait, so that a drain keeps its pace."""
        rate, now = self.drain_rate, self.node.clock.now
        if self._live or self._allowed >= 1000 or not rate:
            return 0
        elapsed = min(abs(ticks_diff(now, self._paced_at)), 1000)
        self._allowed = min(self._allowed + rate * elapsed, 100 * rate + 1000)
        self._paced_at = now
        return 0 if self._allowed >= 1000 else max(20, 1000 // rate)

    def count_for_pace(self) -> None:
        """Each live message makes room for one more, so that the backlog shrinks under any load."""
        if self._live:
            self._live -= 1
        elif self._allowed >= 1000:
            self._allowed -= 1000

    def has_direct_due(self) -> bool:
        return bool(self.unconfirmed) and self.unconfirmed[0].follows <= self.backlog.cursor.seq

    def disconnect(self) -> None:
        self._live = self.direct_room = 0
        super().disconnect()

    def expect_dead_letter(self) -> None:
        """Make the queue now, so that whoever sees the order change can watch it."""
        try:
            find_queue(self.router, ADDRESS)
        except MidgeError:
            self.node.monitor.count("refused/dead_message")

    def on_requeued(self, topic: bytes) -> None:
        self.topic_suspects.known.pop(topic, None)

    def has_replaced(self, topic: bytes) -> bool:
        return bool(self.heard.get(topic) > 0)

    def is_on_its_way(self, value: Message) -> bool:
        """Tell whether a retained value of the mesh's own may have yet to reach the broker."""
        is_skipped = 0 < self.facts.get(SKIPPED_FROM) <= value.seq
        is_waiting = is_skipped or (self.backlog.count and self.backlog.holds(value.seq, 1))
        return bool(is_waiting) and self.is_subscribed_to(value.topic)

    def owed_topics(self, first: int, last: int) -> Iterator[bytes]:
        """Yield the exported topics with a value in this range that is not in the spool, or b""."""
        for topic in list(self.deleted.values) if first else ():
            yield topic if self.is_subscribed_to(topic) else b""
        for record in self.node.store.retained.scan():
            value = read_message(record)
            is_owed = first <= value.seq <= last and self.backlog.options_in(record, value.seq) < 0
            is_ours = is_owed and not stamp.came_from(value, self.hop)
            yield value.topic if is_ours and self.is_subscribed_to(value.topic) else b""

    def state_of(self, topic: bytes) -> Message | None:
        """Return what the broker should hold for a topic now."""
        state = self.presence and self.presence.state_of(topic)
        state = state or self.router.retainer.get(topic)
        if state:
            return None if state.expired() or stamp.came_from(state, self.hop) else state
        return Message(topic, b"", 1, True) if self.deleted.get(topic) else None

    def on_state_sent(self, state: Message) -> None:
        """The broker has taken what state_of() returned, or has refused it for good."""

    def prepare(self, owed: dict[bytes, None]) -> bool:
        """Add the topics whose state is to go ahead of the spool. True asks for another turn."""
        if self.presence:
            self.presence.add_changes(owed)
        return False

    def on_granted(self, remote: bytes) -> None:
        """The broker has granted a filter, and is about to send its retained values."""

    def on_heard(self, message: Message) -> None:
        """A message has come down, and has yet to be screened."""

    def tell(self, text: str) -> None:
        """A bridge logs what a board has no need to print."""

    def report(self, event: str, text: str) -> None:
        self.node.monitor.event("upstream/" + event, "%s: %s" % (self.name, text), True)

    def _is_backlog(self, message: Message) -> bool:
        clock = self.node.clock
        date = stamp.read(message, clock)[2]
        if not date or clock.date() - date <= _LIVE_SECONDS:
            return not date
        for child in self.router.neighbours:
            if isinstance(child, Forwarder) and stamp.came_from(message, child.hop):
                has_drained = getattr(child.connection, "is_drained", False)
                return not has_drained or clock.date() - date > _LAGGING_SECONDS
        return True

    def _on_retain(self, message: Message, origin: object) -> None:
        topic = message.topic
        if origin is not self:  # Now the note is all that tells an old value from a new one.
            self.heard.save(topic)
        is_deleted = not message.size and origin is not self
        matters = is_deleted and (self.heard.get(topic) or self.is_subscribed_to(topic))
        self.deleted.put(topic, 1 if matters else 0)
