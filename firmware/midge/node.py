"""One broker with no I/O: the store, the router, and the turn that drives them.

Adapters feed connections whatever has arrived, then call end_turn(), which
commits once and writes once to each peer.
"""

from midge.compat import TYPE_CHECKING, const
from midge.errors import StoreError
from midge.memory import Memory
from midge.message import Message
from midge.monitor import Monitor
from midge.routing import losses
from midge.routing.router import Router
from midge.store.store import Store
from midge.topics.trie import Trie

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Protocol

    from midge.clock import Clock
    from midge.limits import Limits
    from midge.store.backlog import Backlog
    from midge.store.medium import Medium

    class Service(Protocol):
        def tick(self, now: int) -> int:
            """Do what is due, and return the milliseconds until the next call is needed."""


_IDLE_MS = const(500)  # short enough for the chores to run in every second
_RETRY_MS = const(100)


class Node:
    def __init__(self, name: str, medium: "Medium", clock: "Clock", limits: "Limits") -> None:
        self.name = name
        self.clock = clock
        self.limits = limits
        self.monitor = Monitor(clock)
        # Room is set aside now, as a fragmented heap may have no gap large enough later.
        trie = Trie(min(limits.subscriptions, 1024))
        self.store = Store(medium, trie, clock, limits, self.monitor)
        self.router = Router(name, self.store, clock, limits, self.monitor)
        self.memory = Memory(limits.clients * limits.buffer_bytes)
        self.agenda = self.router.agenda
        self.inbox = memoryview(bytearray(limits.buffer_bytes))  # every connection reads into it
        self.services: list[Service] = []  # ticked after every commit
        self.chores: list[Callable[[], object]] = []  # run once a second, before the commit
        self.chores.append(self.router.losses.each_second)
        self._kinds = losses.KIND  # of backlogs that need no destination
        self.log: Callable[[str], object] = print
        self._chores_at = self._flushed_at = self._wait_ms = 0

    def backlogs(self, kind: bytes) -> "list[Backlog]":
        """Return the durable backlogs of one kind, for their owner to claim at start-up."""
        return [backlog for backlog in self.store.catalog.backlogs.values() if backlog.kind == kind]

    def claim(self, kind: bytes) -> None:
        """Answer for all backlogs of a kind, though they have no destination."""
        self._kinds += kind

    def unclaimed(self) -> "list[Backlog]":
        return [
            backlog
            for backlog in self.store.catalog.backlogs.values()
            if backlog.kind not in self._kinds and backlog.id not in self.router.destinations
        ]

    def end_turn(self) -> int:
        """Finish a turn. Return the milliseconds that may pass, with no input, until the next."""
        agenda, log = self.agenda, self.store.log
        is_lazy_due = self.clock.uptime != self._chores_at and self._do_chores()
        if self.monitor.events:
            self._publish_events()
        if agenda.actions:
            agenda.run_actions()
        is_sound = not (log.urgent or is_lazy_due) or self._commit(is_lazy_due)
        agenda.run_workers()
        self._tick_services()
        if is_sound and (log.garbage >= log.segment_bytes or self.store.compactor.sweeping):
            is_sound = self._tidy()
        if not is_sound:  # reported by the store; each connection sees to its own promises
            return min(self._wait_ms, _RETRY_MS)
        return 0 if agenda.workers is not None or agenda.actions or log.urgent else self._wait_ms

    def flush(self) -> None:
        """Commit everything, also what nobody is waiting for."""
        self._flushed_at = self.clock.uptime
        self.router.retainer.flush()
        self.store.commit()

    def _do_chores(self) -> bool:
        """Return whether it is time to store what nobody is waiting for."""
        self._chores_at = self.clock.uptime
        for chore in self.chores:
            chore()
        return self.clock.uptime - self._flushed_at >= self.limits.lazy_seconds

    def _commit(self, everything: bool) -> bool:
        try:
            (self.flush if everything else self.store.commit)()
        except StoreError:
            return False
        return True

    def _tick_services(self) -> None:
        self._wait_ms = _IDLE_MS
        for service in self.services:
            wait_ms = service.tick(self.clock.now)
            if wait_ms < self._wait_ms:
                self._wait_ms = wait_ms

    def _tidy(self) -> bool:
        try:
            if self.store.tidy():
                self._wait_ms = 0
        except StoreError:
            return False
        return True

    def _publish_events(self) -> None:
        monitor = self.monitor
        events, monitor.events = monitor.events, []
        for name, text, serious in events:
            if serious:
                self.log("midge: " + text)
                monitor.recent = monitor.recent[-3:] + [(self.clock.uptime, name, text[:160])]
            self.router.route(Message(b"$SYS/event/" + name.encode(), text.encode()))
