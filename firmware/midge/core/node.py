"""One broker with no I/O: the store, the router, and the turn that drives them.

Adapters feed connections whatever has arrived, then call end_turn(), which
commits once and writes once to each peer.
"""

import struct

from midge.clock import Clock
from midge.compat import TYPE_CHECKING, Callable, const
from midge.core import losses, wear
from midge.core.application import Application
from midge.core.router import Router
from midge.errors import SHORTAGES, StoreError, mend_imports
from midge.limits import Limits
from midge.message import Message
from midge.monitor import Monitor
from midge.store.backlog import Backlog
from midge.store.recovery import Recovery
from midge.store.store import Store
from midge.topics.trie import Trie

if TYPE_CHECKING:
    from midge.store.medium import Medium


_IDLE_MS = const(500)  # This is short enough for the chores to run in every second.
_RETRY_MS = const(100)
_RATIONED_SECONDS = const(60)  # Storing the counts of dropped messages wears the flash too.


class Node:
    def __init__(self, name: str, medium: "Medium", clock: Clock, limits: Limits) -> None:
        self.name = name
        self.clock = clock
        self.limits = limits
        self.monitor = Monitor(clock)
        self.store = Store(medium, Trie(), clock, limits, self.monitor)
        self.router = Router(name, self.store, clock, limits, self.monitor)
        self.memory = self.router.memory
        self.agenda = self.router.agenda
        self.inbox = memoryview(bytearray(limits.buffer_bytes))  # Every connection reads into it.
        self.hooks = self.router.hooks
        self.hooks.chores += self.router.wear.each_second, self.router.losses.each_second
        self.application = Application(self.router)
        self.log: Callable[[str], object] = print
        self._chores_at = self._flushed_at = self._wait_ms = 0

    def recover(self, room: tuple[int, int, int] | None = None) -> None:
        """Load the store. Room bounds the sessions, bytes of filters and retained topics."""
        recovery = Recovery(self.store, self.monitor, room)
        try:
            recovery.read()
            self.router.losses.recover(self.backlogs(losses.KIND))
            recovery.repair()
            self.router.wear.recover(self.backlogs(wear.KIND))
        except OSError as error:
            raise StoreError("cannot open the store: %s" % error) from None
        except (LookupError, ValueError, getattr(struct, "error", ValueError)) as error:
            text = "cannot open the store: a record has a right checksum but makes no sense (%r)"
            raise StoreError(text % error) from None

    def empty_tables(self) -> None:
        """Free the heap of a node that is given up. A stale C pointer may keep any one object."""
        catalog = self.store.catalog
        catalog.backlogs.clear()
        catalog.single.clear()
        self.router.destinations.clear()
        self.router.trie.__init__()  # type: ignore[misc]

    def backlogs(self, kind: bytes) -> list[Backlog]:
        """Return the durable backlogs of one kind, for their owner to claim at start-up."""
        return [backlog for backlog in self.store.catalog.backlogs.values() if backlog.kind == kind]

    def end_turn(self) -> int:
        """Finish a turn. Return the milliseconds that may pass, with no input, until the next.

        A MemoryError ends only the step that it is in, and the next turn takes that up again.
        """
        agenda, store = self.agenda, self.store
        is_lazy_due = self.clock.uptime != self._chores_at and self._do_chores()
        if self.monitor.events:
            self._attempt(Node._publish_events)
        if agenda.actions:
            agenda.run_actions()
        is_store_well = True
        if store.needs_commit() or is_lazy_due:
            is_store_well = self._attempt(Node._flush_lazily if is_lazy_due else Node._commit)
        if agenda.workers is not None:
            agenda.run_workers()
        if not self._attempt(Node._tick_services):
            self._tick_each_service()
        if is_store_well and store.needs_tidying():
            is_store_well = self._attempt(Node._tidy)
        if self.memory.is_short and self.memory.spare() >= 0:
            self.memory.is_short = not self._attempt(Node._wake_all)
        if self.monitor.is_heap_short:
            self._attempt(Node._report_shortage)
        elif is_store_well:
            is_due = agenda.workers is not None or agenda.actions or store.needs_commit()
            return 0 if is_due else self._wait_ms
        return min(self._wait_ms, _RETRY_MS) or 1

    def flush(self) -> None:
        """Commit everything, also what nobody is waiting for."""
        self.router.wear.each_second()
        self.router.retainer.flush(True)
        self.store.commit()

    def _flush_lazily(self) -> None:
        self._flushed_at = self.clock.uptime
        self.router.retainer.flush()
        self.store.commit()

    def _attempt(self, step: "Callable[[Node], object]") -> bool:
        """Take a step that may fail for want of heap or flash. The store reports its own faults."""
        try:
            step(self)
        except SHORTAGES:
            self.monitor.is_heap_short = True
        except StoreError:
            pass
        else:
            return True
        return False

    def _do_chores(self) -> bool:
        """Return whether it is time to store what nobody is waiting for."""
        self._chores_at = self.clock.uptime
        for chore in self.hooks.chores:
            try:
                chore()
            except SHORTAGES:
                self.monitor.is_heap_short = True
        seconds, store = self.limits.lazy_seconds, self.store
        has_news = store.committed_seq() < store.last_seq()
        if not (has_news or self.router.wear.allows(wear.REPLACING)):
            seconds = max(seconds, _RATIONED_SECONDS)
        return self.clock.uptime - self._flushed_at >= seconds

    def _commit(self) -> None:
        self.store.commit()

    def _tick_services(self) -> None:
        self._wait_ms = _IDLE_MS
        for service in self.hooks.services:
            wait_ms = service.tick(self.clock.now)
            if wait_ms < self._wait_ms:
                self._wait_ms = wait_ms

    def _tick_each_service(self) -> None:
        """Tick them again after a shortage, so that one cannot starve those behind it."""
        for service in self.hooks.services:
            try:
                self._wait_ms = min(self._wait_ms, service.tick(self.clock.now))
            except SHORTAGES:
                pass

    def _tidy(self) -> None:
        if self.store.tidy():
            self._wait_ms = 0

    def _wake_all(self) -> None:
        for destination in self.router.destinations.values():
            destination.wake()

    def _report_shortage(self) -> None:
        mend_imports()
        monitor = self.monitor
        self._wake_all()  # The shortage may have cost any destination its wake-up.
        monitor.count("heap/short")
        if monitor.starved:
            monitor.count("refused/memory", monitor.starved)
        monitor.is_heap_short, monitor.starved = False, 0

    def _publish_events(self) -> None:
        monitor = self.monitor
        events, monitor.events = monitor.events, []
        for name, text, serious in events:
            if serious:
                self.log("midge: " + text)
                monitor.recent = monitor.recent[-3:] + [(self.clock.uptime, name, text[:160])]
            self.router.route(Message(b"$SYS/event/" + name.encode(), text.encode()))
