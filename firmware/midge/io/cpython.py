"""CPython's polling and sockets, in the shape of MicroPython's."""

import selectors
import socket
import time

_READ, _WRITE = 1, 4


class Poll:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def register(self, stream: socket.socket, events: int) -> None:
        selector = self._selector
        change = selector.modify if stream in selector.get_map() else selector.register
        change(stream, events & _READ | selectors.EVENT_WRITE * bool(events & _WRITE))

    def unregister(self, stream: socket.socket) -> None:
        self._selector.unregister(stream)

    def ipoll(self, timeout_ms: int) -> list[tuple[object, int]]:
        if not self._selector.get_map():  # Windows cannot select on nothing.
            if timeout_ms:
                time.sleep(timeout_ms / 1000)
            return []
        return [
            (key.fileobj, events & _READ | _WRITE * bool(events & selectors.EVENT_WRITE))
            for key, events in self._selector.select(timeout_ms / 1000)
        ]


class Socket(socket.socket):
    """A socket with MicroPython's stream methods, which return None where they would block."""

    def accept(self) -> "tuple[Socket, object]":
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
