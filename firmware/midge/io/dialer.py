"""Makes a board's connections to an upstream broker, a small step in each turn.

Nothing here waits. Only the arithmetic of a TLS handshake holds up the loop, so handshakes that
lead nowhere are kept to a small part of the time.
"""

import errno
import socket

from midge.board.lookup import Lookup
from midge.compat import TYPE_CHECKING, Any, Callable, Iterator, const, ticks_diff, ticks_ms
from midge.core.node import Node
from midge.forward import forwarder  # noqa: F401 - From within the client it would nest too deep.
from midge.io.loop import READ, WRITE, Loop
from midge.io.tcp import Socket, TcpStream, find_guard, prepare
from midge.upstream.upstream import Upstream

if TYPE_CHECKING:
    from midge.io.tls import Tls, TlsStream
    from midge.settings import Address, Settings

_FAILURES = OSError, ValueError, MemoryError, RuntimeError  # The last is for a full stack.
_IDLE_MS = const(500)
_LOOKUP_MS = const(20)
_LONGEST_PAUSE_MS = const(5000)
_STAGE_SECONDS = const(10)
_HANDSHAKE_SECONDS = const(45)
_ADDRESS_SECONDS = const(60)  # A name is looked up no more often than this.
_STEADY_SECONDS = const(60)
# After a handshake the next one waits for so many times what it cost, at most.
_REST_IF_ACCEPTED = const(8)
_REST_IF_REFUSED = const(100)


def install(
    node: Node, loop: Loop, settings: "Settings", secure: "list[Tls | None]"
) -> list[Upstream]:
    """secure has the TLS of each upstream in turn, or None for one without."""
    upstreams = [Upstream(node, table) for table in settings["upstreams"]]
    for number, upstream in enumerate(upstreams):
        Dialer(node, loop, settings, upstream, secure[number])
    return upstreams


class Dialer:
    def __init__(
        self, node: Node, loop: Loop, settings: "Settings", upstream: Upstream, tls: "Tls | None"
    ) -> None:
        self._node, self._loop, self._upstream, self._tls = node, loop, upstream, tls
        self._has_wifi = "ssid" in settings.get("wifi", ())
        self._time_server = settings.get("ntp", "an NTP server")
        self._guard = find_guard(node)
        self._found: dict[str, tuple[Any, int]] = {}  # by URL: the address, and the uptime then
        self._attempt: Iterator[int] | None = None  # It yields the milliseconds that it can wait.
        self._failure = ""  # This is what to report if the present stage does not end in time.
        self._deadline = 0  # an uptime
        self._events = 0  # The handshake's next step waits for these.
        self._opened: Any = None  # The attempt's look-up or socket.
        self._stream: TlsStream | None = None
        self._rest = 1
        self._cost_ms = self._shaken_at = 0  # of the last handshake; the second is an uptime
        upstream.dial, upstream.longest_pause_ms = self._dial, _LONGEST_PAUSE_MS
        node.hooks.services.append(self)
        node.hooks.on_close.insert(0, self._close)  # after the client's goodbye

    def tick(self, now: int) -> int:
        if self._stream:
            self._tend(self._stream)
        return self._advance(self._attempt) if self._attempt else _IDLE_MS

    def _dial(self, address: "Address") -> None:
        self._attempt = self._connect(address)
        self._allow(_STAGE_SECONDS + self._rest_seconds(), "no answer")

    def _tend(self, stream: "TlsStream") -> None:
        if self._upstream.connected:
            is_steady = self._node.clock.uptime - self._shaken_at >= _STEADY_SECONDS
            self._rest = 1 if is_steady else min(self._rest, _REST_IF_ACCEPTED)
        if not stream.tend():
            self._stream = None

    def _advance(self, attempt: Iterator[int]) -> int:
        """Once the deadline has passed, every turn tries to end the attempt, until one has heap."""
        try:
            if self._node.clock.uptime < self._deadline:
                wait_ms = next(attempt, -1)
                if wait_ms < 0:
                    self._attempt = None
                return max(0, wait_ms)
        except _FAILURES as error:
            self._give_up(error)
        self._release()
        self._upstream.on_failed(self._failure)
        self._attempt = None
        return 0

    def _allow(self, seconds: int, failure: str) -> None:
        """Begin a stage that may take so long."""
        self._deadline, self._failure = self._node.clock.uptime + seconds, failure

    def _give_up(self, error: Exception) -> None:
        self._deadline, self._failure = 0, "the heap is full"
        if isinstance(error, MemoryError):
            self._node.monitor.is_heap_short = True
        else:
            self._failure = _in_words(error)

    def _connect(self, address: "Address") -> Iterator[int]:
        node, tls = self._node, self._tls
        while self._stream or node.clock.uptime < self._shaken_at + self._rest_seconds():
            yield _IDLE_MS
        counters = node.monitor.counters
        self._allow(_STAGE_SECONDS, "the board is not on its Wi-Fi network")
        while self._has_wifi and counters.get("wifi/up", 0) == counters.get("wifi/down", 0):
            yield _IDLE_MS
        self._allow(_STAGE_SECONDS, "TLS needs the time, from %s" % self._time_server)
        while tls and not tls.learn_date(node.clock):
            yield _IDLE_MS
        yield from self._look_up(address)
        yield from self._open_socket(self._found[str(address)][0])

        sock = self._opened
        output = prepare(sock, self._guard)
        accept = self._upstream.on_connected
        if tls:
            yield from self._shake_hands(tls, address.host, output)
            self._stream = tls.open_stream(self._loop, node.inbox, accept)
        else:
            TcpStream(self._loop, sock, output, node.inbox, accept)
        self._opened = None

    def _rest_seconds(self) -> int:
        return self._rest * self._cost_ms // 1000

    def _look_up(self, address: "Address") -> Iterator[int]:
        clock, known = self._node.clock, self._found.get(str(address))
        if known and clock.uptime - known[1] < _ADDRESS_SECONDS:
            return
        self._allow(_STAGE_SECONDS, "no answer from DNS")
        self._opened = lookup = Lookup(address.host, address.port)
        try:
            while not (found := lookup.poll(clock.now, self._node.inbox)):
                yield _LOOKUP_MS
        except OSError:
            if not known:
                raise
            found = known[0]  # A broker seldom moves, and DNS may be all that is down.
        self._release()
        self._found[str(address)] = found, clock.uptime

    def _open_socket(self, address: Any) -> Iterator[int]:
        self._allow(_STAGE_SECONDS, "no answer")
        self._opened = sock = Socket(socket.AF_INET, socket.SOCK_STREAM)
        sock.setblocking(False)
        try:
            sock.connect(address)
        except OSError as error:
            if error.errno != errno.EINPROGRESS:
                raise
        yield from self._wait_for(READ | WRITE, self._stop_waiting)
        if sock.readinto(self._node.inbox) is not None:  # This raises if the connection failed.
            raise OSError(errno.ECONNRESET)

    def _shake_hands(self, tls: "Tls", host: str, output: Any) -> Iterator[int]:
        self._allow(_HANDSHAKE_SECONDS, "no answer in the TLS handshake")
        self._rest, self._cost_ms = min(2 * self._rest, _REST_IF_REFUSED), 0
        tls.begin(host, self._opened, output)
        self._events = WRITE
        while self._events:
            yield 0  # What came during the last step is served before the next begins.
            yield from self._wait_for(self._events, self._take_step)

    def _take_step(self, events: int) -> None:
        """The loop calls this directly, as only there has a Pico enough stack left for it."""
        assert self._tls
        self._stop_waiting(events)
        self._node.store.progress()  # This feeds the watchdog, which a step can nearly outlast.
        began = ticks_ms()
        try:
            self._events = self._tls.shake_hands()
        except _FAILURES as error:
            self._give_up(error)
        self._cost_ms += ticks_diff(ticks_ms(), began)
        self._shaken_at = self._node.clock.uptime

    def _wait_for(self, events: int, on_ready: Callable[[int], None]) -> Iterator[int]:
        self._loop.watch(self._opened, on_ready, events)
        while self._opened in self._loop.watched:
            yield _IDLE_MS

    def _stop_waiting(self, events: int) -> None:
        self._loop.forget(self._opened)

    def _release(self) -> None:
        if self._opened:
            self._loop.forget(self._opened)
            self._opened.close()
            self._opened = None

    def _close(self) -> None:
        self._release()
        if self._stream:
            self._stream.close()
            self._stream.tend()


def _in_words(error: Exception) -> str:
    cause = error.args[-1] if error.args else ""
    if isinstance(error, ValueError):  # mbedTLS gives a line for each fault of a certificate.
        return "TLS: " + "; ".join(str(cause).strip().split("\n"))
    number = error.args[0] if error.args else 0
    if number in (errno.ECONNREFUSED, errno.ECONNRESET, errno.ECONNABORTED):
        return "the connection was refused or cut"
    return "TLS: %s" % cause if isinstance(number, int) and number < -255 else str(error)
