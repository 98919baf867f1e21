"""MQTT listeners, and the sockets of MQTT connections."""

import errno
import socket
import sys

from midge.compat import ON_MICROPYTHON, TYPE_CHECKING, Any, Buffer, Callable, const, ticks_diff
from midge.core.node import Node
from midge.errors import MidgeError
from midge.io.loop import READ, WRITE, Loop
from midge.mqtt.server import Server

if TYPE_CHECKING:
    from typing import TypeAlias

    from midge.io.cpython import Socket as Connected
    from midge.mqtt.outbox import Stream
    from midge.settings import Table

    Accept: TypeAlias = Callable[[Stream], Any]  # It returns the stream's connection.
    Guard: TypeAlias = Callable[[Any], Stream]  # It wraps a socket's output.

if ON_MICROPYTHON:
    Socket: Any = socket.socket
else:
    from midge.io.cpython import Socket

_IPPROTO_TCP = const(6)
_TCP_NODELAY = getattr(socket, "TCP_NODELAY", 1)  # The unix port has no name for it.
_EXTRA_CONNECTIONS = const(3)  # A board accepts this many at once beyond its limit of clients.
_TURN_TO_SPEAK_MS = const(1000)


def free_sockets(most: int) -> int:
    """Return how many more TCP connections the stack can hold now, up to most.

    No stack tells, so this opens sockets until one is refused. An ESP32 counts listeners and
    UDP sockets among them, so ask once those are open.
    """
    probes: list[Any] = []
    try:
        while len(probes) < most:
            probes.append(socket.socket())
    except (OSError, MemoryError):
        pass
    for probe in probes:
        probe.close()
    return len(probes)


def find_guard(node: Node) -> "Guard | None":
    """Return what keeps writes from overrunning this port's network stack."""
    if sys.platform == "rp2":
        from midge.board import lwip

        if not lwip.pools:
            text = "on this MicroPython, a client that vanishes can hold up the others for 10 s"
            node.monitor.event("board/unknown_network", text, True)
        return lwip.guard
    if sys.platform == "esp32":
        from midge.board.pacing import Paced

        return Paced
    return None


def prepare(sock: "Connected", guard: "Guard | None") -> Any:
    """Return what to write to and close in place of a connected socket."""
    sock.setblocking(False)
    sock.setsockopt(_IPPROTO_TCP, _TCP_NODELAY, 1)
    return guard(sock) if guard else sock


class TcpStream:
    listener: "Listener | None" = None  # A connection that this node opened has none.
    _has_more = False  # TLS may hold input, of which the socket shows nothing.

    def __init__(
        self, loop: Loop, sock: "Connected", output: Any, inbox: memoryview, accept: "Accept"
    ) -> None:
        self._loop = loop
        self._socket = sock
        self._output = output
        self._must_acknowledge = hasattr(output, "acknowledge")
        self._inbox = inbox
        loop.watch(sock, self._on_ready)
        self._client = accept(self)

    def write(self, buffer: Buffer, count: int) -> int | None:
        sent: int | None = self._output.write(buffer, count)
        if sent != count:
            self._loop.watch(self._socket, self._on_ready, READ | WRITE)
        return sent

    def close(self) -> None:
        self._loop.forget(self._socket)
        if self.listener and self._client.was_interrupted:
            self.listener.linger(self._socket, self._output)
        else:
            self._output.close()

    def _on_ready(self, events: int) -> None:
        if events & WRITE:
            self._loop.watch(self._socket, self._on_ready)
            self._client.writable()
            if self._has_more:
                events |= READ
        if events != WRITE:
            count = self._read(self._client.partial)
            if count:
                self._client.receive(count)
                if self._must_acknowledge and not self._client.outbox.used:
                    self._output.acknowledge()
            elif count == 0 or not events & READ:
                self._client.close()

    def _read(self, partial: bytes) -> int | None:
        """Return the count of bytes: 0 if the peer has gone, and None if there are none yet."""
        try:
            return self._socket.readinto(self._inbox[len(partial) :] if partial else self._inbox)
        except OSError:
            return 0


class Listener:
    _lingering: "Connected | None" = None
    _lingering_output: "Stream | None" = None
    _lingers_to = _accepted_at = 0  # The first is an uptime, and the second a time in ticks.

    def __init__(self, loop: Loop, server: Server, settings: "Table") -> None:
        self.loop = loop
        self.server = server
        server.node.hooks.chores.append(self._drain)
        # Only a cable is trusted without a login.
        self.settings: Table = dict(settings, admin=False)
        self._socket: Any = None
        self.guard = find_guard(server.node)

    def open(self) -> None:
        host, port = self.settings["host"], self.settings["port"]
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[0]
            self._socket = sock = Socket(family, socket.SOCK_STREAM)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)
            # All devices may come back at once, and lwIP ignores those beyond the backlog.
            sock.listen(min(self.server.node.limits.clients + 2, 128))
            sock.setblocking(False)
        except OSError as error:
            self.close()
            cause = "the port is in use" if error.errno == errno.EADDRINUSE else error
            raise MidgeError("cannot listen on %s:%d: %s" % (host, port, cause))
        self.loop.watch(sock, self._on_ready)

    def close(self) -> None:
        self.linger(None)
        if self._socket:
            self.loop.forget(self._socket)
            self._socket.close()
            self._socket = None

    def linger(self, sock: "Connected | None", output: "Stream | None" = None) -> None:
        """Close a socket once its peer has, or in a second or two. Only one at a time waits.

        Closing it with input on the way would send a reset, which destroys the DISCONNECT.
        """
        if self._lingering_output:
            self.loop.forget(self._lingering)
            self._lingering_output.close()
        self._lingering, self._lingering_output = sock, output
        self._lingers_to = self.server.node.clock.uptime + 1
        if sock:
            self.loop.watch(sock, self._drain)

    def _drain(self, events: int = 0) -> None:
        node = self.server.node
        try:
            if node.clock.uptime > self._lingers_to or (
                events and self._lingering and not self._lingering.readinto(node.inbox)
            ):
                self.linger(None)
        except OSError:
            self.linger(None)

    def _accept(self, stream: Any) -> object:
        stream.listener = self
        return self.server.accept(stream, self.settings)

    def _on_ready(self, events: int) -> None:
        node = self.server.node
        extra = len(self.server.clients) - node.limits.clients
        is_crowded = self.guard and extra >= _EXTRA_CONNECTIONS
        if is_crowded and 0 <= ticks_diff(node.clock.now, self._accepted_at) < _TURN_TO_SPEAK_MS:
            return  # When all devices restart, the rest wait in the backlog, which takes no heap.
        sock, self._accepted_at = None, node.clock.now
        try:
            sock = self._socket.accept()[0]
            TcpStream(self.loop, sock, prepare(sock, self.guard), node.inbox, self._accept)
        except (OSError, MemoryError) as error:
            self.server.node.monitor.count("refused/accept_failed")
            if getattr(error, "errno", 0) not in (errno.EAGAIN, errno.ECONNABORTED):
                self.server.make_room()  # The stack is out of sockets, or the heap is full.
            if sock:
                self.loop.forget(sock)
                sock.close()
