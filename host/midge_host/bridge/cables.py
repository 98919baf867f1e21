"""Keeps a link on each serial device: waits for it, opens it, and opens it again when it goes."""

import asyncio
import logging
from collections.abc import Callable

from midge.compat import ticks_ms
from midge.link.serial import SerialLink
from midge_host.bridge.usb import UsbFollower
from midge_host.common.blocking import in_thread
from midge_host.common.serial_port import SerialPort, unopened

_RETRY_SECONDS = 0.25
_LONGEST_LINE = 500

log = logging.getLogger("midge")


class Cable:
    """`link` outlives every port under it. `problem` says why there is no port just now."""

    def __init__(self, device: str, baud: int, usb: UsbFollower, wake: Callable[[], None]) -> None:
        unopened(device, baud)  # A misspelt URL is not worth waiting for.
        self.device = device
        self.link = SerialLink(self._write, baud, self._show)
        self.problem: str | None = None
        self._baud = baud
        self._usb = usb
        self._wake = wake
        self._port: SerialPort | None = None
        self._line = b""

    async def run(self) -> None:
        while True:
            try:
                port = self._port = await self._open()
            except ConnectionError as error:
                self._report(str(error))
            else:
                self.problem = None
                try:
                    self._report(await asyncio.shield(port.lost))
                finally:
                    self._port = None
                    self.link.reset()
                    self._wake()
                    await port.close()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _open(self) -> SerialPort:
        path = await in_thread(lambda: self._usb.locate(self.device))
        if path is None:
            raise ConnectionError("no such device")
        port = await SerialPort.open(path, self._baud, self._feed)
        await in_thread(lambda: self._usb.remember(self.device, path))
        log.info("opened %s", path if path == self.device else f"{self.device}, now {path}")
        return port

    def _report(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("waiting for %s: %s", self.device, problem)
        self.problem = problem

    def _write(self, data: bytes) -> None:
        if self._port:
            self._port.write(data)

    def _feed(self, data: bytes) -> None:
        self.link.feed(data, ticks_ms())
        self._wake()

    def _show(self, text: bytes) -> None:
        """Log what the board printed on its console."""
        *lines, rest = (self._line + text).split(b"\n")
        self._line = rest[:_LONGEST_LINE]
        for line in filter(bytes.strip, lines):
            words = line[:_LONGEST_LINE].rstrip().decode(errors="replace")
            log.info("%s says: %s", self.device, words)
