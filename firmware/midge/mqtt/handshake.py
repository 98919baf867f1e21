"""CONNECT and CONNACK, for MQTT 3.1, 3.1.1 and 5."""

from struct import pack

from midge.compat import Any, const
from midge.message import Message
from midge.mqtt.connection import Connection
from midge.mqtt.wire import MALFORMED, PROTOCOL_ERROR, ProtocolError, Reader, packet, varint
from midge.topics.filters import check_topic
from midge.topics.vpn import is_inside

_SESSION_EXPIRY = const(0x11)
_AUTHENTICATION_METHOD = const(0x15)
_AUTHENTICATION_DATA = const(0x16)
_WILL_DELAY = const(0x18)
_REQUEST_RESPONSE_INFORMATION = const(0x19)
_RECEIVE_MAXIMUM = const(0x21)
_TOPIC_ALIAS_MAXIMUM = const(0x22)
_MAXIMUM_PACKET_SIZE = const(0x27)
_CLIENT_ID_BYTES_MAX = const(256)
_BRIDGE = const(0x80)  # Mosquitto's bridges set this bit beside the version.

_BAD_VERSION = const(0x84)
_BAD_CLIENT_ID = const(0x85)
_BAD_AUTHENTICATION_METHOD = const(0x8C)
_TOPIC_INVALID = const(0x90)
# The MQTT 5 reasons for which earlier versions have a return code, from 1 up.
_OLD_CODES = (_BAD_VERSION, _BAD_CLIENT_ID, 0x97, 0x86, 0x87)


def read_version(connection: Connection, reader: Reader) -> bool:
    """Read the start of a CONNECT. Return whether it comes from another broker's bridge."""
    name, level = reader.binary(), reader.byte()
    if name not in (b"MQTT", b"MQIsdp"):
        raise ProtocolError(MALFORMED)
    if level not in ((4, 5, 4 | _BRIDGE) if name == b"MQTT" else (3, 3 | _BRIDGE)):
        raise ProtocolError(_BAD_VERSION)
    connection.version = level & ~_BRIDGE
    return level > _BRIDGE


class Connect:
    """A CONNECT packet, checked. Reading it tells the connection its version and limits."""

    will: Message | None = None
    will_delay = 0
    user: bytes | None = None
    password = b""

    def __init__(self, connection: Connection, reader: Reader) -> None:
        self.is_bridge = read_version(connection, reader)
        version = connection.version
        flags, self.keepalive = reader.byte(), reader.short()
        will_qos = flags >> 3 & 3
        if flags & 1 or will_qos == 3 or (flags & 0x38 and not flags & 4):  # 3.1.2.3 to 3.1.2.7
            raise ProtocolError(MALFORMED)
        if version < 5 and flags & 0xC0 == 0x40:  # A password needs a user name.
            raise ProtocolError(MALFORMED)
        self.clean = bool(flags & 2)
        properties: dict[int, Any] = {_SESSION_EXPIRY: 0 if self.clean else 0xFFFFFFFF}
        if version == 5:
            properties = reader.properties(b"\x11\x15\x16\x17\x19\x21\x22\x26\x27")
        self.expiry: int = properties.get(_SESSION_EXPIRY, 0)
        self.receive_max: int = properties.get(_RECEIVE_MAXIMUM, 0x7FFF)
        packet_bytes_max = properties.get(_MAXIMUM_PACKET_SIZE, connection.packet_bytes_max)
        if not (self.receive_max and packet_bytes_max):
            raise ProtocolError(PROTOCOL_ERROR)
        connection.packet_bytes_max = packet_bytes_max
        aliases_max = properties.get(_TOPIC_ALIAS_MAXIMUM, 0)
        connection.aliases_max = min(aliases_max, connection.node.limits.topic_aliases)
        self.wants_inbox = properties.get(_REQUEST_RESPONSE_INFORMATION)
        self.client_id = reader.text()
        if flags & 4:
            self._read_will(connection, reader, will_qos, bool(flags & 0x20))
        if flags & 0x80:
            self.user = reader.text()
        if flags & 0x40:
            self.password = reader.binary()
        reader.finish()
        if _AUTHENTICATION_METHOD in properties:
            raise ProtocolError(_BAD_AUTHENTICATION_METHOD)
        if _AUTHENTICATION_DATA in properties:  # 3.1.2.11.10
            raise ProtocolError(PROTOCOL_ERROR)
        nameless = not self.client_id and (version == 3 or (version == 4 and not self.clean))
        if nameless or len(self.client_id) > _CLIENT_ID_BYTES_MAX or is_inside(self.client_id):
            raise ProtocolError(_BAD_CLIENT_ID, "client_id")

    def _read_will(self, connection: Connection, reader: Reader, qos: int, retain: bool) -> None:
        is_five = connection.version == 5
        properties = reader.properties(b"\x01\x02\x03\x08\x09\x18\x26") if is_five else {}
        self.will = Message(reader.text(), reader.binary(), qos, retain)
        self.will_delay = properties.get(_WILL_DELAY, 0)
        connection.apply_properties(self.will, properties)
        limits = connection.node.limits
        if not check_topic(self.will.topic, limits.topic_bytes, limits.topic_levels):
            raise ProtocolError(_TOPIC_INVALID, "topic")


def connack(version: int, reason: int, present: bool = False, properties: bytes = b"") -> bytes:
    """Return a CONNACK; or nothing, if that version has no way to give the reason."""
    if version == 5:
        return packet(0x20, pack("BB", present, reason) + varint(len(properties)) + properties)
    if reason and reason not in _OLD_CODES:
        return b""
    return pack("BBBB", 0x20, 2, present and version == 4, reason and _OLD_CODES.index(reason) + 1)
