"""Learns the time by SNTP (RFC 4330). Unlike ntptime, it does not wait for the answer."""

import os
import socket

from midge.board.lookup import Lookup
from midge.compat import TYPE_CHECKING, const

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Protocol

    from midge.core.node import Node
    from midge.settings import Settings

    class Loop(Protocol):
        def watch(self, stream: object, on_ready: Callable[[int], object]) -> None: ...
        def forget(self, stream: object) -> None: ...


_ANSWER_SECONDS = const(3)
_RETRY_SECONDS = const(15)
_UNDATED_RETRY_SECONDS = const(60)  # TLS cannot begin without the time.
_REFRESH_SECONDS = const(3600)
_PACKET_BYTES = const(48)
_SERVER_MODE = const(4)
_UNSYNCHRONISED = const(3)


def install(node: "Node", loop: "Loop", settings: "Settings") -> None:
    node.hooks.chores.append(Ntp(node, loop, settings["ntp"]).check)


class Ntp:
    def __init__(self, node: "Node", loop: "Loop", server: str) -> None:
        self._node, self._loop = node, loop
        self._host, _, port = server.partition(":")
        self._port = int(port or 123)
        self._joins = 0
        self._address: Any = None
        self._lookup: Lookup | None = None
        self._socket: Any = None  # A board has few sockets, so each question opens its own.
        self._seconds_left = 0
        self._retry_seconds = _RETRY_SECONDS
        node.hooks.on_close.append(self._close)

    def check(self) -> None:
        """Call once a second."""
        counters = self._node.monitor.counters
        joins = counters.get("wifi/up", 0)
        if joins == counters.get("wifi/down"):
            return self._close()
        if joins != self._joins:  # Earlier failures say nothing about a network that is back.
            self._joins = joins
            self._close()
            self._seconds_left, self._retry_seconds = 0, _RETRY_SECONDS
        self._seconds_left -= 1
        if self._seconds_left > 0:
            return
        if self._socket:
            self._fail()
        else:
            try:
                self._ask()
            except OSError:
                self._fail()

    def _ask(self) -> None:
        if not self._address:  # The name is looked up again only after a failure.
            self._lookup = self._lookup or Lookup(self._host, self._port)
            self._address = self._lookup.poll(self._node.clock.now, self._node.inbox)
            if not self._address:
                return
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._nonce = os.urandom(8)  # The server echoes this, which stands in for our time.
        self._socket.sendto(b"\x23" + bytes(39) + self._nonce, self._address)
        self._loop.watch(self._socket, self._on_answer)
        self._seconds_left = _ANSWER_SECONDS

    def _on_answer(self, events: int) -> None:
        try:
            answer = self._socket.recvfrom(_PACKET_BYTES)[0]
        except OSError:
            return self._fail()
        if len(answer) < _PACKET_BYTES or answer[24:32] != self._nonce:
            return
        if answer[0] & 7 != _SERVER_MODE or answer[0] >> 6 == _UNSYNCHRONISED or not answer[1]:
            return self._fail()
        since_1900 = int.from_bytes(answer[40:44], "big")
        self._node.clock.update()
        self._node.clock.set_time((since_1900 - 2_208_988_800) % (1 << 32))  # NTP wraps in 2036.
        self._close()
        self._seconds_left, self._retry_seconds = _REFRESH_SECONDS, _RETRY_SECONDS

    def _fail(self) -> None:
        self._node.monitor.count("ntp/failed")
        self._close()
        self._address = None
        self._seconds_left = self._retry_seconds
        longest = _REFRESH_SECONDS if self._node.clock.date() else _UNDATED_RETRY_SECONDS
        self._retry_seconds = min(2 * self._retry_seconds, longest)

    def _close(self) -> None:
        if self._lookup:
            self._lookup.close()
            self._lookup = None
        if self._socket:
            self._loop.forget(self._socket)
            self._socket.close()
            self._socket = None
