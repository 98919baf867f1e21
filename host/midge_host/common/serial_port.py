"""A pyserial port on an asyncio loop: any device path or URL, on any system.

Neither reading nor writing ever blocks the loop. Bytes that a stalled port cannot take are
dropped, which suits a link, since it sends them again.
"""

import asyncio
import errno
import io
import os
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import serial

from midge_host.common.blocking import in_thread
from midge_host.common.errors import CommandError

_READ_BYTES = 16384
_WAITING_WRITES = 64
_CAUSES = {
    errno.ENOENT: "no such device",
    errno.EACCES: "permission denied; `midge doctor` explains how to get it",
    errno.EBUSY: "another program is using it",
    errno.EAGAIN: "another program is using it",
    errno.ENOTTY: "not a serial port",
}


def run[T](main: Coroutine[Any, Any, T]) -> T:
    """Like asyncio.run, on a loop that can watch sockets, which Windows's default cannot."""
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(main)


def cause_of(error: BaseException) -> str:
    root = error.__context__ or error  # pyserial wraps the system's error in its own words
    number = root.args[0] if root.args else None
    return _CAUSES.get(number, os.strerror(number)) if isinstance(number, int) else str(root)


def unopened(device: str, baud: int) -> serial.Serial:
    """Return pyserial's object for a device, or raise CommandError if it has no such kind."""
    try:
        return serial.serial_for_url(device, baud, exclusive=True, do_not_open=True)
    except (ValueError, serial.SerialException) as error:
        raise CommandError(f"{device}: {error}", 2) from None


class SerialPort(ABC):
    """Made by `await SerialPort.open(...)`. `lost` gives the cause once the port has gone."""

    def __init__(self, port: serial.Serial, on_data: Callable[[bytes], None]) -> None:
        self._port = port
        self._on_data = on_data
        self._loop = asyncio.get_running_loop()
        self.lost: asyncio.Future[str] = self._loop.create_future()

    @staticmethod
    async def open(device: str, baud: int, on_data: Callable[[bytes], None]) -> SerialPort:
        """Open a port for this process alone, or raise ConnectionError with the cause."""
        port = unopened(device, baud)
        try:
            await in_thread(port.open)
        except Exception as error:  # Unplugging can raise termios.error, which is no OSError.
            raise ConnectionError(cause_of(error)) from None
        if os.name == "posix":  # Only there can os.read() take any descriptor.
            with suppress(io.UnsupportedOperation):  # An RFC 2217 port has none.
                return _WatchedPort(port, on_data, port.fileno())
        return _ThreadedPort(port, on_data)

    @abstractmethod
    def write(self, data: bytes) -> None: ...

    def _lose(self, cause: str) -> None:
        if not self.lost.done():
            self.lost.set_result(cause)

    async def close(self) -> None:
        self._lose("closed")
        # Closing waits for unsent bytes, which a dead device never takes.
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                await in_thread(self._release)

    def _release(self) -> None:
        with suppress(OSError, ValueError):
            self._port.rts = False  # Before DTR falls, or an ESP32 resets.
        with suppress(OSError):
            self._port.close()


class _WatchedPort(SerialPort):
    """Served by the loop itself, so that a hundred boards need no two hundred threads.

    It goes straight to the descriptor, since pyserial asks select() before every read, and
    spins on a port that has no room.
    """

    def __init__(
        self, port: serial.Serial, on_data: Callable[[bytes], None], descriptor: int
    ) -> None:
        super().__init__(port, on_data)
        self._descriptor = descriptor
        try:
            port.timeout = port.write_timeout = 0
        except Exception as error:  # This sets the port up again, so it can fail as opening can.
            self.lost.set_result(cause_of(error))
        else:
            self._loop.add_reader(descriptor, self._read)

    def _read(self) -> None:
        try:
            data = os.read(self._descriptor, _READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._on_data(data)
        else:
            self._lose("it was unplugged")

    def write(self, data: bytes) -> None:
        if not self.lost.done():
            with suppress(OSError):  # Reading notices a port that has gone.
                os.write(self._descriptor, data)

    def _lose(self, cause: str) -> None:
        self._loop.remove_reader(self._descriptor)
        super()._lose(cause)


class _ThreadedPort(SerialPort):
    def __init__(self, port: serial.Serial, on_data: Callable[[bytes], None]) -> None:
        super().__init__(port, on_data)
        self._outgoing: queue.Queue[bytes] = queue.Queue(_WAITING_WRITES)
        for step in (self._read, self._send):
            threading.Thread(target=self._repeat, args=[step], daemon=True).start()

    def _repeat(self, step: Callable[[], None]) -> None:
        try:
            while not self.lost.done():
                step()
        except Exception:  # Closing a port under a reader raises all sorts.
            with suppress(RuntimeError):  # The loop has ended.
                self._loop.call_soon_threadsafe(self._lose, "it was unplugged")

    def _read(self) -> None:
        data = self._port.read(self._port.in_waiting or 1)
        if not data:
            raise ConnectionError
        self._loop.call_soon_threadsafe(self._on_data, data)

    def _send(self) -> None:
        with suppress(queue.Empty):
            self._port.write(self._outgoing.get(timeout=1))

    def write(self, data: bytes) -> None:
        with suppress(queue.Full):
            self._outgoing.put_nowait(data)
