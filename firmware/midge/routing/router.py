"""Takes each message to its destinations: at once, by way of the store, or not at all.

A Guaranteed message is stored for every destination that cannot take it now,
or its publisher is told. A Direct one is dropped instead, and counted.
"""

from midge.compat import TYPE_CHECKING, const
from midge.errors import StoreError
from midge.routing.agenda import Agenda
from midge.routing.destination import KEEP, NOW
from midge.routing.retainer import Retainer
from midge.store.records import MESSAGE_BYTES

if TYPE_CHECKING:
    from collections.abc import Callable

    from midge.clock import Clock
    from midge.limits import Limits
    from midge.message import Message
    from midge.monitor import Monitor
    from midge.routing.destination import Destination
    from midge.store.backlog import Backlog
    from midge.store.store import Receipt, Store

# What became of a message, in MQTT 5's reason codes.
ACCEPTED = const(0x00)
NOBODY = const(0x10)
FORBIDDEN = const(0x87)
NO_SUCH_QUEUE = const(0x90)
FULL = const(0x97)


def _ignore(*_: object) -> None:
    pass


class Router:
    def __init__(
        self, store: "Store", clock: "Clock", limits: "Limits", monitor: "Monitor"
    ) -> None:
        self.store = store
        self.trie = store.catalog.trie
        self.clock = clock
        self.limits = limits
        self.monitor = monitor
        self.agenda = Agenda()
        self.retainer = Retainer(store, clock, limits, monitor)
        self.destinations: dict[int, Destination] = {}
        self.neighbours: list[Destination] = []  # links and upstream brokers
        self.spare_ids: list[int] = []
        self._next_id = 0
        self.refusal = ""  # why the last FULL was returned
        # Access rules: given the count of trie.hits and the publisher, if any, takes out the
        # subscribers that may not see the topic. Returns the new count, or -1 to forbid it.
        self.screen: Callable[[int, object], int] | None = None
        # Told that a destination's filter has changed, or is about to go.
        self.on_interest: Callable[[Destination, bytes], object] = _ignore
        # A VPN's quota: whether a message may join a backlog, or be retained if that is None.
        self.allows: Callable[[Message, Backlog | None], bool] = lambda message, backlog: True
        # Sees each message on a $ topic first. Returns its reason code, or None to have it routed.
        self.intercept: Callable[[Message, object], int | None] = _ignore
        self.on_retain: Callable[[Message, object], object] = _ignore

    def new_id(self) -> int:
        if self.spare_ids:
            return self.spare_ids.pop()
        self._next_id += 1
        while self._next_id in self.store.catalog.backlogs or self._next_id in self.destinations:
            self._next_id += 1
        return self._next_id

    def match(self, topic: bytes, origin: object = None) -> int:
        """Fill trie.hits with those who may see a topic. Return their number, or -1."""
        count = self.trie.match(topic, 0, len(topic))
        return count if self.screen is None else self.screen(count, origin)

    def route(
        self,
        message: "Message",
        origin: object = None,
        whole: bool = False,
        receipt: "Receipt | None" = None,
    ) -> int:
        """Route a message, and return ACCEPTED, NOBODY, FORBIDDEN or FULL.

        After FULL every destination that had room has it, unless whole is set: then none has.
        Acknowledge only after the next commit. A receipt is recorded unless it is refused.
        """
        is_special = message.topic.startswith(b"$")
        if not (is_special and message.topic.startswith(b"$SYS/")):
            self.monitor.received += 1
            self.monitor.received_bytes += len(message.topic) + message.size
        reason = self.intercept(message, origin) if is_special else None
        if reason is not None:
            if receipt and reason == ACCEPTED:
                receipt[0].set_marks(receipt[1])
            return reason
        count = self.match(message.topic, origin)
        if count < 0:
            self.monitor.count("refused/forbidden")
            return FORBIDDEN
        self.refusal = ""
        now: list[tuple[Destination, int]] = []
        stored: dict[Backlog, int] = {}  # with the options for its delivery
        for place in range(count):
            hit = self.trie.hits[place]
            destination = self.destinations.get(hit >> 8)
            if destination is not None:
                destination = destination.pick(message, hit & 0xFF, origin)
            if destination is not None:
                qos = message.qos if message.qos < hit & 3 else hit & 3
                plan = destination.plan(message, qos)
                if plan == NOW:
                    now.append((destination, hit & 0xFC | qos))
                elif plan == KEEP and self.admits(destination, message, qos, origin):
                    # It may be there already, by way of a shared subscription.
                    if stored and (before := stored.get(destination.backlog)):
                        hit, qos = hit | before, max(qos, before & 3)
                    stored[destination.backlog] = hit & 0xFC | qos
        retain = message.retain
        if retain and not message.size:
            for neighbour in self.neighbours:  # any may hold a copy, even if we have none
                options = neighbour is not origin and neighbour.tombstone(message)
                if options and self.admits(neighbour, message, message.qos):
                    stored[neighbour.backlog] = options
        if retain and not (self.retainer.has_room(message) and self.allows(message, None)):
            retain = False
            self.refuse(message.qos, "retained_limit", "there are too many retained topics")
        if (stored or retain or receipt) and not (whole and self.refusal):
            self._store(message, stored, retain, None if self.refusal else receipt)
        if whole and self.refusal:
            return FULL
        for destination, options in now:
            destination.deliver(message, options)
        if retain:
            self.on_retain(message, origin)
        if self.refusal:
            return FULL
        return ACCEPTED if now or stored or retain else NOBODY

    def trim(self, backlog: "Backlog") -> None:
        """Bring a backlog within its quota, as far as it has messages that may be dropped."""
        while backlog.count > 1 and (
            backlog.size > backlog.quota or backlog.count > backlog.count_max > 0
        ):
            if not backlog.shed():
                break
            self.monitor.count("dropped/oldest" if backlog.drop_oldest else "dropped/gave_way")

    def admits(
        self, destination: "Destination", message: "Message", qos: int, origin: object = None
    ) -> bool:
        """Tell whether a backlog has room for a message; count it as refused if not."""
        backlog = destination.backlog
        if backlog.drop_oldest:
            return True
        size = backlog.size - backlog.direct_size + MESSAGE_BYTES + message.size
        size += len(message.topic) + len(message.properties)
        if size > backlog.quota or not self.allows(message, backlog):
            if qos and backlog.size == backlog.direct_size and origin in self.neighbours:
                return True  # it was acknowledged elsewhere, and would block its link for ever
            self.refuse(qos, "backlog_full", "backlog %r is full" % backlog.name)
            return False
        if size * 2 < backlog.quota:
            destination.warned = False
        elif size * 5 > backlog.quota * 4 and not destination.warned:
            destination.warned = True
            text = "backlog %r is 80%% full; once full, its publishers are refused" % backlog.name
            self.monitor.event("backlog/filling", text, True)
        return True

    def refuse(self, qos: int, cause: str, text: str) -> None:
        self.monitor.count(("refused/" if qos else "dropped/") + cause)
        if qos:
            self.refusal = text

    def _store(
        self,
        message: "Message",
        stored: "dict[Backlog, int]",
        retain: bool,
        receipt: "Receipt | None",
    ) -> None:
        kept = retain and self.retainer.is_news(message)
        if stored or (kept and (message.qos or message.upload)):
            durable = receipt if receipt and receipt[0].kind else None
            try:
                self.store.add(message, stored, kept, durable)
                kept = False
            except StoreError as error:
                promised = (kept and message.qos) or any(options & 3 for options in stored.values())
                self.refuse(promised, "store_full", str(error))
                if promised or message.upload:
                    return
            for backlog in stored:
                self.trim(backlog)
                self.destinations[backlog.id].wake()
        if retain:
            self.retainer.settle(message, kept)
        if receipt and receipt[0].marks is not receipt[1]:
            receipt[0].set_marks(receipt[1])
