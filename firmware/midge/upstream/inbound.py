"""What comes down one upstream connection.

A Guaranteed message is acknowledged once it is stored. If the router says so it waits here, and
so does the broker. Nothing that went up comes back in.
"""

from midge.compat import const, ticks_diff
from midge.core.retainer import ram_bytes
from midge.core.router import FULL
from midge.errors import quoted
from midge.forward import stamp
from midge.message import Message
from midge.topics.filters import check_topic, is_exception, matches
from midge.upstream.dialogue import Dialogue
from midge.upstream.notes import Table
from midge.upstream.spool import Spool
from midge.upstream.subscriptions import Subscriptions

_INBOUND = const(b"I")  # In the record of losses, this takes the place of a backlog's kind.
_RETRY_MS = const(250)
_IDLE_MS = const(1000)
_QUIET_SECONDS = const(10)  # After this long a silence, an echo is not coming.
_COPIES_MS = const(1000)


class Inbound:
    _has_overflowed = False  # A message could not wait in RAM, so it has to be sent again.
    _waiting_bytes = _tried_at = _busy_at = 0
    _last: tuple[bytes, int, list[int]] = (b"", 0, [])  # a digest, its time, its identifiers

    def __init__(self, spool: Spool, dialogue: Dialogue, subscriptions: Subscriptions) -> None:
        self._spool, self._dialogue, self._subscriptions = spool, dialogue, subscriptions
        self._node, self._translator = spool.node, spool.translator
        self._busy_at = self._node.clock.uptime
        self.waiting: list[tuple[Message | None, int]] = []  # each with its packet id
        # MQTT 3.1.1 sends us our own messages, and these count how many with each digest are due.
        self._echoes = spool.echoes, Table("", None)  # Direct ones are not worth the flash.
        self._echoes[1].most = spool.echoes.most
        if not dialogue.has_session:
            spool.echoes.clear()

    def screen(
        self, message: Message, identifier: int, packet_id: int, duplicate: bool
    ) -> Message | None:
        """Return the message to route, or None if it is to go nowhere."""
        spool, subscriptions, monitor = self._spool, self._subscriptions, self._node.monitor
        remote, self._busy_at = message.topic, self._node.clock.uptime
        topic = self._translator.local_topic(remote)
        if remote and not topic:
            return None
        spool.on_heard(message)
        if self._is_echo(message, packet_id, duplicate):
            return None
        is_copy = identifier and self._is_copy(message, identifier)
        message.topic = topic
        if not self._fits(message):
            text = "a message on %s from upstream is beyond our limits" % quoted(remote[:80])
            monitor.event("dropped/upstream_limits", text, True)
            self._note_loss(message)
        elif not self._is_imported(topic):
            monitor.count("dropped/not_imported")
        elif subscriptions.is_stale(remote, identifier):
            monitor.blame("dropped/link_down", spool.backlog.name, topic)
            if subscriptions.covers(remote):
                self._note_loss(message)
        else:
            message = self.stamped(self._translator.downward(message))
            checksum = self._translator.checksum(message) if message.retain else 0
            is_changed = message.retain and checksum != abs(spool.heard.get(topic))
            if message.retain:
                spool.heard.put(topic, checksum, not message.qos)
            if checksum and subscriptions.is_repeat(remote, identifier):
                return message if self._replaces_local(topic, checksum, is_changed) else None
            if self._dialogue.version < 5:
                self._recover_retain_flag(message, remote)
            return None if is_copy else message
        return None

    def stamped(self, message: Message) -> Message:
        clock = self._node.clock
        message.stamp = stamp.make(clock.boot, clock.uptime, clock.date(), 0, self._spool.hop)
        return message

    def take(self, message: Message | None, packet_id: int) -> None:
        """Route and acknowledge a message, or have it wait."""
        is_ordered = packet_id or (message and message.retain)
        if (is_ordered and (self.waiting or self._has_overflowed)) or (
            not self._route(message, packet_id) and is_ordered
        ):
            self._keep(message, packet_id)

    def on_sent(self, sent: Message) -> None:
        """Expect an echo, which only MQTT 3.1.1 cannot be told to spare us."""
        if self._subscriptions.covers(sent.topic):
            echoes, digest = self._echoes[not sent.qos], self._translator.digest(sent)
            echoes.put(digest, echoes.get(digest) + 1)
            self._busy_at = self._node.clock.uptime

    def on_retained_upstream(self, ours: Message) -> None:
        """The last value to reach the broker wins, so restore ours if one of its displaced it."""
        spool, topic, store = self._spool, ours.topic, self._node.store
        spool.heard.put(topic, 0)
        if not ours.size:
            spool.deleted.put(topic, 0)
        if contested_at := ours.seq and spool.contested.get(topic):
            if ours.seq > contested_at:
                spool.contested.put(topic, 0)
            local = self._node.router.retainer.get(topic)
            is_theirs = not local or stamp.came_from(local, spool.hop)
            checksum = self._translator.checksum(local) if local else 0
            stored = store.message_at(ours.seq) if is_theirs else None
            if stored and self._translator.checksum(stored) != checksum:
                again = Message(topic, store.payload(stored), ours.qos, True)
                again.properties, again.expiry = ours.properties, ours.expiry
                self.take(self.stamped(again), 0)

    def tick(self, now: int) -> int:
        waiting = self.waiting
        if waiting and abs(ticks_diff(now, self._tried_at)) >= _RETRY_MS:
            self._tried_at = now
            while waiting and self._route(*waiting[0]):
                message = waiting.pop(0)[0]
                self._waiting_bytes -= ram_bytes(message) if message else 0
        if self._spool.contested.values and not self._spool.backlog.count:
            self._spool.contested.clear()
        if not waiting and self._node.clock.uptime - self._busy_at >= _QUIET_SECONDS:
            for echoes in self._echoes[0], self._echoes[1], self._spool.heard_echoes:
                echoes.clear()
            self._busy_at = self._node.clock.uptime  # Then the next turns need not look again.
        if (
            self._has_overflowed
            and not waiting
            and ticks_diff(now, self._tried_at) > 20 * _RETRY_MS
        ):
            self._dialogue.end("a destination here was full, so it has to send again")
            self._spool.resumes_until = self._node.clock.uptime + _QUIET_SECONDS
        return _RETRY_MS if waiting else _IDLE_MS

    def _keep(self, message: Message | None, packet_id: int) -> None:
        if not (self.waiting or self._has_overflowed):
            self._tried_at = self._node.clock.now
        size = ram_bytes(message) if message else 0
        has_room = self._waiting_bytes + size <= self._dialogue.ram_bytes
        if self._has_overflowed or not has_room or (message and message.first_chunk < 0):
            self._has_overflowed = True
        else:
            whole = message and self._translator.whole(message)
            self.waiting.append((whole, packet_id))
            self._waiting_bytes += size

    def _route(self, message: Message | None, packet_id: int) -> bool:
        spool, router = self._spool, self._node.router
        if message:
            if message.retain:
                spool.take_retained(message)
                if spool.backlog.count:  # An older value of ours may be on its way up.
                    spool.contested.put_lazily(message.topic, router.store.last_seq())
            message.seq = 0
            if router.route(message, spool, True) == FULL:
                message.seq = router.store.last_seq()
                return False
        if packet_id:
            self._dialogue.acknowledge(0x40, packet_id, 0)
            self._dialogue.has_progressed = True
        return True

    def _note_loss(self, message: Message) -> None:
        losses = self._node.router.losses
        losses.note(_INBOUND, self._spool.backlog.name, 1, message.qos > 0)
        losses.save()

    def _fits(self, message: Message) -> bool:
        limits = self._node.limits
        return (
            check_topic(message.topic, limits.topic_bytes, limits.topic_levels)
            and message.size <= limits.packet_bytes
            and len(message.topic) + len(message.properties) <= self._node.store.record_bytes() // 2
        )

    def _is_imported(self, topic: bytes) -> bool:
        """Tell whether the settings let a topic come down."""
        is_imported = self._spool.settings["follow_subscriptions"] and topic[:1] != b"$"
        for compiled in self._spool.unasked or ():
            if is_exception(compiled) and matches(compiled[1:], topic):
                return False
            is_imported = is_imported or matches(compiled, topic)
        return bool(is_imported) and not (topic[:5] == b"$SYS/" or topic[:6] == b"$admin")

    def _is_echo(self, message: Message, packet_id: int, duplicate: bool) -> bool:
        if self._dialogue.version == 5:
            return self._translator.is_ours(message)
        heard = self._spool.heard_echoes
        if duplicate and heard.get(packet_id) == self._translator.digest(message):
            return True
        heard.put(packet_id, 0)
        for echoes in () if message.retain else self._echoes:
            if echoes.values and (due := echoes.get(digest := self._translator.digest(message))):
                heard.put(packet_id, digest)
                echoes.put(digest, due - 1)
                return True
        return False

    def _is_copy(self, message: Message, identifier: int) -> bool:
        """Some brokers send a message once for each of our filters that it matches."""
        if len(self._spool.filters.values) < 2:
            return False
        digest, now = self._translator.digest(message), self._node.clock.now
        last, when, seen = self._last
        if digest == last and identifier not in seen and ticks_diff(now, when) < _COPIES_MS:
            seen.append(identifier)
            return True
        self._last = digest, now, [identifier]
        return False

    def _replaces_local(self, topic: bytes, checksum: int, is_changed: bool) -> bool:
        """A value that the broker merely repeats must not undo what has happened here since."""
        spool = self._spool
        local = self._node.router.retainer.get(topic)
        if not spool.heard.get(topic):  # With no note, it is newer only if ours has been there.
            is_changed = bool(local) and spool.is_subscribed_to(topic)
        if not local:
            if spool.deleted.get(topic):
                return is_changed and not spool.is_subscribed_to(topic)
            return is_changed or spool.has_delivered(spool.deleted_at)
        if self._translator.checksum(local) == checksum:
            return False
        return stamp.came_from(local, spool.hop) or (is_changed and not spool.is_on_its_way(local))

    def _recover_retain_flag(self, live: Message, remote: bytes) -> None:
        """MQTT 3.1.1 sets the retain flag only on what it repeats to a new subscription."""
        if local := self._node.router.retainer.get(live.topic):
            if not live.size:
                live.retain = True
                self._spool.heard.put(live.topic, 0)
            elif self._translator.checksum(local) != self._translator.checksum(live):
                self._subscriptions.ask(remote)
