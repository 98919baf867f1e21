"""MQTT clients for tests: each call waits for its answer, and what arrives is kept."""

from collections.abc import Callable
from typing import Any, Self

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from midge_host.common.waiting import PATIENCE_SECONDS, wait_until

_FOREVER = 0xFFFFFFFF


class Recorder:
    """A paho client, and all that its broker has told it. version is 3 (3.1), 4 (3.1.1) or 5."""

    def __init__(
        self, name: str = "", version: int = 5, persistent: bool = False, reconnect: bool = False
    ) -> None:
        self.messages: list[paho.MQTTMessage] = []
        self.answers: dict[int, ReasonCode] = {}  # by packet id; of several filters, the worst
        self.connack: ReasonCode | None = None
        self.session_present: bool | None = None
        self.disconnect_reason: ReasonCode | None = None
        self.paho = paho.Client(
            CallbackAPIVersion.VERSION2,
            name,
            clean_session=None if version == 5 else not persistent,
            protocol=MQTTProtocolVersion(version),
            reconnect_on_failure=reconnect,
        )
        self.paho.on_connect = lambda _, __, flags, reason, ___: self.on_connack(flags, reason)
        self.paho.on_disconnect = lambda _, __, ___, reason, ____: self.on_disconnect(reason)
        self.paho.on_message = lambda _, __, message: self.messages.append(message)
        self.paho.on_publish = lambda _, __, key, reason, ___: self.on_answer(key, reason)
        self.paho.on_subscribe = lambda _, __, key, reasons, ___: self.on_suback(key, reasons)
        self.paho.on_unsubscribe = lambda _, __, key, *___: self.on_answer(
            key, ReasonCode(PacketTypes.UNSUBACK)
        )
        self.session_options: dict[str, Any] = {}  # for paho's connect
        if version == 5:
            expiry = Properties(PacketTypes.CONNECT)
            expiry.SessionExpiryInterval = _FOREVER * persistent
            self.session_options = {"clean_start": not persistent, "properties": expiry}

    def open(self, port: int, host: str = "127.0.0.1", **options: Any) -> None:
        """Connect with paho's options, and wait until the broker has answered or hung up."""
        self.connack = self.disconnect_reason = None
        self.paho.connect(host, port, **options, **self.session_options)
        self.paho.loop_start()
        wait_until(lambda: self.connack is not None or self.closed, "the broker's CONNACK")

    @property
    def closed(self) -> bool:
        return self.disconnect_reason is not None

    def answer(self, packet_id: int | None) -> ReasonCode:
        """Wait for the answer to something that was sent through `paho`."""
        wait_until(lambda: packet_id in self.answers or self.closed, "the broker's answer")
        if packet_id not in self.answers:
            raise ConnectionError(f"the broker closed the connection: {self.disconnect_reason}")
        return self.answers.pop(packet_id)

    def on_connack(self, flags: paho.ConnectFlags, reason: ReasonCode) -> None:
        self.session_present, self.disconnect_reason = flags.session_present, None
        self.connack = reason

    def on_disconnect(self, reason: ReasonCode) -> None:
        self.disconnect_reason = reason

    def on_answer(self, packet_id: int, reason: ReasonCode) -> None:
        self.answers[packet_id] = reason

    def on_suback(self, packet_id: int, reasons: list[ReasonCode]) -> None:
        self.on_answer(packet_id, max(reasons))

    def close(self) -> None:
        self.paho.disconnect()
        self.paho.loop_stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client(Recorder):
    """Subscribed to `topics`, and again after a power cut. `paho` is there for anything else."""

    def __init__(
        self, port: int, topics: str, username: str | None = None, password: str | None = None
    ) -> None:
        super().__init__()
        self._port, self._topics = port, topics
        self.before_publishing: Callable[[], object] = int
        self.paho.username_pw_set(username, password)

    def connect(self) -> Self:
        self.open(self._port, keepalive=0)  # The board's time jumps.
        _require(self.connack or self.disconnect_reason, "connection")
        if self._topics:
            _require(self.answer(self.paho.subscribe(self._topics, qos=1)[1]), "subscription")
        return self

    def publish(self, topic: str, payload: str | bytes | float = b"", retain: bool = False) -> None:
        """Return once the broker has acknowledged it."""
        self.before_publishing()
        _require(self.answer(self.paho.publish(topic, payload, 1, retain).mid), "message")

    def payloads(self, topic: str) -> list[bytes]:
        """Return what has arrived so far on a topic, or on any that an MQTT filter matches."""
        messages = list(self.messages)
        return [
            bytes(each.payload) for each in messages if paho.topic_matches_sub(topic, each.topic)
        ]

    def wait_for(
        self, topic: str, count: int = 1, timeout: float = PATIENCE_SECONDS
    ) -> list[bytes]:
        """Return payloads(topic), once there are at least count."""
        wait_until(
            lambda: len(self.payloads(topic)) >= count,
            lambda: f"{count} messages on {topic}; {len(self.payloads(topic))} came",
            timeout,
        )
        return self.payloads(topic)


def _require(reason: ReasonCode | None, what: str) -> None:
    if reason is None or reason.is_failure:
        raise ConnectionError(f"the broker refused the {what}: {reason}")
