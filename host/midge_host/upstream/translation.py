"""How a message looks on either side of an upstream connection: prefix, payload and properties."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from paho.mqtt.client import MQTTMessage
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties, VariableByteIntegers

from midge.core.node import Node
from midge.forward import stamp
from midge.forward.forwarder import GAP
from midge.message import Message, user_property
from midge.mqtt.wire import EXPIRY, varint
from midge.topics.filters import EITHER, compile_filter
from midge.topics.trie import Trie
from midge_host.settings.upstreams import Upstream
from midge_host.upstream.payloads import cbor_to_json, json_to_cbor

_ABOUT_PAYLOAD = ("PayloadFormatIndicator", "ContentType")
_PASSED_ON = ("ResponseTopic", "CorrelationData", "UserProperty")
_SEAL = "midge"


class Filters:
    """A list of filters from the settings, exceptions included."""

    def __init__(self, texts: list[str]) -> None:
        self.compiled: list[bytes] = []
        self._trie = Trie()
        self._add(compile_filter(text.encode(), EITHER) for text in texts)

    @classmethod
    def of(cls, compiled: Iterable[bytes]) -> "Filters":
        filters = cls([])
        filters._add(compiled)
        return filters

    def _add(self, filters: Iterable[bytes]) -> None:
        for compiled in filters:
            self.compiled.append(compiled)
            self._trie.add(compiled, 0, 0)

    def match(self, topic: bytes) -> bool:
        return bool(self.compiled and self._trie.match(topic, 0, len(topic)))


@dataclass
class Outgoing:
    topic: str
    payload: bytes
    qos: int
    retain: bool
    properties: bytes = b""
    extras: bytes = b""  # our own properties, which may be left out to make the packet fit
    on_done: Callable[[], object] | None = None  # once it is taken, or refused for good
    is_report: bool = False  # the bridge's own news, which no publisher is pending


def _pack(source: Properties | None, names: tuple[str, ...]) -> bytes:
    """Return some of paho's properties as they are on the wire, without their length."""
    found = {name: value for name in names if (value := getattr(source, name, None)) is not None}
    if not found:
        return b""
    chosen = Properties(PacketTypes.PUBLISH)
    for name, value in found.items():
        setattr(chosen, name, value)
    packed = chosen.pack()
    return bytes(packed[VariableByteIntegers.decode(packed)[1] :])


class Translator:
    def __init__(self, settings: Upstream, node: Node, bridge_id: int) -> None:
        self.prefix = settings.prefix
        self.route = (
            stamp.UPSTREAM + settings.name.encode()
        )  # in the stamp of whatever came down from it
        self._node = node
        self._cbor = Filters(settings.cbor)
        self._bridge_id = bridge_id

    def digest(self, topic: str, payload: bytes | bytearray) -> bytes:
        digest = hashlib.blake2s(b"%d\0%s\0" % (self._bridge_id, topic.encode()), digest_size=8)
        digest.update(payload)
        return digest.digest()

    def seal(self, topic: str, payload: bytes) -> bytes:
        """Mark a message as ours.

        No Local is not enough: it lets a retained copy back in, and one that went round by way of
        another upstream. The digest keeps a reply that copies our properties from being mistaken.
        """
        return user_property(_SEAL.encode(), self.digest(topic, payload).hex().encode())

    def own_retained(self, topic: str, payload: bytes) -> Outgoing:
        """Return a retained message that the bridge itself has to say."""
        topic = self.prefix + topic
        return Outgoing(topic, payload, 1, True, extras=self.seal(topic, payload), is_report=True)

    def upward(self, message: Message, section: str = "") -> Outgoing:
        """Translate a message that owns its payload. A section goes before its topic."""
        payload, properties = bytes(message.payload), message.properties
        if self._cbor.match(message.topic) and (text := cbor_to_json(payload)):
            payload, properties = text, self._without_payload_type(properties)
        if message.expiry >= 0:
            properties += bytes([EXPIRY]) + max(1, message.expiry - message.age).to_bytes(4)
        topic = self.prefix + section + message.topic.decode()
        if is_gap := message.topic.startswith(GAP):
            topic = f"{self.prefix}midge/{message.topic.removeprefix(GAP).decode()}/gap"
        retain = message.retain and not section
        pairs = stamp.describe(message, self._node)
        extras = b"".join([user_property(name.encode(), value.encode()) for name, value in pairs])
        extras += self.seal(topic, payload)
        qos = min(message.qos, 1)
        return Outgoing(topic, payload, qos, retain, properties, extras, is_report=is_gap)

    def is_ours(self, arrived: MQTTMessage) -> bool:
        if not (pairs := getattr(arrived.properties, "UserProperty", None)):
            return False
        return (_SEAL, self.digest(arrived.topic, arrived.payload).hex()) in pairs

    def has_been_up(self, message: Message) -> bool:
        """Tell whether we sent this up before, and a broker has published it back to us."""
        if _SEAL.encode() not in message.properties:
            return False
        levels, payload = message.topic.decode().split("/"), bytes(message.payload)
        topics = ("/".join(levels[start:]) for start in range(len(levels)))  # less any prefix
        return any(self.seal(topic, payload) in message.properties for topic in topics)

    def downward(self, arrived: MQTTMessage) -> Message:
        topic = arrived.topic.removeprefix(self.prefix).encode()
        payload, kept = bytes(arrived.payload), _ABOUT_PAYLOAD + _PASSED_ON
        converted = json_to_cbor(payload) if self._cbor.match(topic) else None
        message = Message(topic, converted or payload, min(arrived.qos, 1), bool(arrived.retain))
        message.properties = _pack(arrived.properties, _PASSED_ON if converted else kept)
        message.expiry = getattr(arrived.properties, "MessageExpiryInterval", -1)
        return self.stamped(message)

    def stamped(self, message: Message) -> Message:
        """Mark a message as having come down from this upstream."""
        clock = self._node.clock
        message.stamp = stamp.make(clock.boot, clock.uptime, clock.date(), 0, self.route)
        return message

    @staticmethod
    def _without_payload_type(packed: bytes) -> bytes:
        if not packed:
            return packed
        properties = Properties(PacketTypes.PUBLISH)
        try:
            properties.unpack(varint(len(packed)) + packed)
        except Exception:  # paho refuses some text that MQTT allows
            return packed
        return _pack(properties, _PASSED_ON)
