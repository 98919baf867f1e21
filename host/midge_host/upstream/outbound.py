"""What goes up one upstream connection, within the broker's limits.

A spooled message is released when the broker has acknowledged it, or when it has refused it for
good and it is in the `dead` queue or on record as lost. Anything else is sent again, and so is
whatever followed it, so that an older message is never the last word.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from paho.mqtt.reasoncodes import ReasonCode

from midge.compat import ticks_diff
from midge.message import Message
from midge_host.upstream.client import Client
from midge_host.upstream.spools import give_up
from midge_host.upstream.state import UpstreamState
from midge_host.upstream.translation import Outgoing

_FOR_GOOD = {0x87: "not_authorized", 0x90: "topic_invalid", 0x99: "payload_invalid"}
_FOR_NOW = {0x89, 0x8B, 0x8D, 0x8E, 0x91, 0x96, 0x97, 0x98}  # busy, over quota, going down...
_PAUSE_MS = 1000
_WARY_MS = 60_000  # after a refusal, messages go singly, so that none can overtake another
_BLAME_MS = 5000  # a connection that lasts longer was not ended by the message
_ANSWER_MS = 60_000
_BYTES_IN_FLIGHT = 4 << 20
_DIRECT_IN_FLIGHT = 1000
_HEADER_BYTES = 12  # of a PUBLISH, at most, beyond its topic, properties and payload

log = logging.getLogger("midge")


@dataclass
class _Sent:
    key: int | str
    outgoing: Outgoing
    spooled: Message | None
    takes_window: bool
    went_alone: bool
    size: int
    at: int


class Outbound:
    on_sent: Callable[[Outgoing], object]
    on_retained: Callable[[Message], object]

    def __init__(self, upstream: UpstreamState, client: Client) -> None:
        self._node = upstream.broker.node
        self._clock = self._node.clock
        self._spool = upstream.forwarder
        self._client = client
        self._window = min(upstream.settings.window, client.allowance.window)
        self._search = search = upstream.culprit_search
        self._flight: dict[int, _Sent] = {}  # by packet id, oldest first
        self._windowed = self._bytes = 0
        self._is_alone = False  # The message in flight may be the culprit.
        self._complaint = ""
        self._resume_from = 0  # the number of the first refused message, until the rewind
        self._retries: dict[str, tuple[Outgoing, int]] = {}  # unspooled, and when it was refused
        # A suspect waits until the connection has shown that it stays up without it.
        self._paused_at = self._clock.now if search.failures else None

    @property
    def is_idle(self) -> bool:
        return not (self._flight or self._retries)

    def due_retry(self) -> Outgoing | None:
        """Return an unspooled message that was refused a while ago, to be sent again."""
        outgoing, refused_at = next(iter(self._retries.values()), (None, 0))
        return outgoing if ticks_diff(self._clock.now, refused_at) >= _PAUSE_MS else None

    def has_room(self, qos: int) -> bool:
        if self._client.closed.done() or self._bytes >= _BYTES_IN_FLIGHT:
            return False
        if not qos:
            return len(self._flight) < self._window + _DIRECT_IN_FLIGHT
        search = self._search
        is_careful = search.isolates_unspooled or self._spool.backlog.cursor.seq < search.until
        is_careful |= self._is_alone or search.refused_at is not None
        return self._paused_at is None and self._windowed < (1 if is_careful else self._window)

    def send(self, outgoing: Outgoing, spooled: Message | None = None) -> None:
        """Publish. `spooled` is the message to release, if it is in the spool."""
        client, allowance, search = self._client, self._client.allowance, self._search
        key = spooled.seq if spooled else outgoing.topic
        self._retries.pop(outgoing.topic, None)  # This is that one, or newer.
        if (spooled or outgoing.qos) and search.is_culprit(key):
            return self._give_up(outgoing, spooled, "keeps_failing")
        size = _HEADER_BYTES + len(outgoing.topic.encode()) + len(outgoing.payload)
        properties = outgoing.properties + outgoing.extras
        if size + len(properties) > allowance.packet_bytes:
            properties = outgoing.properties
        if size + len(properties) > allowance.packet_bytes:
            return self._give_up(outgoing, spooled, "too_large")
        qos, retain = min(outgoing.qos, allowance.qos), outgoing.retain and allowance.retain
        self.on_sent(outgoing)
        self._node.monitor.sent += 1
        packet_id = client.publish(outgoing.topic, outgoing.payload, qos, retain, properties)
        if packet_id in self._flight:
            return client.abort("it left a message unanswered")
        takes_window = bool(qos or spooled)
        if takes_window:
            is_isolated = spooled.seq <= search.until if spooled else search.isolates_unspooled
            self._is_alone = is_isolated and not self._windowed
        went_alone = takes_window and self._is_alone
        self._flight[packet_id] = _Sent(
            key, outgoing, spooled, takes_window, went_alone, size, self._clock.now
        )
        self._windowed += takes_window
        self._bytes += size

    def on_answer(self, packet_id: int, reason: ReasonCode) -> bool:
        """Return False if the answer is not to a PUBLISH."""
        sent = self._flight.pop(packet_id, None)
        if not sent:
            return False
        message, search = sent.spooled, self._search
        self._windowed -= sent.takes_window
        self._is_alone &= not sent.went_alone
        self._bytes -= sent.size
        if not message:
            self._on_unspooled_answer(sent.outgoing, reason)
        elif not reason.is_failure:
            if not 0 < self._resume_from < message.seq:
                self._release(message)
            if message.retain:
                self.on_retained(message)
        elif reason.value in _FOR_GOOD:
            self._give_up(sent.outgoing, message, _FOR_GOOD[reason.value])
        else:
            if reason.value not in _FOR_NOW and sent.went_alone:
                search.count_failure(sent.key)
            self._pause(message, f"it refuses messages for now: {reason}")
        return True

    def on_closed(self) -> None:
        reason = self._client.reason
        if reason is None or reason.value not in _FOR_NOW:
            for sent in self._flight.values():
                if sent.takes_window:
                    self._search.isolate(sent.key)
                if sent.went_alone and ticks_diff(self._clock.now, sent.at) < _BLAME_MS:
                    self._search.count_failure(sent.key)

    def tick(self, now: int) -> int:
        if self._flight and ticks_diff(now, next(iter(self._flight.values())).at) > _ANSWER_MS:
            self._client.abort("it stopped answering")
        refused_at = self._search.refused_at
        if refused_at is not None and ticks_diff(now, refused_at) > _WARY_MS:
            self._search.refused_at = None
        if self._paused_at is None or self._windowed:
            return _ANSWER_MS
        wait = _PAUSE_MS - ticks_diff(now, self._paused_at)
        if wait <= 0:
            self._paused_at, self._resume_from = None, 0
            self._spool.rewind()
        return max(0, wait)

    def _on_unspooled_answer(self, outgoing: Outgoing, reason: ReasonCode) -> None:
        self._search.on_done(outgoing.topic)
        if reason.value in _FOR_NOW:
            if all(later.outgoing.topic != outgoing.topic for later in self._flight.values()):
                self._retries[outgoing.topic] = outgoing, self._clock.now
            return self._complain(f"it refuses messages for now: {reason}")
        if reason.is_failure:
            self._lose(outgoing, False)
        if outgoing.on_done:
            outgoing.on_done()

    def _release(self, message: Message) -> None:
        self._spool.release(message.seq)
        # A broker keeps no marks, so this is stored before another message takes its place.
        self._spool.backlog.touch(True)
        self._search.on_done(message.seq)

    def _pause(self, message: Message, why: str) -> None:
        self._paused_at = self._search.refused_at = self._clock.now
        self._resume_from = min(self._resume_from or message.seq, message.seq)
        self._search.isolate(message.seq)
        self._complain(why)

    def _complain(self, why: str) -> None:
        if why != self._complaint:
            self._complaint = why
            log.warning("%s: %s", self._spool.backlog.name.decode(), why)

    def _give_up(self, outgoing: Outgoing, spooled: Message | None, cause: str) -> None:
        monitor, topic = self._node.monitor, outgoing.topic
        name, search = self._spool.backlog.name.decode(), self._search
        if not spooled:
            self._lose(outgoing, False)
            if outgoing.on_done:
                outgoing.on_done()
            if search.suspect == topic and search.failures:
                search.left_out.add(topic)
                search.on_done(topic)
                log.warning("%s: it hangs up on %r, so that is left out", name, topic)
        elif give_up(self._node, self._spool, spooled, cause):
            self._release(spooled)
            text = f"{name} refused a message on {topic!r} ({cause})"
            monitor.event("upstream/dead", f"{text}; see `midge queue browse dead`", True)
        else:
            self._lose(outgoing, True)
            self._release(spooled)
            self._complain("it refuses messages for good, and the queue `dead` is full")

    def _lose(self, outgoing: Outgoing, was_spooled: bool) -> None:
        topic, spool = outgoing.topic.encode(), self._spool
        if outgoing.is_report:  # The record of a gap, if refused in turn, must not start another.
            spool.router.monitor.blame("dropped/upstream_refused", spool.backlog.name, topic)
        else:
            spool.lose("dropped/upstream_refused", topic, was_spooled and outgoing.qos > 0)
