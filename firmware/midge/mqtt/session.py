"""What the broker remembers about one MQTT client: filters, messages owed and QoS 2 state.

A message from a persistent session's backlog takes its packet id from its
sequence number. It is therefore resent under the same id after a power cut,
without a write at the time of sending. Everything else takes an id from the
upper half of the range, and is only counted until it is acknowledged; but RAM
remembers a persistent session's retained messages, to resend on a reconnect.
"""

from struct import pack, unpack_from

from midge.clock import random_id
from midge.compat import TYPE_CHECKING, const
from midge.core.destination import AS_PUBLISHED, KEEP, TAGGED
from midge.core.kinds import SESSION
from midge.core.scan import Scan
from midge.core.subscriber import Subscriber
from midge.mqtt.guest import GUEST
from midge.mqtt.inbox import claim
from midge.mqtt.receipts import RELEASING
from midge.mqtt.wire import SUBSCRIPTION_ID, Forbidden, varint
from midge.topics.filters import MQTT, SMF, compile_filter

if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from midge.core.router import Router
    from midge.message import Message
    from midge.mqtt.connection import Connection
    from midge.mqtt.share import Seat
    from midge.store.backlog import Backlog

KIND = SESSION
SEAT = b"\xfe$share/"  # starts the filters that stand for shared subscriptions
GAP = b"$gap"  # where a session is told what it has missed
SHARED = const(0x20)  # the option of a message that came by way of one
_UPPER_HALF = const(0x8000)
_DUP = const(0x08)


class Session(Subscriber):
    user = GUEST  # its owner
    seats: "dict[bytes, Seat]" = {}  # never changed while it is the class's
    # Retained messages in flight, likewise: packet id -> topic, options and sequence number.
    _retained: "dict[int, tuple[bytes, int, int]]" = {}
    _resending: "Scan | None" = None
    online = False
    connection: "Connection | None" = None
    expiry = 0  # seconds that it outlives a connection
    left_at = 0  # uptime
    borrowed = 0  # bytes of node.memory, for a long client id
    room = 0  # QoS 1 and 2 messages that the client will take before it acknowledges one
    receive_max = 0  # until it has had a connection since the start

    def __init__(
        self, router: "Router", client_id: bytes, backlog: "Backlog | None" = None
    ) -> None:
        super().__init__(router, backlog)
        self.client_id = self.backlog.name = client_id  # as the router knows it: see inward()
        self.connection, self.online = None, False  # now, so that attach() needs no heap for them
        self.outlet: Any = None  # messaging's, while it sends messages that are not the session's
        self.last_id = random_id() & 0xFFFF
        self.unacknowledged: dict[int, int] = {}  # packet id -> sequence number
        self._sent_to = router.store.last_seq()  # anything up to here may have been sent before
        if backlog:
            self.expiry = unpack_from("<I", backlog.settings)[0]
            self.detach()

    def set_expiry(self, seconds: int) -> None:
        """Say how long the session outlives its connection. Any time at all makes it durable."""
        if seconds or self.backlog.kind:
            settings = pack("<I", seconds) + self.user.name
            self.router.store.define(self.backlog, KIND, self.client_id, settings)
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
        outlet = self.outlet
        return bool(self.router.trie.count_of(self.id) or (outlet is not None and outlet.consumers))

    def remove(self) -> None:
        for seat in list(self.seats.values()):  # If the rest fails, its next CONNECT seats it.
            seat.remove()
        super().remove()

    def attach(self, connection: "Connection", receive_max: int) -> None:
        self.connection, self.online = connection, True
        self.room = self.receive_max = receive_max
        for mark in self.backlog.marks:  # 4.4
            if mark & RELEASING:
                self.room -= 1
                connection.send(pack(">BBH", 0x62, 2, mark & 0xFFFF), True)
        self.backlog.rewind()
        self.wake()

    def detach(self) -> None:
        self.connection, self.online, self.streaming = None, False, False
        self.left_at = self.router.clock.uptime
        self.unacknowledged.clear()
        while self.backlog.direct_size and self.backlog.shed():  # it would be stale by its return
            pass
        if self._retained:
            self._resend_retained()

    def _resend_retained(self) -> None:
        """Put what was in flight ahead of everything else, as a scan for just those topics."""
        scan = self._resending
        if not (scan and scan in self.scans):
            scan = self._resending = Scan(self.router)
            scan.results = scan.run()  # under way, so that no new filter joins it
            self.scans = [scan] + list(self.scans)
        newest = scan.seq
        while self._retained:
            packet_id, (topic, options, seq) = self._retained.popitem()
            scan.add(topic, packet_id << 8 | options & 0xFF)
            scan.seq = newest = max(newest, seq)

    def plan(self, message: "Message", qos: int) -> int:
        # Each seat may bring a copy of its own, and each copy needs room.
        return KEEP if qos and self.room <= len(self.seats) else super().plan(message, qos)

    def has_room(self, qos: int) -> bool:
        connection = self.connection
        if connection is None or not connection.is_open or (qos and self.room <= 0):
            return False
        if qos and self.router.memory.is_short:  # It waits on flash meanwhile.
            return False
        is_remembering = qos and (self.backlog.marks or self._retained)
        if is_remembering and self._releasing() + len(self._retained) >= self.router.store.window:
            return False
        return not connection.outbox.is_backed_up()

    def send(self, message: "Message", options: int, held: bool = False) -> bool:
        packet_id = options >> 8 if options & 3 else 0  # see _resend_retained()
        duplicate = packet_id and _DUP
        if held:
            packet_id = message.seq % (_UPPER_HALF - 1) + 1
            if packet_id in self.unacknowledged or packet_id | RELEASING in self.backlog.marks:
                return False
            duplicate = _DUP * (message.seq <= self._sent_to)
            self._sent_to = max(self._sent_to, message.seq)
        tags: tuple[int, ...] = ()
        if options & TAGGED:
            for holder in self.seats.values() if options & SHARED else (self,):
                tags += tuple(self.router.trie.tags(message.topic, holder.id))
        sent = self._transmit(message, options, tags, packet_id, duplicate) >= 0
        if held and sent:
            self.unacknowledged[packet_id] = message.seq
        elif held:
            self.backlog.release(message.seq)
        return True

    deliver = send  # type: ignore[assignment]  # A Pico's stack cannot spare the call between.

    def send_retained(self, message: "Message", options: int) -> None:
        room = self.room
        self.send(message, options)
        if self.room < room and self.backlog.kind:
            self._retained = self._retained or {}
            self._retained[options >> 8 or self.last_id] = message.topic, options, message.seq

    def lend(self, message: "Message", qos: int, tag: int) -> int:
        """Send another backlog's message. Return its packet id, or -1 if it is too large."""
        return self._transmit(message, qos | AS_PUBLISHED, (tag,) if tag else (), 0, 0)

    def _transmit(
        self, message: "Message", options: int, tags: "Sequence[int]", packet_id: int, flags: int
    ) -> int:
        assert self.connection
        qos, properties = options & 3, b""
        flags |= qos << 1 | (message.retain and options & AS_PUBLISHED > 0)
        if qos and not packet_id:
            packet_id = self.last_id = self.last_id + 1 & 0xFFFF | _UPPER_HALF
        for tag in tags:
            properties += pack("B", SUBSCRIPTION_ID) + varint(tag)
        topic = self.user.outward(message.topic)
        if not self.connection.send_publish(message, topic, flags, packet_id, properties):
            return -1
        self.streaming = message.first_chunk > 0
        self.room -= qos > 0
        return packet_id

    def took(self, count: int) -> None:
        """Account for QoS 1 messages that the fast path sent, numbered from last_id + 1."""
        self.last_id = self.last_id + count & 0xFFFF | _UPPER_HALF
        self.room -= count

    def acknowledged(self, packet_id: int, reason: int = 0) -> None:
        """Take a PUBACK, a PUBCOMP, or a PUBREC that refuses."""
        if self.outlet is not None:
            self.outlet.acknowledged(packet_id, reason)
        self.room += self.room < self.receive_max
        if self.unacknowledged:
            self.backlog.release(self.unacknowledged.pop(packet_id, 0))
        if self._retained:
            self._retained.pop(packet_id, None)
        if self.backlog.marks:
            self.forget(packet_id | RELEASING)

    def received(self, packet_id: int) -> None:
        """Take a PUBREC. The message goes and its id stays, in one record."""
        backlog = self.backlog
        if packet_id in self.unacknowledged or (packet_id >= _UPPER_HALF and backlog.kind):
            fits = self._releasing() < 2 * self.router.store.window
            if fits and packet_id | RELEASING not in backlog.marks:
                backlog.set_marks(list(backlog.marks) + [packet_id | RELEASING])
            backlog.release(self.unacknowledged.pop(packet_id, 0))  # which now needs no heap
            self._retained.pop(packet_id, None)

    def forget(self, mark: int) -> bool:
        """Drop a mark, and return whether it was there."""
        marks = self.backlog.marks
        if mark not in marks:
            return False
        self.backlog.set_marks([other for other in marks if other != mark])
        return True

    def _releasing(self) -> int:
        return sum(mark & RELEASING > 0 for mark in self.backlog.marks)

    def wake(self) -> None:
        # The connection calls work(), so that all of its output shares one write.
        if self.connection is not None:
            self.connection.writable()
