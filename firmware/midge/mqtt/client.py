"""The broker's end of one client's connection: a state machine from CONNECT to close."""

from struct import pack

from midge.compat import TYPE_CHECKING, const, ticks_diff
from midge.errors import MidgeError
from midge.mqtt.connection import Connection, check_topic
from midge.mqtt.guest import GUEST
from midge.mqtt.handshake import Connect, connack
from midge.mqtt.outbox import need_heap
from midge.mqtt.subscribing import Subscribing
from midge.mqtt.wire import MALFORMED, PROTOCOL_ERROR, ProtocolError, sized
from midge.routing.router import ACCEPTED, FORBIDDEN, FULL

if TYPE_CHECKING:
    from typing import Any

    from midge.message import Message
    from midge.mqtt.guest import Guest
    from midge.mqtt.outbox import Stream
    from midge.mqtt.server import Server
    from midge.mqtt.session import Session
    from midge.mqtt.wire import Reader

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
_KEEPALIVE_TIMEOUT = const(0x8D)
_ID_NOT_FOUND = const(0x92)
_RECEIVE_MAXIMUM_EXCEEDED = const(0x93)
_USUAL_IN_FLIGHT = const(20)  # the default of the Paho and Mosquitto clients
# The reasons that a client may give.
_PUBACK_REASONS = b"\0\x10\x80\x83\x87\x90\x91\x97\x99"
_PUBREL_REASONS = b"\0\x92"
_DISCONNECT_REASONS = b"\0\x04\x80\x81\x82\x83\x90\x93\x94\x95\x96\x97\x98\x99"


class Client(Connection):
    version = 4  # until CONNECT says
    user = GUEST
    session: "Session | None" = None
    was_interrupted = False  # it was sent DISCONNECT while it was talking, and may go on

    def __init__(self, server: "Server", stream: "Stream", listener: "dict[str, Any]") -> None:
        super().__init__(server.node, stream)
        self.server = server
        self.listener = listener  # its settings
        self.opened_at = self.heard_at
        self._patience_ms = 0

    def on_packet(self, first: int, reader: "Reader") -> None:
        session = self.session
        if self.version == 3 and first in (_PUBREL | 8, _SUBSCRIBE | 8, _UNSUBSCRIBE | 8):
            first ^= 8  # 3.1 marks these too as duplicates
        if session is None:
            if first != _CONNECT:  # 3.1: no answer to a stranger
                raise ProtocolError(MALFORMED)
            self.server.admit(self, Connect(self, reader))
        elif first & 0xF0 == _PUBLISH:
            self.read_publish(first, reader)
        elif first in (_PUBACK, _PUBREC, _PUBREL, _PUBCOMP):
            self._read_acknowledgement(session, first, reader)
        elif first in (_SUBSCRIBE, _UNSUBSCRIBE):
            Subscribing(self.server, self, session, first == _SUBSCRIBE, reader)
        elif first == _PINGREQ:
            reader.finish()
            self.send(b"\xd0\0")
        elif first == _DISCONNECT:
            self._read_disconnect(session, reader)
        else:
            is_well_formed = first in b"\x10\x20\x90\xb0\xd0\xf0"
            raise ProtocolError(PROTOCOL_ERROR if is_well_formed else MALFORMED)

    def welcome(self, request: Connect, user: "Guest") -> None:
        """Open the session, now that it is known who asks. Raises ProtocolError."""
        limits, will = self.node.limits, request.will
        need_heap(self.node.store, 3)
        self.user = user
        if will and not (self._address(will) and self.node.router.match(will.topic, self) >= 0):
            raise ProtocolError(FORBIDDEN, "forbidden")
        session, present = self.server.open_session(request, user)
        window = self.node.store.window
        properties = pack(
            ">BHBHBI", 0x21, window, 0x22, limits.topic_aliases, 0x27, limits.packet_bytes
        )
        if not request.client_id:
            properties += b"\x12" + sized(user.outward(session.client_id))
        if request.wants_inbox and session.inbox():
            properties += b"\x1a" + sized(session.inbox())
        keepalive, longest = request.keepalive, limits.keepalive_seconds
        if self.version == 5 and longest and not 0 < keepalive <= longest:
            keepalive = longest
            properties += pack(">BH", 0x13, keepalive)
        self._patience_ms = keepalive * 1500  # 3.1.2.10
        self.send(connack(self.version, ACCEPTED, present, properties), True)
        self.session = session
        self.burst = None if user.vpn else self.server.burst
        session.will, session.will_delay = will, request.will_delay
        session.attach(self, min(request.receive_max, 0x7FFF))
        self.server.announce(session)

    def _address(self, message: "Message") -> bool:
        """Give a message the topic that the router knows. Return False if no client may."""
        topic, limits = message.topic, self.node.limits
        # A Mosquitto bridge keeps its state and its will under the one open part of $SYS.
        if topic[0] == 0x24 and not topic.startswith(b"$SYS/broker/connection/"):  # $
            first = topic.split(b"/", 1)[0]
            if first in (b"$SYS", b"$admin", b"$vpn", b"$share", b"$lend"):
                return False
            if first == b"$inbox" and message.retain:  # it would outlast the inbox's owner
                return False
        if self.user.vpn is not None:
            message.topic = topic = self.user.inward(topic)
            return check_topic(topic, limits.topic_bytes, limits.topic_levels)
        return True

    def may_upload(self, message: "Message") -> bool:
        writes = self.user.writes
        return not writes or writes.matches(self.user.inward(message.topic))

    def on_publish(self, message: "Message", packet_id: int, duplicate: bool) -> None:
        session, qos, receipt = self.session, message.qos, None
        assert session
        if qos == 2:
            marks = session.backlog.marks
            if packet_id in marks:  # 4.3.3: routed already
                return self.acknowledge(_PUBREC, packet_id, ACCEPTED)
            most = self.node.store.window
            if self.version < 5:  # which cannot be told the limit, so gets what there is room for
                most = max(_USUAL_IN_FLIGHT, most * (2 if session.backlog.kind else 16))
            if session.receiving() >= most:
                raise ProtocolError(_RECEIVE_MAXIMUM_EXCEEDED, "window")
            receipt = session.backlog, list(marks) + [packet_id]
        if self.user.is_admin and message.topic.startswith(b"$admin/"):
            from midge.admin import answer

            answer(self, message)
            reason = ACCEPTED
            if receipt:
                session.backlog.set_marks(receipt[1])
        elif (message.upload < 0 and not self.may_upload(message)) or not self._address(message):
            self.node.monitor.count("refused/forbidden")
            reason = FORBIDDEN
        elif message.upload < 0:
            self.node.monitor.count("refused/store_full" if qos else "dropped/store_full")
            reason = FULL
        else:
            reason = self.node.router.route(message, session, duplicate or qos == 2, receipt)
        if qos:
            self.acknowledge(_PUBACK if qos == 1 else _PUBREC, packet_id, reason)

    def acknowledge(self, first: int, packet_id: int, reason: int) -> None:
        if reason and self.version == 5:
            answer = pack(">BBHB", first, 3, packet_id, reason)
        elif reason >= 0x80 and first != _PUBCOMP:
            return self.close(reason)  # the only way that earlier versions have of saying no
        else:
            answer = pack(">BBH", first, 2, packet_id)
        self.send(answer, True)

    def _read_reason(
        self, reader: "Reader", reasons: bytes, allowed: bytes
    ) -> "tuple[int, dict[int, int]]":
        is_five = self.version == 5
        reason = reader.byte() if is_five and reader.at < reader.end else 0
        properties = reader.properties(allowed) if is_five and reader.at < reader.end else {}
        reader.finish()
        if reason not in reasons:
            raise ProtocolError(PROTOCOL_ERROR)
        return reason, properties

    def _read_acknowledgement(self, session: "Session", first: int, reader: "Reader") -> None:
        packet_id = reader.packet_id()
        reason = ACCEPTED
        if reader.at < reader.end or reader.more:
            reasons = _PUBACK_REASONS if first < _PUBREL else _PUBREL_REASONS
            reason = self._read_reason(reader, reasons, b"\x1f\x26")[0]
        if first == _PUBREL:
            self.acknowledge(_PUBCOMP, packet_id, 0 if session.forget(packet_id) else _ID_NOT_FOUND)
        elif first == _PUBREC and reason < 0x80:
            session.received(packet_id)
            self.acknowledge(_PUBREL, packet_id, ACCEPTED)
        else:
            session.acknowledged(packet_id, reason)

    def _read_disconnect(self, session: "Session", reader: "Reader") -> None:
        reason, properties = self._read_reason(reader, _DISCONNECT_REASONS, b"\x11\x1c\x1f\x26")
        expiry = properties.get(_SESSION_EXPIRY, session.expiry)
        if expiry and not session.expiry:  # 3.14.2.2.2
            raise ProtocolError(PROTOCOL_ERROR)
        if not reason:
            session.will = None
        self.close()
        try:
            session.set_expiry(expiry)
        except MidgeError:
            session.expiry = expiry  # until the next restart

    def check_silence(self, now: int) -> None:
        if not self.session:
            if ticks_diff(now, self.opened_at) > self.node.limits.connect_seconds * 1000:
                self.refuse(0, "connect_timeout")
        elif 0 < self._patience_ms < ticks_diff(now, self.heard_at):
            self.refuse(_KEEPALIVE_TIMEOUT, "keepalive")

    def work(self) -> bool:
        session = self.session
        if session is None:
            return super().work()
        has_more = session.scans or session.streaming or session.backlog.unread()
        more = self._catch_up(session) if has_more else super().work()
        if session.outlet is not None:
            session.outlet.resume()
        return more

    def _catch_up(self, session: "Session") -> bool:
        outbox = self.outbox
        try:
            more = session.work()
        except MemoryError:
            more = False
            self.starve()
        blocked = outbox.is_backed_up()
        more |= super().work() or (blocked and not outbox.is_backed_up())
        session.streaming = outbox.upload > 0
        return more

    def closed(self, reason: int) -> None:
        if self not in self.server.clients:  # a takeover could not wait for the agenda
            return
        self.server.clients.remove(self)
        if reason and not self.session:
            self.send(connack(self.version, reason))
        elif reason and self.version == 5:
            self.send(pack("BBB", _DISCONNECT, 1, reason))
            self.was_interrupted = self.heard_at == self.node.clock.now
        super().closed(reason)
        if self.session:
            self.server.leave(self.session, reason)
            self.session = None
