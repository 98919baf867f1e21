"""Who subscribes to what: a node's destinations, their numbers, and their filters in the trie."""

from midge.clock import Clock
from midge.compat import TYPE_CHECKING
from midge.core.agenda import Agenda
from midge.core.destination import Destination
from midge.core.hooks import Hooks
from midge.limits import Limits
from midge.memory import Memory
from midge.message import Message
from midge.monitor import Monitor
from midge.store.backlog import Backlog
from midge.store.store import Store

if TYPE_CHECKING:
    from typing import Protocol

    class Handover(Protocol):
        """What the core needs of forward/handover.py."""

        is_due: bool

        def take(self, message: Message, stored: dict[Backlog, int]) -> bool: ...
        def on_stored(self, spool: object, first: int, last: int) -> None: ...
        def finish(self) -> None: ...


class Registry:
    handover: "Handover | None" = None  # A node has one if any spool leads up.

    def __init__(self, store: Store, clock: Clock, limits: Limits, monitor: Monitor) -> None:
        self.store = store
        self.trie = store.catalog.trie
        self.clock = clock
        self.limits = limits
        self.monitor = monitor
        self.memory = Memory()
        self.hooks = Hooks()
        self.agenda = Agenda(monitor)
        self.destinations: dict[int, Destination] = {}
        self.neighbours: list[Destination] = []  # links and upstream brokers
        self.spare_ids: list[int] = []
        self._next_id = 0

    def new_id(self) -> int:
        if self.spare_ids:
            return self.spare_ids.pop()
        tables = self.store.catalog.backlogs, self.store.catalog.unloaded, self.destinations
        self._next_id += 1
        while any(self._next_id in table for table in tables):
            self._next_id += 1
        return self._next_id

    def next_id(self) -> int:
        """Return the id that the next destination will have, for abandon()."""
        self.spare_ids.append(self.new_id())
        return self.spare_ids[-1]

    def abandon(self, number: int) -> None:
        """Undo what was built of a destination before the heap ran out, unless it is durable."""
        backlog = self.store.catalog.backlogs.get(number)
        if backlog is None or not backlog.kind:
            self.trie.remove_all(number)
            self.destinations.pop(number, None)
            self.store.catalog.backlogs.pop(number, None)
            if number not in self.spare_ids:
                self.spare_ids.append(number)

    def match(self, topic: bytes, origin: object = None) -> int:
        """Fill trie.hits with those who may see a topic. Return their number, or -1."""
        count = self.trie.match(topic, 0, len(topic))
        return self.screen(count, origin) if self.hooks.screens else count

    def screen(self, count: int, origin: object) -> int:
        """Take those who may not see the topic out of trie.hits. Return what is left, or -1."""
        for screen in self.hooks.screens:
            if count >= 0:
                count = screen(count, origin)
        return count

    def allows(self, message: Message, backlog: Backlog | None) -> bool:
        """Tell whether every quota lets a message join a backlog, or be retained if it is None."""
        for quota in self.hooks.quotas:  # noqa: SIM110 - A generator would allocate.
            if not quota(message, backlog):
                return False
        return True

    def finish_handover(self) -> None:
        """Store what has been sent ahead. Call this before adding to a spool, outside routing."""
        if self.handover is not None:
            self.handover.finish()

    def reclaim_filters(self, asker: Destination) -> bool:
        return any(reclaim(asker) for reclaim in self.hooks.filter_reclaimers)

    def announce_interest(self, destination: Destination, compiled: bytes) -> None:
        for listener in self.hooks.on_interest:
            listener(destination, compiled)
