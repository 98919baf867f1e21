"""Offers a board on a serial port as a local MQTT port: each client gets a channel of the link.

A slow client holds up no other. Its bytes wait here, up to a limit, and then it is cut off.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from typing import cast

from midge.compat import ticks_ms
from midge.link.link import Channel
from midge_host.bridge.cables import Cable
from midge_host.bridge.usb import UsbFollower
from midge_host.common.errors import CommandError

_UNREAD_BYTES_MAX = 4 << 20
_FAREWELL_SECONDS = 2  # A client has this long to read the rest, once its channel is closed.
_LINK_SECONDS = 10  # A client waits this long for a board that is still starting.

log = logging.getLogger("midge")


class Proxy:
    def __init__(self, device: str, baud: int) -> None:
        self._woken = asyncio.Event()
        self.wake = self._woken.set
        self.cable = Cable(device, baud, UsbFollower(), self.wake)
        self.up = asyncio.Event()

    async def serve(self, port: int, on_ready: Callable[[], None]) -> None:
        """Serve until cancelled. The board trusts its cable, so this is for loopback only."""
        loop = asyncio.get_running_loop()
        try:
            server = await loop.create_server(lambda: _Client(self), "127.0.0.1", port)
        except OSError as error:
            raise CommandError(
                f"cannot listen on port {port}: {os.strerror(error.errno or 0)}"
            ) from None
        with closing(server):
            await self._run(on_ready)

    async def attach(self, sock: socket.socket) -> None:
        """Serve one connected socket until cancelled, with no listening port."""
        await asyncio.get_running_loop().connect_accepted_socket(lambda: _Client(self), sock)
        await self._run(lambda: None)

    async def _run(self, on_ready: Callable[[], None]) -> None:
        tasks = [asyncio.create_task(work) for work in (self.cable.run(), self._tick(on_ready))]
        try:
            # Not gather: it would cancel them too, and a second cancel cuts the port's close short.
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _tick(self, on_ready: Callable[[], None]) -> None:
        link = self.cable.link
        while True:
            self._woken.clear()
            wait_ms = link.tick(ticks_ms())
            if link.up and not self.up.is_set():
                self.up.set()
                on_ready()
            elif self.up.is_set() and not link.up:
                self.up.clear()
                log.warning("the board has stopped answering")
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_ms / 1000):
                    await self._woken.wait()


class _Client(asyncio.Protocol):
    """A TCP connection on one side, and the sink of a channel on the other."""

    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy
        self._channel: Channel | None = None
        self._unsent = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.pause_reading()
        self._opening = asyncio.create_task(self._open())

    async def _open(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._proxy.up.wait(), _LINK_SECONDS)
        self._channel = self._proxy.cable.link.open(self)
        if self._channel:
            self._transport.resume_reading()
        else:
            self.close()

    def data_received(self, data: bytes) -> None:
        self._unsent += data
        self.writable()

    def connection_lost(self, exc: Exception | None) -> None:
        self._opening.cancel()
        self.writable()

    def writable(self) -> None:
        if not self._channel:
            return
        del self._unsent[: self._channel.write(bytes(self._unsent[:8192]), 8192)]
        if self._unsent:
            self._transport.pause_reading()
        elif self._transport.is_closing():
            self._channel.close()
        else:
            self._transport.resume_reading()
        self._proxy.wake()

    def feed(self, data: bytes) -> None:
        if self._transport.get_write_buffer_size() > _UNREAD_BYTES_MAX:
            log.warning("closed a client that has stopped reading")
            self._transport.abort()
        elif not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        self._transport.close()
        asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self._drop_unread)

    def _drop_unread(self) -> None:
        if self._transport.get_write_buffer_size():
            self._transport.abort()
