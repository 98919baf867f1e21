"""Finds a host's IPv4 address without holding up the loop.

A board's getaddrinfo() waits for the answer, for many seconds if none comes. So this asks the
network's DNS server itself (RFC 1035), and its neighbours for a .local name (RFC 6762).
"""

import os
import socket
import sys

from midge.compat import Any, const, ticks_diff

_NEIGHBOURS = const(("224.0.0.251", 5353))
_ONE_RECURSIVE_QUESTION = const(b"\1\0\0\1\0\0\0\0\0\0")
_INTERNET_ADDRESS = const(b"\0\1\0\1")  # a record's type and class
_HEADER_BYTES = const(12)
_TRIES = const(4)
_TRY_MS = const(1500)


class Lookup:
    """One question. Call poll() until it gives the address, or raises OSError with the cause."""

    def __init__(self, host: str, port: int, server: tuple[str, int] | None = None) -> None:
        self._host, self._port, self._server = host, port, server
        self._socket: Any = None
        self._question = b""
        self._tries = self._asked_at = 0
        # A computer has its own ways to find a name, and an address needs no finding.
        if not server and sys.platform in ("rp2", "esp32") and host.strip("0123456789."):
            import network

            is_local = host.lower().endswith(".local")
            self._server = _NEIGHBOURS if is_local else (network.ipconfig("dns"), 53)

    def poll(self, now: int, buffer: memoryview) -> Any:
        """Return what connect() and sendto() take, or None while there is no answer.

        The answer is read into buffer, as a full heap has no gap for a datagram.
        """
        if not self._server:
            return _socket_address(self._host, self._port)
        try:
            answer = buffer[: (self._socket and self._socket.readinto(buffer)) or 0]
        except OSError:
            answer = buffer[:0]
        if self._is_ours(answer):
            self.close()
            return _socket_address(self._address_in(answer), self._port)
        if not self._tries or ticks_diff(now, self._asked_at) >= _TRY_MS:
            self._ask(self._server, now)
        return None

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def _ask(self, server: tuple[str, int], now: int) -> None:
        if server[0] == "0.0.0.0":
            raise OSError("the network names no DNS server")
        if self._tries == _TRIES:
            raise OSError("no answer from DNS for %s" % self._host)
        self._tries, self._asked_at = self._tries + 1, now
        if not self._socket:
            labels = self._host.lower().rstrip(".").encode().split(b".")
            name = b"".join([bytes([len(label)]) + label for label in labels]) + b"\0"
            self._question = os.urandom(2) + _ONE_RECURSIVE_QUESTION + name + _INTERNET_ADDRESS
            self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
            self._socket.setblocking(False)
        self._socket.sendto(self._question, _socket_address(*server))

    def _is_ours(self, answer: memoryview) -> bool:
        """Tell whether it is a reply, with our random number and our question."""
        question = self._question
        return (
            len(answer) > _HEADER_BYTES
            and answer[:2] == question[:2]
            and answer[2] >= 0x80
            and bytes(answer[_HEADER_BYTES : len(question)]).lower() == question[_HEADER_BYTES:]
        )

    def _address_in(self, answer: memoryview) -> str:
        """Return the first address. The server has followed any aliases, which come before it."""
        at = len(self._question)
        for _ in range(answer[7]):
            while at < len(answer) and 0 < answer[at] < 0xC0:
                at += answer[at] + 1
            at += 2 if at < len(answer) and answer[at] else 1  # A name ends in a pointer or a 0.
            kind, size = answer[at : at + 2], int.from_bytes(answer[at + 8 : at + 10], "big")
            at += 10 + size
            if kind == _INTERNET_ADDRESS[:2] and size == 4 and at <= len(answer):
                return "%d.%d.%d.%d" % tuple(answer[at - 4 : at])
        raise OSError("DNS has no address for %s" % self._host)


def _socket_address(host: str, port: int) -> Any:
    try:
        return socket.getaddrinfo(host, port, socket.AF_INET, socket.SOCK_STREAM)[0][-1]
    except OSError:
        raise OSError("there is no address for %s" % host) from None
