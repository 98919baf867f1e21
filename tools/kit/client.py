"""A stock paho client for testing a broker: it returns refusals, where a user's client raises."""

from collections.abc import Callable
from typing import Any

import paho.mqtt.client as paho
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions

from midge_host.common.waiting import wait_until
from midge_host.sim.client import Recorder


def properties(packet_type: int, **values: object) -> Properties:
    """Build MQTT 5 properties, as in properties(PacketTypes.PUBLISH, ContentType="text/plain")."""
    built = Properties(packet_type)
    for name, value in values.items():
        setattr(built, name, value)
    return built


class Client(Recorder):
    """Connects at once, from the address `source`. `session` holds a Recorder's options.

    prepare(paho_client) runs before connecting, to set such things as a will or TLS.
    """

    def __init__(
        self,
        port: int,
        name: str = "",
        *,
        login: tuple[str, str] | None = None,
        prepare: Callable[[paho.Client], object] | None = None,
        host: str = "127.0.0.1",
        source: str = "",
        **session: Any,
    ) -> None:
        super().__init__(name, **session)
        self.paho.reconnect_delay_set(0.1, 0.2)  # type: ignore[arg-type]
        if login:
            self.paho.username_pw_set(*login)
        if prepare:
            prepare(self.paho)
        self.open(port, host, bind_address=source)

    @property
    def payloads(self) -> list[bytes]:
        return [bytes(message.payload) for message in self.messages]

    def publish(
        self, topic: str, payload: Any = b"", qos: int = 1, retain: bool = False, **values: object
    ) -> int:
        """Return the broker's reason code. values are MQTT 5 properties."""
        extra = properties(PacketTypes.PUBLISH, **values) if values else None
        return int(self.answer(self.paho.publish(topic, payload, qos, retain, extra).mid).value)

    def subscribe(self, topic_filter: str, qos: int = 1, **options: Any) -> int:
        """Return the granted QoS or the refusal. options are paho's, such as noLocal."""
        how: Any = {"options": SubscribeOptions(qos, **options)} if options else {"qos": qos}
        return int(self.answer(self.paho.subscribe(topic_filter, **how)[1]).value)

    def unsubscribe(self, topic_filter: str) -> None:
        self.answer(self.paho.unsubscribe(topic_filter)[1])

    def wait_for(self, count: int) -> list[paho.MQTTMessage]:
        """Return every message so far, once there are at least count."""
        wait_until(
            lambda: len(self.messages) >= count,
            lambda: f"{count} messages; {len(self.messages)} came, ending {self.payloads[-5:]}",
        )
        return list(self.messages)
