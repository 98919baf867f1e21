"""Publishes the node's health every ten seconds, and at once to a new listener.

This is all that stays in RAM until somebody listens. It then costs one reading of the clock a
turn, and one garbage collection a minute.
"""

import gc

from midge.compat import ON_MICROPYTHON, TYPE_CHECKING, const, ticks_diff

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from midge.core.commands import Request
    from midge.core.destination import Destination
    from midge.features.health.figures import Figures
    from midge.mqtt.server import Server
    from midge.mqtt.session import Session

_PERIOD_MS = const(10_000)
_UNHEARD_PERIOD_MS = const(60_000)
_RETRY_MS = const(2000)  # well within the time that `midge status` waits
_SOONEST_MS = const(100)  # so that a flood of SUBSCRIBEs is no flood of reports


class Reporter:
    heap: "dict[str, int] | None" = None  # CPython has none to speak of
    figures: "Figures | None" = None
    # A bridge adds what it knows to its own report, and returns those of the whole mesh.
    survey: "Callable[[Any], list[Any]] | None" = None
    _tells_presence = False

    def __init__(self, server: "Server") -> None:
        self.server = server
        self.listeners: dict[tuple[int, bytes], None] = {}  # destination id and filter
        self._clock = server.node.clock
        self._reported_at, self._period_ms = self._clock.now, _PERIOD_MS
        self._round: Iterator[int] | None = None  # of publishing, if one is under way
        self.delay_ms = 0  # the longest turn so far
        server.node.hooks.on_interest.append(self.notice)
        server.on_presence.append(self._on_presence)
        server.node.hooks.commands["loss/seen"] = self._mark_seen

    def notice(self, destination: "Destination", compiled: bytes) -> None:
        """Note a filter that has been subscribed to."""
        if compiled.startswith(b"$SYS/") and destination.router.trie.get(compiled, destination.id):
            group = compiled.split(b"/")[1]
            self._tells_presence |= group == b"event" or group[-1:] >= b"\xfc"  # or a wildcard
            if group not in (b"event", b"mesh"):
                self.listeners[destination.id, compiled] = None
                self._period_ms = _SOONEST_MS

    def tick(self, now: int) -> int:
        delay_ms = ticks_diff(self._clock.ticks(), now)
        if delay_ms > self.delay_ms:
            self.delay_ms = delay_ms
        left_ms = self._period_ms - ticks_diff(now, self._reported_at)
        return left_ms if left_ms > 0 and self._round is None else self._report(now)

    def _report(self, now: int) -> int:
        try:
            if self._round is None:
                self._reported_at = now
                self._period_ms = _PERIOD_MS if self.listeners else _UNHEARD_PERIOD_MS
                self._weigh_heap()
                if self.listeners:
                    from midge.features.health.report import publish

                    self._round = publish(self)
            for pause_ms in self._round or ():
                return pause_ms
        except (MemoryError, OSError, ValueError):  # a report is not worth stopping for
            self._round, self._period_ms = None, _RETRY_MS
            self.server.node.monitor.count("dropped/health")
        self._round = None
        return max(0, self._period_ms - ticks_diff(now, self._reported_at))

    def _mark_seen(self, request: "Request") -> None:
        from midge.features.health.report import mark_seen

        mark_seen(self.server.node, request)
        self._period_ms = _SOONEST_MS  # so that a bridge hears of it

    def _on_presence(self, session: "Session", reason: int) -> None:
        if self._tells_presence:
            state = "connected" if session.online else "disconnected"
            self.server.node.monitor.event("client/" + state, "%r %s" % (session.client_id, state))

    def _weigh_heap(self) -> None:
        if ON_MICROPYTHON:
            from midge.board import heap

            gc.collect()
            free = heap.free()
            lowest = min(free, self.heap["lowest"] if self.heap else free)
            self.heap = weights = {"size": heap.size(), "free": free, "lowest": lowest}
            for name, size in (heap.system() or {}).items():
                weights["system_" + name] = size
