"""The client's side of an MQTT connection: its beginning, its pings and its end."""

from struct import pack

from midge.compat import TYPE_CHECKING, const
from midge.core.node import Node
from midge.message import Message
from midge.mqtt.connection import Connection
from midge.mqtt.wire import Reader, packet, sized

if TYPE_CHECKING:
    from midge.mqtt.outbox import Stream

_CONNACK_SECONDS = const(10)
_SPARE_BYTES_MAX = const(4096)
_CONNACK_PROPERTIES = const(b"\x11\x12\x13\x15\x16\x1a\x1c\x1f\x21\x22\x24\x25\x26\x27\x28\x29\x2a")
_OLD_REFUSALS = const(b"\0\x84\x85\x88\x86\x87")  # MQTT 3.1.1's codes, as MQTT 5 has them
_REASONS = const(
    "Unspecified error,Malformed packet,Protocol error,Implementation specific error,"
    "Unsupported protocol version,Client identifier not valid,Bad user name or password,"
    "Not authorized,Server unavailable,Server busy,Banned,Server shutting down,"
    "Bad authentication method,Keep alive timeout,Session taken over,Topic filter invalid,"
    "Topic name invalid,Packet identifier in use,Packet identifier not found,"
    "Receive maximum exceeded,Topic alias invalid,Packet too large,Message rate too high,"
    "Quota exceeded,Administrative action,Payload format invalid,Retain not supported,"
    "QoS not supported,Use another server,Server moved,Shared subscriptions not supported,"
    "Connection rate exceeded,Maximum connect time,Subscription identifiers not supported,"
    "Wildcard subscriptions not supported"
)


def reason_text(reason: int) -> str:
    return _REASONS.split(",")[reason - 0x80] if 0x80 <= reason <= 0xA2 else "code %d" % reason


class Dialogue(Connection):
    packet_slack = 0x10000000  # A message that is too large is skipped, or it would come again.
    problem = "the connection was closed"
    reason = 0  # The broker gave this for refusing or ending the connection.
    is_accepted = has_progressed = False
    is_blameless = False  # It was ended from here, so nothing that was in flight is at fault.
    pings = pongs = 0  # A ping's answer shows that the broker has read all that went before it.
    packet_id = 0  # This is the last that was given out.

    # The broker's CONNACK sets these. MQTT 3.1.1 states no limits.
    has_session = has_identifiers = False
    qos_max = retains = 1

    def __init__(self, node: Node, stream: "Stream", version: int, keepalive: int) -> None:
        super().__init__(node, stream)
        self.outbox.is_expendable = False
        # So much RAM may hold messages that wait for the broker, and as much those from it.
        spare = min(node.memory.spare() // 8, _SPARE_BYTES_MAX)
        self.ram_bytes = max(node.limits.send_bytes * node.limits.window // 4, spare)
        self.version, self._keepalive = version, keepalive
        self._pinged_at = self._heard_uptime = node.clock.uptime
        self._last_heard = self.heard_at

    def greet(self, client_id: bytes, login: list[str], will: Message | None, window: int) -> None:
        """Send CONNECT, for a session that never expires. A login has up to two parts."""
        is_five, self.window = self.version == 5, window
        flags, body = (0, 0x80, 0xC0)[len(login)], sized(client_id)
        if will:
            flags |= 4 | will.qos << 3 | will.retain << 5
            body += b"\0" * is_five + sized(will.topic) + sized(bytes(will.payload))
        head = b"\0\4MQTT" + pack(">BBH", self.version, flags, self._keepalive)
        head += (b"\x08\x11\xff\xff\xff\xff\x21" + pack(">H", window)) * is_five
        body += b"".join([sized(text.encode()) for text in login])
        self.send(packet(0x10, head + body), True)  # The client id may be new.

    def read_connack(self, reader: Reader) -> bool:
        """Return whether the broker has accepted us."""
        self.has_session, reason = (reader.byte() & 1) > 0, reader.byte()
        if reason:
            self.reason = _OLD_REFUSALS[reason] if reason < len(_OLD_REFUSALS) else reason
            self.end("it refused the connection: " + reason_text(self.reason))
        elif self.version == 5:
            stated = reader.properties(_CONNACK_PROPERTIES)
            self._keepalive = stated.get(0x13) or self._keepalive
            self.window = min(self.window, stated.get(0x21) or self.window)
            self.qos_max, self.retains = stated.get(0x24, 1), stated.get(0x25, 1)
            self.packet_bytes_max = stated.get(0x27, self.packet_bytes_max)
            self.has_identifiers = stated.get(0x29, 1) > 0
        return self.is_open

    def next_packet_id(self) -> int:
        self.packet_id = self.packet_id % 0xFFFF + 1
        return self.packet_id

    def ping(self) -> None:
        if self.pings == self.pongs:
            self.send(b"\xc0\0")
            self.pings, self._pinged_at = self.pings + 1, self.node.clock.uptime

    def keep_alive(self) -> None:
        """Call this once a second."""
        uptime = self.node.clock.uptime
        if self.heard_at != self._last_heard:
            self._last_heard, self._heard_uptime = self.heard_at, uptime
        silence = uptime - max(self._pinged_at, self._heard_uptime)
        if not self.is_accepted:
            if silence > _CONNACK_SECONDS:
                self.end("it did not answer")
        elif self.pings > self.pongs and silence > self._keepalive:
            self.end("it stopped answering")
        elif uptime - self._pinged_at >= self._keepalive:
            self.ping()

    def writable(self) -> None:
        if self.outbox.is_backed_up():  # A ping may be waiting behind a large message.
            self.heard_at = self.node.clock.now
        super().writable()

    def end(self, problem: str, is_blameless: bool = True) -> None:
        """Drop the connection, so that the broker publishes our will."""
        if self.is_open:
            self.problem, self.is_blameless = problem, is_blameless
            self.close()

    def refuse(self, reason: int, cause: str = "protocol") -> None:
        self.end("what it sent makes no sense: " + reason_text(reason))

    def starve(self) -> bool:
        self.end("the heap ran short")
        return super().starve()
