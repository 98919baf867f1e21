"""Takes each message to its destinations: at once, by way of the store, or not at all.

A Guaranteed message is stored for every destination that cannot take it now.
admission.py says what happens where there is no room for it.
"""

from midge.compat import TYPE_CHECKING, const
from midge.core.admission import Admission
from midge.core.agenda import Agenda
from midge.core.destination import KEEP, NOW, name_of
from midge.core.hooks import Hooks
from midge.core.losses import Losses
from midge.core.retainer import Retainer
from midge.errors import SHORTAGES, StoreError
from midge.memory import Memory

if TYPE_CHECKING:
    from collections.abc import Callable

    from midge.clock import Clock
    from midge.core.destination import Destination
    from midge.limits import Limits
    from midge.message import Message
    from midge.monitor import Monitor
    from midge.store.backlog import Backlog
    from midge.store.store import Receipt, Store

# What became of a message, in MQTT 5's reason codes.
ACCEPTED = const(0x00)
NOBODY = const(0x10)
FORBIDDEN = const(0x87)
NO_SUCH_QUEUE = const(0x90)
FULL = const(0x97)  # The publisher has to keep it.
SKIPPED = const(0x197)  # Some have missed it, and that is on record. MQTT 5 is told the low byte.


def _ignore(*_: object) -> None:
    pass


class Router:
    guards_inboxes = False  # see mqtt/inbox.py

    def __init__(
        self, name: str, store: "Store", clock: "Clock", limits: "Limits", monitor: "Monitor"
    ) -> None:
        self.store = store
        self.trie = store.catalog.trie
        self.clock = clock
        self.limits = limits
        self.monitor = monitor
        self.hooks = Hooks()
        self.agenda = Agenda(monitor)
        self.memory = Memory()
        self.copied = 0  # bytes of the message being routed that outboxes may have to hold
        self.scanning = 0  # the id of the subscriber that last started a retained scan
        self.retainer = Retainer(store, clock, limits, monitor)
        self.admission = Admission(self)
        self.losses = Losses(self, name)
        store.on_shed = self._on_shed
        self.destinations: dict[int, Destination] = {}
        self.neighbours: list[Destination] = []  # links and upstream brokers
        self.spare_ids: list[int] = []
        self._next_id = 0
        self.refusal = ""  # why the last FULL was returned
        # Sees each message on a $ topic first. Returns its reason code, or None to have it routed.
        self.intercept: Callable[[Message, object], int | None] = _ignore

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

    def allows(self, message: "Message", backlog: "Backlog | None") -> bool:
        """Tell whether every quota lets a message join a backlog, or be retained if it is None."""
        for quota in self.hooks.quotas:  # noqa: SIM110 - A generator would allocate.
            if not quota(message, backlog):
                return False
        return True

    def reclaim_filters(self, asker: "Destination") -> bool:
        return any(reclaim(asker) for reclaim in self.hooks.filter_reclaimers)

    def announce_interest(self, destination: "Destination", compiled: bytes) -> None:
        for listener in self.hooks.on_interest:
            listener(destination, compiled)

    def route(
        self,
        message: "Message",
        origin: object = None,
        whole: bool = False,
        receipt: "Receipt | None" = None,
    ) -> int:
        """Route a message, and return ACCEPTED, NOBODY, SKIPPED, FORBIDDEN or FULL.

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
            self.monitor.blame("refused/forbidden", name_of(origin), message.topic)
            return FORBIDDEN
        missed = self.admission.missed
        if missed:
            missed.clear()
        self.refusal, self.copied = "", 0
        now: list[tuple[Destination, int]] = []
        stored: dict[Backlog, int] = {}  # with the options for its delivery
        self._plan(message, origin, count, now, stored)
        try:
            retain = message.retain and self._plan_retaining(message, origin, stored)
            if stored:
                self.admission.fit(message, stored)
            reason = ACCEPTED if now or stored or retain else NOBODY
            if missed:
                reason = self._account_for_missed(message, origin, reason, receipt)
            if (stored or retain or receipt) and not (whole and self.refusal):
                self._store(message, stored, retain, None if self.refusal else receipt)
        except StoreError as error:
            retain, reason = False, ACCEPTED
            self._fail(message, origin, stored, error)
        if whole and self.refusal:
            return FULL
        if now:
            self._deliver(message, now)
        for backlog in stored:  # Only now, as after a receipt nobody sends the message again.
            self.destinations[backlog.id].wake()
            self.trim(backlog)
        for listener in self.hooks.on_retain if retain else ():
            listener(message, origin)
        return FULL if self.refusal else reason

    def trim(self, backlog: "Backlog") -> None:
        """Bring a backlog within its quota, as far as it has messages that may be dropped."""
        while backlog.count > 1 and (
            backlog.size > backlog.quota or backlog.count > backlog.count_max > 0
        ):
            if not self.store.shed(backlog):
                break

    def _plan(
        self,
        message: "Message",
        origin: object,
        count: int,
        now: "list[tuple[Destination, int]]",
        stored: "dict[Backlog, int]",
    ) -> None:
        """Sort the trie's hits into those who take the message now, later, or not at all."""
        audience = message.audience
        for place in range(count):
            hit = self.trie.hits[place]
            if audience is not None and hit >> 8 not in audience:
                continue
            destination = self.destinations.get(hit >> 8)
            if destination is not None:
                destination = destination.pick(message, hit & 0xFF, origin)
            if destination is None:
                continue
            qos = message.qos if message.qos < hit & 3 else hit & 3
            plan = destination.plan(message, qos)
            if plan and message.first_chunk < 0:
                is_admitted = self.admission.admits(destination, message, qos, origin)
                cause = "store_full" if is_admitted else "backlog_full"
                self.admission.miss(destination.backlog, qos, cause)
            elif plan == NOW:
                now.append((destination, hit & 0xFC | qos))
            elif plan == KEEP and self.admission.admits(destination, message, qos, origin):
                # It may be there already, by way of a shared subscription.
                if stored and (before := stored.get(destination.backlog)):
                    hit, qos = hit | before, max(qos, before & 3)
                stored[destination.backlog] = hit & 0xFC | qos
            elif plan == KEEP:
                self.admission.miss(destination.backlog, qos, "backlog_full")

    def _plan_retaining(
        self, message: "Message", origin: object, stored: "dict[Backlog, int]"
    ) -> bool:
        """Tell whether a message becomes its topic's value. A deletion goes to every neighbour."""
        for neighbour in () if message.size else self.neighbours:  # Any may hold a copy.
            options = neighbour is not origin and neighbour.tombstone(message)
            if options and self.admission.admits(neighbour, message, message.qos):
                stored[neighbour.backlog] = options
            elif options:
                self.admission.miss(neighbour.backlog, message.qos, "backlog_full")
        if message.is_passing:
            return False
        if (
            message.first_chunk >= 0
            and self.retainer.has_room(message)
            and self.allows(message, None)
        ):
            return True
        if message.stamp:  # A copy of another node's value is only a cache.
            self.store.retained.lacks_copies = True
            self.retainer.drop(message.topic)
        else:
            self.admission.miss(None, message.qos, "retained_limit")
        return False

    def _deliver(self, message: "Message", now: "list[tuple[Destination, int]]") -> None:
        is_lost = False
        for destination, options in now:
            try:
                destination.deliver(message, options)
            except SHORTAGES:
                is_lost |= not destination.starve()
        if is_lost:  # Its publisher must not be acknowledged.
            raise MemoryError

    def _account_for_missed(
        self, message: "Message", origin: object, reason: int, receipt: "Receipt | None"
    ) -> int:
        self.refusal = self.admission.refusal(message, origin, reason == ACCEPTED)
        if self.refusal or not self.admission.record(message, origin):
            return reason
        if receipt:  # It must not outlive the record of the gap, or nobody would try again.
            self.losses.save()
            self.store.commit()
        return SKIPPED

    def _store(
        self,
        message: "Message",
        stored: "dict[Backlog, int]",
        retain: bool,
        receipt: "Receipt | None",
    ) -> None:
        kept = retain and self.retainer.is_news(message)
        if stored or (kept and (message.qos or message.first_chunk)):
            self.store.add(message, stored, kept, receipt if receipt and receipt[0].kind else None)
            kept = False
        if retain:
            self.retainer.set_value(message, kept)
        if receipt and receipt[0].marks is not receipt[1]:
            receipt[0].set_marks(receipt[1])

    def _fail(
        self, message: "Message", origin: object, stored: "dict[Backlog, int]", error: StoreError
    ) -> None:
        """The flash is failing, so not even a gap could be recorded."""
        if message.qos:
            self.refusal = str(error)
        else:
            for backlog in stored:
                self.losses.note(backlog.kind, backlog.name, 1, False)
        outcome = "refused" if message.qos else "dropped"
        self.monitor.blame(outcome + "/store_full", name_of(origin), message.topic)

    def _on_shed(self, backlog: "Backlog", was_guaranteed: bool) -> None:
        if not (backlog.expendable or backlog.count_max):  # These keep only the newest by design.
            self.losses.note(backlog.kind, backlog.name, 1, was_guaranteed)
