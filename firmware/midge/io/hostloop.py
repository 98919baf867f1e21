"""CPython's event loop and sockets, in the shape of MicroPython's."""

import selectors
import socket
import time
from collections.abc import Callable
from typing import Any

from midge.clock import Clock

_READ, _WRITE = 1, 4


class Loop:
    """It has the methods of the Loop in loop.py."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._selector = selectors.DefaultSelector()
        self.watched: dict[Any, tuple[Callable[[int], object], int]] = {}
        self.on_change: Callable[[Any, int], object] | None = None
        self._ready: list[tuple[selectors.SelectorKey, int]] = []

    def watch(self, stream: Any, on_ready: Callable[[int], object], events: int = _READ) -> None:
        change = self._selector.modify if stream in self.watched else self._selector.register
        change(stream, events & _READ | selectors.EVENT_WRITE * bool(events & _WRITE))
        self.watched[stream] = on_ready, events
        if self.on_change:
            self.on_change(stream, events)

    def forget(self, stream: Any) -> None:
        if self.watched.pop(stream, None):
            self._selector.unregister(stream)
            if self.on_change:
                self.on_change(stream, 0)

    def wait(self, timeout_ms: int) -> None:
        self._ready = []
        if self.watched:
            self._ready = self._selector.select(timeout_ms / 1000)
        elif timeout_ms:  # Windows cannot select on nothing.
            time.sleep(timeout_ms / 1000)
        self._clock.update()

    def dispatch(self) -> None:
        for key, events in self._ready:
            if watch := self.watched.get(key.fileobj):
                watch[0](events & _READ | _WRITE * bool(events & selectors.EVENT_WRITE))


class Socket(socket.socket):
    """A socket with MicroPython's stream methods, which return None where they would block."""

    def accept(self) -> "tuple[Socket, Any]":
        connection, address = super().accept()
        return Socket(fileno=connection.detach()), address

    def readinto(self, buffer: memoryview) -> int | None:
        try:
            return self.recv_into(buffer)
        except BlockingIOError:
            return None

    def write(self, buffer: bytes, count: int) -> int | None:
        try:
            return self.send(memoryview(buffer)[:count])
        except BlockingIOError:
            return None
