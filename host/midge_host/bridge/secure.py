"""MQTT over TLS and WebSocket. The libraries speak those; the core sees a stream like any other."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

from websockets import Request, Response, Subprotocol
from websockets.asyncio.server import ServerConnection, serve

from midge import Broker
from midge.mqtt.connection import Connection
from midge_host.common.carrier import (
    FAREWELL_SECONDS,
    WAITING_BYTES_MAX,
    Carrier,
    TcpCarrier,
    WebSocketCarrier,
)
from midge_host.common.errors import CommandError
from midge_host.settings.listeners import Listener, Tls

_UNREAD_BYTES_MAX = 4 * WAITING_BYTES_MAX
_SUBPROTOCOLS = [Subprotocol("mqtt"), Subprotocol("mqttv3.1")]


def _accepter(broker: Broker, listener: Listener) -> Callable[[Carrier], Connection]:
    settings = listener.model_dump(exclude_none=True)
    return lambda stream: broker.server.accept(stream, settings)


class _WebSocket(ServerConnection):
    """Cuts off a client that does not read, as the library answers pings whatever is waiting."""

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.transport.get_write_buffer_size() > _UNREAD_BYTES_MAX:
            self.transport.abort()


@asynccontextmanager
async def listen(broker: Broker, listener: Listener) -> AsyncIterator[str]:
    """Serve a listener that is not plain, and yield its URL."""
    if broker.server.gate:
        broker.server.gate.expect(listener.model_dump(exclude_none=True))
    context = _tls_context(listener.tls) if listener.tls else None
    start = _serve_websocket if listener.websocket else _serve_tls
    try:
        stop = await start(broker, listener, context)
    except OSError as error:
        raise CommandError(f"cannot listen on {listener.host}:{listener.port}: {error}") from None
    try:
        scheme = ("ws" if listener.websocket else "mqtt") + "s" * bool(context)
        yield f"{scheme}://{listener.host}:{listener.port}"
    finally:
        stop()


def _tls_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.certificate, tls.key, password="")  # Never prompt.
        if tls.client_ca:
            context.load_verify_locations(tls.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        files = ", ".join(filter(None, (tls.certificate, tls.key, tls.client_ca)))
        raise CommandError(f"cannot load the TLS files {files}: {error}") from None
    return context


async def _serve_tls(
    broker: Broker, listener: Listener, context: ssl.SSLContext | None
) -> Callable[[], None]:
    server = await asyncio.get_running_loop().create_server(
        lambda: TcpCarrier(broker, _accepter(broker, listener)),
        listener.host,
        listener.port,
        ssl=context,
        ssl_handshake_timeout=broker.node.limits.connect_seconds,
        ssl_shutdown_timeout=FAREWELL_SECONDS,
    )
    return server.close


async def _serve_websocket(
    broker: Broker, listener: Listener, context: ssl.SSLContext | None
) -> Callable[[], None]:
    gate, limits = broker.server.gate, broker.node.limits
    needs_login = bool(gate and gate.needs_login and not listener.anonymous)

    def check_origin(connection: ServerConnection, request: Request) -> Response | None:
        host = "".join(request.headers.get_all("Host"))
        for origin in request.headers.get_all("Origin"):
            if not _may_open(origin, host, listener, needs_login):
                broker.node.monitor.count("refused/origin")
                return connection.respond(HTTPStatus.FORBIDDEN, "add this page to origins\n")
        return None

    async def handle(connection: ServerConnection) -> None:
        await WebSocketCarrier(broker, _accepter(broker, listener)).carry(connection)
        if connection.transport.get_write_buffer_size():  # The library would wait for ever.
            connection.transport.abort()

    logger = logging.getLogger("midge.websockets")
    logger.setLevel(logging.CRITICAL)  # A stranger's bad handshake is not worth a traceback.
    server = await serve(
        handle,
        listener.host,
        listener.port,
        ssl=context,
        create_connection=_WebSocket,
        subprotocols=_SUBPROTOCOLS,
        process_request=check_origin,
        compression=None,
        open_timeout=limits.connect_seconds,
        close_timeout=FAREWELL_SECONDS,
        ping_interval=None,  # MQTT has a keepalive of its own.
        max_size=limits.packet_bytes + WAITING_BYTES_MAX,
        max_queue=4,
        logger=logger,
    )
    return server.close


def _may_open(origin: str, host: str, listener: Listener, needs_login: bool) -> bool:
    """Any web page can reach a listener that its reader can, so most must be named or log in."""
    if origin in (listener.origins or ()):
        return True
    if needs_login and listener.origins is None:
        return True
    # Client libraries give the listener's own address. So could a page whose name has been
    # pointed here, unless that is no name or a certificate vouches for it.
    try:
        page = urlsplit(origin)
        is_own = page.netloc == host
        return is_own and bool(
            listener.tls or page.hostname == "localhost" or ip_address(page.hostname or "")
        )
    except ValueError:
        return False
