"""Carries a link on a terminal device of the unix port, and opens it again after it has gone."""

import select
import termios  # type: ignore[import-not-found, unused-ignore]  # No board has it.

from midge.compat import TYPE_CHECKING
from midge.core.node import Node
from midge.io.loop import Loop
from midge.io.serial import SerialCarrier

if TYPE_CHECKING:
    from typing import BinaryIO

    from midge.io.serial import Settings
    from midge.link.link import Attach


def open_links(node: Node, loop: Loop, settings: "Settings", attach: "Attach") -> None:
    attach(Terminal(node, loop, settings).link)


def _open_raw(path: str | int) -> "BinaryIO":
    device = open(path, "r+b")
    try:
        termios.setraw(device.fileno())  # type: ignore[attr-defined]
    except OSError:
        device.close()
        raise
    return device


class Terminal(SerialCarrier):
    def __init__(self, node: Node, loop: Loop, settings: "Settings") -> None:
        self._path, self._is_new = settings["device"], True
        self.may_block = isinstance(self._path, str)  # A descriptor is lent non-blocking.
        device = _open_raw(self._path)
        super().__init__(node, loop, settings, device, device)
        node.hooks.on_close.append(self._close)

    def _watch(self) -> None:
        if not (self._is_new or self._source in self._loop.watched):  # The device has hung up.
            self._close()  # A USB device that is still open would come back under another name.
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
