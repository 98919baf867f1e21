"""The fast path: relays a run of plain PUBLISH packets at once, with no allocation for clients.

A run is packets in a row that match the same filters, so the router's questions are asked once
for all of them. It is relayed only when every subscriber would be sent each message straight away,
and is an MQTT client or a neighbouring node. Guaranteed messages go only to the parent, by way of
the handover. Any other run is routed. Anything else, every error included, is left to the ordinary
path. So a broker behaves the same without this module, which it loads unless burst_bytes is 0.

No function on the way of a relayed run has more than 11 words of frame: see docs/contributing.md.
"""

from midge.compat import Any, Buffer, const
from midge.core.agenda import CROWDED
from midge.core.destination import ECHO, TAGGED, Destination
from midge.core.node import Node
from midge.message import Message
from midge.mqtt.client import Client
from midge.mqtt.runs import (
    GROWTH_BYTES,
    MATCHED_MAX,
    NUMBERED,
    PROPERTIES,
    RUN_MAX,
    extend_run,
    reshape,
)
from midge.mqtt.session import Session
from midge.topics.tree import zeros

_NO_PROPERTIES = const(b"\0")
_PUBACK = const(0x40)
_PLAIN_IDS = const(0x20)  # A peer ignores the ids, and those after this need no escape on a cable.
_HEADER_BYTES = const(4)  # This is the most, with the byte that MQTT 5 adds.
_SIZE_MAX = const(16336)  # A length then takes at most two bytes, in any shape.


def _topic_at(packets: Buffer, at: int) -> int:
    """Return where the topic of a checked packet starts."""
    return at + 4 + (packets[at + 1] >> 7)


def _end_of(packets: Buffer, at: int) -> int:
    size = packets[at + 1]
    return at + 2 + size if size < 0x80 else at + 3 + size + ((packets[at + 2] - 1) << 7)


def _topic_of(packets: Buffer, at: int) -> bytes:
    at = _topic_at(packets, at)
    return bytes(packets[at : at + (packets[at - 2] << 8 | packets[at - 1])])


def _message_of(packets: Buffer, at: int, shape: int) -> Message:
    topic = _topic_of(packets, at)
    payload = packets[_topic_at(packets, at) + len(topic) + shape : _end_of(packets, at)]
    return Message(topic, payload, shape >> 1)


class KeptRun:
    """A copy of a run, whose messages are made only if they have to be stored after all."""

    def __init__(self, packets: bytearray, shape: int) -> None:
        self._packets, self._shape = packets, shape

    def __getitem__(self, place: int) -> Message:
        at = 0
        for _ in range(place):
            at = _end_of(self._packets, at)
        return _message_of(memoryview(self._packets), at, self._shape)


class FastPath:
    def __init__(self, node: Node) -> None:
        limits = node.limits
        self._router = node.router
        self._size_max = min(limits.packet_bytes - _HEADER_BYTES, _SIZE_MAX)
        self.spool: Any = None  # This is the parent's spool, if the run is Guaranteed and for it.
        self.spool_options = 0  # The run would be stored there with these options.
        # The rest is shared with the kernels. The current run is inbox[start:stop].
        self.start = self.stop = self.end = self.shape = self.count = 0
        self.most = self.size_max = 0  # The receivers take so many packets, of this size.
        self.hit_count = self.content_bytes = 0  # The bytes are those of topics and payloads.
        self.inbox = node.inbox
        self.trie = node.router.trie
        self.topic_max = limits.topic_bytes
        self.levels_max = limits.topic_levels
        self.matched = zeros(MATCHED_MAX + 1)
        self.stage = bytearray(min(limits.burst_bytes, limits.buffer_bytes) + GROWTH_BYTES)
        self.acknowledgements = bytearray(b"\x40\x02\0\0" * RUN_MAX)

    def take(self, client: Client, at: int, end: int) -> int:
        """Handle what is plain at the start of inbox[at:end], and return where that stops.

        It also stops once the agenda is crowded, and the caller must then run the actions.
        """
        self.stop, self.end = at, end
        if client.resume is not None:
            return at
        while self.stop < end and client.is_open:
            self.start = at = self.stop
            if not (
                self._acknowledge(client) if self.inbox[at] == _PUBACK else self._relay(client)
            ):
                break
        return self.stop

    def _acknowledge(self, client: Client) -> bool:
        inbox, at = self.inbox, self.start
        assert client.session
        while at + 4 <= self.end and inbox[at] == _PUBACK and inbox[at + 1] == 2:
            packet_id = inbox[at + 2] << 8 | inbox[at + 3]
            if not packet_id:
                break
            client.session.acknowledged(packet_id)
            self.stop = at = at + 4
        client.writable()
        return at > self.start

    def _relay(self, client: Client) -> bool:
        self.shape = self.inbox[self.start] & NUMBERED | (client.version == 5) * PROPERTIES
        self.count = self.content_bytes = 0
        self.size_max = self._size_max
        if not extend_run(self, 1):
            return False
        is_taken = self._choose(client.session) and self.stop - self.start <= self.size_max
        if self.stop < self.end:
            extend_run(self, self.most)
        if not is_taken or (self.hit_count > 2 and not self._has_memory()):
            return self._route(client)
        if self.shape & NUMBERED and not self._may_answer(client):
            return self._route(client)
        for place in range(self.hit_count):
            self._send(self.trie.hits[place])
        if self.shape & NUMBERED and self.spool is None:
            client.outbox.await_commit()
            client.send_from(self.acknowledgements, 4 * self.count)
        monitor = self._router.monitor
        monitor.received += self.count
        monitor.received_bytes += self.content_bytes
        monitor.sent += self.count * self.hit_count
        return True

    def _may_answer(self, client: Client) -> bool:
        """Tell whether a Guaranteed run needs no store, having handed it over if that is due."""
        if self.spool is None:
            return not client.answers_owed  # Acknowledgements keep their order.
        handover: Any = self._router.handover
        if not handover.take_run(self, client):
            return False
        self.spool.note_run(self, self.spool_options)
        self._router.monitor.sent += self.count
        return True

    def _has_memory(self) -> bool:
        """Tell whether RAM could hold the run for each receiver, should none take it."""
        size = self.stop - self.start
        return size <= self._router.limits.send_bytes or (
            size * self.hit_count <= self._router.memory.spare()
        )

    def _route(self, client: Client) -> bool:
        """Hand the checked run to the router after all. Return False if actions must run first."""
        place, self.stop = 0, self.start
        while place < self.count and client.is_open and len(self._router.agenda.actions) < CROWDED:
            message = _message_of(self.inbox, self.stop, self.shape)
            self.stop = _end_of(self.inbox, self.stop)
            if message.qos and self._router.handover is not None:
                message.asker, message.packet_id = client, self._packet_id(place)
            reason = self._router.route(message, client.session)
            if self.shape & NUMBERED:
                client.acknowledge(_PUBACK, self._packet_id(place), reason)
            place += 1
        return len(self._router.agenda.actions) < CROWDED

    def _packet_id(self, place: int) -> int:
        return self.acknowledgements[4 * place + 2] << 8 | self.acknowledgements[4 * place + 3]

    def _choose(self, origin: Session | None) -> bool:
        """Cut trie.hits down to the run's receivers, and tell whether they all take it now."""
        count = self.hit_count
        if self._router.hooks.screens:
            count = self._router.screen(count, origin)
        self.most, self.hit_count, self.spool = RUN_MAX, 0, None
        for place in range(count):
            if not self._enlist(self.trie.hits[place], origin):
                return False
        # A refusal, and MQTT 5's "no matching subscribers", need a reason code.
        is_wanted = self.hit_count > 0 or self.spool is not None
        return count >= 0 and (is_wanted or self.shape != NUMBERED | PROPERTIES)

    def _enlist(self, hit: int, origin: Session | None) -> bool:
        session = self._router.destinations.get(hit >> 8)
        if session is origin and not hit & ECHO:
            return True
        if not isinstance(session, Session):
            return session is not None and self._enlist_neighbour(session, hit)
        qos = 1 if hit & 3 and self.shape & NUMBERED else 0
        if hit & TAGGED or not session.takes_now(qos):
            return False
        connection = session.connection
        if connection is None or connection.aliases_max:
            return False
        if connection.packet_bytes_max - _HEADER_BYTES < self.size_max:
            self.size_max = connection.packet_bytes_max - _HEADER_BYTES
        if qos and session.send_quota < self.most:
            self.most = session.send_quota
        self.trie.hits[self.hit_count] = hit
        self.hit_count += 1
        return True

    def _enlist_neighbour(self, destination: Destination, hit: int) -> bool:
        size_max = destination.direct_bytes_max()
        if size_max < self.size_max:
            self.size_max = size_max
        if self.shape & NUMBERED:
            self.spool, self.spool_options = destination, hit & 0xFC | 1
            return size_max > 0 and hit & 3 > 0 and destination.leads_up
        self.trie.hits[self.hit_count] = hit
        self.hit_count += 1
        return size_max > 0

    def restate(self, lists: bytes) -> int:
        """Stage the run as MQTT 5 with these lists of properties, and return its length."""
        return reshape(self, self.shape | PROPERTIES, _PLAIN_IDS, lists)

    def keep(self) -> KeptRun:
        return KeptRun(bytearray(self.inbox[self.start : self.stop]), self.shape)

    def first_topic(self) -> bytes:
        return _topic_of(self.inbox, self.start)

    def _send(self, hit: int) -> None:
        session: Any = self._router.destinations[hit >> 8]
        connection = session.connection
        if not isinstance(session, Session):
            session.note_run(self, hit)
            return connection.forward_run(self)  # type: ignore[no-any-return]
        shape = (connection.version == 5) * PROPERTIES
        if hit & 3:
            shape |= self.shape & NUMBERED
        if shape == self.shape < NUMBERED and not self.start:
            connection.send_from(self.inbox, self.stop)
        else:
            size = reshape(self, shape, session.last_id, _NO_PROPERTIES)
            connection.send_from(self.stage, size)
            if shape & NUMBERED:
                session.count_sent(self.count)
