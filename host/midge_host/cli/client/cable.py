"""Joins a socket to the board on a serial port, by running the link in a thread."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from midge_host.bridge.proxy import Proxy
from midge_host.common import serial_port
from midge_host.common.errors import CommandError, Exit

_POLL_SECONDS = 0.005
_GOODBYE_SECONDS = 1  # The last packets have this long to cross the cable.


class PortBusy(CommandError):
    """Another program has the port. If it is a bridge, that offers a way through."""


class Silent(CommandError):
    """The port opens, but no Midge answers on it."""


@contextmanager
def attach(device: str, baud: int, timeout: float, sock: socket.socket) -> Iterator[None]:
    logging.getLogger("midge").addHandler(logging.NullHandler())  # The caller reports failures.
    ready: Future[None] = Future()
    leaving = threading.Event()

    async def serve() -> None:
        proxy = Proxy(device, baud)
        task = asyncio.create_task(proxy.attach(sock.dup()))
        try:
            await _link_up(proxy, task, timeout, leaving)
            ready.set_result(None)
            sock.close()  # Now the command notices when the board hangs up.
            await asyncio.to_thread(leaving.wait)
            await _drain(proxy)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def run() -> None:
        try:
            serial_port.run(serve())
        except Exception as error:
            ready.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        ready.result()
        yield
    finally:
        leaving.set()
        thread.join()


async def _link_up(
    proxy: Proxy, task: asyncio.Task[None], timeout: float, leaving: threading.Event
) -> None:
    cable, deadline = proxy.cable, time.monotonic() + timeout
    while not proxy.up.is_set():
        if task.done():
            task.result()
        if cable.problem:
            kind = PortBusy if "another program" in cable.problem else CommandError
            raise kind(f"{cable.device}: {cable.problem}", Exit.UNREACHABLE)
        if time.monotonic() > deadline or leaving.is_set():
            text = f"no Midge answers on {cable.device}; `midge doctor` looks for the cause"
            raise Silent(text, Exit.UNREACHABLE)
        await asyncio.sleep(_POLL_SECONDS)


async def _drain(proxy: Proxy) -> None:
    deadline = time.monotonic() + _GOODBYE_SECONDS
    await asyncio.sleep(_POLL_SECONDS)
    while proxy.cable.link.queue and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
