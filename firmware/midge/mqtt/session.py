"""What the broker remembers about one MQTT client: filters, messages owed and QoS 2 state.

A message from a persistent session's backlog takes its packet id from its
sequence number. It is therefore resent under the same id after a power cut,
without a write at the time of sending. Everything else takes an id from the
upper half of the range, and is only counted until it is acknowledged; but RAM
remembers a persistent session's retained messages, to resend on a reconnect.
"""

from struct import pack, unpack_from

from midge.clock import random_id
from midge.compat import TYPE_CHECKING, Mapping, const
from midge.core.destination import AS_PUBLISHED, KEEP, TAGGED, Destination
from midge.core.kinds import SESSION
from midge.core.router import Router
from midge.core.scan import Scan
from midge.core.subscriber import Subscriber
from midge.errors import SHORTAGES
from midge.message import Message
from midge.mqtt.connection import Connection
from midge.mqtt.identity import ANONYMOUS
from midge.mqtt.inbox import claim
from midge.mqtt.receipts import RELEASING
from midge.mqtt.wire import SUBSCRIPTION_ID, Forbidden, publish_flags, varint
from midge.store.backlog import Backlog
from midge.topics.filters import MQTT, SMF, compile_filter

if TYPE_CHECKING:
    from typing import Protocol

    class SessionConsumers(Protocol):
        """What sends a client the messages of other backlogs, such as queues."""

        @property
        def by_filter(self) -> Mapping[bytes, object]: ...
        def acknowledged(self, packet_id: int, reason: int) -> None: ...
        def resume(self) -> None: ...


GAP = b"$gap"  # A client that subscribes here is told what its session has missed.
END = b"$end"  # A client that subscribes here is told when a $get or $replay has ended.
SHARED = const(0x20)  # This option marks a message that came by a shared subscription.
_UPPER_HALF = const(0x8000)
_DUPLICATE = const(1 << 24)  # This goes with a packet id in the options of a delivery.


def shared_filter(key: bytes) -> bytes:
    """Return the compiled filter in a key of Session.shares."""
    return key.split(b"/", 2)[2]


def _flags(message: Message, options: int) -> int:
    retain = options & AS_PUBLISHED > 0 and message.retain
    return publish_flags(options & 3, retain, options >= _DUPLICATE)


def _tag_property(tag: int) -> bytes:
    return pack("B", SUBSCRIPTION_ID) + varint(tag)


class Session(Subscriber):
    user = ANONYMOUS
    # These two tables are the class's until they get an entry, as an empty one would take heap.
    shares: dict[bytes, Destination] = {}
    # For each retained message in flight, by packet id: its topic, options and sequence number.
    _retained: dict[int, tuple[bytes, int, int]] = {}
    _resending: Scan | None = None
    online = wants_ends = False
    connection: Connection | None = None
    expiry = 0  # The session outlives its connection by so many seconds.
    left_at = 0  # This is an uptime.
    borrowed = 0  # A long client id takes so many bytes of node.memory.
    send_quota = 0  # The client takes so many more QoS 1 and 2 messages before it acknowledges.
    receive_max = 0  # This stays 0 until the client has connected since the node started.

    def __init__(self, router: Router, client_id: bytes, backlog: Backlog | None = None) -> None:
        super().__init__(router, backlog)
        self.client_id = self.backlog.name = client_id  # This includes any VPN's hidden levels.
        self.connection, self.online = None, False  # Set now, they cost attach() no heap.
        self.consumers: SessionConsumers | None = None
        self.last_id = random_id() & 0xFFFF
        self.unacknowledged: dict[int, int] = {}  # It has sequence numbers by packet id.
        self._sent_to = router.store.last_seq()  # Anything up to here may be a duplicate.
        if backlog:
            self.expiry = unpack_from("<I", backlog.settings)[0]
            self.detach()

    def set_expiry(self, seconds: int) -> None:
        """Say how long the session outlives its connection. Any time at all makes it durable."""
        if seconds or self.backlog.kind:
            settings = pack("<I", seconds) + self.user.name
            self.router.store.define(self.backlog, SESSION, self.client_id, settings)
        self.expiry = seconds

    def compile(self, text: bytes) -> bytes:
        """Return the client's filter as the trie has it, or raise ValueError."""
        is_smf = text.startswith(b"$smf/")
        return self.user.inward(compile_filter(text[5 * is_smf :], SMF if is_smf else MQTT))

    def grant(self, text: bytes, whole: bool = False) -> bytes:
        """As compile(), but raise Forbidden or LimitError unless the client may have it.

        The rules screen each message for the session itself. A filter that goes anywhere else
        needs whole: the right to all that it matches.
        """
        compiled = self.compile(text)
        levels = self.user.outward(compiled.lstrip(b"\xfe")).split(b"/", 2)
        first = levels[0]
        if not self.router.hooks.prefixes.of(first).may_subscribe:
            raise Forbidden
        if first[:1] == b"$" and first[-1] == 0xFC:
            raise Forbidden
        if first == b"$inbox" and (whole or b"/".join(levels[:2]) != self.inbox()):
            raise Forbidden
        self.user.check(self, compiled, whole)
        if first == b"$inbox" and self.router.neighbours:
            claim(self, self.user.inward(self.inbox()), self.user.name)
        return compiled

    def inbox(self) -> bytes:
        """Return the topic under which only this client can read; nothing if its id is no level."""
        name = self.user.outward(self.client_id)
        return (
            b"" if name[:1] == b"$" or any(sign in name for sign in b"/+#") else b"$inbox/" + name
        )

    def gap_topic(self) -> bytes:
        topic, trie = self.user.inward(GAP), self.router.trie
        wanted = trie.get(topic, self.id) or trie.get(topic + b"/\xfd", self.id)
        if not wanted:
            return b""
        self.gap_options = wanted[0] & ~3 | min(1, wanted[0] & 3)
        return topic

    def retries(self) -> bool:
        connection = self.connection
        return connection is not None and connection.version < 5 and not self.is_listening()

    def starve(self) -> bool:
        if self.connection is not None:
            self.connection.starve()
        return True

    def may_queue(self, size: int) -> bool:
        connection = self.connection
        return connection is not None and connection.is_open and connection.outbox.may_borrow(size)

    def is_listening(self) -> bool:
        """Tell whether the client has a subscription of any kind."""
        consumers = self.consumers
        return bool(self.router.trie.count_of(self.id) or (consumers and consumers.by_filter))

    def remove(self) -> None:
        for member in list(self.shares.values()):  # If the rest fails, the next CONNECT rejoins.
            member.remove()
        super().remove()

    def attach(self, connection: Connection, receive_max: int) -> None:
        self.connection, self.online = connection, True
        self.send_quota = self.receive_max = receive_max
        for mark in self.backlog.marks:  # 4.4
            if mark & RELEASING:
                self.send_quota -= 1
                connection.send_release(mark & 0xFFFF)
        self.backlog.rewind()
        self.wake()

    def detach(self) -> None:
        self.connection, self.online, self.streaming = None, False, False
        self.left_at = self.router.clock.uptime
        if self.wants_ends:
            self.wants_ends = False
        self.unacknowledged.clear()
        while self.backlog.direct_size and self.backlog.shed():  # Direct messages would go stale.
            pass
        if self._retained:
            self._resend_retained()

    def _resend_retained(self) -> None:
        """Put what was in flight ahead of everything else, as a scan for just those topics."""
        scan = self._resending
        if not (scan and scan in self.scans):
            scan = self._resending = Scan(self.router)
            scan.results = scan.run()  # No new filter joins a scan that is under way.
            self.scans = [scan] + list(self.scans)
        newest = scan.seq
        while self._retained:
            packet_id, (topic, options, seq) = self._retained.popitem()
            scan.add(topic, packet_id << 8 | options & 0xFF)
            scan.seq = newest = max(newest, seq)

    def plan(self, message: Message, qos: int) -> int:
        # Each shared subscription may bring a copy of its own, and each copy needs room.
        if qos and (self.backlog.kind or self.send_quota <= len(self.shares)):
            return KEEP
        return super().plan(message, qos)

    def on_stored(self, message: Message) -> None:
        """Send a client that keeps up its message from RAM. The outbox awaits the commit."""
        try:
            if not (self._take(message) and self._send_queued(message)):
                self.wake()
        except SHORTAGES:
            self.starve()

    def _take(self, message: Message) -> bool:
        """Put a new message in flight, unless it has to wait its turn."""
        backlog, connection = self.backlog, self.connection
        if connection is None or self.scans or self.streaming or not backlog.is_next(message):
            return False
        if not (self._make_way(message, connection) and self._may_send()):
            return False
        if backlog.kind:
            connection.outbox.await_commit()
        backlog.put_in_flight(message.seq, message.weight, self.router.targets[backlog])
        return True

    def _make_way(self, message: Message, connection: Connection) -> bool:
        """Tell whether the outbox has room for a message, having emptied it if that pays.

        Emptying it takes a commit, which only on raw flash is quicker than reading back later.
        """
        if connection.can_gather(message):
            return True
        if self.router.store.log.medium.wears and message.size < connection.outbox.size:
            connection.outbox.flush()
        return connection.can_gather(message)

    def has_room(self, qos: int) -> bool:
        connection = self.connection
        if connection is None or not connection.is_open or (qos and self.send_quota <= 0):
            return False
        if qos and self.router.memory.is_short:  # The message waits on flash meanwhile.
            return False
        is_remembering = qos and (self.backlog.marks or self._retained)
        if is_remembering and self._releasing() + len(self._retained) >= self.router.store.window:
            return False
        return not connection.outbox.is_backed_up()

    def send(self, message: Message, options: int, awaits_ack: bool = False) -> bool:
        if not awaits_ack:  # _resend_retained() may have put an id in the options.
            options = options | _DUPLICATE if options > 0xFF and options & 3 else options & 0xFF
        elif not (options := self._number(message.seq, options)):
            return False
        tags = self.tags(message.topic, options) if options & TAGGED else b""
        packet_id = self._transmit(message, options, tags)
        if awaits_ack and packet_id >= 0:
            self.unacknowledged[packet_id] = message.seq
        elif awaits_ack:
            self.backlog.release(message.seq)
        return True

    deliver = send  # type: ignore[assignment]  # A Pico's stack cannot spare the call between.

    def _number(self, seq: int, options: int) -> int:
        """Add a stored message's packet id to its options, or return 0 if that id is in use."""
        packet_id = seq % (_UPPER_HALF - 1) + 1
        if packet_id in self.unacknowledged or packet_id | RELEASING in self.backlog.marks:
            return 0
        if seq <= self._sent_to:
            options |= _DUPLICATE
        else:
            self._sent_to = seq
        return packet_id << 8 | options

    def tags(self, topic: bytes, options: int) -> bytes:
        """Return the identifiers of the subscriptions that match a topic, as MQTT 5 properties."""
        properties = b""
        for holder in self.shares.values() if options & SHARED else (self,):
            for tag in self.router.trie.tags(topic, holder.id):
                properties += _tag_property(tag)
        return properties

    def send_retained(self, message: Message, options: int) -> None:
        quota = self.send_quota
        self.send(message, options)
        if self.send_quota < quota and self.backlog.kind:
            self._retained = self._retained or {}
            self._retained[options >> 8 or self.last_id] = message.topic, options, message.seq

    def send_external(self, message: Message, qos: int, tag: int) -> int:
        """Send another backlog's message. Return its packet id, or -1 if it is too large."""
        return self._transmit(message, qos | AS_PUBLISHED, _tag_property(tag) if tag else b"")

    def send_end(self, count: int, tag: int) -> None:
        """Tell a client that has asked for it how many stored messages it was just sent."""
        if self.wants_ends:
            self.send_external(Message(self.user.inward(END), b"%d" % count), 0, tag)

    def _transmit(self, message: Message, options: int, tags: bytes) -> int:
        """Send a message, and return its packet id, or -1 if it is too large.

        A message that has an id already brings it in the options, above their low byte.
        """
        assert self.connection
        if options & 3 and options <= 0xFF:
            self.last_id = self.last_id + 1 & 0xFFFF | _UPPER_HALF
            options |= self.last_id << 8
        if not self.connection.send_publish(
            message,
            self.user.outward(message.topic),
            _flags(message, options),
            options >> 8 & 0xFFFF,
            tags,
        ):
            return -1
        self.streaming = message.first_chunk > 0
        self.send_quota -= options & 3 > 0
        return options >> 8 & 0xFFFF

    def count_sent(self, count: int) -> None:
        """Account for QoS 1 messages that the fast path sent, numbered from last_id + 1."""
        self.last_id = self.last_id + count & 0xFFFF | _UPPER_HALF
        self.send_quota -= count

    def acknowledged(self, packet_id: int, reason: int = 0) -> None:
        """Take a PUBACK, a PUBCOMP, or a PUBREC that refuses."""
        if self.consumers is not None:
            self.consumers.acknowledged(packet_id, reason)
        self.send_quota += self.send_quota < self.receive_max
        if self.unacknowledged:
            self.backlog.release(self.unacknowledged.pop(packet_id, 0))
        if self._retained:
            self._retained.pop(packet_id, None)
        if self.backlog.marks:
            self._forget(packet_id | RELEASING)

    def received(self, packet_id: int) -> None:
        """Take a PUBREC. The message goes and its id stays, in one record."""
        backlog = self.backlog
        if packet_id in self.unacknowledged or (packet_id >= _UPPER_HALF and backlog.kind):
            fits = self._releasing() < 2 * self.router.store.window
            if fits and packet_id | RELEASING not in backlog.marks:
                backlog.set_marks(list(backlog.marks) + [packet_id | RELEASING])
            backlog.release(self.unacknowledged.pop(packet_id, 0))  # Now this needs no heap.
            self._retained.pop(packet_id, None)

    def _forget(self, mark: int) -> None:
        if mark in self.backlog.marks:
            self.backlog.set_marks([other for other in self.backlog.marks if other != mark])

    def _releasing(self) -> int:
        return sum(mark & RELEASING > 0 for mark in self.backlog.marks)

    def wake(self) -> None:
        # The connection calls work(), so that all of its output shares one write.
        if self.connection is not None:
            self.connection.writable()
