"""Builds a broker from its settings. Needed only at start-up, and released afterwards."""

import gc
import struct
import sys
import time

from midge.clock import Clock
from midge.compat import ON_MICROPYTHON, TYPE_CHECKING, const
from midge.core import losses
from midge.core.node import Node
from midge.errors import MidgeError, StoreError, mend_imports
from midge.limits import Limits
from midge.mqtt.server import Server

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    from midge.broker import Broker
    from midge.store.medium import Medium

    _T = TypeVar("_T")

if TYPE_CHECKING or ON_MICROPYTHON:
    from midge import sizing
    from midge.board import heap
    from midge.io.loop import Loop
else:
    from midge.io.hostloop import Loop

# Optional parts in the order of their installation: a module with install(broker, settings),
# then the keys of the settings that ask for it. Modules named install are released.
_FEATURES = (
    ("midge.features.access.install", "users", "vpns"),
    ("midge.features.messaging.install", "messaging", "queues", "replay"),
    ("midge.mesh.install", "uplink", "downlinks"),
    ("midge.board.ntp", "ntp"),
    ("midge.features.health.install", "health"),
)
# The tenths of the free heap that recovery may fill, in each further try at a store that is too
# much for it.
_RETRIES = (4, 2, 0)
_LEAST_PACKET_BYTES = const(66 << 10)
_FOR_THE_ADMINISTRATOR = (
    "midge.features.admin",
    "midge.features.snapshot",
    "midge.features.health.report",
)
_STORE_START_UP = ("blockmap", "moving", "recovery", "segments")


def start(
    broker: "Broker", settings: "dict[str, Any]", medium: "Medium | None", clock: "Clock | None"
) -> None:
    settings = dict(settings)
    settings.setdefault("health", True)
    services: list[Any] = []
    if settings.get("wifi"):  # first, as an ESP32's radio takes its memory from the same pool
        from midge.board.wifi import Wifi

        services.append(Wifi(broker, settings))
    limits = _read_limits(settings.get("limits", {}))
    progress: Callable[[], object] = int
    if settings.get("watchdog"):
        from midge.board.watchdog import Watchdog

        broker.watchdog = watchdog = Watchdog(settings["watchdog"])
        services.append(watchdog)
        progress = watchdog.feed
        watchdog.arm()
    clock = clock or _system_clock()

    def build(room: "tuple[int, int, int] | None") -> int:
        """Return the bytes of heap that the tables take."""
        assert medium and clock
        node = broker.node = Node(settings.get("name", "midge"), medium, clock, limits)
        node.hooks.services += services
        node.store.progress = progress
        free = sizing.free_bytes() if ON_MICROPYTHON else 0
        _scan(recover, node, room)
        release(["midge.store." + name for name in _STORE_START_UP + ("folder",) * medium.wears])
        # Later, as a bridge claims its spools after the start; but ahead of the stored wills.
        node.agenda.later(_adopt_unclaimed, broker)
        broker.server = Server(node)
        held = free - sizing.free_bytes() if ON_MICROPYTHON else 0
        _assemble(broker, node, settings)
        if ON_MICROPYTHON and settings["health"]:
            _rehearse_imports()
        release([name for name in sys.modules if name[:6] == "midge." and name[-8:] == ".install"])
        return held

    try:
        medium = medium or _scan(_open_medium, settings.get("store", {}), progress)
        release(["midge.store.mount"])  # so that recovery's code can have its room
        if "packet_bytes" not in settings.get("limits", {}):  # what one backlog can hold
            quota = (medium.count * limits.backlog_percent // 100 - 1) * medium.segment_bytes
            limits.packet_bytes = max(_LEAST_PACKET_BYTES, min(limits.packet_bytes, quota))
        if ON_MICROPYTHON:
            _build_to_fit(broker, build)
        else:
            build(None)
        broker.node.hooks.on_close.insert(0, medium.close)
    except BaseException:
        if hasattr(broker, "node"):
            broker.node.hooks.close()
        if medium:
            medium.close()
        raise
    finally:
        if broker.watchdog:
            broker.watchdog.release()
    release(["midge.sizing", "midge.assemble"])


def _build_to_fit(broker: "Broker", build: "Callable[[Any], int]") -> None:
    """Load all that the store holds, or else as much as leaves room to run."""
    room = None
    for tenths in _RETRIES:
        try:
            held = build(room)
            if not sizing.is_cramped(broker.node.limits, held):
                break
        except MemoryError:
            pass
        _dismantle(broker)
        room = sizing.shares(sizing.free_bytes() * tenths // 10)
    else:
        held = build(room)
    sockets = _count_sockets(broker.node.limits.clients) if broker.listeners else 0
    sizing.fit_tables(broker.server, sockets, sizing.room_for_tables(broker.node.limits, held))


def _count_sockets(most: int) -> int:
    """Return for how many clients the network stack has room, with one spare for takeovers."""
    from midge.io.tcp import free_sockets

    try:  # Enlarged pools have a spare for every client, as all may restart at once.
        most = min(most, __import__("midge_image").CLIENTS)
    except (ImportError, AttributeError):
        pass
    return max(1, free_sockets(most + 1) - 1)


def _dismantle(broker: "Broker") -> None:
    """Give up a node that has served nobody. To the store, that is a power cut."""
    if hasattr(broker, "node"):
        # Emptied, as a stale pointer on the C stack can keep any one object alive.
        store, trie = broker.node.store, broker.node.router.trie
        tables: Any = store.catalog.backlogs, store.catalog.single, broker.node.router.destinations
        for table in tables:
            table.clear()
        trie.__init__()  # type: ignore[misc]
        broker.node.hooks.close()
    for name in ("node", "server", "loop", "listeners", "messaging"):
        if hasattr(broker, name):
            delattr(broker, name)


def release(names: "list[str]") -> None:
    """Let the heap have back the code of modules that have done their job."""
    if ON_MICROPYTHON:
        for name in names:
            if name in sys.modules:
                del sys.modules[name]
                package, module = name.rsplit(".", 1)
                delattr(sys.modules[package], module)
        gc.collect()


def _rehearse_imports() -> None:
    """A first import grows the interpreter's table of names, for which a full heap has no gap."""
    for name in _FOR_THE_ADMINISTRATOR:
        if name not in sys.modules:
            try:
                __import__(name)
            except MemoryError:  # Serving clients comes first.
                mend_imports()
            release([name])


def _read_limits(values: "dict[str, int]") -> Limits:
    limits = Limits()
    if ON_MICROPYTHON:
        heap.claim()
        sizing.fit_buffers(limits)
    for name, value in values.items():
        if name.startswith("_") or not hasattr(limits, name):
            raise MidgeError("there is no limit called %r" % name)
        if not isinstance(value, int) or value < 0:
            raise MidgeError("limits.%s is %r, but must be a whole number" % (name, value))
        setattr(limits, name, value)
    return limits


def _system_clock() -> Clock:
    clock = Clock()
    if not ON_MICROPYTHON:  # a board's own clock is wrong after every power cut
        clock.set_time(int(time.time()))
    return clock


def _scan(step: "Callable[..., _T]", *arguments: object) -> "_T":
    """Run a step that reads the whole store. Collecting often would double its time."""
    if ON_MICROPYTHON:
        collector: Any = gc  # CPython's has no threshold()
        threshold = collector.threshold()
        # Not never: what the step keeps would be strewn over the whole heap, leaving no large gap.
        collector.threshold(heap.free() // 2)
        try:
            return step(*arguments)
        finally:
            gc.collect()
            collector.threshold(threshold)
    else:
        return step(*arguments)


def _open_medium(settings: "dict[str, Any]", progress: "Callable[[], Any]") -> "Medium":
    from midge.store.mount import open_medium

    path, heap_bytes = settings.get("path", "midge-store"), heap.size() if ON_MICROPYTHON else 0
    return open_medium(path, settings.get("size"), progress, heap_bytes)


def recover(node: Node, room: "tuple[int, int, int] | None" = None) -> None:
    from midge.store.recovery import Recovery

    recovery = Recovery(node.store, node.monitor, room)
    try:
        recovery.read()
        node.router.losses.recover(node.backlogs(losses.KIND))
        recovery.repair()
    except OSError as error:
        raise StoreError("cannot open the store: %s" % error) from None
    except (LookupError, ValueError, getattr(struct, "error", ValueError)) as error:
        text = "cannot open the store: a record has a right checksum but makes no sense (%r)"
        raise StoreError(text % error) from None


def _assemble(broker: "Broker", node: Node, settings: "dict[str, Any]") -> None:
    broker.loop = Loop(node.clock)
    if node.limits.burst_bytes:
        from midge.mqtt.burst import Burst

        broker.server.burst = Burst(node)
    broker.listeners = []
    broker.node.hooks.on_close.append(broker.server.drop_connections)
    for feature in _FEATURES:
        if any(settings.get(key) not in (None, False, []) for key in feature[1:]):
            __import__(feature[0], None, None, ["install"]).install(broker, settings)
    for listener in settings.get("listeners", ()):
        _listen(broker, dict(listener), bool(settings.get("users")))


def _adopt_unclaimed(broker: "Broker") -> None:
    router, backlogs = broker.node.router, broker.node.unclaimed()
    if backlogs:
        from midge.core.unclaimed import adopt, forget

        for backlog in backlogs:
            adopt(router, backlog)
        commands = broker.server.commands
        if "node/forget" not in commands:  # A bridge's also forgets boards.
            commands["node/forget"] = lambda request: forget(router, request.get("name", str))


def _listen(broker: "Broker", settings: "dict[str, Any]", has_users: bool) -> None:
    from midge.io.tcp import Listener

    if settings.get("tls") or settings.get("websocket"):
        raise MidgeError("only a bridge serves TLS and WebSocket")
    host = settings.setdefault("host", "127.0.0.1")
    settings.setdefault("port", 1883)
    is_numeric = host.replace(".", "").isdigit()
    is_loopback = host in ("localhost", "::1") or (is_numeric and host.startswith("127."))
    if not (is_loopback or has_users or settings.get("anonymous")):
        raise MidgeError(
            "the listener on %s is open to the network; add users, or set anonymous = true" % host
        )
    listener = Listener(broker.loop, broker.server, settings)
    broker.listeners.append(listener)
    broker.node.hooks.on_close.append(listener.close)
    listener.open()
