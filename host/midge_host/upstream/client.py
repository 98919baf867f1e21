"""One connection to an upstream broker: paho-mqtt, driven by the bridge's own event loop.

It only moves packets. It never retries, queues or acknowledges by itself, and a new connection
is a new Client, so the spool on disk is the only memory of what still has to be sent.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties, VariableByteIntegers
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from midge_host.common.blocking import in_thread
from midge_host.common.errors import CommandError
from midge_host.settings.upstreams import Address, Upstream

_CONNACK_SECONDS = 10
_READS_PER_TURN = 64
_NEVER_EXPIRES = 0xFFFFFFFF


class Handler(Protocol):
    """Hears what the broker sends. A reason below 0x80 is success."""

    def on_accepted(self) -> None: ...
    def on_message(self, message: paho.MQTTMessage) -> None: ...
    def on_answer(self, packet_id: int, reason: ReasonCode) -> None: ...


@dataclass(frozen=True)
class Allowance:
    """What the broker's CONNACK allows. MQTT 3.1.1 states no limits."""

    session_present: bool = False
    window: int = 65535
    packet_bytes: int = 1 << 28
    qos: int = 1
    retain: bool = True
    subscription_ids: bool = False


class _Packed(Properties):
    """Properties that are in wire form already, as the store keeps them."""

    def __init__(self, packed: bytes) -> None:
        vars(self)["packed"] = VariableByteIntegers.encode(len(packed)) + packed

    def pack(self) -> bytes:
        return bytes(vars(self)["packed"])


def tls_context(settings: Upstream) -> ssl.SSLContext | None:
    """Return a context that verifies the broker's certificate and name, if any address needs it."""
    if not any(address.uses_tls for address in settings.addresses):
        return None
    key = "ca_file"
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
        key = "cert_file and key_file"
        if settings.cert_file:
            context.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except OSError as error:
        cause = "not unencrypted PEM" if isinstance(error, ssl.SSLError) else error.strerror
        raise CommandError(f"upstream {settings.name}: cannot load {key}: {cause}") from None
    return context


class Client:
    """Call connect() once, then await `closed`, which gives the cause in words."""

    def __init__(self, settings: Upstream, client_id: str, mqtt5: bool, handler: Handler) -> None:
        self.mqtt5 = mqtt5
        self.allowance = Allowance()
        self._settings = settings
        self._client_id = client_id
        self._handler = handler
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[str] = self._loop.create_future()
        self._accepted: asyncio.Future[None] = self._loop.create_future()
        self._descriptor = -1
        self._messages_read = 0
        self.reached = False  # whether the socket, with its TLS and WebSocket handshakes, opened
        self.reason: ReasonCode | None = None  # of a refusing CONNACK, or of the end

    async def connect(
        self,
        address: Address,
        tls: ssl.SSLContext | None,
        will: tuple[str, bytes, int, bool] | None,
    ) -> None:
        """Return once the broker has accepted us, or raise ConnectionError with the cause."""
        self._paho = client = self._configure(address, tls)
        if will:
            client.will_set(*will)
        options: dict[str, Any] = {"keepalive": self._settings.keepalive}
        if self.mqtt5:
            wishes = Properties(PacketTypes.CONNECT)
            wishes.SessionExpiryInterval = _NEVER_EXPIRES
            wishes.ReceiveMaximum = self._settings.window
            options.update(clean_start=False, properties=wishes)
        try:
            await in_thread(lambda: client.connect(address.host, address.port, **options))
        except ssl.SSLCertVerificationError as error:
            raise ConnectionError(f"its certificate is refused: {error.verify_message}") from None
        except OSError as error:
            raise ConnectionError(error.strerror or str(error)) from None
        self.reached = True
        self._attach()
        outcomes: list[asyncio.Future[Any]] = [self._accepted, self.closed]
        await asyncio.wait(outcomes, timeout=_CONNACK_SECONDS, return_when="FIRST_COMPLETED")
        if self.closed.done() or not self._accepted.done():
            self.abort("it did not answer")
            raise ConnectionError(self.closed.result())

    def _configure(self, address: Address, tls: ssl.SSLContext | None) -> paho.Client:
        settings = self._settings
        websocket = address.scheme.startswith("ws")
        client = paho.Client(
            CallbackAPIVersion.VERSION2,
            self._client_id,
            clean_session=None if self.mqtt5 else False,
            protocol=paho.MQTTv5 if self.mqtt5 else paho.MQTTv311,
            transport="websockets" if websocket else "tcp",
            reconnect_on_failure=False,
            manual_ack=True,
        )
        client.max_inflight_messages_set(0)  # The caller keeps the window.
        if websocket:
            client.ws_set_options(address.path or "/mqtt")
        if address.uses_tls:
            client.tls_set_context(tls)
        if username := address.username or settings.username:
            password = settings.password.get_secret_value() if settings.password else None
            client.username_pw_set(username, address.password or password)
        return client

    def _attach(self) -> None:
        client, loop, handler = self._paho, self._loop, self._handler
        stream = client.socket()
        if stream is None:
            self._end("it closed the connection")
            return
        self._descriptor = descriptor = stream.fileno()
        plain = socket.socket(fileno=descriptor)  # reaches under TLS and WebSocket
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        plain.detach()

        client.on_connect = lambda _c, _u, *connack: self._on_connack(*connack)
        client.on_disconnect = lambda _c, _u, *farewell: self._on_disconnect(*farewell)
        client.on_message = lambda _c, _u, message: self._on_message(message)
        client.on_publish = lambda _c, _u, mid, reason, _p: handler.on_answer(mid, reason)
        client.on_subscribe = lambda _c, _u, mid, reasons, _p: handler.on_answer(mid, reasons[0])
        client.on_socket_close = lambda *_: self._detach()
        client.on_socket_register_write = lambda *_: self._await_room()
        client.on_socket_unregister_write = lambda *_: self._stop_writing()
        loop.add_reader(descriptor, self._read)
        self._await_room()
        self._keep_alive()

    def _await_room(self) -> None:
        if self._descriptor >= 0:
            self._loop.add_writer(self._descriptor, self._drive, self._paho.loop_write)

    def _stop_writing(self) -> None:
        if self._descriptor >= 0:
            self._loop.remove_writer(self._descriptor)

    def _detach(self) -> None:
        if self._descriptor >= 0:
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            self._descriptor = -1

    def _drive(self, step: Callable[[], object]) -> None:
        try:
            step()
        except Exception as error:  # paho raises many kinds for a packet that it cannot read
            self.abort(f"the connection failed: {error!r}")
        if not self._paho.want_write():
            self._stop_writing()

    def _read(self) -> None:
        # paho may take one packet a call. Messages taken in one go share one commit.
        for _ in range(_READS_PER_TURN):
            if self.closed.done():
                return
            before = self._messages_read
            self._drive(self._paho.loop_read)
            # TLS may hold decrypted bytes that the selector knows nothing of.
            held_back = getattr(self._paho.socket(), "pending", bool)()
            if self._messages_read == before and not held_back:
                return
        self._loop.call_soon(self._read)

    def _on_message(self, message: paho.MQTTMessage) -> None:
        self._messages_read += 1
        self._handler.on_message(message)

    def _keep_alive(self) -> None:
        if not self.closed.done():
            self._drive(self._paho.loop_misc)
            self._loop.call_later(1, self._keep_alive)

    def _on_connack(self, flags: paho.ConnectFlags, reason: ReasonCode, stated: Any) -> None:
        if reason.is_failure:
            self.reason = reason
            self._end(f"it refused the connection: {reason}")
            return
        self.allowance = Allowance(
            flags.session_present,
            getattr(stated, "ReceiveMaximum", Allowance.window),
            getattr(stated, "MaximumPacketSize", Allowance.packet_bytes),
            getattr(stated, "MaximumQoS", Allowance.qos),
            bool(getattr(stated, "RetainAvailable", True)),
            self.mqtt5 and bool(getattr(stated, "SubscriptionIdentifierAvailable", True)),
        )
        self._accepted.set_result(None)
        self._handler.on_accepted()  # Now, as a message may follow in the same read.

    def _on_disconnect(self, flags: paho.DisconnectFlags, reason: ReasonCode, _: Any) -> None:
        if flags.is_disconnect_packet_from_server or reason == "Keep alive timeout":
            self.reason = self.reason or reason
            self._end(f"the connection ended: {reason}")
        else:
            self._end("the connection was closed")

    def _end(self, cause: str) -> None:
        if not self.closed.done():
            self.closed.set_result(cause)

    def publish(self, topic: str, payload: bytes, qos: int, retain: bool, packed: bytes) -> int:
        """Return the packet id, which on_answer gets; at QoS 0, once the packet is written."""
        properties = _Packed(packed) if self.mqtt5 else None
        return self._paho.publish(topic, payload, qos, retain, properties).mid

    def subscribe(
        self, topic_filter: str, identifier: int, with_retained: bool, with_ours: bool = False
    ) -> int:
        """Return the packet id. Messages carry the identifier, if the broker offers that."""
        if not self.mqtt5:
            return self._paho.subscribe(topic_filter, 1)[1] or 0
        options = SubscribeOptions(1, noLocal=not with_ours, retainAsPublished=True)
        options.retainHandling = 0 if with_retained else 2
        stated = Properties(PacketTypes.SUBSCRIBE)
        if self.allowance.subscription_ids:
            stated.SubscriptionIdentifier = identifier
        return self._paho.subscribe(topic_filter, options=options, properties=stated)[1] or 0

    def unsubscribe(self, topic_filter: str) -> None:
        self._paho.unsubscribe(topic_filter)

    def acknowledge(self, message: paho.MQTTMessage) -> None:
        self._paho.ack(message.mid, message.qos)

    def leave(self) -> None:
        """Write what is waiting and say goodbye, as far as the socket takes it at once."""
        if not self.closed.done():
            self._paho.disconnect()
            self._drive(self._paho.loop_write)
        self.abort("the bridge stopped")

    def abort(self, cause: str) -> None:
        """Drop the socket, so that the broker publishes our will."""
        self._end(cause)
        if self._descriptor >= 0:
            self._detach()
            stream = self._paho.socket()
            if stream:
                stream.close()
