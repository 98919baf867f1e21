"""Gathers the reports of the whole mesh at the bridge, and keeps an hour of their history."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from midge.broker import Broker
from midge.cbor import dumps, loads
from midge.core.destination import NOW, Destination
from midge.core.router import Router
from midge.message import Message
from midge.topics.filters import MQTT, compile_filter
from midge_host.health.ledger import REPORT, Ledger
from midge_host.health.report import MORE, Link, Report, add_page, rates
from midge_host.health.roster import REPORTS

_NODES_MAX = 2000
_HISTORY_POINTS = 360
_POINT_SECONDS = 5  # Two points are at least this far apart.
_REPORT_BYTES_MAX = 64 << 10  # This counts all of a report's pages.


class Heard:
    """The latest from one node."""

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

    def __init__(self, router: Router, hear: Callable[[Message], None]) -> None:
        super().__init__(router)
        self._hear = hear
        self.subscribe(compile_filter(REPORTS + b"+/#", MQTT), 0)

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
        _Inbox(node.router, self._hear)
        broker.wake()

    def reports(self) -> list[Report]:
        """Return the bridge's report as of now, then the latest of each other node."""
        return self._survey(cast(Report, next(self._reporter.pages())))

    def forget(self, name: str) -> bool:
        """Return whether anything was known of that node."""
        self.ledger.forget(name)
        self._unfinished.pop(name, None)
        return self.nodes.pop(name, None) is not None

    def _survey(self, own: Report) -> list[Report]:
        self._complete_links(own["links"])
        now = time.monotonic()
        return [own] + [
            {**self.ledger.unseen(heard.report), "age": int(now - heard.at)}
            for name, heard in sorted(self.nodes.items())
            if name != own["name"]
        ]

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
            if report.get("more") and len(dumps(report)) < _REPORT_BYTES_MAX:
                self._unfinished[name] = report
        except (ValueError, TypeError, LookupError, AttributeError):
            self._node.monitor.count("dropped/unreadable_report")

    def _accept(self, name: str, received: object) -> None:
        report = REPORT.validate_python(received)
        if report["name"] != name:
            raise ValueError("under another node's name")
        if name != self._node.name:
            self.ledger.note(report)
        if name in self.nodes:
            self.nodes[name].update(report)
            return
        if len(self.nodes) >= _NODES_MAX:
            self.forget(min(self.nodes, key=lambda other: self.nodes[other].at))
        self.nodes[name] = Heard(report)
