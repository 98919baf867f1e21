"""Carries links in UDP datagrams. A network that is down only loses them."""

import socket

from midge.compat import TYPE_CHECKING, const
from midge.link.sealed import FRAME_BYTES

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from midge.broker import Broker
    from midge.link.link import Link

_PORT = const(1884)
_SEAL_BYTES = const(76)  # at most, that a datagram has besides its frame's data
_SHORT_FRAME_BYTES = const(320)
_FRAMES = const(4)  # a Pico W queues no more datagrams than this
_LOOK_UP_SECONDS = const(30)  # between look-ups of a silent parent's name, as each one blocks
_COMPLAINT_SECONDS = const(60)


def _look_up(host: str, port: int) -> "Any":
    return socket.getaddrinfo(host, port, socket.AF_INET, socket.SOCK_DGRAM)[0][-1]


class _Socket:
    frame_bytes = FRAME_BYTES
    receive: "Callable[[bytes, Any, int], object]"

    def __init__(self, broker: "Broker", address: "Any" = None) -> None:
        self._node = broker.node
        self._links: list[Link] = []
        self._socket: Any = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        broker.node.hooks.on_close.append(self._socket.close)
        self._socket.setblocking(False)
        if address:
            self._socket.bind(address)
        broker.loop.watch(self._socket, self._read)

    def carry(self, link: "Link") -> "Link":
        link.delivers_at_once = False
        self._links.append(link)
        return link

    def sendto(self, datagram: bytes, address: "Any") -> None:
        try:
            if address:
                self._socket.sendto(datagram, address)
        except OSError:
            self._node.monitor.count("link/send_failed")

    def _read(self, events: int) -> None:
        size = self.frame_bytes + _SEAL_BYTES
        for _ in range(2 * _FRAMES):
            try:
                datagram, address = self._socket.recvfrom(size)
            except OSError:
                break
            except MemoryError:
                # It allocates the whole size, however short the datagram. With less, short ones
                # keep the link up, and a long one is cut, refused and sent again.
                self._node.monitor.is_heap_short = True
                size //= 2
                continue
            self.receive(datagram, address, self._node.clock.now)
        for link in self._links:
            link.deliver()


def call(broker: "Broker", settings: "dict[str, Any]", attach: "Callable[[Link], None]") -> None:
    """Be the child. The parent's name is looked up again while it is silent."""
    from midge.link.caller import Caller

    node, sock = broker.node, _Socket(broker)
    address, next_look_up = None, 0
    if node.limits.send_bytes < 512:  # A small heap soon has no gaps for the copies of long frames.
        sock.frame_bytes = _SHORT_FRAME_BYTES

    def send(datagram: bytes) -> None:
        sock.sendto(datagram, address)

    link = Caller(node.name.encode(), settings["key"], send, _FRAMES, sock.frame_bytes)
    sock.receive = lambda datagram, _, now: link.feed(datagram, now)

    def find_parent() -> None:
        nonlocal address, next_look_up
        if not link.up and node.clock.uptime >= next_look_up:
            try:
                address = _look_up(settings["host"], settings.get("port", _PORT))
            except OSError:
                node.monitor.count("link/look_up_failed")
            # Wi-Fi takes a few seconds after boot, so the first tries come sooner.
            next_look_up = node.clock.uptime + min(node.clock.uptime + 1, _LOOK_UP_SECONDS)

    find_parent()
    node.hooks.chores.append(find_parent)
    attach(sock.carry(link))


def listen(broker: "Broker", settings: "dict[str, Any]", attach: "Callable[[Link], None]") -> None:
    """Be the parent of every child that has a key."""
    from midge.link.switchboard import Switchboard

    node, quiet_until = broker.node, 0
    sock = _Socket(broker, _look_up(settings.get("host", "0.0.0.0"), settings.get("port", _PORT)))

    def complain(name: bytes, address: "Any") -> None:
        nonlocal quiet_until
        if node.clock.uptime < quiet_until:
            return node.monitor.count("link/wrong_key")
        quiet_until = node.clock.uptime + _COMPLAINT_SECONDS
        node.monitor.event("link/wrong_key", "%r has a wrong key or name" % name[:32], True)

    def serve(link: "Link") -> None:
        attach(sock.carry(link))

    sock.receive = Switchboard(settings["keys"], sock.sendto, serve, complain, _FRAMES).receive
