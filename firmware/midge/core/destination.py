"""What the router knows of a session, a queue, a link or a callback: filters and a backlog."""

from midge.clock import Clock
from midge.compat import TYPE_CHECKING, const
from midge.core.agenda import Agenda, Worker
from midge.errors import LimitError, StoreFull
from midge.limits import Limits
from midge.message import Message
from midge.monitor import Monitor
from midge.store.backlog import Backlog
from midge.store.store import Store
from midge.topics.filters import filter_text
from midge.topics.trie import Trie

if TYPE_CHECKING:
    from typing import Protocol

    class Home(Protocol):
        """What a destination needs of the router that lists it."""

        store: Store
        trie: Trie
        clock: Clock
        limits: Limits
        monitor: Monitor
        agenda: Agenda
        destinations: dict[int, "Destination"]
        neighbours: list["Destination"]
        spare_ids: list[int]

        def new_id(self) -> int: ...
        def abandon(self, number: int) -> None: ...
        def trim(self, backlog: Backlog) -> None: ...
        def reclaim_filters(self, asker: "Destination") -> bool: ...
        def announce_interest(self, destination: "Destination", compiled: bytes) -> None: ...


# A subscription's options. The low two bits are its QoS; the top three are the destination's own.
ECHO = const(0x04)  # It also takes what its own subscriber publishes.
AS_PUBLISHED = const(0x08)  # Deliveries keep their retain flag.
TAGGED = const(0x10)  # It has a subscription identifier.

# What a destination does with a message.
DROP = const(0)
NOW = const(1)
KEEP = const(2)

_KEPT_FILTERS = const(4)  # Room for this many is kept for privileged destinations.
_NO_ROOM = "%d subscriptions fill the room for them; see limits.subscriptions in `midge status`"


class Destination(Worker):
    """Anything that subscribes. Its id is both its number in the trie and its backlog's."""

    spreads = True  # Its filters are interest, which other nodes are told about.
    online = False  # Somebody is there to take its messages.
    leads_up = False  # It is the spool of a parent or an upstream broker.
    is_claimed = True
    is_privileged = False  # It may use the room for filters that is kept from others.
    is_filling = False  # The owner has been warned that its backlog is nearly full.
    waited_for: tuple[int, int] | None = None  # A link waits since this uptime and position.
    gap_options = 1  # It is sent the record of a gap with these options.

    def __init__(self, router: "Home", backlog: Backlog | None = None) -> None:
        """Start afresh, or claim a durable backlog that the store has recovered."""
        self.router = router
        self.backlog = backlog or router.store.catalog.create(router.new_id())
        self.backlog.quota = router.store.size // 100 * router.limits.backlog_percent
        self.id = self.backlog.id
        router.destinations[self.id] = self

    def pick(self, message: Message, options: int, origin: object) -> "Destination | None":
        """Return who gets a message that matched: this destination, a stand-in, or nobody.

        Neither this nor plan() may use the router's trie, whose hits are being read.
        """
        return self if origin is not self or options & ECHO else None

    def plan(self, message: Message, qos: int) -> int:
        return KEEP

    def deliver(self, message: Message, options: int) -> None:
        """Take a message that plan() wanted NOW. Must not route, and must not keep the payload."""
        raise NotImplementedError

    def on_stored(self, message: Message) -> None:
        """Be told that the router has tried to store a message. The rules of deliver() hold."""
        self.wake()

    def direct_bytes_max(self) -> int:
        """Return how long a plain Direct packet it takes by the fast path just now, or 0."""
        return 0

    def tombstone(self, message: Message) -> int:
        """Return the options with which to keep a retained deletion whatever the filters, or 0."""
        return 0

    def starve(self) -> bool:
        self.backlog.rewind()
        return False

    def retries(self) -> bool:
        """Tell whether refusing what it publishes makes it try again, and stops nothing else."""
        return False

    def on_requeued(self, topic: bytes) -> None:
        """Be told that an administrator has given one of its dead letters another chance."""

    def exports_by_name(self, compiled: bytes) -> bool:
        """Tell whether a filter of its own is wanted from this node's children at all times."""
        return False

    def gap_topic(self) -> bytes:
        """Return the topic on which its consumer is told what it has missed, if there is one."""
        return b""

    def wake(self) -> None:
        """Have work() called after the commit, as there is something new to send."""
        self.router.agenda.wake(self)

    def subscribe(self, compiled: bytes, options: int, tag: int = 0) -> bool:
        """Add or change a filter, and return whether it is new. Raises if there is no room."""
        router = self.router
        before = router.trie.get(compiled, self.id)
        while not (before or self._make_room_for(compiled)):
            if not router.reclaim_filters(self):
                router.monitor.blame(
                    "refused/subscriptions", self.backlog.name, filter_text(compiled)
                )
                raise LimitError(_NO_ROOM % router.trie.count)
        if not self.backlog.kind:
            router.trie.add(compiled, self.id, options, tag)
        elif before != (options, tag):
            self._store_filter(compiled, options, tag)
        # An old filter is announced too, as the last try may have failed before this point.
        router.announce_interest(self, compiled)
        return not before

    def _store_filter(self, compiled: bytes, options: int, tag: int) -> None:
        router = self.router
        while True:
            try:
                return router.store.subscribe(self.backlog, compiled, options, tag)
            except StoreFull:
                if not router.reclaim_filters(self):
                    text = filter_text(compiled)
                    router.monitor.blame("refused/store_full", self.backlog.name, text)
                    raise

    def _make_room_for(self, compiled: bytes) -> bool:
        trie, limits = self.router.trie, self.router.limits
        if self.is_privileged:
            has_room = trie.count < limits.subscriptions + 2 * _KEPT_FILTERS
            return has_room and trie.make_room(compiled, 0, limits.filter_bytes * 9 // 8)
        has_room = trie.count < limits.subscriptions
        return has_room and trie.make_room(compiled, _KEPT_FILTERS, limits.filter_bytes)

    def unsubscribe(self, compiled: bytes) -> bool:
        """Remove a filter, and return whether there was one."""
        router = self.router
        if not (router.trie.get(compiled, self.id) or self.id in router.store.catalog.unloaded):
            return False
        if self.backlog.kind:
            router.store.unsubscribe(self.backlog, compiled)
        else:
            router.trie.remove(compiled, self.id)
        router.announce_interest(self, compiled)
        return True

    def remove(self) -> None:
        """Remove this destination for good, with all its filters and messages."""
        router = self.router
        if router.destinations.get(self.id) is not self:  # A MemoryError came after it had gone.
            return
        for compiled, _, _ in router.trie.filters(self.id):
            router.announce_interest(self, compiled)
        router.store.delete(self.backlog)
        router.trie.remove_all(self.id)
        del router.destinations[self.id]
        router.spare_ids.append(self.id)


def name_of(origin: object) -> bytes:
    return origin.backlog.name if isinstance(origin, Destination) else b"application"
