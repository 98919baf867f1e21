"""Carries one of the core's MQTT connections over an asyncio stream or a WebSocket."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from websockets import ConnectionClosed
from websockets.asyncio.connection import Connection as WebSocket

from midge.broker import Broker
from midge.compat import Buffer
from midge.mqtt.connection import Connection

WAITING_BYTES_MAX = 64 * 1024
FAREWELL_SECONDS = 2

Receive = Callable[[], Awaitable[bytes]]
Send = Callable[[bytes], Awaitable[None]]


class Carrier:
    """One connection's stream: the core writes to it without waiting, and a task passes that on."""

    def __init__(self, broker: Broker, accept: "Callable[[Carrier], Connection]") -> None:
        self._broker = broker
        self._waiting = bytearray()
        self._has_news = asyncio.Event()
        self._closed = asyncio.Event()
        broker.node.clock.update()
        self._client = accept(self)
        broker.wake()

    def write(self, buffer: Buffer, count: int) -> int:
        count = min(count, WAITING_BYTES_MAX - len(self._waiting))
        self._waiting += buffer[:count]
        self._has_news.set()
        return count

    def close(self) -> None:
        self._closed.set()
        self._has_news.set()

    async def carry(self, receive: Receive, send: Send) -> None:
        """Move bytes until either side closes. receive() returns nothing at the end."""
        reader = asyncio.create_task(self._guard(self._read(receive)))
        writer = asyncio.create_task(self._guard(self._write(send)))
        try:
            await self._closed.wait()
            await asyncio.wait([writer], timeout=FAREWELL_SECONDS)
        finally:
            reader.cancel()
            writer.cancel()

    async def _guard(self, work: Awaitable[None]) -> None:
        try:
            with suppress(OSError, ConnectionClosed):
                await work
        finally:
            self._client.close()
            self._broker.wake()

    async def _read(self, receive: Receive) -> None:
        while (data := await receive()) and self._broker.is_open:
            self._broker.node.clock.update()
            self._client.feed(data)
            self._broker.wake()
            await asyncio.sleep(0)  # A flood must not keep the broker from its turn.

    async def _write(self, send: Send) -> None:
        while self._waiting or not self._closed.is_set():
            await self._has_news.wait()
            self._has_news.clear()
            if self._waiting:
                data, self._waiting = bytes(self._waiting), bytearray()
                await send(data)
                self._client.writable()
                self._broker.wake()


def over_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> tuple[Receive, Send]:
    async def send(data: bytes) -> None:
        writer.write(data)
        await writer.drain()

    return lambda: reader.read(1 << 16), send


def over_websocket(websocket: WebSocket) -> tuple[Receive, Send]:
    async def receive() -> bytes:
        while (frame := await websocket.recv()) == b"":
            pass
        return frame if isinstance(frame, bytes) else b""  # MQTT 5, 6.0: text ends it.

    return receive, websocket.send
