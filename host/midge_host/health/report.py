"""The shape of the report that midge.features.health.report makes."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any, NotRequired, TypedDict

from midge import features
from midge.core import kinds

MORE = "/more"  # A report's further pages add this to its topic.
SILENT_SECONDS = 35  # Three reports have been missed by then.

UPLINK, DOWNLINK = kinds.UPLINK.decode(), kinds.DOWNLINK.decode()
UPSTREAM, CABLE = kinds.UPSTREAM.decode(), "C"
LINK_KINDS = {UPLINK: "uplink", DOWNLINK: "downlink", UPSTREAM: "upstream", CABLE: "cable"}


class Heap(TypedDict):
    size: int
    free: int
    lowest: int
    system_free: NotRequired[int]  # An ESP32 has a second heap, for Wi-Fi and the sockets.
    system_largest: NotRequired[int]
    system_lowest: NotRequired[int]


class Store(TypedDict):
    size: int
    allowed: NotRequired[int]  # The settings allow this size, but the disk has no room for it.
    used: int
    wear: int | None  # erases of each block, on raw flash
    short: NotRequired[bool]  # Messages are being skipped for want of room.
    years: NotRequired[float | None]  # The flash lasts so much longer, or at least 100.
    over_budget: NotRequired[bool]  # Direct messages have used up the wear budget.


class Backlog(TypedDict):
    name: str
    kind: str
    count: int
    size: int
    direct: NotRequired[int]  # Direct messages take this much of the size.
    quota: int
    drops: bool  # When full, it drops its oldest messages.
    refuses: NotRequired[bool]  # When full, it refuses publishers. With neither, it skips.
    unclaimed: NotRequired[bool]
    age: int | None


class Moment(TypedDict, total=False):
    """A date if the node knew it, or else which start it was, and how long after that."""

    date: int
    boot: int
    uptime: int


class Loss(TypedDict):
    kind: str  # a backlog's, or another of loser_kinds()
    name: str
    count: int
    guaranteed: int
    since: Moment
    until: Moment


class Link(TypedDict):
    name: str
    kind: str
    up: bool
    round_trip_ms: NotRequired[int]
    frames: NotRequired[int]
    resent: NotRequired[int]
    damaged: NotRequired[int]
    exports_all: NotRequired[bool]  # An uplink exports "#".
    excepts: NotRequired[bool]  # Its export has exceptions, which are not disclosed.
    problem: NotRequired[str | None]  # from a bridge


class Report(TypedDict):
    """Boards with Midge 0.1.0 send only the required keys."""

    name: str
    version: str
    platform: str
    reset: str | None
    boot: int
    uptime: int
    heap: Heap | None
    delay_ms: int
    clients: int
    sessions: int
    persistent: NotRequired[int]  # So many of the sessions are persistent.
    subscriptions: int
    retained: int
    limits: NotRequired[dict[str, int]]
    received: int
    received_bytes: int
    sent: int
    store: Store
    outage_hours: float | None
    queued: int
    lost: NotRequired[int]  # This counts the messages of all losses that have not been seen.
    losses: NotRequired[list[Loss]]
    backlogs: list[Backlog]
    links: list[Link]
    counters: dict[str, int]
    blamed: NotRequired[dict[str, tuple[int, str, str]]]  # by counter: uptime, client and topic
    events: list[tuple[int, str, str]]  # uptime, name and text
    age: NotRequired[int]  # A bridge heard the report so many seconds ago.
    cut_at: NotRequired[str]  # The bridge's way to the node ends at this board, perhaps itself.


@cache
def backlog_kinds() -> dict[str, str]:
    """Return the word for each kind of backlog. A feature declares its kinds as it is imported."""
    for module in pkgutil.walk_packages(features.__path__, f"{features.__name__}."):
        import_module(module.name)
    shown = {letter.decode(): word for letter, (word, is_shown) in kinds.KINDS.items() if is_shown}
    return {"": "temporary"} | shown


def is_silent(report: Report) -> bool:
    return "cut_at" in report or report.get("age", 0) > SILENT_SECONDS


def fill(backlog: Backlog) -> float:
    return backlog["size"] / max(1, backlog["quota"])


def add_page(report: Any, page: Any) -> None:
    """Add a further page to a report, which has "more" until its last. Raises if either is bad."""
    if page.pop("uptime") == report["uptime"]:  # Otherwise the earlier pages went missing.
        report["more"] = page.pop("more", False)
        for table, rows in page.items():
            report[table] = report.get(table, type(rows)())
            if isinstance(rows, dict):
                report[table] |= rows
            else:
                report[table] += rows


def rates(report: Report, earlier: Report | None) -> tuple[float, float]:
    """Return messages a second in and out, since an earlier report or else since the start."""
    seconds, received, sent = report["uptime"], report["received"], report["sent"]
    if earlier and earlier["boot"] == report["boot"] and earlier["uptime"] < seconds:
        seconds -= earlier["uptime"]
        received -= earlier["received"]
        sent -= earlier["sent"]
    return received / max(1, seconds), sent / max(1, seconds)
