"""Carries a link on MicroPython's console or on a UART."""

import sys

from midge.compat import TYPE_CHECKING, Any, const
from midge.core.node import Node
from midge.io.loop import READ, WRITE, Loop, poll_of
from midge.link.link import frame_bytes_for
from midge.link.serial import SerialLink

if TYPE_CHECKING:
    from typing import TypeAlias, TypedDict

    from midge.link.link import Attach

    Stream: TypeAlias = Any  # The stubs of a console, a UART and a file have no type in common.

    class Settings(TypedDict, total=False):
        type: str
        baud: int
        ring: int  # See SerialLink.
        id: int  # A UART's number and pins.
        tx: int
        rx: int
        device: str | int  # A terminal's path or descriptor.


_TURN_BYTES = const(256)
_WRITE_WAIT_MS = const(20)  # A frame is dropped if a USB host takes longer over the one before.


def open_links(node: Node, loop: Loop, settings: "Settings", attach: "Attach") -> None:
    if settings["type"] == "console":
        return attach(SerialCarrier(node, loop, settings, sys.stdin.buffer, sys.stdout.buffer).link)
    from machine import UART, Pin  # The unix port has no UART.

    tx, rx, baud = Pin(settings["tx"]), Pin(settings["rx"]), settings.get("baud", 115200)
    # Each buffer holds a whole window, so neither end waits for the line.
    uart = UART(settings["id"], baud, tx=tx, rx=rx, txbuf=2048, rxbuf=2048)
    attach(SerialCarrier(node, loop, settings, uart, uart).link)


class SerialCarrier:
    may_block = True  # Otherwise a read takes what is there, and a write what fits.

    def __init__(
        self, node: Node, loop: Loop, settings: "Settings", source: "Stream", sink: "Stream"
    ) -> None:
        self._loop, self._clock = loop, node.clock
        self._source, self._sink = source, sink
        self._readable, self._writable = poll_of(source, READ), poll_of(sink, WRITE)
        self._byte = bytearray(1)
        self._inbox = memoryview(bytearray(_TURN_BYTES))
        self._wait_ms = 0
        baud, ring = settings.get("baud", 115200), settings.get("ring", 0)
        self.link = SerialLink(self._write, baud, None, ring, frame_bytes_for(node.limits))
        self.link.delivers_at_once = False
        self._watch()
        node.hooks.chores.append(self._watch)

    def _watch(self) -> None:
        if self._source not in self._loop.watched:
            self._loop.watch(self._source, self._read)

    def _read(self, events: int) -> None:
        count = self._fill_inbox()
        if not count:  # A terminal that has hung up is always ready, so it is left for a second.
            return self._loop.forget(self._source)
        self._feed(count)
        if self.link.received:
            self.link.deliver()

    def _fill_inbox(self) -> int:
        try:
            return self._read_waiting() or 0
        except OSError:
            return 0

    def _read_waiting(self) -> Any:
        if not self.may_block:
            return self._source.readinto(self._inbox)
        if hasattr(self._source, "any"):
            return self._source.readinto(self._inbox[: max(1, self._source.any())])
        return self._read_console(self._readable.ipoll, self._source.readinto)

    def _read_console(self, poll: Any, read: Any) -> int:
        """A console's read waits until it is full, and a poll promises just one byte."""
        inbox, byte, has_any, count = self._inbox, self._byte, any, 0  # A built-in is slow to find.
        while count < _TURN_BYTES and has_any(poll(0)) and read(byte):
            inbox[count] = byte[0]
            count += 1
        return count

    def _feed(self, count: int) -> None:
        try:
            self.link.feed(self._inbox[:count], self._clock.now)
        except MemoryError:
            pass  # The frames in these bytes are sent again.

    def _write(self, frame: bytes) -> None:
        try:
            if not self.may_block or self._is_writable():
                self._sink.write(frame)
        except OSError:
            pass  # The link sends the frame again.

    def _is_writable(self) -> bool:
        is_ready = any(self._writable.ipoll(self._wait_ms))
        self._wait_ms = _WRITE_WAIT_MS * is_ready  # A host that is not reading costs one wait.
        return is_ready
