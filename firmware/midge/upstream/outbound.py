"""What goes up one upstream connection, within the broker's limits.

A message is done when the broker has acknowledged it, or has answered a ping that followed it, or
has refused it for good. Messages are released in order, so whatever followed one that goes again
goes again too, and an older message is never the last word.
"""

from midge.compat import Iterator, const
from midge.core.retainer import ram_bytes
from midge.errors import quoted
from midge.forward.forwarder import GAP
from midge.message import Message
from midge.upstream.dialogue import Dialogue, reason_text
from midge.upstream.inbound import Inbound
from midge.upstream.spool import Spool
from midge.upstream.subscriptions import Subscriptions
from midge.upstream.suspects import Suspect
from midge.upstream.witness import seek_witness

# Where a message comes from.
DIRECT = const(0)  # It is only in RAM.
SPOOLED = const(1)
WITNESS = const(2)  # It is spooled, and goes ahead of its turn.
STATE = const(3)  # It is a topic's present value, which can be looked up again.

_FOR_NOW = const(b"\x89\x8b\x8d\x8e\x91\x96\x97\x98\xa0")  # busy, over quota, going down...
_NAMED = const(b"\x87\x90\x95\x99\x9a")  # Such a DISCONNECT is about a message.
_FOR_GOOD = const(((0x87, "not_authorized"), (0x90, "topic_invalid"), (0x99, "payload_invalid")))
_WARY_SECONDS = const(60)
_LONE_SENDS_MAX = const(32)
_STALL_SECONDS = const(5)
_DRAIN_RATE_MIN = const(5)
_HEADER_BYTES = const(18)  # of a PUBLISH, at most, beyond its topic, properties and payload


class Sent:
    is_answered = is_refused = False

    def __init__(self, message: Message, source: int, packet_id: int, ping: int) -> None:
        self.message, self.source = message, source  # Only a Direct message owns its payload.
        self.seq = message.seq  # One that was sent ahead gets another if it is stored after all.
        self.packet_id, self.ping = packet_id, ping  # Without an id, this ping's answer counts.


class Outbound:
    is_waiting = False  # The next message waits for an answer, a witness or its time.
    unanswered = 0
    _windowed = _direct_bytes = 0
    _is_alone = _needs_ping = False
    _refused_at = -1
    _excused_until = 0  # Up to this uptime, the oldest message may be refused for now.
    _oldest: Sent | None = None  # It has been first in the list for so many seconds.
    _oldest_seconds = _oldest_pongs = 0
    _search: Iterator[Message | None] | None = None
    _failing: Suspect | None = None
    _failed: Message
    _has_searched_all = False
    _complaint = 0

    def __init__(
        self, spool: Spool, dialogue: Dialogue, inbound: Inbound, subscriptions: Subscriptions
    ) -> None:
        self._spool, self._dialogue, self._inbound = spool, dialogue, inbound
        self._node, self._suspects = spool.node, spool.topic_suspects
        self._asked = subscriptions.asked  # An unanswered filter may be what is at fault.
        self.sent: list[Sent] = []  # oldest first
        self.postponed: dict[bytes, None] = {}  # The states of these topics go again in a second.

    def is_free(self) -> bool:
        """Tell whether anything may be sent, as no suspect is on its way."""
        return not (self._is_alone or self._dialogue.outbox.is_backed_up())

    def has_room(self) -> bool:
        """Tell whether a message that is not live may be sent."""
        window = 1 if self._node.clock.uptime < self._spool.wary_until else self._dialogue.window
        return self._windowed < window and self._refused_at < 0 and self.is_free()

    def has_states(self) -> bool:
        return any(sent.source == STATE for sent in self.sent)

    def direct_room(self) -> int:
        """Return the size below which a Direct message may go out at once."""
        spool = self._spool
        if self._is_alone or spool.lone_sends or spool.unconfirmed or self._refused_at >= 0:
            return 0
        return self._dialogue.ram_bytes - self._direct_bytes

    def offer(self, message: Message, source: int) -> bool:
        """Send a message or give it up. Return False if it has to wait, as a suspect may."""
        suspect = self._suspects.known and self._suspects.find(message.topic, message.size)
        if suspect and self._suspects.is_aside(message.topic, message.size):
            suspect.is_doomed = False
            self.give_up(message, source, "keeps_failing")
            return True
        is_alone = bool(suspect or self._spool.lone_sends)
        if is_alone and (self.sent or self._asked):
            return False
        if suspect and self._must_wait(suspect, message, source):
            return False
        self.send(message, source, is_alone)
        return True

    def send(self, message: Message, source: int, is_alone: bool = False) -> None:
        if message.properties and self._spool.translator.has_been_up(message):
            return self._break_ring(message, source)
        sent = self._spool.translator.upward(message, source == STATE)
        if not self._fit(sent, message):
            return self.give_up(message, source, "too_large")
        self._await_answer(message, source, sent.qos)
        self._is_alone = is_alone
        self._dialogue.send_publish(
            sent, sent.topic, sent.qos << 1 | sent.retain, sent.qos and self._dialogue.packet_id
        )

    def _fit(self, sent: Message, message: Message) -> bool:
        """Suit a message to the broker's limits and version. Return False if it is too large."""
        dialogue, translator = self._dialogue, self._spool.translator
        room = dialogue.packet_bytes_max - _HEADER_BYTES - len(sent.topic) - sent.size
        room -= len(sent.properties)
        if room < 0:
            return False
        sent.qos &= dialogue.qos_max
        if not dialogue.retains:
            sent.retain = False
        if dialogue.version == 5:
            ours = translator.stamp_properties(message) + translator.seal(sent)
            sent.properties += ours if len(ours) <= room else b""
        else:
            self._inbound.on_sent(sent)
        return True

    def _await_answer(self, message: Message, source: int, qos: int) -> None:
        sent = Sent(
            message, source, qos and self._dialogue.next_packet_id(), self._dialogue.pings + 1
        )
        self.sent.append(sent)
        self.unanswered += 1
        self._needs_ping |= not qos
        if source == DIRECT:
            self._direct_bytes += ram_bytes(message)
        else:
            self._windowed += 1
            self._spool.count_for_pace()

    def ping_if_needed(self) -> None:
        if self._needs_ping and self._dialogue.pings == self._dialogue.pongs:
            self._dialogue.ping()
            self._needs_ping = False

    def seek_witness(self) -> bool:
        """Take a step, if a witness is being sought. Return False if there is nothing to do."""
        spool, suspect = self._spool, self._failing
        if not (self._search and suspect):
            return False
        search, self._search = self._search, None  # A generator does not outlive an exception.
        witness, self._search = next(search), search
        if not witness:
            return True
        if witness is self._failed:  # There is none yet, so the suspect goes again in its time.
            self.is_waiting &= not suspect.wants_witness
            suspect.wants_witness, self._has_searched_all = False, True
            return False
        self._search, self.is_waiting, suspect.wants_witness = None, False, False
        stored = witness.seq and self._node.store.message_at(witness.seq)
        if self._has_searched_all:  # The broker may have recovered, and then order is kept.
            suspect.due = 0
        elif stored:
            stored.age, stored.date = witness.age, witness.date
            self.send(stored, WITNESS, True)
            spool.expect_dead_letter()
        elif witness in spool.unconfirmed:
            spool.unconfirmed.remove(witness)
            spool.unconfirmed.insert(0, witness)
            witness.follows = 0
        return True

    def on_answer(self, packet_id: int, reason: int) -> None:
        """Take a PUBACK, or with no packet id a PINGRESP."""
        for sent in self.sent:
            if sent.packet_id == packet_id and not sent.is_answered:
                if packet_id or sent.ping <= self._dialogue.pongs:
                    sent.is_answered = True
                    self.unanswered -= 1
                    self._on_refused(sent, reason) if reason >= 0x80 else self._on_taken(sent)
                if packet_id:
                    break
        while self.sent and self.sent[0].is_answered and not self.sent[0].is_refused:
            self._release(self.sent[0])
            self.sent.pop(0)
        self._is_alone &= self.unanswered > 0
        self.is_waiting = False

    def each_second(self) -> None:
        spool, dialogue, uptime = self._spool, self._dialogue, self._node.clock.uptime
        self.is_waiting = False
        if 0 <= self._refused_at < uptime and not self.unanswered:
            self.take_back()
        if not (spool.backlog.count or uptime < spool.wary_until):
            spool.drain_rate = spool.settings["drain_rate"]
        oldest = self.sent[0] if self.sent else None
        if oldest is not self._oldest:
            self._oldest, self._oldest_seconds, self._oldest_pongs = oldest, 0, dialogue.pings + 1
        elif oldest and dialogue.pongs < self._oldest_pongs:
            dialogue.ping()
        elif oldest and not oldest.is_answered:
            self._oldest_seconds += 1
            if self._oldest_seconds >= _STALL_SECONDS:  # Some brokers drop what comes too fast.
                if spool.drain_rate >= 3 * _DRAIN_RATE_MIN:
                    spool.drain_rate //= 3
                spool.wary_until = spool.slowed_until = uptime + _WARY_SECONDS
                dialogue.end("it left a message unanswered", False)

    def on_hang_up(self) -> None:
        """Suspect what was unanswered."""
        spool, reason = self._spool, self._dialogue.reason
        if self.unanswered and reason not in _FOR_NOW:
            spool.lone_sends = max(spool.lone_sends, min(self.unanswered, _LONE_SENDS_MAX))
            for sent in self.sent if self.unanswered == 1 and not self._asked else ():
                if not sent.is_answered:
                    self._strike(sent, reason in _NAMED)

    def take_back(self) -> None:
        """Have all that has not been released sent again."""
        spool = self._spool
        for sent in self.sent:
            if sent.source == STATE:
                self.postponed[sent.message.topic] = None
        direct = [sent.message for sent in self.sent if sent.source == DIRECT]
        spool.unconfirmed, self.sent = direct + spool.unconfirmed, []
        self._windowed = self._direct_bytes = self.unanswered = 0
        self._refused_at = -1
        spool.rewind()

    def give_up(self, message: Message, source: int, cause: str) -> None:
        """A Guaranteed message from the spool becomes a dead letter. Any other is counted."""
        spool, topic, seq = self._spool, message.topic, message.seq
        if source == WITNESS:  # It is given up in its turn.
            self._dismiss(message)
        elif not (source == SPOOLED and message.qos) or topic.startswith(GAP):
            self._node.monitor.blame("dropped/upstream_refused", spool.backlog.name, topic)
        elif spool.give_up(message, cause):
            text = "it refused a message on %s (%s); see `midge queue browse dead`"
            spool.report("dead", text % (quoted(topic), cause))
        else:
            spool.lose("dropped/upstream_refused", topic, True)
        if source == STATE:
            spool.on_state_sent(message)
        elif source == SPOOLED:
            self._node.store.request_commit()
            spool.release(seq)

    def _must_wait(self, suspect: Suspect, message: Message, source: int) -> bool:
        has_witness = self._suspects.passes > suspect.passes
        if suspect.wants_witness and source != STATE and not has_witness:
            if self._failing is not suspect or not self._search:
                self._search = seek_witness(self._spool, message)
                self._failing, self._failed, self._has_searched_all = suspect, message, False
            return True
        if self._suspects.rests(suspect) if has_witness else self._node.clock.uptime < suspect.due:
            return True
        if source != STATE:
            self._search = None
        return False

    def _dismiss(self, witness: Message) -> None:
        """Have another witness chosen, at once unless this one has been tried before."""
        suspect = self._suspects.suspect(witness.topic, witness.size)
        suspect.strikes += 1
        if self._failing and suspect.strikes == 1:
            self._failing.wants_witness = True

    def _strike(self, sent: Sent, is_named: bool) -> None:
        spool, topic = self._spool, sent.message.topic
        if self._suspects.strike(topic, sent.message.size, is_named):
            self._suspects.known[topic].is_doomed = True
            text = "it takes other messages but not one on %s, so that is set aside"
            spool.report("topic_refused", text % quoted(topic))
        if sent.source == WITNESS and topic == self._failed.topic:  # The oldest has the next try.
            self._suspects.known[topic].wants_witness = False
        self._dialogue.has_progressed = True  # A suspect keeps its own pauses.

    def _on_taken(self, sent: Sent) -> None:
        spool, suspects, message = self._spool, self._suspects, sent.message
        if sent.source == WITNESS:
            self._excused_until = 0  # A shared quota may have let just this one through.
            if message.topic != self._failed.topic:  # Otherwise it has to be the last word too.
                spool.witnessed[message.seq] = None
            elif self._failing and self._failed.size <= max(suspects.largest, message.size):
                self._failing.aside_seconds = 0  # The topic is not at fault, so it stays open.
        elif suspects.known:
            suspects.acquit(message.topic, message.size)
        if sent.source != STATE:  # A broker that is full may still take presence.
            suspects.passes = suspects.passes + 1 & 0x3FFFFFFF
            suspects.passed_at = self._node.clock.uptime
            if message.size > suspects.largest:
                suspects.largest = message.size
            spool.lone_sends -= spool.lone_sends > 0
            self._dialogue.has_progressed = True
        if message.retain:
            self._inbound.on_retained_upstream(message)

    def _on_refused(self, sent: Sent, reason: int) -> None:
        spool, message, uptime = self._spool, sent.message, self._node.clock.uptime
        for code, cause in _FOR_GOOD:
            if code == reason and sent.seq in spool.ahead:  # It is stored first, and refused again.
                sent.is_refused, self._refused_at = True, 0
                return
            if code == reason:
                stored = sent.source == SPOOLED and self._node.store.message_at(message.seq)
                if stored:
                    message.payload = stored.payload
                return self.give_up(message, sent.source, cause)
        is_doubted = reason not in _FOR_NOW or (sent.source == SPOOLED and self._is_stuck(message))
        if sent.source == WITNESS:
            self._dismiss(message)
        elif is_doubted and self._is_alone:
            self._strike(sent, False)
        if reason != self._complaint:
            self._complaint = reason
            spool.report("busy", "it refuses messages for now: " + reason_text(reason))
        if sent.source == STATE:
            self.postponed[message.topic] = None
        elif sent.source == SPOOLED:
            sent.is_refused, self._refused_at = True, uptime
            spool.wary_until = uptime + _WARY_SECONDS
            spool.lone_sends = max(spool.lone_sends, is_doubted)

    def _is_stuck(self, refused: Message) -> bool:
        """A quota may be that of one topic, so a refusal that lasts is doubted like any other."""
        suspect, uptime = self._suspects.known.get(refused.topic), self._node.clock.uptime
        self._excused_until = self._excused_until or uptime + _WARY_SECONDS
        return uptime >= self._excused_until or bool(suspect and suspect.until)

    def _release(self, sent: Sent) -> None:
        spool, message = self._spool, sent.message
        if sent.source == DIRECT:
            self._direct_bytes -= ram_bytes(message)
            return
        if sent.source == SPOOLED:
            # A broker keeps no marks, so this is stored before the next is sent.
            if message.qos and sent.seq not in spool.ahead:
                self._node.store.request_commit()
            spool.release(sent.seq)
            self._excused_until = 0
        elif sent.source == STATE and message.topic not in self.postponed:
            spool.on_state_sent(message)
        self._windowed -= 1

    def _break_ring(self, message: Message, source: int) -> None:
        monitor = self._node.monitor
        monitor.count("dropped/upstream_ring")
        if source == SPOOLED:
            self._spool.release(message.seq)
        elif source == WITNESS:
            self._dismiss(message)
        if "upstream/ring" not in monitor.counters:
            text = "what goes up is published back to this node; one link carries both ways"
            self._spool.report("ring", text + ", so remove the other")
