"""The bridge's way to an upstream broker: TCP, with TLS and WebSocket from its libraries."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from websockets import Subprotocol, WebSocketException
from websockets.asyncio.client import connect

from midge.broker import Broker
from midge.settings import Address
from midge.upstream.upstream import Upstream
from midge_host.common.blocking import in_thread
from midge_host.common.carrier import TcpCarrier, WebSocketCarrier
from midge_host.common.errors import CommandError
from midge_host.upstream.spools import BridgeSpool

_OPEN_SECONDS = 10


class Connector(Upstream):
    spool_class = BridgeSpool

    def __init__(self, broker: Broker, settings: dict[str, Any]) -> None:
        self._tls = _tls_context(settings)
        super().__init__(broker.node, settings)
        self._broker = broker

    def on_accepted(self) -> None:
        ourselves = self._broker.server.sessions.get(self.client_id)
        if self.client and ourselves and ourselves.online:
            return self.client.end("it is this bridge's own listener")
        super().on_accepted()

    async def visit(self, address: Address) -> None:
        """Answer one dial, and serve the connection to its end."""
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(_OPEN_SECONDS):
                    carry = await self._open(address, stack)
            except ssl.SSLCertVerificationError as error:
                self.on_failed(f"its certificate is refused: {error.verify_message}")
            except (OSError, UnicodeError, WebSocketException) as error:
                problem = getattr(error, "strerror", "") or str(error) or "it did not answer"
                if not self.client:  # One that was made at the last moment reports its own end.
                    self.on_failed(problem)
            else:
                await carry()

    async def _open(
        self, address: Address, stack: AsyncExitStack
    ) -> Callable[[], Awaitable[object]]:
        """Connect, and return what to await until the connection has ended."""
        place = address.host, address.port
        options: dict[str, Any] = {"ssl": self._tls, "server_hostname": address.host}
        options = options if address.uses_tls else {}
        options["sock"] = await in_thread(lambda: socket.create_connection(place, _OPEN_SECONDS))
        if address.scheme.startswith("mqtt"):
            carrier, loop = TcpCarrier(self._broker, self.on_connected), asyncio.get_running_loop()
            transport, _ = await loop.create_connection(lambda: carrier, **options)
            stack.callback(transport.abort)
            return carrier.closed.wait
        options |= {"compression": None, "ping_interval": None, "max_size": None}
        url = f"{address}{address.path or '/mqtt'}"
        websocket = await connect(url, subprotocols=[Subprotocol("mqtt")], **options)
        stack.callback(websocket.transport.abort)
        return partial(WebSocketCarrier(self._broker, self.on_connected).carry, websocket)


def _tls_context(settings: dict[str, Any]) -> ssl.SSLContext | None:
    """Return a context that verifies the broker's certificate and name, if any address needs it."""
    if not any(Address(url).uses_tls for url in [settings["url"], *settings["fallbacks"]]):
        return None
    key = "ca_file"
    try:
        context = ssl.create_default_context(cafile=settings.get("ca_file"))
        key = "cert_file and key_file"
        if "cert_file" in settings:
            context.load_cert_chain(settings["cert_file"], settings.get("key_file"), password="")
    except OSError as error:
        cause = "not unencrypted PEM" if isinstance(error, ssl.SSLError) else error.strerror
        raise CommandError(f"upstream {settings['name']}: cannot load {key}: {cause}") from None
    return context
