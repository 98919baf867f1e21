"""Everything about the node in one CBOR message, small enough to cross a link in RAM.

It goes to $SYS/node/NAME, which travels up the mesh, and in a list to $SYS/status, which does not.
"""

import sys

from midge import __version__
from midge.cbor import dumps
from midge.compat import TYPE_CHECKING, const, ticks_diff
from midge.message import Message
from midge.routing.subscriber import Subscriber
from midge.store.log import Cursor
from midge.store.records import MESSAGE_BYTES, read_message

if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from midge.health.reporter import Reporter
    from midge.node import Node
    from midge.routing.router import Router
    from midge.store.backlog import Backlog
    from midge.store.store import Store

_SPOOLS = (b"U", b"B")  # kinds of backlog that an outage fills
_BACKLOG_BYTES = const(320)  # of limits.buffer_bytes for each backlog that is listed
_AGE_RECORDS = const(32)  # read in search of a backlog's oldest message
_NAME_CHARACTERS = const(40)
_RATE_SECONDS = const(10)  # of uptime before an average means anything
_PATIENCE_MS = const(3000)  # in all, for slow subscribers to take one round
_PAUSE_MS = const(10)


def publish(reporter: "Reporter") -> "Iterator[int]":
    """Publish one round at its subscribers' pace, yielding the milliseconds to pause.

    A round is several times a board's send buffer, and QoS 0 drops what finds that full.
    """
    router, clock = reporter.server.node.router, reporter.server.node.clock
    started, has_sent = clock.now, False
    for topic, value, encode in _contents(reporter):
        if router.match(topic) > 0:
            if has_sent:  # and not after the last, as the report takes kilobytes of heap until then
                yield 0
            while _is_any_busy(router, topic) and ticks_diff(clock.now, started) < _PATIENCE_MS:
                yield _PAUSE_MS
            router.route(Message(topic, encode(value)))
            has_sent = True


def _contents(reporter: "Reporter") -> "Iterator[tuple[bytes, Any, Any]]":
    """Yield each topic, its value, and the function that makes a payload of that."""
    node = reporter.server.node
    reporter.listeners = {one for one in reporter.listeners if node.router.trie.get(one[1], one[0])}
    if not reporter.listeners:
        return
    groups = [compiled.split(b"/")[1] for _, compiled in reporter.listeners]
    report = describe(reporter)
    reports = reporter.survey(report) if reporter.survey else [report]
    yield b"$SYS/node/" + node.name.encode(), report, dumps
    yield b"$SYS/status", reports, dumps
    if any(group not in (b"node", b"status") for group in groups):
        from midge.health.figures import Figures, as_text

        reporter.figures = reporter.figures or Figures()
        for name, value in reporter.figures.flatten(report):
            if value is not None:
                yield b"$SYS/" + name.encode(), value, as_text


def _is_any_busy(router: "Router", topic: bytes) -> bool:
    """Neighbours do not count: a report goes ahead of their spools."""
    for index in range(router.match(topic)):
        one = router.destinations.get(router.trie.hits[index] >> 8)
        is_local = one not in router.neighbours
        if is_local and isinstance(one, Subscriber) and one.online and not one.takes_now(0):
            return True
    return False


def describe(reporter: "Reporter") -> "dict[str, Any]":
    server = reporter.server
    node = server.node
    store, monitor, log = node.store, node.monitor, node.store.log
    used = _bytes_used(store)
    backlogs = [b for b in store.catalog.backlogs.values() if b.kind or b.count]
    backlogs.sort(key=lambda b: (b.kind not in _SPOOLS, -b.size / (b.quota or 1)))
    neighbours: list[Any] = node.router.neighbours
    spools = [neighbour.backlog for neighbour in neighbours if neighbour.export]
    room = min([store.size - used] + [b.quota - b.size + b.direct_size for b in spools])
    return {
        "name": node.name,
        "version": __version__,
        "platform": sys.platform,
        "reset": _reset_cause(),
        "boot": node.clock.boot,
        "uptime": node.clock.uptime,
        "heap": reporter.heap,
        "delay_ms": reporter.delay_ms,
        "clients": server.online,
        "sessions": len(server.sessions),
        "subscriptions": node.router.trie.count,
        "retained": store.retained.count,
        "received": monitor.received,
        "received_bytes": monitor.received_bytes,
        "sent": monitor.sent,
        "store": {
            "size": store.size,
            "used": used,
            "wear": log.erases // log.medium.count if log.medium.wears else None,
        },
        "outage_hours": _hours_to_fill(node, room) if spools else None,
        "queued": sum(backlog.count for backlog in backlogs),
        "backlogs": [
            _describe_backlog(node, backlog)
            for backlog in backlogs[: node.limits.buffer_bytes // _BACKLOG_BYTES]
        ],
        "links": [_describe_link(neighbour) for neighbour in neighbours if _is_link(neighbour)],
        "counters": monitor.counters.copy(),  # a round outlasts the turn
        "events": monitor.recent,
    }


def _bytes_used(store: "Store") -> int:
    """The log's own figure is rough, but it settles how much the holders have in common."""
    log, catalog = store.log, store.catalog
    held = [backlog.size for backlog in catalog.backlogs.values()] + [store.retained.size]
    rough = (len(log.order) - 1) * log.segment_bytes + log.offset - log.garbage - catalog.size
    return catalog.size + min(sum(held), max(rough, max(held)))


def _reset_cause() -> "str | None":
    try:
        import machine

        cause = machine.reset_cause()
    except (ImportError, AttributeError):
        return None
    for name in dir(machine):
        if name.endswith("_RESET") and getattr(machine, name) == cause:
            return name
    return None


def _hours_to_fill(node: "Node", room: int) -> "float | None":
    """Supposes that all traffic goes up, at its average rate since the start."""
    monitor, seconds = node.monitor, node.clock.uptime
    if seconds < _RATE_SECONDS or not monitor.received:
        return None
    per_second = (monitor.received_bytes + MESSAGE_BYTES * monitor.received) / seconds
    return max(0, room) / per_second / 3600


def _describe_backlog(node: "Node", backlog: "Backlog") -> "dict[str, Any]":
    return {
        "name": backlog.name.decode()[:_NAME_CHARACTERS],
        "kind": backlog.kind.decode(),
        "count": backlog.count,
        "size": backlog.size - backlog.direct_size,  # Direct messages give way
        "quota": backlog.quota,
        "drops": backlog.drop_oldest,
        "age": _age(node, backlog) if backlog.count else None,
    }


def _age(node: "Node", backlog: "Backlog") -> "int | None":
    before = min(backlog.flight) - 1 if backlog.flight else backlog.cursor.seq
    cursor = Cursor(node.store.log, before)
    for _ in range(_AGE_RECORDS):
        record = cursor.read(backlog.newest)
        if record and backlog.options_in(record, cursor.seq) >= 0:
            return read_message(record, node.clock).age
    return None


def _is_link(neighbour: "Any") -> bool:
    """An uplink that exports nothing is only the console, and is not missed while it is down."""
    kind = neighbour.backlog.kind
    return bool(kind == b"D" or (kind == b"U" and (neighbour.export or neighbour.online)))


def _describe_link(neighbour: "Any") -> "dict[str, Any]":
    name, kind = neighbour.peer_name or neighbour.backlog.name, neighbour.backlog.kind
    described = {"name": name.decode(), "kind": kind.decode(), "up": neighbour.online}
    if neighbour.online:
        link = neighbour.link
        described["round_trip_ms"] = link.round_trip_ms
        described["frames"] = link.frames_sent
        described["resent"] = link.frames_resent
        described["damaged"] = link.frames_damaged
    return described
