"""Carries one of the core's MQTT connections over an asyncio transport or a WebSocket."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import cast

from websockets import ConnectionClosed
from websockets.asyncio.connection import Connection as WebSocket

from midge.broker import Broker
from midge.compat import Buffer
from midge.mqtt.connection import Connection

WAITING_BYTES_MAX = 64 * 1024
FAREWELL_SECONDS = 2

_READ_BYTES = 64 * 1024


class Carrier(ABC):
    """One connection's stream. The core writes to it without waiting, and sets `closed`."""

    def __init__(self, broker: Broker, accept: Callable[[Carrier], Connection]) -> None:
        self._broker = broker
        self._accept = accept
        self.closed = asyncio.Event()

    @abstractmethod
    def write(self, buffer: Buffer, count: int) -> int: ...

    def close(self) -> None:
        self.closed.set()

    def _begin(self) -> None:
        self._broker.node.clock.update()
        self._client = self._accept(self)
        self._broker.wake()

    def _feed(self, data: Buffer) -> None:
        if self._broker.is_open and self._client.is_open:
            self._broker.node.clock.update()
            self._client.feed(data)
            self._broker.wake()

    def _ask_for_more(self) -> None:
        self._client.writable()
        self._broker.wake()

    def _end(self) -> None:
        self._client.close()
        self._broker.wake()


class TcpCarrier(Carrier, asyncio.BufferedProtocol):
    """The protocol of a TCP or TLS transport. What a turn writes leaves within that turn."""

    _is_full = False
    _input = memoryview(b"")

    def write(self, buffer: Buffer, count: int) -> int:
        if self._is_full or self._transport.is_closing():
            return 0
        self._transport.write(bytes(buffer[:count]))  # The transport may keep what it is given.
        return count

    def close(self) -> None:
        super().close()
        if not self._transport.is_closing():
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._begin()

    def get_buffer(self, sizehint: int) -> memoryview:
        """Take all that TLS holds at once, as asyncio drops the rest when the peer hangs up."""
        if len(self._input) < sizehint + _READ_BYTES:
            self._input = memoryview(bytearray(sizehint + _READ_BYTES))
        return self._input

    def buffer_updated(self, nbytes: int) -> None:
        self._feed(self._input[:nbytes])

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self._ask_for_more()

    def eof_received(self) -> None:
        self._end()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()


class WebSocketCarrier(Carrier):
    """A WebSocket has to be awaited, so one task reads it and another writes to it."""

    def __init__(self, broker: Broker, accept: Callable[[Carrier], Connection]) -> None:
        super().__init__(broker, accept)
        self._waiting = bytearray()
        self._has_news = asyncio.Event()

    def write(self, buffer: Buffer, count: int) -> int:
        count = min(count, WAITING_BYTES_MAX - len(self._waiting))
        self._waiting += buffer[:count]
        self._has_news.set()
        return count

    def close(self) -> None:
        super().close()
        self._has_news.set()

    async def carry(self, websocket: WebSocket) -> None:
        """Move bytes until either side closes."""
        self._begin()
        reader = asyncio.create_task(self._guard(self._read(websocket)))
        writer = asyncio.create_task(self._guard(self._write(websocket)))
        try:
            await self.closed.wait()
            await asyncio.wait([writer], timeout=FAREWELL_SECONDS)
        finally:
            reader.cancel()
            writer.cancel()

    async def _guard(self, work: Awaitable[None]) -> None:
        try:
            with suppress(OSError, ConnectionClosed):
                await work
        finally:
            self._end()

    async def _read(self, websocket: WebSocket) -> None:
        while isinstance(frame := await websocket.recv(), bytes):  # MQTT 5, 6.0: text ends it.
            self._feed(frame)
            await asyncio.sleep(0)  # A flood must not keep the broker from its turn.

    async def _write(self, websocket: WebSocket) -> None:
        while self._waiting or not self.closed.is_set():
            await self._has_news.wait()
            self._has_news.clear()
            if self._waiting:
                data, self._waiting = bytes(self._waiting), bytearray()
                await websocket.send(data)
                self._ask_for_more()
