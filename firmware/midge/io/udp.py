"""Carries links in UDP datagrams. A network that is down only loses them."""

import socket

from midge.compat import TYPE_CHECKING, Any, Buffer, Callable, const
from midge.core.node import Node
from midge.errors import quoted
from midge.io.loop import READ, Loop, poll_of
from midge.link.link import FRAME_BYTES, Link, frame_bytes_for

if TYPE_CHECKING:
    from typing import TypedDict

    from midge.link.link import Attach
    from midge.link.switchboard import Address

    class Settings(TypedDict, total=False):
        host: str
        port: int
        key: str  # A child has its own key, and a parent has each child's.
        keys: dict[str, str]
        old_keys: dict[str, list[str]]  # `midge deploy` keeps these until a child has its new key.


_PORT = const(1884)
_SEAL_BYTES = const(76)  # A datagram is at most this much longer than its frame's data.
_FRAMES = const(4)  # A Pico W queues no more datagrams than this.
_LOOK_UP_SECONDS = const(30)  # Looking up a silent parent's name blocks, so it is done seldom.
_COMPLAINT_SECONDS = const(60)


def open_links(node: Node, loop: Loop, settings: "Settings", attach: "Attach") -> None:
    (_listen if "keys" in settings else _call)(node, loop, settings, attach)


def _look_up(host: str, port: int) -> "Address":
    return socket.getaddrinfo(host, port, socket.AF_INET, socket.SOCK_DGRAM)[0][-1]


class _Socket:
    frame_bytes = FRAME_BYTES
    receive: "Callable[[bytes, Address, int], object]"

    def __init__(self, node: Node, loop: Loop, attach: "Attach", address: "Address") -> None:
        self._node, self._attach = node, attach
        self._links: list[Link] = []
        self._socket: Any = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        node.hooks.on_close.append(self._socket.close)
        self._socket.setblocking(False)
        if address:
            self._socket.bind(address)
        self._readable = poll_of(self._socket, READ)
        loop.watch(self._socket, self._read)

    def carry(self, link: Link) -> None:
        link.delivers_at_once = False
        self._links.append(link)
        self._attach(link)

    def sendto(self, datagram: Buffer, address: "Address") -> None:
        try:
            if address:
                self._socket.sendto(datagram, address)
        except OSError:
            self._node.monitor.count("link/send_failed")

    def _read(self, events: int) -> None:
        left = 2 * _FRAMES
        # A poll takes no heap, whereas a read that finds nothing takes a datagram's worth.
        while self._read_one() and (left := left - 1) and any(self._readable.ipoll(0)):
            pass
        for link in self._links:
            if link.received:
                link.deliver()

    def _read_one(self) -> bool:
        arrival = self._take(self.frame_bytes + _SEAL_BYTES)
        if arrival:
            self.receive(arrival[0], arrival[1], self._node.clock.now)
        return bool(arrival)

    def _take(self, size: int) -> Any:
        while size > _SEAL_BYTES:
            try:
                return self._socket.recvfrom(size)
            except OSError:
                break
            except MemoryError:
                # recvfrom() allocates the whole size. With less, short datagrams keep the link up,
                # and a long one is cut, refused and sent again.
                self._node.monitor.is_heap_short = True
                size //= 2


def _call(node: Node, loop: Loop, settings: "Settings", attach: "Attach") -> None:
    """Be the child. The parent's name is looked up again while it is silent."""
    from midge.link.caller import Caller

    sock, next_look_up = _Socket(node, loop, attach, None), 0
    address: Address = None
    sock.frame_bytes = frame_bytes_for(node.limits)

    def send(datagram: Buffer) -> None:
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
    sock.carry(link)


def _listen(node: Node, loop: Loop, settings: "Settings", attach: "Attach") -> None:
    """Be the parent of every child that has a key."""
    from midge.link.switchboard import Switchboard

    own_address = _look_up(settings.get("host", "0.0.0.0"), settings.get("port", _PORT))
    sock, quiet_until = _Socket(node, loop, attach, own_address), 0

    def complain(name: bytes, address: "Address") -> None:
        nonlocal quiet_until
        if node.clock.uptime < quiet_until:
            return node.monitor.count("link/wrong_key")
        quiet_until = node.clock.uptime + _COMPLAINT_SECONDS
        node.monitor.event("link/wrong_key", "%s has a wrong key or name" % quoted(name[:32]), True)

    switchboard = Switchboard(settings["keys"], sock.sendto, sock.carry, complain, _FRAMES)
    for name, keys in settings.get("old_keys", {}).items():
        for key in keys if name in settings["keys"] else ():
            switchboard.lines[name.encode()].accept_also(key)
    sock.receive = switchboard.receive
