"""Knows which of our own retained values a broker holds, so that its silence means a deletion.

Silence has other causes, and believing those would destroy an acknowledged value. The broker may
not let us read the topic, so a value counts only once it has been read back. Or the broker may
have gone back to an older copy of its store, so a random mark is retained there after the value,
and nothing counts unless that mark is still there.
"""

import secrets
from binascii import crc32
from itertools import islice

from paho.mqtt.client import MQTTMessage

from midge.forward import stamp
from midge_host.upstream.client import Allowance
from midge_host.upstream.spools import in_full
from midge_host.upstream.state import UpstreamState
from midge_host.upstream.subscriptions import ASKED_AT_ONCE, Subscriptions
from midge_host.upstream.translation import Outgoing

_MARK = b"mark"  # This fact is the last mark that was sent.


def _checksum(payload: bytes | bytearray) -> int:
    return crc32(payload) + 1


class OwnRetained:
    """Lives as long as one connection."""

    def __init__(
        self, upstream: UpstreamState, subscriptions: Subscriptions, allowance: Allowance
    ) -> None:
        self._node = upstream.broker.node
        self._backlog = upstream.forwarder.backlog
        self._translator = upstream.translator
        self._facts = upstream.memory.facts
        self._subscriptions = subscriptions
        self._mark_topic = f"midge/{self._node.name}/mark".encode()
        self._may_mark = upstream.settings.presence and allowance.retain
        self.confirmed = upstream.memory.confirmed  # Checksums of the values that count.
        self.due_mark: Outgoing | None = None  # The session takes this and sends it.
        # On its way from being sent to being confirmed, a topic passes through these.
        self._unread: set[bytes] = set()
        self._asked: set[bytes] = set()
        self._read_back: dict[bytes, int] = {}
        self._sent: set[bytes] = set()  # on this connection
        self._awaited_mark = self._facts.get(_MARK)
        # The mark is forgotten until it is seen again. Otherwise a broker that hangs up on the
        # question would be asked for ever.
        self._facts.put(_MARK, 0)
        if self._awaited_mark and self._may_mark and allowance.session_present:
            subscriptions.ask_for_retained(self._mark_topic)
        else:
            self._distrust()

    def on_sent(self, topic: bytes, payload: bytes) -> None:
        """Note a retained message that goes up."""
        if not payload:
            self.forget(topic)
        elif topic not in self._sent:  # It may be new to the broker, so it needs a later mark.
            self.forget(topic)
            if self._may_mark and topic != self._mark_topic and self._subscriptions.covers(topic):
                self._sent.add(topic)
                self._unread.add(topic)
        else:
            if topic in self._read_back:
                self._read_back[topic] = _checksum(payload)
            if self.confirmed.get(topic):
                self.confirmed.put(topic, _checksum(payload))

    def forget(self, topic: bytes) -> None:
        self.confirmed.put(topic, 0)
        self._read_back.pop(topic, 0)
        self._unread.discard(topic)
        self._sent.discard(topic)

    def takes(self, topic: bytes, arrived: MQTTMessage) -> bool:
        """See what comes down. Return True if it is meant only for this."""
        if topic == self._mark_topic:
            if arrived.retain and arrived.payload == b"%d" % self._awaited_mark:
                self._facts.put(_MARK, self._awaited_mark)
                self._awaited_mark = 0
            return True
        if not (self._may_mark and arrived.retain and arrived.payload):
            return False
        is_answer = topic in self._asked and self._subscriptions.is_repeat(arrived)
        ours = self._checksum_here(topic)
        if ours and (is_answer or ours == _checksum(arrived.payload)):
            self._read_back[topic] = ours
        if is_answer:
            self._asked.remove(topic)
        return is_answer

    def on_silence(self) -> None:
        """The broker has answered all that it is going to."""
        if self._awaited_mark:
            self._distrust()
        fresh = {
            topic: each for topic, each in self._read_back.items() if not self.confirmed.get(topic)
        }
        self._read_back.clear()
        if fresh:
            mark = secrets.randbits(62) + 1
            self._facts.put(_MARK, mark)
            self.due_mark = self._translator.own_retained(self._mark_topic.decode(), b"%d" % mark)
        for topic, checksum in fresh.items():
            self.confirmed.put(topic, checksum)
        self._asked = set(islice(self._unread, ASKED_AT_ONCE))
        self._unread -= self._asked
        for topic in self._asked:
            self._subscriptions.ask_for_retained(topic)

    def is_confirmed(self, topic: bytes) -> bool:
        """Tell whether the value that is retained here is one that the broker was known to hold."""
        local = self._node.router.retainer.get(topic)
        if not local or self._backlog.holds(local.seq, 1):
            return False
        return 0 < self.confirmed.get(topic) == self._checksum_here(topic)

    def _distrust(self) -> None:
        self._awaited_mark = 0
        self.confirmed.clear()

    def _checksum_here(self, topic: bytes) -> int:
        """Return the checksum of our value as it goes up; 0 if there is none, or it expires."""
        local = self._node.router.retainer.get(topic)
        if not local or local.expiry >= 0 or stamp.came_from(local, self._translator.route):
            return 0
        return _checksum(self._translator.upward(in_full(self._node, local)).payload)
