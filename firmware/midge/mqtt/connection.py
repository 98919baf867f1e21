"""A stream of MQTT packets, and PUBLISH in both directions: what any end of MQTT needs.

Input passes through the node's one buffer. A packet that is longer than that
is handled a bufferful at a time.

Closing has two steps. close() may be called from anywhere, and only stops the
traffic; closed() then runs from the agenda, where it is safe to route.
"""

from struct import pack

from midge.compat import TYPE_CHECKING, Any, Buffer, Callable, const
from midge.core.agenda import CROWDED, Worker
from midge.core.node import Node
from midge.core.router import HANDED_OVER, SKIPPED
from midge.errors import SHORTAGES, StoreError, mend_imports
from midge.kernels import check_text, copy
from midge.message import Message
from midge.mqtt.outbox import Outbox
from midge.mqtt.wire import (
    EXPIRY,
    MALFORMED,
    PASSED,
    PROTOCOL_ERROR,
    RESPONSE_TOPIC,
    STAMP,
    SUBSCRIPTION_ID,
    TOPIC_ALIAS,
    ProtocolError,
    Reader,
    header,
    sized,
    varint,
)
from midge.topics.filters import check_topic

if TYPE_CHECKING:
    from typing import Protocol, Self, TypeVar

    from midge.mqtt.outbox import Stream

    _C = TypeVar("_C", contravariant=True)

    class Shortcut(Protocol[_C]):
        stop: int

        def take(self, connection: _C, at: int, end: int) -> int: ...


_PUBLISH = const(3)
_PUBACK = const(0x40)
_PUBREL = const(0x62)
_PUBCOMP = const(0x70)
_TOPIC_INVALID = const(0x90)
_ALIAS_INVALID = const(0x94)
_TOO_LARGE = const(0x95)
_QUOTA_EXCEEDED = const(0x97)
_SMALL_BYTES = const(320)  # So much of a partial packet is always kept, and any topic fits.
_ALIAS_BYTES = const(48)  # An alias takes this much heap beyond its topic.
_USUAL_HEAD_BYTES = const(8)  # A PUBLISH adds about so many bytes to a message.


def _all_properties(message: Message, properties: bytes) -> bytes:
    """Return all the properties of a PUBLISH in MQTT 5, with their length in front."""
    properties += message.properties
    if message.expiry >= 0:  # 3.3.2.3.3
        properties += pack(">BI", EXPIRY, max(0, message.expiry - message.age))
    return varint(len(properties)) + properties if properties else b"\0"


def _joined(head: bytes, payload: Buffer) -> bytes:
    """Return a whole packet, or if there is no heap for that, its head."""
    try:
        return head + payload
    except MemoryError:
        return head


class Connection(Worker):
    version = 5
    # The other end accepts packets of this size, and so many topic aliases.
    packet_bytes_max = 0x0FFFFFFF
    aliases_max = 0
    publish_properties = b"\x01\x02\x03\x08\x09\x0b\x23\x26"
    packet_slack = 0  # A peer's stamp may add so many bytes to a packet of the largest size.
    fast_path: "Shortcut[Self] | None"
    early_input: bytes | None = None  # While a login is checked, input gathers here unread.
    answers_owed = 0  # The handover has yet to acknowledge so many of its messages.
    _alias_bytes = 0  # The aliases have taken so much of node.memory.
    _remaining = 0  # So many bytes of a long packet are still unread.
    _incoming: tuple[Message, int, bool] | None = None
    _aliases: dict[int, bytes] | None = None
    _sent_aliases: dict[bytes, int] | None = None
    _offered = b""  # The packet that is being sent gives this topic the next alias.

    def __init__(self, node: Node, stream: "Stream") -> None:
        self.awake, self.next_worker = False, None  # Set now, they cost close() no heap.
        self.node = node
        self.outbox = Outbox(stream, node)
        self.heard_at = node.clock.now
        self.is_open = True
        self._closing = -1  # It holds close()'s reason until closed() is on the agenda.
        self.fast_path = None
        self.partial = b""  # It holds the start of a packet until the rest arrives.
        self.resume: Callable[[Reader], None] | None = None  # It reads on in a long packet.

    def on_packet(self, first: int, reader: Reader) -> None:
        raise NotImplementedError

    def on_publish(self, message: Message, packet_id: int, duplicate: bool) -> None:
        """Take a whole message. Its first_chunk is -1 if its payload could not be stored."""
        raise NotImplementedError

    def may_store_chunks(self, message: Message) -> bool:
        """Tell whether a large payload is worth storing, or will be refused anyway."""
        return True

    def feed(self, data: Buffer) -> None:
        inbox, at = self.node.inbox, 0
        while at < len(data) and self.is_open:
            start = len(self.partial)
            count = min(len(data) - at, len(inbox) - start)
            copy(inbox, start, data, at, at + count)
            at += count
            self.receive(count)

    def receive(self: "Self", count: int) -> None:
        """Handle count bytes that were read into node.inbox at offset len(self.partial)."""
        self.heard_at = self.node.clock.now
        if self.partial:
            count += self._restore_partial()
        try:
            if self.fast_path is None:
                self._read_packets(0, count)
            elif self.fast_path.take(self, 0, count) < count or self.node.agenda.actions:
                self._read_packets(self.fast_path.stop, count)
        except SHORTAGES:
            self.starve()

    def refuse(self, reason: int, cause: str = "protocol") -> None:
        self.close(reason)
        self.node.monitor.count("refused/" + cause)

    def starve(self) -> bool:
        mend_imports()
        self.node.monitor.is_heap_short = True
        if self.is_open:
            self.close(_QUOTA_EXCEEDED)
            self.node.monitor.starved += 1
        return True

    def _restore_partial(self) -> int:
        partial, self.partial = self.partial, b""
        self.node.memory.repay(len(partial))
        return copy(self.node.inbox, 0, partial, 0, len(partial))

    def _read_packets(self: "Self", at: int, end: int) -> None:
        """Handle inbox[at:end], whose first packet the fast path has declined.

        Actions and on_packet() are called from here, as a Pico has no stack for a step between.
        """
        inbox, agenda = self.node.inbox, self.node.agenda
        reader, declined_at = Reader(inbox), at
        agenda.wake(self)
        try:
            while True:
                if len(agenda.actions) >= CROWDED or not self.is_open:
                    agenda.run_actions()
                if at >= end or not self.is_open or self.early_input is not None:
                    break
                if at > declined_at and self.fast_path is not None:
                    at = declined_at = self.fast_path.take(self, at, end)
                    continue
                if not self._find_packet(reader, at, end):
                    break
                if self.resume is None:
                    self.on_packet(inbox[at], reader)
                else:
                    self._resume_packet(reader)
                at = reader.end + reader.more if self.resume is None else self._pause_packet(reader)
            if at < end:
                self._keep_unread(bytes(inbox[at:end]))
        except ProtocolError as error:
            self.refuse(*error.args)

    def _pause_packet(self, reader: Reader) -> int:
        """Note how much of a long packet is left, and return where that starts."""
        self._remaining = reader.end + reader.more - reader.at
        return reader.at

    def _resume_packet(self, reader: Reader) -> None:
        resume, self.resume = self.resume, None
        assert resume
        resume(reader)

    def _find_packet(self, reader: Reader, at: int, end: int) -> bool:
        """Point the reader at what starts here. Return False if more has to arrive first."""
        start, size = at, self._remaining
        if self.resume is None:
            size = 0
            while True:
                start += 1
                if start == end:
                    return False
                size |= (reader.buffer[start] & 0x7F) << 7 * (start - at - 1)
                if reader.buffer[start] < 0x80:
                    break
                if start - at == 4:
                    raise ProtocolError(MALFORMED)
            start += 1
            if start - at + size > self.node.limits.packet_bytes + self.packet_slack:
                raise ProtocolError(_TOO_LARGE, "packet_size")
        reader.at, reader.end, reader.more = start, start + size, 0
        if reader.end <= end:
            return True
        reader.end, reader.more = end, reader.end - end
        # A packet is read in pieces if it is longer than the buffer, or no RAM can keep it.
        if end - at == len(reader.buffer):
            return True
        return end - at > _SMALL_BYTES and not self._can_keep(end - at, reader.buffer[at])

    def _can_keep(self, size: int, first: int) -> bool:
        if self.outbox.is_expendable:
            if size > self.node.memory.spare():
                return False
        elif self.resume is None and first >> 4 != _PUBLISH:  # A peer's packet must be whole.
            return True
        try:
            bytearray(size)
        except MemoryError:
            return False
        return True

    def _keep_unread(self, data: bytes) -> None:
        if not self.is_open:
            return
        if self.early_input is None:
            self.partial = data
            self.node.memory.lendable -= len(data)
        else:
            self.early_input += data
            if len(self.early_input) > 2 * len(self.node.inbox):
                raise ProtocolError(_QUOTA_EXCEEDED, "early_input")

    def read_publish(self, first: int, reader: Reader) -> None:
        qos, duplicate = first >> 1 & 3, (first & 8) > 0
        if qos == 3 or (duplicate and not qos):  # 3.3.1
            raise ProtocolError(MALFORMED)
        message = Message(reader.binary(), b"", qos, (first & 1) > 0)
        packet_id = reader.packet_id() if qos else 0
        if self.version == 5:
            properties = reader.properties(self.publish_properties)
            if properties:
                self.apply_properties(message, properties)
        limits = self.node.limits
        if not check_topic(message.topic, limits.topic_bytes, limits.topic_levels):
            if check_text(message.topic, 0, len(message.topic)) < 0:  # 1.5.4
                raise ProtocolError(MALFORMED)
            raise ProtocolError(_TOPIC_INVALID if message.topic else PROTOCOL_ERROR, "topic")
        message.size = reader.end - reader.at + reader.more
        if reader.more:
            self._incoming = message, packet_id, duplicate
            if not self.may_store_chunks(message):
                message.first_chunk = -1
            self._read_payload(reader)
        else:
            message.payload = reader.buffer[reader.at : reader.end]
            self.on_publish(message, packet_id, duplicate)

    def apply_properties(self, message: Message, properties: dict[int, Any]) -> None:
        message.properties = properties.get(PASSED, b"")
        message.expiry = properties.get(EXPIRY, -1)
        message.stamp = properties.get(STAMP, b"")
        if SUBSCRIPTION_ID in properties or (
            RESPONSE_TOPIC in properties
            and not check_topic(properties[RESPONSE_TOPIC], 0xFFFF, 0xFFFF)
        ):
            raise ProtocolError(PROTOCOL_ERROR)
        if TOPIC_ALIAS in properties:  # 3.3.2.3.4
            alias = properties[TOPIC_ALIAS]
            if not 0 < alias <= self.node.limits.topic_aliases:
                raise ProtocolError(_ALIAS_INVALID)
            self._aliases = aliases = self._aliases or {}
            before = aliases.get(alias, b"")
            message.topic = message.topic or before
            growth = len(message.topic) - (len(before) if before else -_ALIAS_BYTES)
            if not self._take_for_alias(growth) and self.outbox.is_expendable:
                raise ProtocolError(_QUOTA_EXCEEDED, "memory")
            aliases[alias] = message.topic

    def _take_for_alias(self, size: int) -> bool:
        if size > self.node.memory.free:
            return False
        self._alias_bytes += size
        return self.node.memory.take(size)

    def _may_keep_alias(self, topic: bytes) -> bool:
        """We can do without the aliases that we send, so they leave room for those that we get."""
        size = len(topic) + _ALIAS_BYTES
        has_room = self.node.memory.free > size + self.node.limits.buffer_bytes
        return (has_room and self._take_for_alias(size)) or not self.outbox.is_expendable

    def _read_payload(self, reader: Reader) -> None:
        assert self._incoming
        message, store = self._incoming[0], self.node.store
        if message.first_chunk >= 0:
            try:
                store.add_chunks(message, reader.buffer[reader.at : reader.end])
            except StoreError:
                store.end_chunks(message)
                message.first_chunk = -1
        reader.at = reader.end
        if reader.more:
            self.resume = self._read_payload
        else:
            self.on_publish(*self._incoming)
            self._end_chunks()

    def _end_chunks(self) -> None:
        if self._incoming:
            message, self._incoming = self._incoming[0], None
            if message.first_chunk > 0:
                self.node.store.end_chunks(message)

    def can_gather(self, message: Message) -> bool:
        """Tell whether a message would join the output without causing a write."""
        size = _USUAL_HEAD_BYTES + len(message.topic) + len(message.properties) + message.size
        return self.outbox.used + size <= self.outbox.size and not message.first_chunk

    def send_publish(
        self, message: Message, topic: bytes, flags: int, packet_id: int, properties: bytes = b""
    ) -> bool:
        """Send a message, with more properties. False means that it is too large."""
        if self.aliases_max:
            topic, properties = self._abridge(topic, properties)
        properties = _all_properties(message, properties) if self.version == 5 else b""
        # The topic grows into the packet's head, as a new local would put the frame on the heap.
        topic = sized(topic) + (pack(">H", packet_id) + properties if packet_id else properties)
        return self._emit(_PUBLISH << 4 | flags, topic, message)

    def _abridge(self, topic: bytes, properties: bytes) -> tuple[bytes, bytes]:
        """Use an alias for a topic if it can have one. The first keep theirs (3.3.2.3.4)."""
        self._sent_aliases = aliases = self._sent_aliases or {}
        self._offered = b""
        if topic in aliases:
            return b"", properties + pack(">BH", TOPIC_ALIAS, aliases[topic])
        if len(aliases) < self.aliases_max and self._may_keep_alias(topic):
            self._offered = topic
            properties += pack(">BH", TOPIC_ALIAS, len(aliases) + 1)
        return topic, properties

    def _emit(self, first: int, head: bytes, message: Message) -> bool:
        start = header(first, len(head) + message.size)
        if len(start) + len(head) + message.size > self.packet_bytes_max:  # 3.1.2.11.4
            self.node.monitor.count("dropped/too_large_for_subscriber")
            return False
        if self._offered and self._sent_aliases is not None:
            self._sent_aliases[self._offered] = len(self._sent_aliases) + 1
        self.node.monitor.sent += 1
        if self.outbox.used + len(start) + len(head) + len(message.payload) <= self.outbox.size:
            self.outbox.put(start, len(start))
            self.outbox.put(head, len(head))
            self.outbox.put(message.payload, len(message.payload))
        else:
            head = start + head
            start = _joined(head, message.payload)  # A packet in one piece takes one write.
            self.outbox.put(start, len(start))
            if start is head and message.payload:
                self.outbox.put(message.payload, len(message.payload))
        self.node.agenda.wake(self)
        if message.first_chunk:
            self.outbox.put_large(message)
        return True

    def send(self, data: bytes, after_commit: bool = False) -> None:
        """Queue a packet. One that vouches for the store must leave only after the commit."""
        if after_commit:
            self.outbox.await_commit()
        self.outbox.put(data, len(data))
        self.node.agenda.wake(self)

    def acknowledge(self, first: int, packet_id: int, reason: int) -> None:
        if reason == HANDED_OVER:
            return None
        if self.answers_owed and first == _PUBACK:  # 4.6: acknowledgements keep their order.
            self.node.router.finish_handover()
        if reason and self.version == 5:
            reason &= 0xFF
            answer = pack(">BBHB", first, 3, packet_id, reason)
        elif reason >= 0x80 and reason != SKIPPED and first != _PUBCOMP:
            return self.close(reason)  # Earlier versions have no other way to refuse.
        else:
            answer = pack(">BBH", first, 2, packet_id)
        self.send(answer, True)

    def read_reason(
        self, reader: Reader, reasons: bytes, allowed: bytes
    ) -> tuple[int, dict[int, int]]:
        is_five = self.version == 5
        reason = reader.byte() if is_five and reader.at < reader.end else 0
        properties = reader.properties(allowed) if is_five and reader.at < reader.end else {}
        reader.finish()
        if reason not in reasons:
            raise ProtocolError(PROTOCOL_ERROR)
        return reason, properties

    def send_release(self, packet_id: int) -> None:
        self.acknowledge(_PUBREL, packet_id, 0)

    def send_from(self, buffer: Buffer, count: int) -> None:
        """Queue the packets in buffer[:count], without allocating unless the peer is slow."""
        self.outbox.put(buffer, count)
        self.node.agenda.wake(self)

    def writable(self) -> None:
        self.node.agenda.wake(self)

    def work(self) -> bool:
        outbox = self.outbox
        more = outbox.flush()
        if outbox.broken:
            self.close()
        elif outbox.waiting:
            most = 2 * (len(self.node.inbox) + outbox.size) + outbox.permitted
            if outbox.waiting > most:
                self.refuse(0, "not_reading")  # The other end asks, but never reads.
        if self._closing >= 0:
            self._finish_later()
        return more

    def close(self, reason: int = 0) -> None:
        """Stop. A reason is the MQTT 5 code to tell the peer. This needs no heap."""
        if self.is_open:
            self.is_open, self._closing = False, reason
            try:
                self._finish_later()
            except SHORTAGES:
                self.node.agenda.wake(self)

    def _finish_later(self) -> None:
        self.node.agenda.later(self.closed, self._closing)
        self._closing = -1

    def closed(self, reason: int) -> None:
        """Let go of everything. After a MemoryError this is called again."""
        self.node.memory.repay(len(self.partial))
        self.partial = b""
        if self._alias_bytes:
            self.node.memory.give(self._alias_bytes)
            self._alias_bytes = 0
        self._end_chunks()
        self.outbox.close()
