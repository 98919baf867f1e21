"""The only wiring: makes a node from its settings, and attaches the parts that they ask for."""

import time

from midge.clock import Clock
from midge.compat import ON_MICROPYTHON, TYPE_CHECKING, Any, Callable, const
from midge.core.node import Node
from midge.core.unclaimed import adopt, find_unclaimed, forget
from midge.errors import MidgeError
from midge.io.loop import Loop
from midge.limits import Limits
from midge.mqtt.server import Server
from midge.settings import normalise
from midge.store.mount import open_medium

if TYPE_CHECKING:
    from midge.board.watchdog import Watchdog
    from midge.features.health.reporter import Reporter
    from midge.features.messaging.messaging import Messaging
    from midge.io.tcp import Listener
    from midge.io.tls import Tls
    from midge.link.link import Link
    from midge.settings import Settings, Table
    from midge.store.medium import Medium
    from midge.upstream.upstream import Upstream

if TYPE_CHECKING or ON_MICROPYTHON:
    from midge import sizing
    from midge.board import heap

# The features, in the order of their installation. Each line names a module that has
# install(node, server, settings), the settings that ask for it (none: it is always on), and the
# $ prefixes that are refused while it is off.
FEATURES = (
    ("midge.features.admin", "", b""),
    ("midge.features.snapshot", "", b""),
    ("midge.features.access", "users vpns", b""),
    (
        "midge.features.messaging.messaging",
        "messaging queues replay",
        b"$queue $endpoint $new $latest $replay",
    ),
    ("midge.features.health.reporter", "health", b""),
)

# The carriers of links, by their type in the settings. Each module has
# open_links(node, loop, settings, attach).
CARRIERS = {
    "console": "midge.io.serial",
    "uart": "midge.io.serial",
    "serial": "midge.io.terminal",
    "udp": "midge.io.udp",
}

_LEAST_PACKET_BYTES = const(66 << 10)


def _load(name: str) -> Any:
    """A board has heap only for the modules that its settings ask for."""
    return __import__(name, None, None, ["*"])


class Assembly:
    """A node with everything that is attached to it."""

    node: Node
    server: Server
    loop: Loop
    listeners: "list[Listener]"
    upstreams: "list[Upstream]"  # on a board whose settings have any
    messaging: "Messaging"  # if the settings ask for it
    reporter: "Reporter"  # unless health is off
    watchdog: "Watchdog | None" = None

    def __init__(self, given: dict[str, Any], medium: "Medium | None", clock: Clock | None) -> None:
        settings = normalise(given)
        if settings.get("wifi"):  # An ESP32's radio must take its memory before the heap does.
            _load("midge.board.wifi").switch_on(settings)
        upstreams = settings.get("upstreams", ()) if settings["role"] == "board" else ()
        limits = _read_limits(settings["limits"], sum(["ca_file" in each for each in upstreams]))
        # TLS takes its memory before the store's tables can cut up the heap.
        secure = [_open_tls(each) if "ca_file" in each else None for each in upstreams]
        if settings.get("watchdog"):
            self.watchdog = watchdog = _load("midge.board.watchdog").Watchdog(settings["watchdog"])
            watchdog.arm()
        progress = self.watchdog.feed if self.watchdog else int
        clock = clock or _system_clock()

        def build(room: tuple[int, int, int] | None) -> int:
            """Make the node, and return the bytes of heap that the store's tables take."""
            assert medium and clock
            node = self.node = Node(settings["name"], medium, clock, limits)
            if self.watchdog:
                node.hooks.services.append(self.watchdog)
            node.store.progress = progress
            free = sizing.free_bytes() if ON_MICROPYTHON else 0
            _reading_the_store(node.recover, room)
            # This waits for a bridge to claim its spools, but comes before the stored wills.
            node.agenda.later(self._adopt_unclaimed)
            self.server = Server(node)
            table_bytes = free - sizing.free_bytes() if ON_MICROPYTHON else 0
            self._attach(settings, secure)
            return table_bytes

        try:
            medium = medium or _open_store(settings["store"], progress)
            if "packet_bytes" not in settings["limits"]:  # One backlog must hold a packet.
                quota = (medium.count * limits.backlog_percent // 100 - 1) * medium.segment_bytes
                limits.packet_bytes = max(_LEAST_PACKET_BYTES, min(limits.packet_bytes, quota))
            if ON_MICROPYTHON:
                table_bytes = sizing.build_to_fit(limits, build, self._dismantle)
                sizing.fit_tables(self.server, self._count_sockets(len(upstreams)), table_bytes)
            else:
                build(None)
            self.node.hooks.on_close.insert(0, medium.close)
        except BaseException:
            self._dismantle()
            if medium:
                medium.close()
            raise
        finally:
            if self.watchdog:
                self.watchdog.release()

    def _attach(self, settings: "Settings", secure: "list[Tls | None]") -> None:
        node, server = self.node, self.server
        self.loop = Loop(node.clock)
        if node.limits.burst_bytes:
            server.fast_path = _load("midge.mqtt.fast_path").FastPath(node)
        self.listeners = []
        node.hooks.on_close.append(server.drop_connections)
        if secure:
            self.upstreams = _load("midge.io.dialer").install(node, self.loop, settings, secure)
        self._join_mesh(settings)
        for name, keys, levels in FEATURES:
            if keys and all(settings.get(key) in (None, False, []) for key in keys.split()):
                node.hooks.prefixes.reserve(keys.split()[0], *levels.split())
            elif installed := _load(name).install(node, server, settings):
                setattr(self, name.split(".")[-1], installed)
        for listener in settings["listeners"]:
            self._listen(listener)
        if settings.get("wifi"):
            _load("midge.board.wifi").install(node, self.listeners, settings)
        if settings.get("ntp"):
            _load("midge.board.ntp").install(node, self.loop, settings)

    def _join_mesh(self, settings: "Settings") -> None:
        uplink = None
        if settings.get("uplink") is not None:
            if settings.get("upstreams"):
                uplink = _load("midge.mesh.cable").Cable(self.server)
            else:
                uplink = _load("midge.mesh.uplink").Uplink(self.node, self.server, settings)
            self.open_carriers(settings["uplink"].get("via", ()), uplink.attach)
        if settings.get("downlinks"):
            downlinks = _load("midge.mesh.downlinks").Downlinks(self.node)
            self.open_carriers(settings["downlinks"], downlinks.attach)
            if uplink:
                uplink.downlinks = downlinks

    def open_carriers(self, carriers: list[Any], attach: "Callable[[Link], None]") -> None:
        for carrier in carriers:
            kind = carrier["type"]
            try:
                if kind == "link":  # A simulation or an application has made the link itself.
                    attach(carrier["link"])
                else:
                    _load(CARRIERS[kind]).open_links(self.node, self.loop, carrier, attach)
            except (OSError, ValueError) as error:
                where = carrier.get("device", carrier.get("port", carrier.get("id", "")))
                raise MidgeError("cannot open the %s link %s: %s" % (kind, where, error)) from None

    def _listen(self, settings: "Table") -> None:
        listener = _load("midge.io.tcp").Listener(self.loop, self.server, settings)
        self.listeners.append(listener)
        self.node.hooks.on_close.append(listener.close)
        listener.open()

    def _count_sockets(self, upstreams: int) -> int:
        """Return for how many clients the network stack has room; 0 if there is no listener."""
        if not self.listeners:
            return 0
        most = self.node.limits.clients
        try:  # Enlarged pools have a spare socket for every client, as all may restart at once.
            most = min(most, _load("midge_image").CLIENTS)
        except (ImportError, AttributeError):
            pass
        free: int = _load("midge.io.tcp").free_sockets(most + 1 + upstreams) - upstreams
        return max(1, free - 1)  # One is kept for a client that takes over from itself.

    def _adopt_unclaimed(self) -> None:
        router, backlogs = self.node.router, find_unclaimed(self.node.router)
        for backlog in backlogs:
            adopt(router, backlog)
        commands = self.node.hooks.commands
        if backlogs and "node/forget" not in commands:  # A bridge's also forgets boards.
            commands["node/forget"] = lambda request: forget(router, request.get("name", str))

    def _dismantle(self) -> None:
        """Give up a node that has served nobody. To the store, that is a power cut."""
        if hasattr(self, "node"):
            self.node.hooks.close()
            self.node.empty_tables()
        for name in ("node", "server", "loop", "listeners", "upstreams", "messaging", "reporter"):
            if hasattr(self, name):
                delattr(self, name)


def _read_limits(values: dict[str, int], tls_connections: int) -> Limits:
    limits = Limits()
    if ON_MICROPYTHON:
        heap.claim(tls_connections * sizing.TLS_BYTES)
        sizing.fit_buffers(limits)
    for name, value in values.items():
        setattr(limits, name, value)
    return limits


def _open_tls(upstream: "Table") -> "Tls":
    if not ON_MICROPYTHON:
        raise MidgeError("upstreams: on CPython, only `midge bridge` has TLS")
    tls: Tls = _load("midge.io.tls").Tls(upstream, sizing.TLS_BYTES)
    return tls


def _system_clock() -> Clock:
    clock = Clock()
    if not ON_MICROPYTHON:  # A board's own clock is wrong after every power cut.
        clock.set_time(int(time.time()))
    return clock


def _open_store(settings: "Table", progress: Callable[[], object]) -> "Medium":
    path, heap_bytes = settings.get("path", "midge-store"), heap.size() if ON_MICROPYTHON else 0
    medium: Medium = _reading_the_store(
        open_medium, path, settings.get("size"), progress, heap_bytes
    )
    return medium


def _reading_the_store(step: Callable[..., Any], *arguments: object) -> Any:
    return sizing.collecting_seldom(step, arguments) if ON_MICROPYTHON else step(*arguments)
