"""Gathers the reports of the whole mesh at the bridge, and keeps an hour of their history."""

import time
from collections import deque
from collections.abc import Callable
from operator import itemgetter
from typing import Any, cast

from midge.broker import Broker
from midge.cbor import dumps, loads
from midge.core.destination import NOW, Destination
from midge.core.router import Router
from midge.forward.stamp import hops
from midge.mesh.downlinks import PRESENCE
from midge.message import Message
from midge.topics.filters import MQTT, compile_filter
from midge_host.health.ledger import REPORT, Ledger
from midge_host.health.reach import describe_cut, find_cuts
from midge_host.health.report import DOWNLINK, MORE, Link, Report, add_page, rates
from midge_host.health.roster import REPORTS

_NODES_MAX = 2000
_HISTORY_POINTS = 360
_EVENTS_MAX = 200
_EVENTS_SHOWN = 10  # A report gets at most so many of them.
_POINT_SECONDS = 5  # Two points are at least this far apart.
_REPORT_BYTES_MAX = 64 << 10  # This counts all of a report's pages.


class Heard:
    """The latest from one node."""

    parent = ""  # It is empty for a child of the bridge.

    def __init__(self, report: Report) -> None:
        self.history: deque[dict[str, float | None]] = deque(maxlen=_HISTORY_POINTS)
        self._plotted: Report | None = None
        self._plotted_at = -float("inf")
        self.update(report)

    def update(self, report: Report) -> None:
        self.report, self.at = report, time.monotonic()
        if self.at - self._plotted_at >= _POINT_SECONDS:
            received, sent = rates(report, self._plotted)
            self.history.append(
                {
                    "time": time.time(),
                    "heap": report["heap"]["free"] if report["heap"] else None,
                    "store": report["store"]["used"],
                    "received": received,
                    "sent": sent,
                }
            )
            self._plotted, self._plotted_at = report, self.at


class _Inbox(Destination):
    """Unlike an application's subscription, it stores no message."""

    def __init__(self, router: Router, text: bytes, hear: Callable[[Message], None]) -> None:
        super().__init__(router)
        self._hear = hear
        self.subscribe(compile_filter(text, MQTT), 0)

    def plan(self, message: Message, qos: int) -> int:
        return NOW

    def deliver(self, message: Message, options: int) -> None:
        self._hear(message)


class Collector:
    def __init__(
        self, broker: Broker, complete_links: Callable[[list[Link]], object], ledger: Ledger
    ) -> None:
        """complete_links adds to the bridge's own links what the core does not know."""
        self._node = node = broker.node
        self._complete_links = complete_links
        self._reporter = broker.reporter
        self._reporter.survey = lambda own: self._survey(cast(Report, own))
        self.nodes: dict[str, Heard] = {}
        self.ledger = ledger
        for report, age in ledger.reports():
            self.nodes[report["name"]] = heard = Heard(report)
            heard.at -= age
        self._unfinished: dict[str, Any] = {}  # These reports still lack their last page.
        self._reached: set[str] = set()  # These have been within reach since the start.
        self._away: set[str] = set()  # An event has told of each of these.
        self._events: deque[tuple[float, str, str, str]] = deque(maxlen=_EVENTS_MAX)
        self._has_news = False
        _Inbox(node.router, REPORTS + b"+/#", self._hear)
        _Inbox(node.router, PRESENCE + b"+", self._hear_presence)
        node.hooks.chores.append(self._follow_news)
        broker.wake()

    def reports(self) -> list[Report]:
        """Return the bridge's report as of now, then the latest of each other node."""
        return self._survey(cast(Report, next(self._reporter.pages())))

    def forget(self, name: str) -> bool:
        """Return whether anything was known of that node."""
        self.ledger.forget(name)
        self._unfinished.pop(name, None)
        self._reached.discard(name)
        self._away.discard(name)
        return self.nodes.pop(name, None) is not None

    def _survey(self, own: Report) -> list[Report]:
        self._complete_links(own["links"])
        self._list_newcomers()
        now = time.monotonic()
        reports: list[Report] = [own] + [
            {**self.ledger.unseen(heard.report), "age": int(now - heard.at)}
            for name, heard in sorted(self.nodes.items())
            if name != own["name"]
        ]
        cuts = find_cuts(reports)
        self._record_changes(reports, cuts)
        for report in reports:
            if report["name"] in cuts:
                report["cut_at"] = cuts[report["name"]]
            self._add_events(report, report is own)
        return reports

    def _list_newcomers(self) -> None:
        """A board may have joined its parent since that last reported."""
        for name, heard in self.nodes.items():
            parent = self.nodes.get(heard.parent)
            if parent and all(link["name"] != name for link in parent.report["links"]):
                parent.report["links"].append(Link(name=name, kind=DOWNLINK, up=True))

    def _record_changes(self, reports: list[Report], cuts: dict[str, str]) -> None:
        linked = (link["name"] for link in reports[0]["links"] if link["kind"] == DOWNLINK)
        self._reached |= {*self.nodes, *linked} - cuts.keys()
        for name in sorted(self._away - cuts.keys()):
            self._away.remove(name)
            self._record(name, "node/back", f"{name!r} is back")
        for name, cut_at in cuts.items():
            if name in self._reached and name not in self._away:
                self._away.add(name)
                self._record(name, "node/away", describe_cut(name, cut_at))

    def _record(self, board: str, event: str, text: str) -> None:
        # As serious events, these would crowd the bridge's own four out of its report.
        self._node.monitor.event(event, text)
        self._events.append((time.monotonic(), board, event, text))

    def _add_events(self, report: Report, is_own: bool) -> None:
        """The bridge gets those of all boards, and a board its own, each dated by its uptime."""
        started = time.monotonic() - report["uptime"] - report.get("age", 0)
        events = [
            (int(at - started), event, text)
            for at, board, event, text in self._events
            if is_own or board == report["name"]
        ]
        report["events"] = sorted(report["events"] + events[-_EVENTS_SHOWN:], key=itemgetter(0))

    def _follow_news(self) -> None:
        if self._has_news:
            self._has_news = False
            self.reports()

    def _hear_presence(self, message: Message) -> None:
        """A parent tells at once that a child has come or gone, ahead of its next report."""
        self._has_news = True
        state, _, parent = bytes(message.payload).decode(errors="replace").partition(" ")
        for link in self.nodes[parent].report["links"] if parent in self.nodes else []:
            if link["kind"] == DOWNLINK and PRESENCE + link["name"].encode() == message.topic:
                link["up"] = state == "online"

    def _hear(self, message: Message) -> None:
        name, slash, level = message.topic.removeprefix(REPORTS).decode().partition("/")
        try:
            if message.first_chunk:
                raise ValueError("longer than limits.buffer_bytes")
            page, report = loads(bytes(message.payload)), self._unfinished.pop(name, None)
            if not slash:
                if report:  # Its last page went missing, and most of it is better than none.
                    self._accept(name, report)
                report = page
            elif report and slash + level == MORE:
                add_page(report, page)
            else:
                return
            if not report.get("more") or name not in self.nodes:
                self._accept(name, report)
                self.nodes[name].parent = b"".join(hops(message)[-2:-1]).decode()
            if report.get("more") and len(dumps(report)) < _REPORT_BYTES_MAX:
                self._unfinished[name] = report
        except ValueError, TypeError, LookupError, AttributeError:
            self._node.monitor.count("dropped/unreadable_report")

    def _accept(self, name: str, received: object) -> None:
        report = REPORT.validate_python(received)
        if report["name"] != name:
            raise ValueError("under another node's name")
        report.pop("cut_at", None)  # That is for the bridge to say.
        if name != self._node.name:
            self.ledger.note(report)
        if name in self.nodes:
            self.nodes[name].update(report)
            return
        if len(self.nodes) >= _NODES_MAX:
            self.forget(min(self.nodes, key=lambda other: self.nodes[other].at))
        self.nodes[name] = Heard(report)
