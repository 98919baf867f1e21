"""A stock paho-mqtt client whose calls wait for the broker's answer."""

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from midge_host.common.waiting import wait_until

_PROTOCOLS = {3: paho.MQTTv31, 4: paho.MQTTv311, 5: paho.MQTTv5}


def properties(packet_type, **values):
    """Build MQTT 5 properties, as in properties(PacketTypes.PUBLISH, ContentType="text/plain")."""
    built = Properties(packet_type)
    for name, value in values.items():
        setattr(built, name, value)
    return built


class Client:
    """Connects at once. version is the protocol level: 3 (3.1), 4 (3.1.1) or 5.

    prepare(paho_client) runs before connecting, to set a will, a password or TLS.
    source is the address to connect from.
    """

    def __init__(
        self,
        port,
        client_id="",
        *,
        version=5,
        persistent=False,
        reconnect=False,
        prepare=None,
        host="127.0.0.1",
        source="",
    ):
        self.messages = []
        self.connack = None
        self.session_present = None
        self.disconnect_reason = None
        self._answers = {}
        self.paho = paho.Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if version == 5 else not persistent,
            protocol=_PROTOCOLS[version],
            reconnect_on_failure=reconnect,
        )
        self.paho.reconnect_delay_set(0.1, 0.2)
        self.paho.on_connect = self._on_connect
        self.paho.on_disconnect = self._on_disconnect
        self.paho.on_message = lambda _client, _data, message: self.messages.append(message)
        self.paho.on_publish = self.paho.on_subscribe = self.paho.on_unsubscribe = self._on_answer
        if prepare:
            prepare(self.paho)
        options = {}
        if version == 5:
            expiry = 0xFFFFFFFF if persistent else 0
            options["clean_start"] = not persistent
            options["properties"] = properties(PacketTypes.CONNECT, SessionExpiryInterval=expiry)
        self.paho.connect(host, port, bind_address=source, **options)
        self.paho.loop_start()
        wait_until(lambda: self.connack is not None or self.closed, "CONNACK")

    def _on_connect(self, _client, _data, flags, reason, _properties):
        self.session_present = flags.session_present
        self.disconnect_reason = None
        self.connack = reason

    def _on_disconnect(self, _client, _data, _flags, reason, _properties):
        self.disconnect_reason = reason

    def _on_answer(self, _client, _data, packet_id, reason, _properties):
        self._answers[packet_id] = reason

    def answer(self, packet_id):
        """Return the reason code for something that was sent through `paho` directly."""
        wait_until(lambda: packet_id in self._answers or self.closed, "the broker's answer")
        if packet_id not in self._answers:
            raise ConnectionError(f"the broker closed the connection: {self.disconnect_reason}")
        return self._answers.pop(packet_id)

    @property
    def closed(self):
        return self.disconnect_reason is not None

    @property
    def payloads(self):
        return [message.payload for message in self.messages]

    def publish(self, topic, payload=b"", qos=1, retain=False, **values):
        """Return the broker's reason code as a number. values are MQTT 5 properties."""
        extra = properties(PacketTypes.PUBLISH, **values) if values else None
        return self.answer(self.paho.publish(topic, payload, qos, retain, extra).mid).value

    def subscribe(self, topic_filter, qos=1, **options):
        """Return the granted QoS or the refusal as a number. options are paho's, as noLocal."""
        how = {"options": paho.SubscribeOptions(qos, **options)} if options else {"qos": qos}
        return self.answer(self.paho.subscribe(topic_filter, **how)[1])[0].value

    def unsubscribe(self, topic_filter):
        self.answer(self.paho.unsubscribe(topic_filter)[1])

    def wait_for(self, count):
        """Return every message so far, once there are at least count."""
        wait_until(
            lambda: len(self.messages) >= count,
            lambda: f"{count} messages; {len(self.messages)} came, ending {self.payloads[-5:]}",
        )
        return list(self.messages)

    def close(self):
        self.paho.disconnect()
        self.paho.loop_stop()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
