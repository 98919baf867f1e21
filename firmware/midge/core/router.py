"""Takes each message to its destinations: at once, by way of the store, or not at all.

A Guaranteed message is stored for every destination that cannot take it now.
admission.py says what happens where there is no room for it.
"""

from midge.clock import Clock
from midge.compat import TYPE_CHECKING, const
from midge.core.admission import Admission
from midge.core.destination import NOW, Destination, name_of
from midge.core.losses import RETAINED, Losses
from midge.core.registry import Registry
from midge.core.retainer import Retainer
from midge.core.wear import NO_RAM, Wear
from midge.errors import SHORTAGES, StoreError
from midge.limits import Limits
from midge.message import Message
from midge.monitor import Monitor
from midge.store.backlog import Backlog
from midge.store.store import Store
from midge.trap import Trap

if TYPE_CHECKING:
    from typing import TypeAlias

    from midge.store.store import Receipt

    # Those who get a message, each with the options for its delivery.
    Takers: TypeAlias = list[tuple[Destination, int]]
    Keepers: TypeAlias = dict[Backlog, int]

_DOLLAR = const(0x24)

# What became of a message, in MQTT 5's reason codes.
ACCEPTED = const(0x00)
NOBODY = const(0x10)
FORBIDDEN = const(0x87)
NO_SUCH_QUEUE = const(0x90)
FULL = const(0x97)  # The publisher has to keep it.
SKIPPED = const(0x197)  # A full backlog has missed it. MQTT 5 clients get the low byte.
HANDED_OVER = const(0x100)  # The handover will acknowledge it.


def _merge(options: int, other: int) -> int:
    """Return the options for one delivery that stands for two."""
    return (options | other) & ~3 | max(options & 3, other & 3)


class Router(Registry):
    def __init__(
        self, name: str, store: Store, clock: Clock, limits: Limits, monitor: Monitor
    ) -> None:
        super().__init__(store, clock, limits, monitor)
        self.copied = 0  # Outboxes may have to hold this many bytes of the message being routed.
        self.scanning = 0  # The subscriber with this id was the last to start a retained scan.
        self.wear = Wear(self)
        self.retainer = Retainer(self, self.wear)
        self.losses = Losses(self, name)
        self.admission = Admission(self, self.retainer, self.losses, self.wear)
        store.on_shed = self._on_shed
        self._trap = Trap(StoreError)
        # These are about the message being routed. As locals they would put frames on the heap.
        # So once route() has made its plan, nothing that it calls may route another message.
        self.targets: Keepers = {}
        self._takers: Takers = []
        self.origin: object = None
        self.receipt: Receipt | None = None
        self.reason = ACCEPTED
        self.is_whole = False  # If anybody has no room for it, nobody gets it.
        self._is_retaining = False  # It becomes its topic's value.
        self.refusal = ""  # This says why the last FULL was returned.

    def route(
        self,
        message: Message,
        origin: object = None,
        whole: bool = False,
        receipt: "Receipt | None" = None,
    ) -> int:
        """Route a message, and return ACCEPTED, NOBODY, SKIPPED, FORBIDDEN or FULL.

        After FULL every destination that had room has it, unless whole is set: then none has.
        Acknowledge only after the next commit. A receipt is recorded unless it is refused.
        A message that names its asker may also be HANDED_OVER.
        """
        if message.topic[0] != _DOLLAR or not message.topic.startswith(b"$SYS/"):
            self.monitor.received += 1
            self.monitor.received_bytes += len(message.topic) + message.size
        reason = self._intercept(message, origin, receipt) if message.topic[0] == _DOLLAR else None
        if reason is not None:
            return reason
        if not self._plan(message, origin):
            return FORBIDDEN
        self.reason = ACCEPTED if self._takers else NOBODY
        if self.targets or receipt or message.retain or self.admission.missed:
            self.is_whole, self.receipt = whole, receipt
            self._keep(message)
        if whole and self.refusal:
            return FULL
        if self._takers:
            self._deliver(message)
        # These may need heap, so they come last: after a receipt nobody sends the message again.
        if self.targets:
            self._announce(message)
        if self._is_retaining:
            self._tell_news(message)
        return FULL if self.refusal else self.reason

    def trim(self, backlog: Backlog) -> None:
        """Bring a backlog within its quota, as far as it has messages that may be dropped."""
        while backlog.count > 1 and (
            backlog.size > backlog.quota or backlog.count > backlog.count_max > 0
        ):
            if not self.store.shed(backlog):
                break

    def _intercept(self, message: Message, origin: object, receipt: "Receipt | None") -> int | None:
        """Return a reason code if the owner of the topic's $ prefix has dealt with the message."""
        reason = self.hooks.prefixes.within(message.topic).intercept(message, origin)
        if receipt and reason == ACCEPTED:
            receipt[0].set_marks(receipt[1])
        return reason

    def _plan(self, message: Message, origin: object) -> bool:
        """Find who takes a message now, later, or not at all. Return False if it is forbidden."""
        count, place = self.match(message.topic, origin), 0
        if count < 0:
            self.monitor.blame("refused/forbidden", name_of(origin), message.topic)
            return False
        if self.admission.missed:
            self.admission.missed.clear()
        if self._takers:
            self._takers.clear()
        if self.targets:  # clear() would free its table, and the next allocation search from there.
            self.targets = {}
        self.refusal, self.copied = "", 0
        self.origin, self._is_retaining = origin, False
        while place < count:
            self._choose(message, self.trie.hits[place])
            place += 1
        return True

    def _choose(self, message: Message, hit: int) -> None:
        """Plan for one of the trie's hits, which is a destination's id << 8 | its options."""
        if message.audience is not None and hit >> 8 not in message.audience:
            return
        destination = self.destinations.get(hit >> 8)
        if destination is not None:
            destination = destination.pick(message, hit & 0xFF, self.origin)
        if destination is None:
            return
        hit = hit & 0xFC | message.qos if message.qos < hit & 3 else hit & 0xFF
        plan = destination.plan(message, hit & 3)
        if plan == NOW and message.first_chunk >= 0:
            self._takers.append((destination, hit))
        elif plan:
            self._admit(message, destination, hit)

    def _admit(self, message: Message, destination: Destination, options: int) -> None:
        is_admitted = self.admission.admits(destination, message, options & 3, self.origin)
        if not is_admitted or message.first_chunk < 0:
            self._drop(message, destination.backlog, options & 3, is_admitted)
            return
        if self.targets:  # A shared subscription may have chosen the same backlog already.
            options = _merge(options, self.targets.get(destination.backlog, 0))
        self.targets[destination.backlog] = options

    def _drop(self, message: Message, backlog: Backlog, qos: int, has_room: bool) -> None:
        cause = "store_full" if has_room else "backlog_full"
        if message.first_chunk < 0 and not (message.qos or self.wear.allows(NO_RAM)):
            cause = "wear"
        self.admission.miss(backlog, qos, cause)

    def _keep(self, message: Message) -> None:
        """Store the message where there is room, and record who misses it."""
        with self._trap:
            self._is_retaining = message.retain and self._plan_retaining(message)
            if self.targets:
                self.admission.fit(message, self.targets)
            if self.targets or self._is_retaining:
                self.reason = ACCEPTED
            if self.admission.missed:
                self._account_for_missed(message)
                message.asker = None
            if (
                self.targets
                and self.handover is not None
                and self.handover.take(message, self.targets)
            ):
                self.targets.clear()
                self.reason = HANDED_OVER
            elif not (self.is_whole and self.refusal):
                self._store(message, None if self.refusal else self.receipt)
        if self._trap.error is not None:
            self._fail(message, self._trap.error)

    def _announce(self, message: Message) -> None:
        for backlog in self.targets:
            self.destinations[backlog.id].on_stored(message)
            self.trim(backlog)

    def _tell_news(self, message: Message) -> None:
        for listener in self.hooks.on_retain:
            listener(message, self.origin)

    def _plan_retaining(self, message: Message) -> bool:
        """Tell whether a message becomes its topic's value. A deletion goes to every neighbour."""
        for neighbour in () if message.size else self.neighbours:  # Any of them may have a copy.
            options = neighbour is not self.origin and neighbour.tombstone(message)
            if options and self.admission.admits(neighbour, message, message.qos):
                self.targets[neighbour.backlog] = options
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

    def _deliver(self, message: Message) -> None:
        is_lost = False
        for destination, options in self._takers:
            try:
                destination.deliver(message, options)
            except SHORTAGES:
                is_lost |= not destination.starve()
        if is_lost:  # Its publisher must not be acknowledged.
            raise MemoryError

    def _account_for_missed(self, message: Message) -> None:
        self.refusal = self.admission.refusal(message, self.origin, self.reason == ACCEPTED)
        if not self.refusal and self.admission.record(message, self.origin):
            self.reason = SKIPPED
            if self.receipt:  # One with no record of the gap would hide the loss after a cut.
                self.losses.save()
                self.store.commit()

    def _store(self, message: Message, receipt: "Receipt | None") -> None:
        kept = self._is_retaining and self.retainer.is_news(message)
        if self.targets or (kept and (message.qos or message.first_chunk)):
            durable = receipt if receipt and receipt[0].kind else None
            self.store.add(message, self.targets, kept, durable)
            self.wear.note(message)
            kept = False
        if self._is_retaining and not self.retainer.set_value(message, kept):
            self.monitor.blame("dropped/wear", b"", message.topic)
            self.losses.note(RETAINED, b"", 1, False)
        if receipt and receipt[0].marks is not receipt[1]:
            receipt[0].set_marks(receipt[1])

    def _fail(self, message: Message, error: Exception) -> None:
        """Refuse or drop a message because the flash is failing."""
        self._is_retaining, self.reason = False, ACCEPTED
        if message.qos:
            self.refusal = str(error)
        else:
            for backlog in self.targets:
                self.losses.note(backlog.kind, backlog.name, 1, False)
        outcome = "refused" if message.qos else "dropped"
        self.monitor.blame(outcome + "/store_full", name_of(self.origin), message.topic)

    def _on_shed(self, backlog: Backlog, is_guaranteed: bool) -> None:
        if not (backlog.expendable or backlog.count_max):  # Those keep only the newest on purpose.
            self.losses.note(backlog.kind, backlog.name, 1, is_guaranteed)
