"""An MQTT client for tests: each call waits for its answer, and what arrives is kept."""

from typing import Any

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from midge_host.common.waiting import wait_until


class Client:
    """Subscribed to `topics`, and again after a power cut. `paho` is there for anything else."""

    def __init__(
        self, port: int, topics: str, username: str | None = None, password: str | None = None
    ) -> None:
        self.messages: list[paho.MQTTMessage] = []
        self._topics = topics
        self._port = port
        self._answers: dict[int, ReasonCode] = {}
        self._connack: ReasonCode | None = None
        self.paho = paho.Client(
            CallbackAPIVersion.VERSION2, protocol=paho.MQTTv5, reconnect_on_failure=False
        )
        self.paho.username_pw_set(username, password)
        self.paho.on_connect = self._on_connect
        self.paho.on_publish = self.paho.on_subscribe = self._on_answer
        self.paho.on_message = lambda _client, _data, message: self.messages.append(message)

    def connect(self) -> None:
        self._connack = None
        self.paho.connect("127.0.0.1", self._port, keepalive=0)  # The board's time jumps.
        self.paho.loop_start()
        if (reason := wait_until(lambda: self._connack, "the board's CONNACK")).is_failure:
            raise ConnectionError(f"the broker refused the connection: {reason}")
        self._confirm(self.paho.subscribe(self._topics, qos=1)[1], "subscription")

    def publish(self, topic: str, payload: str | bytes | float = b"", retain: bool = False) -> None:
        """Return once the broker has acknowledged it."""
        self._confirm(self.paho.publish(topic, payload, 1, retain).mid, "message")

    def payloads(self, topic: str) -> list[bytes]:
        """Return what has arrived so far on a topic, or on any that an MQTT filter matches."""
        messages = list(self.messages)
        return [
            bytes(each.payload) for each in messages if paho.topic_matches_sub(topic, each.topic)
        ]

    def wait_for(self, topic: str, count: int = 1) -> list[bytes]:
        """Return payloads(topic), once there are at least count."""
        wait_until(
            lambda: len(self.payloads(topic)) >= count,
            lambda: f"{count} messages on {topic}; {len(self.payloads(topic))} came",
        )
        return self.payloads(topic)

    def close(self) -> None:
        self.paho.disconnect()
        self.paho.loop_stop()

    def _confirm(self, packet_id: int | None, what: str) -> None:
        reason = wait_until(lambda: self._answers.pop(packet_id or 0, None), f"the {what}'s answer")
        if reason.is_failure:
            raise ConnectionError(f"the broker refused the {what}: {reason}")

    def _on_connect(self, _client: Any, _data: Any, _flags: Any, reason: Any, _more: Any) -> None:
        self._connack = reason

    def _on_answer(self, _client: Any, _data: Any, packet_id: int, reason: Any, _more: Any) -> None:
        self._answers[packet_id] = reason[0] if isinstance(reason, list) else reason
