"""Serves the boards that call in over UDP, all on one socket."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from midge.broker import Broker
from midge.compat import Buffer, ticks_ms
from midge.link.link import Link
from midge.link.switchboard import Switchboard
from midge_host.common.errors import CommandError
from midge_host.settings.links import UdpChildren

_DATAGRAM_BYTES = 2048
_DATAGRAMS_PER_TURN = 512
_SOCKET_BUFFER_BYTES = 1 << 21  # This takes a full window from each of a hundred boards.
_COMPLAINT_MS = 10_000


class UdpPort:
    def __init__(
        self, settings: UdpChildren, attach: Callable[[Link], None], broker: Broker
    ) -> None:
        try:
            self._socket = _bind(settings.host, settings.port)
        except OSError as error:
            place = f"{settings.host}:{settings.port}"
            raise CommandError(f"cannot listen on UDP {place}: {error.strerror}") from None
        self.keys = {name: key.get_secret_value() for name, key in settings.keys.items()}
        self._broker = broker
        self._complained_at = ticks_ms() - _COMPLAINT_MS
        self.switchboard = Switchboard(self.keys, self._send, attach, self._complain)
        asyncio.get_running_loop().add_reader(self._socket, self._read)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()

    def _read(self) -> None:
        # asyncio's own transport takes one datagram a turn, and each turn costs a commit.
        now = ticks_ms()
        with suppress(BlockingIOError, ConnectionError):
            for _ in range(_DATAGRAMS_PER_TURN):
                self.switchboard.receive(*self._socket.recvfrom(_DATAGRAM_BYTES), now)
        self._broker.wake()

    def _send(self, datagram: Buffer, address: Any) -> None:
        with suppress(OSError):  # As good as lost on the way, so the link sends it again.
            self._socket.sendto(datagram, address)

    def _complain(self, name: bytes, address: Any) -> None:
        if ticks_ms() - self._complained_at >= _COMPLAINT_MS:
            self._complained_at = ticks_ms()
            caller = name[:32].decode(errors="replace")
            cause = "its key is wrong" if caller in self.keys else "there is no key for that name"
            text = f"refused {caller!r} calling from {address[0]}: {cause}"
            self._broker.node.monitor.event("link/wrong_key", text, True)


def _bind(host: str, port: int) -> socket.socket:
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    bound = socket.socket(family, kind)
    try:
        bound.setblocking(False)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BUFFER_BYTES)
        bound.bind(address)
    except OSError:
        bound.close()
        raise
    return bound
