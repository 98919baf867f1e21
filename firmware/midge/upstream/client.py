"""One connection to an upstream broker, as the NeighbourConnection that its spool drives."""

from midge.compat import ON_MICROPYTHON, TYPE_CHECKING, Callable, Iterator, const
from midge.core.destination import Destination
from midge.message import Message
from midge.mqtt.wire import (
    EXPIRY,
    PASSED,
    PROTOCOL_ERROR,
    RESPONSE_TOPIC,
    SUBSCRIPTION_ID,
    ProtocolError,
    Reader,
)
from midge.topics.filters import check_topic
from midge.upstream.dialogue import Dialogue, reason_text
from midge.upstream.inbound import Inbound
from midge.upstream.outbound import DIRECT, SPOOLED, STATE, Outbound
from midge.upstream.spool import LOST, SKIPPED_FROM, Spool
from midge.upstream.subscriptions import Subscriptions

if TYPE_CHECKING:
    from midge.mqtt.outbox import Stream

_IDLE_MS = const(1000)
_RESUME_SECONDS = const(10)
_PREFIX_BYTES = const(512)  # A topic grows by less than this on its way up.


class Client(Dialogue):
    merges = True  # A broker may send a copy for each filter that matches.
    on_accepted: Callable[[], object]
    on_closed: Callable[[], object]
    _is_behind = True  # Something has to go up before the spool does.
    _restoring: Iterator[bytes] | None = None
    _identifier = _skipped_bytes = _chores_at = 0

    def __init__(self, spool: Spool, stream: "Stream", version: int) -> None:
        super().__init__(spool.node, stream, version, spool.settings["keepalive"])
        self.spool = spool
        self._owed: dict[bytes, None] = {}  # The states of these topics are to be sent.

    def start(self) -> None:
        spool = self.spool
        self.subscriptions = subscriptions = Subscriptions(spool, self)
        self.inbound = Inbound(spool, self, subscriptions)
        self.outbound = Outbound(spool, self, self.inbound, subscriptions)
        if not self.has_session:  # Then it has probably lost our retained values too.
            spool.facts.put(LOST, 1)
        if spool.presence:
            spool.presence.states, spool.presence.has_changed = {}, True
        self.node.router.retainer.flush()
        self.ping()  # What the broker has saved up comes before the answer.
        spool.connect(self)
        spool.sparing, self.is_accepted = self if ON_MICROPYTHON else None, True

    def leave(self) -> None:
        """Say goodbye, as far as the stream takes it at once."""
        presence = self.spool.presence
        if self.is_open and self.is_accepted and not self.outbox.first_chunk:
            for topic in presence.states if presence else ():
                if (
                    presence
                    and presence.states[topic]
                    and not self.spool.topic_suspects.find(topic)
                ):
                    self.outbound.send(Message(topic, b"offline", 0, True), STATE)
            self.send(b"\xe0\0")
        self.end("this node is stopping")

    # The spool drives these methods; see NeighbourConnection.

    def wake(self) -> None:
        self.node.agenda.wake(self)

    def has_room(self, qos: int) -> bool:
        outbound = self.outbound
        if not qos:
            return self.is_open and outbound.is_free() and not self.subscriptions.is_alone
        if self._is_behind or outbound.is_waiting or not (self.is_open and outbound.has_room()):
            return False
        return not (self._awaits_filter() or self.spool.has_direct_due() or self.spool.pause_ms())

    def may_queue(self, size: int) -> bool:
        return self.is_open and self.outbox.may_borrow(size)

    def may_send_ahead(self, message: Message) -> bool:
        size = message.size + len(message.topic) + len(message.properties) + _PREFIX_BYTES
        is_plain = (
            size < self.packet_bytes_max and message.topic not in self.spool.topic_suspects.known
        )
        return is_plain and self.has_room(1) and self.outbound.direct_room() > 0

    def wants(self, compiled: bytes) -> bool:
        return self.subscriptions.wants(compiled)

    def advertise(self, compiled: bytes, level: int) -> None:
        self.subscriptions.advertise(compiled, level)

    def mark_pass(self, done: bool) -> None:
        self.subscriptions.mark_pass(done)

    def ask_again(self, asker: Destination, compiled: bytes) -> None:
        if self.node.store.retained.lacks_copies:
            self.subscriptions.ask_again(compiled)

    def forward(self, message: Message, spooled: bool) -> None:
        if not spooled:
            self._forward_live(message)
        elif message.seq in self.spool.witnessed:
            self.spool.release(message.seq)
            del self.spool.witnessed[message.seq]
        elif not self.outbound.offer(message, SPOOLED):
            self.outbound.is_waiting = True
            self.spool.backlog.cursor.jump(message.seq - 1)

    def _forward_live(self, message: Message) -> None:
        try:
            if self.spool.interest is not None:
                self.spool.interest.hurry()  # A reply to this may depend on a new filter.
            message = self._as_live(message)
            if self._awaits_filter() or not self.outbound.offer(message, DIRECT):
                self.spool.unconfirmed.append(message)
            self.spool.direct_room = self.outbound.direct_room()
            self.wake()
        except MemoryError:  # Half a packet may have been written.
            self.starve()

    def _as_live(self, message: Message) -> Message:
        """Return a Direct copy that can wait in RAM, and knows its place among spooled messages."""
        live, clock = self.spool.translator.whole(message), self.node.clock
        live.qos = 0
        live.boot, live.uptime, live.date = clock.boot, clock.uptime, clock.date()
        if self.spool.backlog.flight:
            live.follows = self.spool.backlog.cursor.seq
        return live

    # The MQTT connection drives these methods.

    def on_packet(self, first: int, reader: Reader) -> None:
        if first == 0xE0:
            self.reason = reader.byte() if reader.at < reader.end else 0
            self.end("the connection ended: " + reason_text(self.reason), False)
        elif not self.is_accepted:
            if first != 0x20:
                raise ProtocolError(PROTOCOL_ERROR)
            if self.read_connack(reader):
                self.on_accepted()
        elif first >> 4 == 3:
            self.read_publish(first, reader)
        elif first == 0x40:
            packet_id = reader.packet_id()
            self.outbound.on_answer(packet_id, reader.byte() if reader.at < reader.end else 0)
        elif first == 0xD0:
            self.pongs = self.pings
            self.outbound.on_answer(0, 0)
        elif first == 0x90:
            self.subscriptions.on_answer(reader.packet_id(), reader.buffer[reader.end - 1])
            self.outbound.is_waiting = False
        elif first != 0xB0:
            raise ProtocolError(PROTOCOL_ERROR)

    def read_publish(self, first: int, reader: Reader) -> None:
        """What cannot be read is skipped and acknowledged, or the broker would send it for ever."""
        start, message = reader.at, Message(b"", b"", min(first >> 1 & 3, 1), (first & 1) > 0)
        try:
            topic, packet_id = reader.binary(), reader.packet_id() if message.qos else 0
            stated = (
                reader.properties(self.publish_properties, b"\x0b\x26") if self.version == 5 else {}
            )
        except ProtocolError:
            reader.at, message.first_chunk = start, -1
            self._incoming, self._skipped_bytes = (message, 0, False), reader.short()
            return self._skip_topic(reader)
        self._identifier = stated.get(SUBSCRIPTION_ID, 0)
        if check_topic(stated.get(RESPONSE_TOPIC, b"-"), 0xFFFF, 0xFFFF):
            message.topic = topic
        if stated:
            message.properties, message.expiry = stated.get(PASSED, b""), stated.get(EXPIRY, -1)
        message.size = reader.end - reader.at + reader.more
        if reader.more:
            message.first_chunk = -(message.size > self.node.limits.packet_bytes)
            self._incoming = message, packet_id, (first & 8) > 0
            return self._read_payload(reader)
        message.payload = reader.buffer[reader.at : reader.end]
        wanted = self.inbound.screen(message, self._identifier, packet_id, (first & 8) > 0)
        self.inbound.take(wanted, packet_id)

    def _skip_topic(self, reader: Reader) -> None:
        assert self._incoming
        message, step = self._incoming[0], min(self._skipped_bytes, reader.end - reader.at)
        reader.at, self._skipped_bytes = reader.at + step, self._skipped_bytes - step
        if reader.more and reader.end - reader.at < 2:
            self.resume = self._skip_topic
        else:
            self._incoming = message, reader.packet_id() if message.qos else 0, False
            self._read_payload(reader)

    def on_publish(self, message: Message, packet_id: int, duplicate: bool) -> None:
        """Take a large message. Its chunks can be read only while it has a number."""
        message.seq = last = self.node.store.last_seq()
        wanted = self.inbound.screen(message, self._identifier, packet_id, duplicate)
        self.inbound.take(wanted, packet_id)
        if message.seq == last:
            message.seq = 0  # It was not stored, so its chunks are given up.

    # The node's turn drives these methods.

    def work(self) -> bool:
        more = False
        if self.is_open and self.is_accepted:
            spool, outbound = self.spool, self.outbound
            more = self._send_ahead() | spool.work()
            more |= spool.has_direct_due() and not self._is_behind
            is_held = outbound.is_free() and self._awaits_filter()
            if spool.interest is not None and spool.interest.is_idle() and outbound.is_free():
                self.subscriptions.withdraw_unwanted()
            more |= self._seek_witness()
            outbound.ping_if_needed()
            spool.direct_room = 0 if is_held or self._is_behind else outbound.direct_room()
            if spool.notes.save():  # An echo must be known after a cut.
                self.outbox.await_commit()
        was_blocked = self.outbox.is_backed_up()
        more |= super().work()
        return more or (was_blocked and not self.outbox.is_backed_up())

    def tick(self, now: int) -> int:
        spool, uptime = self.spool, self.node.clock.uptime
        if uptime != self._chores_at:
            self._chores_at = uptime
            self.keep_alive()
            if self.is_accepted:
                self.subscriptions.each_second()
                self.outbound.each_second()
                while self.outbound.postponed:
                    self._owed[self.outbound.postponed.popitem()[0]] = None
                self.wake()
        if not (self.is_open and self.is_accepted):
            return _IDLE_MS
        pause_ms = spool.pause_ms()
        if spool.was_paced and not pause_ms:
            self.wake()
        spool.was_paced = pause_ms > 0
        return min(self.inbound.tick(now), pause_ms or _IDLE_MS)

    def closed(self, reason: int) -> None:
        super().closed(reason)
        spool, subscriptions = self.spool, self.is_accepted and self.subscriptions
        if subscriptions:
            if not self.is_blameless and (subscriptions.asked or self.outbound.unanswered):
                self.is_blameless = True  # This method may be called again.
                if self.pongs:  # One device's fault must not make the others' commands seem old.
                    spool.resumes_until = self.node.clock.uptime + _RESUME_SECONDS
                self.outbound.on_hang_up()
                subscriptions.on_hang_up()
            self.outbound.take_back()
        spool.disconnect()
        self.on_closed()

    def _awaits_filter(self) -> bool:
        """Ask for the filters that are due. Return whether messages have to wait for one."""
        subscriptions = self.subscriptions
        if subscriptions.due:
            return subscriptions.send_due(not self.outbound.sent)
        return subscriptions.is_alone

    def _seek_witness(self) -> bool:
        """Return True if the search has taken a step, and so may have more to do."""
        outbound = self.outbound
        for step in range(self.node.limits.turn_records):
            if outbound.sent or self.subscriptions.asked or not outbound.seek_witness():
                return step > 0
        return True

    def _send_ahead(self) -> bool:
        """Send what goes before the spool. Return True if there is more to do at once."""
        self._is_behind = True
        if self.spool.prepare(self._owed):
            return True
        for step in range(self.node.limits.turn_records):
            if not (self._owed or self.spool.has_direct_due() or self._lacks_values()):
                self._is_behind = False
                return False
            if self.node.clock.is_late(step):
                break
            if not self._send_next_ahead():
                return False
        return True

    def _send_next_ahead(self) -> bool:
        """Send a state, or else a Direct message, or else find a lost value. False means wait."""
        spool, outbound = self.spool, self.outbound
        if not outbound.has_room() or self._awaits_filter():
            return False
        if self._owed:
            topic = next(iter(self._owed))
            state = spool.state_of(topic)
            if state and not outbound.offer(state, STATE):
                if outbound.sent or self.subscriptions.asked:
                    return False
                outbound.postponed[topic] = None
            del self._owed[topic]
        elif spool.has_direct_due():
            message = spool.unconfirmed[0]
            message.age = self.node.clock.uptime - message.uptime
            if not (message.expired() or outbound.offer(message, DIRECT)):
                return False
            spool.unconfirmed.pop(0)
        else:
            return not spool.pause_ms() and self._restore()
        return True

    def _lacks_values(self) -> bool:
        facts, backlog = self.spool.facts, self.spool.backlog
        is_due = facts.get(LOST) or (facts.get(SKIPPED_FROM) and not backlog.count)
        return bool(self._restoring or is_due)

    def _restore(self) -> bool:
        """Take a step in sending the retained values that the broker lacks. False means wait."""
        spool, subscriptions = self.spool, self.subscriptions
        if not self._restoring:
            # A value that the broker has after all may be newer, so it speaks first.
            if subscriptions.asked or not (spool.interest and spool.interest.is_idle()):
                return False
            self.node.router.retainer.flush()
            self._fact = LOST if spool.facts.get(LOST) else SKIPPED_FROM
            first = 0 if self._fact == LOST else spool.facts.get(SKIPPED_FROM)
            self._restoring = spool.owed_topics(first, self.node.store.last_seq())
        topics, self._restoring = self._restoring, None  # After an exception it starts again.
        for topic in topics if self.retains else ():
            if topic:
                self._owed[topic] = None
            self._restoring = topics
            return True
        if self.outbound.has_states():
            self._restoring = topics
            return False
        spool.facts.put(self._fact, 0)
        return True
