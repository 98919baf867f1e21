"""Describes the node in CBOR, in pages that can each cross a link in a 1 KiB buffer.

The first page has the node's figures and as many rows as fit, losses first. It goes to
$SYS/node/NAME, which travels up the mesh, and in a list to $SYS/status, which does not. Further
pages go to the level "more" below each. So the heap holds one page, however much there is to say.
"""

import sys

from midge.cbor import dumps
from midge.compat import (
    TYPE_CHECKING,
    VERSION,
    Any,
    Callable,
    Iterator,
    Sequence,
    const,
    ticks_diff,
)
from midge.core.destination import Destination
from midge.core.kinds import DOWNLINK, SESSION, UPLINK, UPSTREAM
from midge.core.node import Node
from midge.core.router import Router
from midge.core.subscriber import Subscriber
from midge.features.health.forecast import flash_years, outage_hours
from midge.message import Message
from midge.mqtt.server import Server
from midge.store.backlog import DROP_OLDEST, REFUSE, Backlog
from midge.store.records import read_message
from midge.topics.filters import is_exception

if TYPE_CHECKING:
    from typing import TypeAlias

    from midge.core.commands import Request
    from midge.features.health.figures import Figures
    from midge.forward.forwarder import Forwarder

    Page: TypeAlias = dict[str, Any]  # midge_host.health.report declares and checks the keys.
    # A bridge completes its own report with this, and gets the reports of the whole mesh.
    Survey: TypeAlias = Callable[[Page], Sequence[object]]

_SPOOLS = (UPLINK, UPSTREAM)  # An outage fills these, so they are listed first.
_LIMITS = ("clients", "sessions", "subscriptions", "retained", "packet_bytes")
_RESET_CAUSES = ("PWRON_RESET", "HARD_RESET", "WDT_RESET", "DEEPSLEEP_RESET", "SOFT_RESET")
_PAGE_BYTES = const(880)  # This leaves room for the topic and a stamp.
_SMALL_PAGE_BYTES = const(560)  # A tight heap has few long gaps.
_TIGHT_HEAP_BYTES = const(24 << 10)
_AGE_RECORDS = const(32)  # The search for a backlog's oldest message reads no more than these.
_NAME_CHARACTERS = const(64)
_PATIENCE_MS = const(3000)  # One round waits no longer than this for slow subscribers.
_PAUSE_MS = const(10)
_PAGE_MS = const(120)  # A link at 115200 baud carries a page in this time.


def publish(
    node: Node, report: "Iterator[Page | None]", survey: "Survey | None", figures: "Figures | None"
) -> Iterator[int]:
    """Publish one round at its subscribers' pace, yielding the milliseconds to pause.

    A round is several times a board's send buffer, and QoS 0 drops what finds that buffer full.
    """
    router, clock = node.router, node.clock
    started, has_sent, level = clock.now, False, b""
    for page in report:
        if page is None:
            yield 0
            continue
        for topic, value, encode in _contents(node.name.encode(), level, page, survey, figures):
            if router.match(topic) > 0:
                if has_sent:  # A pause after the last message would keep the report in the heap.
                    yield _PAGE_MS if topic.startswith(b"$SYS/node/") else 0
                while _is_any_busy(router, topic) and ticks_diff(clock.now, started) < _PATIENCE_MS:
                    yield _PAUSE_MS
                router.route(Message(topic, encode(value)))
                has_sent = True
        level = b"/more"


def _contents(
    name: bytes, level: bytes, page: "Page", survey: "Survey | None", figures: "Figures | None"
) -> Iterator[tuple[bytes, object, Callable[[Any], bytes]]]:
    """Yield each topic, its value, and the function that makes a payload of that value."""
    reports = survey(page) if survey else None
    data = dumps(page)
    if not (reports or figures):
        page.clear()  # Sending copies the data, and needs the heap that this frees.
    yield b"$SYS/node/" + name + level, data, bytes
    if reports:
        yield b"$SYS/status", reports, dumps
    else:
        yield b"$SYS/status" + level, data, bytes if level else _in_list
    for path, value in figures.flatten(page) if figures else ():
        if value is not None:
            yield b"$SYS/" + path.encode(), value, _as_text


def _in_list(item: bytes) -> bytes:
    return b"\x81" + item  # This is CBOR for a list of one item.


def _as_text(value: object) -> bytes:
    value = int(value) if isinstance(value, bool) else value
    return ("%.2f" % value if isinstance(value, float) else str(value)).encode()


def _is_any_busy(router: Router, topic: bytes) -> bool:
    """Neighbours are never too busy, since a report goes ahead of their spools."""
    for index in range(router.match(topic)):
        one = router.destinations.get(router.trie.hits[index] >> 8)
        is_local = one not in router.neighbours
        if is_local and isinstance(one, Subscriber) and one.online and not one.takes_now(0):
            return True
    return False


def pages(
    server: Server, heap: dict[str, int] | None, delay_ms: int, is_paged: bool
) -> "Iterator[Page | None]":
    """Yield the report. Each page has its uptime, and each but the last has "more".

    A paged report takes a Pico W over 0.1 s, so now and then it yields None, to end the turn.
    """
    node, step = server.node, 0
    if is_paged:
        yield None  # The heap has just been measured.
    losses = node.router.losses.unseen()
    page = _describe_node(server, heap, delay_ms, sum(loss["count"] for loss in losses))
    if is_paged:
        yield None
    size, uptime = len(dumps(page)), page["uptime"]
    most = _SMALL_PAGE_BYTES if heap and heap["free"] < _TIGHT_HEAP_BYTES else _PAGE_BYTES
    for table, key, row in _rows(node, losses):
        if is_paged:
            step = 0 if node.clock.is_late(step) else step + 1
            if not step:
                yield None
            growth = len(dumps((key, row)))
            if size + growth + len(table) > most:
                page["more"] = True
                yield page
                page, size = {"uptime": uptime}, 0
            size += growth + (0 if table in page else len(table) + 2)
        if key:
            page.setdefault(table, {})[key] = row
        else:
            page.setdefault(table, []).append(row)
    if is_paged:
        yield None
    yield page


def mark_seen(node: Node, request: "Request") -> None:
    """Forget the losses in one row of a report. Losses since that report stay on record."""
    kind, name = request.get("kind", str), request.get("name", str)
    count = request.get("count", int)
    for loss in node.router.losses.unseen():
        if count > 0 and loss["kind"] == kind and _shorten(loss["name"]) == name:
            return node.router.losses.mark_seen(kind.encode(), loss["name"].encode(), count)


def _describe_node(server: Server, heap: object, delay_ms: int, lost: int) -> "Page":
    node = server.node
    store, monitor = node.store, node.monitor
    spools = [neighbour for neighbour in _neighbours(node) if neighbour.export]
    return {
        "name": node.name,
        "version": VERSION,
        "platform": sys.platform,
        "reset": _reset_cause(),
        "boot": node.clock.boot,
        "uptime": node.clock.uptime,
        "heap": heap,
        "delay_ms": delay_ms,
        "clients": server.online,
        "sessions": len(server.sessions),
        "persistent": len(node.backlogs(SESSION)),
        "subscriptions": node.router.trie.count,
        "retained": store.retained.count,
        "limits": {name: getattr(node.limits, name) for name in _LIMITS},
        "received": monitor.received,
        "received_bytes": monitor.received_bytes,
        "sent": monitor.sent,
        "store": _describe_store(node),
        "outage_hours": outage_hours(node, spools),
        "queued": sum(one.backlog.count for one in node.router.destinations.values()),
        "lost": lost,  # With the total here, a missing page cannot hide a loss.
        "backlogs": [],
        "links": [],
        "counters": {},
        "events": [],
    }


def _rows(node: Node, losses: list[dict[str, Any]]) -> Iterator[tuple[str, str, object]]:
    """Yield a table's name, a key if the table is a map, and a row. Turns pass between rows."""
    router, monitor = node.router, node.monitor
    while losses:
        loss = losses.pop(0)
        loss["name"] = _shorten(loss["name"])
        yield "losses", "", loss
    for neighbour in _neighbours(node):
        if _is_link(neighbour):
            yield "links", "", _describe_link(neighbour)
    for name in list(monitor.counters):
        yield "counters", name, monitor.counters[name]
    destinations = [
        one for one in router.destinations.values() if one.backlog.kind or one.backlog.count
    ]
    destinations.sort(key=lambda one: (one.backlog.kind not in _SPOOLS, -one.backlog.size))
    for destination in destinations:
        yield "backlogs", "", _describe_backlog(node, destination)
    for name in list(monitor.blamed):
        uptime, who, what = monitor.blamed[name]
        yield "blamed", name, (uptime, _text(who), _text(what))
    for event in monitor.recent:
        yield "events", "", event


def _text(name: bytes) -> str:
    try:
        return _shorten(name.decode())
    except ValueError:  # A refused packet may contain any bytes.
        return _shorten(repr(name))


def _shorten(name: str) -> str:
    """Cut the middle out, since long names often differ only at their end."""
    return name if len(name) <= _NAME_CHARACTERS else name[:40] + "..." + name[-21:]


def _reset_cause() -> str | None:
    try:
        import machine

        cause = machine.reset_cause()
    except (ImportError, AttributeError):
        return None
    for name in _RESET_CAUSES:
        if getattr(machine, name, None) == cause:
            return name
    return None


def _describe_store(node: Node) -> dict[str, object]:
    store = node.store
    usable = store.usable_bytes()
    described: dict[str, object] = {
        "size": usable,
        "used": store.used_bytes(),
        "wear": store.mean_erases(),
        "short": store.is_short,
    }
    if usable < store.size:
        described["allowed"] = store.size
    if described["wear"] is not None:
        described["years"] = flash_years(node)
        described["over_budget"] = node.router.wear.is_over
    return described


def _describe_backlog(node: Node, destination: Destination) -> dict[str, object]:
    backlog = destination.backlog
    described = {
        "name": _text(backlog.name),
        "kind": backlog.kind.decode(),
        "count": backlog.count,
        "size": backlog.size,
        "direct": backlog.direct_size,
        "quota": backlog.quota,
        "drops": backlog.when_full == DROP_OLDEST,
        "refuses": backlog.when_full == REFUSE,
        "age": _age(node, backlog) if backlog.count else None,
    }
    if not destination.is_claimed:
        described["unclaimed"] = True
    return described


def _age(node: Node, backlog: Backlog) -> int | None:
    before = min(backlog.flight) - 1 if backlog.flight else backlog.cursor.seq
    cursor = node.store.cursor(before)
    for _ in range(_AGE_RECORDS):
        record = cursor.read(backlog.newest)
        if record and backlog.options_in(record, cursor.seq) >= 0:
            return read_message(record, node.clock).age
    return None


def _neighbours(node: Node) -> "list[Forwarder]":
    return node.router.neighbours[:]  # type: ignore[return-value]  # Each is a Forwarder.


def _is_link(neighbour: "Forwarder") -> bool:
    """An uplink that exports nothing is only the console, and is not missed while it is down."""
    kind = neighbour.backlog.kind
    return bool(kind == DOWNLINK or (kind == UPLINK and (neighbour.export or neighbour.online)))


def _describe_link(neighbour: "Forwarder") -> dict[str, object]:
    name, kind = neighbour.peer_name or neighbour.backlog.name, neighbour.backlog.kind
    described = {"name": name.decode(), "kind": kind.decode(), "up": neighbour.online}
    if b"\xfd" in neighbour.export:  # This is the filter "#".
        described["exports_all"] = True
    if any(map(is_exception, neighbour.export)):
        described["excepts"] = True
    if neighbour.online and (link := neighbour.link):
        described["round_trip_ms"] = link.round_trip_ms
        described["frames"] = link.frames_sent
        described["resent"] = link.frames_resent
        described["damaged"] = link.frames_damaged
    return described
