"""The broker's end of one client's connection: a state machine from CONNECT to close."""

from struct import pack

from midge.clock import random_id
from midge.compat import TYPE_CHECKING, const, ticks_diff
from midge.core.node import Node
from midge.core.router import ACCEPTED, FORBIDDEN, FULL, SKIPPED
from midge.errors import MidgeError, StoreError
from midge.message import Message
from midge.mqtt.connection import Connection
from midge.mqtt.handshake import Connect, connack, read_version
from midge.mqtt.identity import ANONYMOUS, Identity
from midge.mqtt.prefixes import ClientPrefix
from midge.mqtt.receipts import find_mark, with_id, without_id
from midge.mqtt.session import Session
from midge.mqtt.subscribing import Subscribing
from midge.mqtt.table import SessionTable
from midge.mqtt.wills import Will
from midge.mqtt.wire import MALFORMED, PROTOCOL_ERROR, ProtocolError, Reader, sized
from midge.store.backlog import Backlog
from midge.topics.filters import check_topic

if TYPE_CHECKING:
    from typing import Protocol

    from midge.mqtt.connection import Shortcut
    from midge.mqtt.outbox import Stream
    from midge.settings import Table
    from midge.store.store import Receipt

    class Host(Protocol):
        """What a client needs of the server that lists it."""

        node: Node
        table: SessionTable
        clients: dict["Client", None]
        fast_path: Shortcut["Client"] | None

        def admit(self, client: "Client", request: Connect) -> Identity | None: ...
        def give_slot(self, client: "Client", request: Connect, client_id: bytes) -> bool: ...


_CONNECT = const(0x10)
_PUBLISH = const(0x30)
_PUBACK = const(0x40)
_PUBREC = const(0x50)
_PUBREL = const(0x62)
_PUBCOMP = const(0x70)
_SUBSCRIBE = const(0x82)
_UNSUBSCRIBE = const(0xA2)
_PINGREQ = const(0xC0)
_DISCONNECT = const(0xE0)

_SESSION_EXPIRY = const(0x11)
_SERVER_BUSY = const(0x89)
_KEEPALIVE_TIMEOUT = const(0x8D)
_ID_NOT_FOUND = const(0x92)
_RECEIVE_MAXIMUM_EXCEEDED = const(0x93)
_TOO_LARGE = const(0x95)
_CONNECT_BYTES_MAX = const(8192)  # A node with a larger buffer takes more.
_EARLY_MESSAGES = const(16)  # The fast path would not notice a birth message among these.
# A Mosquitto bridge has its state and its will here. Rules that forbid that do not keep it out.
_BRIDGE_STATE = b"$SYS/broker/connection/"
# The reasons that a client may give.
_PUBACK_REASONS = b"\0\x10\x80\x83\x87\x90\x91\x97\x99"
_PUBREL_REASONS = b"\0\x92"
_DISCONNECT_REASONS = b"\0\x04\x80\x81\x82\x83\x90\x93\x94\x95\x96\x97\x98\x99"


class Client(Connection):
    version = 4  # CONNECT will say otherwise.
    user = ANONYMOUS
    session: Session | None = None
    will: Will | None = None
    is_bridge = False
    has_admin_slot = False
    borrowed = 0  # The connection borrows so much of node.memory until it is let in.
    _hello = b""  # A long CONNECT gathers here.
    _has_overrun = False  # The client has had more QoS 2 messages open than the window.
    _early_messages = 0  # So many more messages stay off the fast path.
    _was_denied = False  # There was no room for the persistent session that it asked for.
    was_interrupted = False  # The client was sent DISCONNECT while it talked, and may talk on.

    def __init__(self, server: "Host", stream: "Stream", listener: "Table") -> None:
        super().__init__(server.node, stream)
        self.server = server
        self.listener = listener
        self.opened_at = self.heard_at
        self._patience_ms = 0

    def on_packet(self, first: int, reader: Reader) -> None:
        session = self.session
        if self.version == 3 and first in (_PUBREL | 8, _SUBSCRIBE | 8, _UNSUBSCRIBE | 8):
            first ^= 8  # MQTT 3.1 marks these as duplicates too.
        if session is None:
            if first != _CONNECT:  # 3.1: nothing is answered before CONNECT.
                raise ProtocolError(MALFORMED)
            if reader.more:
                self._start_long_connect(reader)
            else:
                request = Connect(self, reader)
                if user := self.server.admit(self, request):
                    self.welcome(request, user)
        elif first & 0xF0 == _PUBLISH:
            self.read_publish(first, reader)
        elif first in (_PUBACK, _PUBREC, _PUBREL, _PUBCOMP):
            self._read_acknowledgement(session, first, reader)
        elif first in (_SUBSCRIBE, _UNSUBSCRIBE):
            adding = first == _SUBSCRIBE
            Subscribing(self, session, adding, self.is_bridge, reader).read_filters(reader)
        elif first == _PINGREQ:
            reader.finish()
            self.send(b"\xd0\0")
        elif first == _DISCONNECT:
            self._read_disconnect(session, reader)
        else:
            is_well_formed = first in b"\x10\x20\x90\xb0\xd0\xf0"
            raise ProtocolError(PROTOCOL_ERROR if is_well_formed else MALFORMED)

    def borrow(self, size: int) -> bool:
        is_taken = self.node.memory.lend(size)
        self.borrowed += size * is_taken
        return is_taken

    def _repay(self) -> None:
        if self.borrowed:
            self.node.memory.repay(self.borrowed)
            self.borrowed = 0

    def blame(self, counter: str, what: bytes) -> None:
        assert self.session
        self.node.monitor.blame(counter, self.session.client_id, what)

    def refuse(
        self, reason: int, cause: str = "protocol", client_id: bytes = b"", what: bytes = b""
    ) -> None:
        """Close, and count why. A client with no session yet may be named by the caller."""
        session = self.session
        who = client_id if session is None else session.client_id
        self.close(reason)
        self.node.monitor.blame("refused/" + cause, who, what)

    def _start_long_connect(self, reader: Reader) -> None:
        start, size = reader.at, reader.end - reader.at + reader.more
        read_version(self, reader)  # A refusal has to be in the client's version.
        reader.at, self.was_interrupted = start, True
        if size > max(_CONNECT_BYTES_MAX, len(reader.buffer)):
            raise ProtocolError(_TOO_LARGE if self.version == 5 else FULL, "connect_size")
        if not self.borrow(size):
            raise ProtocolError(FULL, "memory")
        self._gather_connect(reader)

    def _gather_connect(self, reader: Reader) -> None:
        self._hello += reader.buffer[reader.at : reader.end]
        reader.at = reader.end
        if reader.more:
            self.resume = self._gather_connect
        else:
            whole = Reader(memoryview(self._hello))
            whole.end, self._hello, self.was_interrupted = len(self._hello), b"", False
            request = Connect(self, whole)
            if user := self.server.admit(self, request):
                self.welcome(request, user)

    def welcome(self, request: Connect, user: Identity) -> None:
        """Open the session, now that it is known who asks. Raises ProtocolError."""
        server, limits = self.server, self.node.limits
        self.user = user
        if request.is_bridge:
            self.is_bridge = True
        self._repay()
        client_id = user.inward(request.client_id or b"midge-%08x%08x" % (random_id(), random_id()))
        will = self._make_will(request, client_id)
        is_privileged = server.give_slot(self, request, client_id)
        session, present = server.table.open(request, user, client_id)
        if is_privileged or session.is_privileged:
            session.is_privileged = is_privileged
        server.table.wills.on_return(client_id)
        window = self.node.store.window
        properties = pack(
            ">BHBHBI", 0x21, window, 0x22, limits.topic_aliases, 0x27, limits.packet_bytes
        )
        if not request.client_id:
            properties += b"\x12" + sized(user.outward(session.client_id))
        if request.wants_inbox and session.inbox():
            properties += b"\x1a" + sized(session.inbox())
        if session.expiry != request.expiry:  # There was no room to store the session.
            self._was_denied = True
            properties += pack(">BI", _SESSION_EXPIRY, session.expiry)
        keepalive, longest = request.keepalive, limits.keepalive_seconds
        if self.version == 5 and longest and not 0 < keepalive <= longest:
            keepalive = longest
            properties += pack(">BH", 0x13, keepalive)
        self._patience_ms = keepalive * 1500  # 3.1.2.10
        if will is not None:  # The will is stored before the CONNACK vouches for it.
            self.will = will
            server.table.wills.add(will)
        self.session = None  # This allocates the attribute while failing is still harmless.
        self.send(connack(self.version, ACCEPTED, present, properties), True)
        self.session = session
        self.fast_path = None if user.vpn else server.fast_path
        server.table.online += 1
        session.attach(self, min(request.receive_max, 0x7FFF))
        if will is not None and self.fast_path is not None:
            self.fast_path, self._early_messages = None, _EARLY_MESSAGES
        server.table.announce(session)

    def _make_will(self, request: Connect, client_id: bytes) -> Will | None:
        message = request.will
        if message is None:
            return None
        is_bridge_state = message.topic.startswith(_BRIDGE_STATE)
        if not (self._address(message) and self.node.router.match(message.topic, self) >= 0):
            if is_bridge_state:
                self.node.monitor.blame("refused/forbidden", client_id, message.topic)
                return None
            raise ProtocolError(FORBIDDEN, "forbidden", client_id, message.topic)
        try:
            return self.server.table.wills.make(
                message, request.will_delay, self.user.name, client_id
            )
        except StoreError:
            raise ProtocolError(FULL, "will_storage", client_id, message.topic) from None

    def _address(self, message: Message) -> bool:
        """Give a message the topic that the router knows. Return False if no client may."""
        topic, limits = message.topic, self.node.limits
        if topic[0] == 0x24 and not topic.startswith(_BRIDGE_STATE):  # $
            prefix = self.node.hooks.prefixes.of(topic)
            if not prefix.may_publish or (message.retain and not prefix.may_retain):
                return False
        if self.user.vpn is not None:
            message.topic = topic = self.user.inward(topic)
            return check_topic(topic, limits.topic_bytes, limits.topic_levels)
        return True

    def may_store_chunks(self, message: Message) -> bool:
        topic = self.user.inward(message.topic)
        return self._may_write(message) and self.node.router.admission.may_have_room(message, topic)

    def _may_write(self, message: Message) -> bool:
        writes = self.user.writes
        return not writes or writes.matches(self.user.inward(message.topic))

    def on_publish(self, message: Message, packet_id: int, duplicate: bool) -> None:
        session, qos, receipt = self.session, message.qos, None
        assert session
        backlog, topic = session.backlog, message.topic
        before = backlog.marks
        if qos == 2:
            if not find_mark(before, packet_id):
                receipt = self._make_receipt(backlog, packet_id)
            elif duplicate or not self._has_overrun or packet_id in before:
                return self.acknowledge(_PUBREC, packet_id, ACCEPTED)  # 4.3.3: routed already
            # Otherwise the message is new, and its id only lies within a run of received ids.
        prefix = self.node.hooks.prefixes.of(topic) if topic[0] == 0x24 else None
        if isinstance(prefix, ClientPrefix) and prefix.answer(session, message):
            reason = ACCEPTED
            if receipt:
                backlog.set_marks(receipt[1])
        elif (message.first_chunk < 0 and not self._may_write(message)) or not self._address(
            message
        ):
            self.blame("refused/forbidden", message.topic)
            reason = FORBIDDEN
        elif self.will is not None and not self._prepare_birth(self.will, message):
            self.blame("refused/store_full", message.topic)
            reason = FULL
        else:
            may_hand_over = qos == 1 and prefix is None and self.node.router.handover is not None
            if may_hand_over and not (message.retain or message.first_chunk):
                message.asker, message.packet_id = self, packet_id
            reason = self.node.router.route(message, session, duplicate or qos == 2, receipt)
        if reason == FORBIDDEN and self.version < 5 and topic.startswith(_BRIDGE_STATE):
            reason = ACCEPTED
        if reason == SKIPPED and receipt and self.version == 5:
            backlog.set_marks(before)  # No PUBREL follows a refusal, so the id is free again.
        if qos:
            self.acknowledge(_PUBACK if qos == 1 else _PUBREC, packet_id, reason)

    def _make_receipt(self, backlog: Backlog, packet_id: int) -> "Receipt | None":
        window = self.node.store.window
        marks = with_id(backlog.marks, packet_id, window)
        if len(backlog.marks) >= window:
            self._has_overrun = True
        if marks is None and backlog.kind:  # Only a persistent session could get a resend.
            raise ProtocolError(_RECEIVE_MAXIMUM_EXCEEDED, "window")
        return None if marks is None else (backlog, marks)

    def _prepare_birth(self, will: Will, message: Message) -> bool:
        if self._early_messages:
            self._early_messages -= 1
            if not self._early_messages:
                self.fast_path = self.server.fast_path
        return not will.is_on(message.topic) or self.server.table.wills.prepare_birth(will, message)

    def _read_acknowledgement(self, session: Session, first: int, reader: Reader) -> None:
        packet_id = reader.packet_id()
        reason = ACCEPTED
        if reader.at < reader.end or reader.more:
            reasons = _PUBACK_REASONS if first < _PUBREL else _PUBREL_REASONS
            reason = self.read_reason(reader, reasons, b"\x1f\x26")[0]
        if first == _PUBREL:
            backlog = session.backlog
            if mark := find_mark(backlog.marks, packet_id):
                backlog.set_marks(without_id(backlog.marks, mark, packet_id))
            self.acknowledge(_PUBCOMP, packet_id, 0 if mark or self._has_overrun else _ID_NOT_FOUND)
        elif first == _PUBREC and reason < 0x80:
            session.received(packet_id)
            self.send_release(packet_id)
        else:
            session.acknowledged(packet_id, reason)

    def _read_disconnect(self, session: Session, reader: Reader) -> None:
        reason, properties = self.read_reason(reader, _DISCONNECT_REASONS, b"\x11\x1c\x1f\x26")
        expiry = properties.get(_SESSION_EXPIRY, session.expiry)
        if self._was_denied:
            expiry = 0
        elif expiry and not session.expiry:  # 3.14.2.2.2
            raise ProtocolError(PROTOCOL_ERROR)
        if not reason:
            self._cancel_will()
        self.close()
        try:
            session.set_expiry(expiry)
        except MidgeError:
            session.expiry = expiry  # The change lasts only until the next restart.

    def _cancel_will(self) -> None:
        if self.will is not None:
            self.server.table.wills.cancel(self.will)
            self.will = None

    def silence_ms(self) -> int:
        return abs(ticks_diff(self.node.clock.now, self.heard_at))  # Ticks wrap within a week.

    def give_way(self) -> None:
        """Free the slot at once. The will waits as long as it would have, had the client stayed."""
        if not self._patience_ms:
            self._cancel_will()
        self.close()
        self.closed(_SERVER_BUSY)

    def check_silence(self, now: int) -> None:
        if self.node.memory.is_short and self.outbox.is_stuck():  # Others wait for its RAM.
            self.refuse(0, "not_reading")
        if not self.session:
            # A client whose password is being checked has done its part, and a busy board is slow.
            seconds = self.node.limits.connect_seconds * (1 if self.early_input is None else 6)
            if ticks_diff(now, self.opened_at) > seconds * 1000:
                self.refuse(0, "connect_timeout")
        elif 0 < self._patience_ms < ticks_diff(now, self.heard_at):
            self.refuse(_KEEPALIVE_TIMEOUT, "keepalive")

    def work(self) -> bool:
        session = self.session
        if session is None:
            return super().work()
        has_more = session.scans or session.streaming or session.backlog.unread()
        more = self._catch_up(session) if has_more else super().work()
        if session.consumers is not None:
            session.consumers.resume()
        return more

    def _catch_up(self, session: Session) -> bool:
        outbox = self.outbox
        more = session.work()
        blocked = outbox.is_backed_up()
        more |= super().work() or (blocked and not outbox.is_backed_up())
        session.streaming = outbox.first_chunk > 0
        return more

    def closed(self, reason: int) -> None:
        """Safe to repeat: for a takeover, which cannot wait, and after a lack of heap."""
        server = self.server
        if self in server.clients:
            self._say_goodbye(reason)
        session = self.session
        if session is not None and session.connection in (self, None):
            server.table.leave(session, reason)
        if self.will is not None:
            silence_ms = self.silence_ms()
            is_excused = reason in (_SERVER_BUSY, FULL)  # For all that is known, the device is up.
            excused_ms = max(0, self._patience_ms - silence_ms) * is_excused
            server.table.wills.leave(self.will, silence_ms // 1000, (excused_ms + 999) // 1000)
            self.will = None
        if session is not None:
            server.table.check_expiry(session)
            self.session = None
        self._repay()

    def _say_goodbye(self, reason: int) -> None:
        if reason and not self.session:
            self.send(connack(self.version, reason))
        elif reason and self.version == 5:
            self.send(pack("BBB", _DISCONNECT, 1, reason))
            self.was_interrupted = self.heard_at == self.node.clock.now
        super().closed(reason)
        self.server.clients.pop(self, None)
