"""What comes down one upstream connection.

A Guaranteed message is acknowledged once it is on disk. If the router says so it waits here,
and so does the broker. Nothing that the bridge sent up comes back in.
"""

from collections import deque

from paho.mqtt.client import MQTTMessage

from midge.compat import ticks_diff
from midge.core.router import FULL
from midge.forward import stamp
from midge.message import Message
from midge.topics.filters import check_topic
from midge_host.upstream.client import Client
from midge_host.upstream.mirror import Mirror
from midge_host.upstream.own_retained import OwnRetained
from midge_host.upstream.state import UpstreamState
from midge_host.upstream.subscriptions import Subscriptions
from midge_host.upstream.translation import Outgoing

_RETRY_MS = 250
_WAITING_MAX = 10_000  # Only a broker that keeps no window sends this many unacknowledged.
_ECHO_MS = 10_000  # of silence, after which an echo is not coming
_ECHOES_MAX = 100_000
_COPIES_MS = 1000
_IDLE_MS = 1000
INBOUND = b"I"  # in the record of losses, in place of a backlog's kind


class Inbound:
    def __init__(
        self,
        upstream: UpstreamState,
        client: Client,
        subscriptions: Subscriptions,
        ours: OwnRetained,
    ) -> None:
        node, memory, window = upstream.broker.node, upstream.memory, upstream.settings.window
        self._node = node
        self._spool = upstream.forwarder
        self._client = client
        self._translator = upstream.translator
        self._subscriptions = subscriptions
        self._echoes = memory.echoes
        self._unsent = memory.unsent
        self._orphans = memory.orphans
        self._told_orphans: list[bytes] = []  # to forget after the commit
        self._own_retained = ours
        self._mirror = Mirror(memory.mirrored, ours, subscriptions, window, node.clock.now)
        self._waiting: deque[tuple[Message | None, MQTTMessage | None]] = deque()
        self._routed: list[MQTTMessage] = []  # to acknowledge after the commit
        self._busy_at = self._tried_at = node.clock.now
        self._last: tuple[str, bytes | bytearray, int, set[int]] = ("", b"", 0, set())
        # Retained topics that came down while older messages of ours were still on their way up.
        self._contested = memory.contested

    def receive(self, arrived: MQTTMessage) -> None:
        self._mirror.count_arrival()
        message = self._screen(arrived)
        self._busy_at = self._node.clock.now
        if arrived.qos:
            self._enqueue(message, arrived)
        elif message and message.retain and self._waiting:
            self._enqueue(message, None)
        elif message:
            self._route(message)

    def on_sent(self, sent: Outgoing) -> None:
        topic = sent.topic.removeprefix(self._translator.prefix).encode()
        if sent.retain:
            self._own_retained.on_sent(topic, sent.payload)
        if sent.retain and not sent.qos:  # The broker will not confirm a QoS 0 value.
            self._mirror.forget(topic)
        # MQTT 3.1.1 sends us our own messages, which we know again by their digests.
        if not self._client.mqtt5 and self._subscriptions.covers(topic):
            self._busy_at = self._node.clock.now
            echoes, digest = self._echoes, self._translator.digest(sent.topic, sent.payload)
            if len(echoes.values) >= _ECHOES_MAX:
                echoes.put(next(iter(echoes.values)), 0)
            echoes.put(digest, echoes.get(digest) + 1)

    def on_retained_upstream(self, ours: Message) -> None:
        """The last value to reach the broker wins, so restore ours if an import displaced it."""
        self._mirror.forget(ours.topic)
        if contested_at := self._contested.get(ours.topic):
            if ours.seq > contested_at:
                self._contested.put(ours.topic, 0)
            local = self._node.router.retainer.get(ours.topic)
            is_theirs = not local or stamp.came_from(local, self._translator.route)
            if is_theirs and ours.payload != (local.payload if local else b""):
                again = Message(ours.topic, ours.payload, ours.qos, True)
                again.properties, again.expiry = ours.properties, ours.expiry
                self._enqueue(self._translator.stamped(again), None)

    def tick(self, now: int) -> int:
        """Called after each commit."""
        if not self._node.store.needs_commit():
            for arrived in self._routed:
                self._client.acknowledge(arrived)
            self._routed.clear()
            while self._told_orphans and not self._waiting:
                self._orphans.put(self._told_orphans.pop(), 0)
            if not self._spool.backlog.count:
                self._contested.clear()
        for topic in self._mirror.deleted(now, bool(self._waiting)):
            self._delete(topic)
        if self._waiting:
            if ticks_diff(now, self._tried_at) >= _RETRY_MS:
                self._route_waiting()
            return 0 if self._routed and not self._waiting else _RETRY_MS
        if self._echoes.values and ticks_diff(now, self._busy_at) >= _ECHO_MS:
            self._echoes.clear()
        return _IDLE_MS

    def _delete(self, topic: bytes) -> None:
        local = self._node.router.retainer.get(topic)
        is_theirs = local and stamp.came_from(local, self._translator.route)
        if not local and self._orphans.get(topic):
            deletion = self._translator.stamped(Message(topic, b"", 1, True))
            deletion.audience = []  # It goes to the boards, but nobody here has had the value.
            self._enqueue(deletion, None)
            self._told_orphans.append(topic)
        elif is_theirs or self._own_retained.is_confirmed(topic):
            # The mirror still lists the topic, so the deletion is repeated if a crash undoes it.
            # Otherwise the next check finds no local value, and drops the topic from the mirror.
            self._enqueue(self._translator.stamped(Message(topic, b"", 1, True)), None)
        else:
            self._mirror.forget(topic)
            self._own_retained.forget(topic)

    def _enqueue(self, message: Message | None, arrived: MQTTMessage | None) -> None:
        self._waiting.append((message, arrived))
        if len(self._waiting) == 1:
            self._route_waiting()
        elif len(self._waiting) > _WAITING_MAX:
            self._client.abort("it keeps sending while a destination here is full")

    def _route_waiting(self) -> None:
        self._tried_at = self._node.clock.now
        while self._waiting:
            message, arrived = self._waiting[0]
            if message and self._route(message) == FULL:
                return
            self._waiting.popleft()
            if arrived:
                self._routed.append(arrived)

    def _route(self, message: Message) -> int:
        router = self._node.router
        if message.retain:
            self._spool.take_retained(message)
        if message.retain and not message.size:
            self._own_retained.forget(message.topic)
        if message.retain and self._spool.backlog.count:
            self._contested.put(message.topic, router.store.last_seq())
        return router.route(message, self._spool, True)

    def _screen(self, arrived: MQTTMessage) -> Message | None:
        """Return the message to route, or None if it is to go nowhere."""
        monitor, translator = self._node.monitor, self._translator
        if not arrived.topic.startswith(translator.prefix):
            return None
        topic = arrived.topic.removeprefix(translator.prefix).encode()
        if arrived.retain and arrived.payload:
            self._mirror.hear(topic)
        if self._own_retained.takes(topic, arrived) or self._is_echo(arrived):
            return None
        message = translator.downward(arrived)
        if not self._fits(message):
            text = f"a message on {arrived.topic[:80]!r} from upstream is beyond our limits"
            monitor.event("dropped/upstream_limits", text, True)
            self._note_loss(arrived)
        elif not self._subscriptions.admits(message.topic):
            monitor.count("dropped/not_imported")
        elif self._subscriptions.is_stale(arrived, message.topic):
            monitor.blame("dropped/link_down", self._spool.backlog.name, message.topic)
            if self._subscriptions.covers(message.topic):
                self._note_loss(arrived)
        elif self._is_news(arrived, message):
            return message
        return None

    def _note_loss(self, arrived: MQTTMessage) -> None:
        losses = self._node.router.losses
        losses.note(INBOUND, self._spool.backlog.name, 1, arrived.qos > 0)
        losses.save()

    def _fits(self, message: Message) -> bool:
        limits = self._node.limits
        return (
            check_topic(message.topic, limits.topic_bytes, limits.topic_levels)
            and message.size <= limits.packet_bytes
            and len(message.topic) + len(message.properties) <= self._node.store.record_bytes() // 2
        )

    def _is_echo(self, arrived: MQTTMessage) -> bool:
        if self._client.mqtt5:
            return self._translator.is_ours(arrived)
        if arrived.retain or not self._echoes.values:
            return False
        digest = self._translator.digest(arrived.topic, arrived.payload)
        due = self._echoes.get(digest)
        self._echoes.put(digest, max(0, due - 1))
        return due > 0

    def _is_copy(self, arrived: MQTTMessage) -> bool:
        """Some brokers send a message once for each of our filters that it matches."""
        now = self._node.clock.now
        identifiers = set(getattr(arrived.properties, "SubscriptionIdentifier", ()))
        topic, payload, when, seen = self._last
        is_same = (topic, payload) == (arrived.topic, arrived.payload)
        if is_same and identifiers and not identifiers & seen and now - when < _COPIES_MS:
            seen |= identifiers
            return True
        self._last = arrived.topic, arrived.payload, now, identifiers
        return False

    def _is_news(self, arrived: MQTTMessage, message: Message) -> bool:
        is_changed = message.retain and self._mirror.note(message)
        if self._subscriptions.is_repeat(arrived):
            return self._replaces_local(message, is_changed)
        if not self._client.mqtt5:
            self._recover_retain_flag(message)
        return not self._is_copy(arrived)

    def _replaces_local(self, theirs: Message, is_changed: bool) -> bool:
        """A value that the broker merely repeats must not undo what has happened here since."""
        local, backlog = self._node.router.retainer.get(theirs.topic), self._spool.backlog
        if not local:
            if self._unsent.get(theirs.topic):
                return False
            # Our deletion may be on its way up.
            return is_changed or self._spool.has_delivered(self._spool.deleted_at)
        if local.payload == theirs.payload:
            return False
        if stamp.came_from(local, self._translator.route):
            return True
        return is_changed and not (backlog.holds(local.seq, 1) or self._unsent.get(theirs.topic))

    def _recover_retain_flag(self, live: Message) -> None:
        """MQTT 3.1.1 sets the retain flag only on what it repeats to a new subscription."""
        if local := self._node.router.retainer.get(live.topic):
            if not live.size:
                live.retain = True
                self._mirror.forget(live.topic)
            elif local.payload != live.payload:
                self._subscriptions.ask_for_retained(live.topic)
