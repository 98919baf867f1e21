"""Publishes the node's health every ten seconds, and at once to a new listener.

Until somebody listens, only this module is loaded, as the smallest board has health on too.
The cost is then one reading of the clock a turn, and one garbage collection a minute.
"""

from midge.compat import TYPE_CHECKING, Iterator, const, ticks_diff
from midge.core.destination import Destination
from midge.core.node import Node
from midge.errors import quoted
from midge.mqtt.server import Server
from midge.mqtt.session import Session

if TYPE_CHECKING:
    from midge.core.commands import Request
    from midge.features.health.figures import Figures
    from midge.features.health.report import Page, Survey
    from midge.settings import Settings


_PERIOD_MS = const(10_000)
_UNHEARD_PERIOD_MS = const(60_000)
_RETRY_MS = const(2000)  # This is well within the time that `midge status` waits.
_SOONEST_MS = const(100)  # A flood of subscriptions must not cause a flood of reports.


def install(node: Node, server: Server, settings: "Settings") -> "Reporter":
    reporter = Reporter(server)
    node.hooks.services.append(reporter)
    node.hooks.on_interest.append(reporter.on_interest)
    node.hooks.commands["loss/seen"] = reporter.mark_seen
    server.on_presence.append(reporter.on_presence)
    for destination in node.router.destinations.values():  # Sessions may outlive a restart.
        for compiled, _, _ in node.router.trie.filters(destination.id):
            reporter.on_interest(destination, compiled)
    return reporter


class Reporter:
    survey: "Survey | None" = None
    _heap: dict[str, int] | None = None  # CPython reports no heap.
    _figures: "Figures | None" = None
    _tells_presence = False

    def __init__(self, server: Server) -> None:
        self._server, self._clock = server, server.node.clock
        self._listeners: dict[tuple[int, bytes], None] = {}  # Each is a destination id and filter.
        self._reported_at, self._period_ms = self._clock.now, _PERIOD_MS
        self._round: Iterator[int] | None = None  # This publishes the report that is under way.
        self._longest_turn_ms = 0

    def on_interest(self, destination: Destination, compiled: bytes) -> None:
        if compiled.startswith(b"$SYS/") and destination.router.trie.get(compiled, destination.id):
            group = compiled.split(b"/")[1]
            is_wildcard = group[-1:] >= b"\xfc"
            self._tells_presence |= is_wildcard or group == b"event"
            if group not in (b"event", b"mesh"):
                self._listeners[destination.id, compiled] = None
                self._period_ms = _SOONEST_MS

    def on_presence(self, session: Session, reason: int) -> None:
        if self._tells_presence:
            state = "connected" if session.online else "disconnected"
            text = "%s %s" % (quoted(session.client_id), state)
            self._server.node.monitor.event("client/" + state, text)

    def mark_seen(self, request: "Request") -> None:
        from midge.features.health.report import mark_seen

        mark_seen(self._server.node, request)
        self._period_ms = _SOONEST_MS  # A bridge learns of the change from the next report.

    def pages(self) -> "Iterator[Page | None]":
        from midge.features.health.report import pages

        # A bridge's report is one page, as it crosses no link and a bridge has the RAM.
        return pages(self._server, self._heap, self._longest_turn_ms, not self.survey)

    def tick(self, now: int) -> int:
        turn_ms = ticks_diff(self._clock.ticks(), now)
        if turn_ms > self._longest_turn_ms:
            self._longest_turn_ms = turn_ms
        left_ms = self._period_ms - ticks_diff(now, self._reported_at)
        return left_ms if left_ms > 0 and self._round is None else self._report(now)

    def _report(self, now: int) -> int:
        """This is apart from tick(), whose frame must stay small enough for the stack."""
        try:
            self._round = self._round or self._start_round(now)
            for pause_ms in self._round or ():
                return pause_ms
        except (MemoryError, OSError, ValueError):  # A report is not worth stopping the node for.
            self._round, self._period_ms = None, _RETRY_MS
            self._server.node.monitor.count("dropped/health")
        self._round = None
        return max(0, self._period_ms - ticks_diff(now, self._reported_at))

    def _start_round(self, now: int) -> Iterator[int] | None:
        node, listeners = self._server.node, self._listeners
        self._reported_at, self._period_ms = now, _PERIOD_MS if listeners else _UNHEARD_PERIOD_MS
        if node.memory.measure:
            self._heap = node.memory.measure(self._heap)
        listeners = {key: None for key in listeners if node.router.trie.get(key[1], key[0])}
        self._listeners = listeners
        if not listeners:
            return None
        from midge.features.health.report import publish

        figures = None
        if any(compiled.split(b"/")[1] not in (b"node", b"status") for _, compiled in listeners):
            from midge.features.health.figures import Figures

            figures = self._figures = self._figures or Figures(node.monitor.counters)
        return publish(node, self.pages(), self.survey, figures)
