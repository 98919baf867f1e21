"""Carries a link on a terminal device of the unix port, and opens it again after it has gone."""

import select
import termios  # type: ignore[import-not-found, unused-ignore]  # no board has it

from midge.compat import TYPE_CHECKING
from midge.io.serial import SerialPort

if TYPE_CHECKING:
    from typing import Any

    from midge.broker import Broker


def _open_raw(path: "str | int") -> "Any":
    device = open(path, "r+b")
    try:
        termios.setraw(device.fileno())  # type: ignore[attr-defined]
    except OSError:
        device.close()
        raise
    return device


class Terminal(SerialPort):
    def __init__(self, broker: "Broker", path: "str | int", baud: int, ring: int) -> None:
        self._path, self._is_new = path, True
        device = _open_raw(path)
        super().__init__(broker, device, device, baud, ring)
        broker.node.hooks.on_close.append(self._close)

    def _watch(self) -> None:
        if not (self._is_new or self._source in self._loop.watched):  # it has hung up
            self._close()  # first, or a USB device would come back under another name
            try:
                self._source = self._sink = device = _open_raw(self._path)
            except OSError:
                return
            self._readable.register(device, select.POLLIN)
            self._writable.register(device, select.POLLOUT)
        self._is_new = False
        super()._watch()

    def _close(self) -> None:
        if self._source:
            self._readable.unregister(self._source)
            self._writable.unregister(self._source)
            if isinstance(self._path, str):  # A descriptor that was lent could not be opened again.
                self._source.close()
            self._source = self._sink = None
