"""Takes each message to its destinations: at once, by way of the store, or not at all.

A Guaranteed message is stored for every destination that cannot take it now.
admission.py says what happens where there is no room for it.
"""

from midge.clock import Clock
from midge.compat import TYPE_CHECKING, const
from midge.core.admission import Admission
from midge.core.destination import KEEP, NOW, Destination, name_of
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
        self._is_retaining = False  # The message being routed becomes its topic's value.
        store.on_shed = self._on_shed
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
        if not message.topic.startswith(b"$SYS/"):
            self.monitor.received += 1
            self.monitor.received_bytes += len(message.topic) + message.size
        reason = self._intercept(message, origin, receipt) if message.topic[0] == _DOLLAR else None
        if reason is not None:
            return reason
        count = self.match(message.topic, origin)
        if count < 0:
            self.monitor.blame("refused/forbidden", name_of(origin), message.topic)
            return FORBIDDEN
        now, stored = self._plan(message, origin, count)
        reason = ACCEPTED if now else NOBODY
        if stored or receipt or message.retain or self.admission.missed:
            reason = self._keep(message, origin, reason, stored, whole, receipt)
        if whole and self.refusal:
            return FULL
        if now:
            self._deliver(message, now)
        if stored or message.retain:
            self._announce(message, origin, stored)
        return FULL if self.refusal else reason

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

    def _plan(self, message: Message, origin: object, count: int) -> "tuple[Takers, Keepers]":
        """Sort the trie's hits into those who take the message now, later, or not at all."""
        if self.admission.missed:
            self.admission.missed.clear()
        self.refusal, self.copied = "", 0
        now: Takers = []
        stored: Keepers = {}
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
                is_worn = not (message.qos or self.wear.allows(NO_RAM))
                self.admission.miss(destination.backlog, qos, "wear" if is_worn else cause)
            elif plan == NOW:
                now.append((destination, hit & 0xFC | qos))
            elif plan == KEEP and self.admission.admits(destination, message, qos, origin):
                # A shared subscription may have chosen the same backlog already.
                if stored and (before := stored.get(destination.backlog)):
                    hit, qos = hit | before, max(qos, before & 3)
                stored[destination.backlog] = hit & 0xFC | qos
            elif plan == KEEP:
                self.admission.miss(destination.backlog, qos, "backlog_full")
        return now, stored

    def _keep(
        self,
        message: Message,
        origin: object,
        reason: int,
        stored: "Keepers",
        whole: bool,
        receipt: "Receipt | None",
    ) -> int:
        """Store the message where there is room, record who misses it, and return the reason."""
        try:
            retain = message.retain and self._plan_retaining(message, origin, stored)
            if stored:
                self.admission.fit(message, stored)
            if stored or retain:
                reason = ACCEPTED
            if self.admission.missed:
                reason = self._account_for_missed(message, origin, reason, receipt)
                message.asker = None
            if stored and self.handover is not None and self.handover.take(message, stored):
                stored.clear()
                reason = HANDED_OVER
            elif (stored or retain or receipt) and not (whole and self.refusal):
                self._store(message, stored, retain, None if self.refusal else receipt)
        except StoreError as error:
            retain, reason = False, ACCEPTED
            self._fail(message, origin, stored, error)
        self._is_retaining = retain
        return reason

    def _announce(self, message: Message, origin: object, stored: "Keepers") -> None:
        """This may need heap, so it comes last: after a receipt nobody sends the message again."""
        listeners = self.hooks.on_retain if self._is_retaining else ()
        for backlog in stored:
            self.destinations[backlog.id].wake()
            self.trim(backlog)
        for listener in listeners:
            listener(message, origin)

    def _plan_retaining(self, message: Message, origin: object, stored: "Keepers") -> bool:
        """Tell whether a message becomes its topic's value. A deletion goes to every neighbour."""
        for neighbour in () if message.size else self.neighbours:  # Any of them may have a copy.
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

    def _deliver(self, message: Message, now: "Takers") -> None:
        is_lost = False
        for destination, options in now:
            try:
                destination.deliver(message, options)
            except SHORTAGES:
                is_lost |= not destination.starve()
        if is_lost:  # Its publisher must not be acknowledged.
            raise MemoryError

    def _account_for_missed(
        self, message: Message, origin: object, reason: int, receipt: "Receipt | None"
    ) -> int:
        self.refusal = self.admission.refusal(message, origin, reason == ACCEPTED)
        if self.refusal or not self.admission.record(message, origin):
            return reason
        if receipt:  # A receipt with no record of the gap would hide the loss after a cut.
            self.losses.save()
            self.store.commit()
        return SKIPPED

    def _store(
        self, message: Message, stored: "Keepers", retain: bool, receipt: "Receipt | None"
    ) -> None:
        kept = retain and self.retainer.is_news(message)
        if stored or (kept and (message.qos or message.first_chunk)):
            self.store.add(message, stored, kept, receipt if receipt and receipt[0].kind else None)
            self.wear.note(message)
            kept = False
        if retain and not self.retainer.set_value(message, kept):
            self.monitor.blame("dropped/wear", b"", message.topic)
            self.losses.note(RETAINED, b"", 1, False)
        if receipt and receipt[0].marks is not receipt[1]:
            receipt[0].set_marks(receipt[1])

    def _fail(self, message: Message, origin: object, stored: "Keepers", error: StoreError) -> None:
        """Refuse or drop a message because the flash is failing."""
        if message.qos:
            self.refusal = str(error)
        else:
            for backlog in stored:
                self.losses.note(backlog.kind, backlog.name, 1, False)
        outcome = "refused" if message.qos else "dropped"
        self.monitor.blame(outcome + "/store_full", name_of(origin), message.topic)

    def _on_shed(self, backlog: Backlog, was_guaranteed: bool) -> None:
        if not (backlog.expendable or backlog.count_max):  # Those keep only the newest on purpose.
            self.losses.note(backlog.kind, backlog.name, 1, was_guaranteed)
