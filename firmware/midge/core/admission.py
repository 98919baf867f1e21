"""Decides which backlogs have room for a message, and what follows when one has none.

A full backlog takes nothing new and stops nothing else. Its gap is recorded, unless the
publisher can be left with the message at no cost to anybody else: see docs/guarantees.md.
"""

from midge.compat import const
from midge.core.destination import Destination, name_of
from midge.core.losses import RETAINED, Losses
from midge.core.registry import Registry
from midge.core.retainer import Retainer
from midge.core.wear import FILLING, NO_RAM, REPLACING, Wear
from midge.errors import StoreError
from midge.message import Message
from midge.store.backlog import DROP_OLDEST, REFUSE, SHORT_BYTES, Backlog
from midge.store.records import MESSAGE_BYTES
from midge.topics import vpn

_DELETION_BYTES = const(128)  # A spool may pass its quota by this much for each retained topic.
_STALLED_SECONDS = const(60)  # A link waits this long for a consumer that takes nothing.
_VPN_SECONDS = const(2)  # It waits only this long for a VPN, as other VPNs are waiting behind.


class Admission:
    def __init__(self, registry: Registry, retainer: Retainer, losses: Losses, wear: Wear) -> None:
        self._registry = registry
        self._retainer = retainer
        self._losses = losses
        self._wear = wear
        # The backlogs that have no room for the message being routed, each with the QoS at which
        # it wanted the message and the cause. None stands for the retained table.
        self.missed: dict[Backlog | None, tuple[int, str]] = {}

    def admits(
        self, destination: Destination, message: Message, qos: int, origin: object = None
    ) -> bool:
        """Tell whether a backlog's quota has room for a message."""
        if destination.backlog.when_full == DROP_OLDEST:
            return True
        size = destination.backlog.size - destination.backlog.direct_size  # Direct ones give way.
        size += MESSAGE_BYTES + message.size + len(message.topic) + len(message.properties)
        # The absent sessions that have filled a VPN's quota must not stop its connected ones.
        if size <= destination.backlog.quota and (
            (size < SHORT_BYTES and destination.online)
            or self._registry.allows(message, destination.backlog)
        ):
            if destination.is_filling or size * 5 > destination.backlog.quota * 4:
                self._note_size(destination, size)
            return True
        if self._is_needed_deletion(destination, message, size):
            return True
        # An empty backlog takes even too large a message that a neighbour has acknowledged.
        return (
            qos > 0
            and destination.backlog.size == destination.backlog.direct_size
            and origin in self._registry.neighbours
        )

    def _note_size(self, destination: Destination, size: int) -> None:
        if not destination.is_filling:
            destination.is_filling = True
            text = "backlog %r is 80%% full" % destination.backlog.name.decode()
            self._registry.monitor.event("backlog/filling", text, True)
        elif size * 2 < destination.backlog.quota:
            destination.is_filling, destination.waited_for = False, None

    def _is_needed_deletion(self, destination: Destination, message: Message, size: int) -> bool:
        """A value that was skipped can be compared later, but a deletion leaves no trace."""
        registry = self._registry
        if message.size or not message.retain or destination not in registry.neighbours:
            return False
        is_spare = size < destination.backlog.quota + registry.limits.retained * _DELETION_BYTES
        return is_spare and self._retainer.get(message.topic) is not None

    def may_have_room(self, message: Message, topic: bytes) -> bool:
        """Tell whether to store a large payload. A refused one is resent, and wears the flash."""
        registry, needs_store = self._registry, False
        if not message.qos:
            if not self._wear.allows(NO_RAM):
                return False
            self._wear.note(message)  # Its chunks are written even if nobody keeps it.
        count = 0 if message.retain or message.topic.startswith(b"$") else registry.match(topic)
        for place in range(count):
            destination = registry.destinations.get(registry.trie.hits[place] >> 8)
            if destination is None or destination.backlog.when_full == DROP_OLDEST:
                return True
            guaranteed = destination.backlog.size - destination.backlog.direct_size
            if not guaranteed or guaranteed + message.size <= destination.backlog.quota:
                if guaranteed <= self._lag_bytes(destination):
                    return True
                needs_store = True
        store = registry.store
        try:
            return count <= 0 or (needs_store and store.has_room_for(message, store.headroom))
        except StoreError:  # Making room writes, and the flash is failing.
            return False

    def miss(self, backlog: Backlog | None, qos: int, cause: str) -> None:
        """Note that the message being routed will not reach a destination that wants it."""
        if backlog not in self.missed or qos > self.missed[backlog][0]:
            self.missed[backlog] = qos, cause

    def fit(self, message: Message, stored: dict[Backlog, int]) -> None:
        """Take out the backlogs for which the store has no room, the long ones first."""
        store = self._registry.store
        if not (message.qos or self._wear.allows(REPLACING)):
            self._ration(message, stored)
        if stored and not store.has_room_for(message, store.headroom):
            self._shrink(message, stored)

    def _shrink(self, message: Message, stored: dict[Backlog, int]) -> None:
        """The store is down to its headroom, so keep only the backlogs that may use that."""
        store, destinations = self._registry.store, self._registry.destinations
        for backlog in list(stored):
            size, destination = backlog.size + message.size, destinations[backlog.id]
            spared = 0 if destination.online and size <= SHORT_BYTES else store.headroom // 2
            if size > self._lag_bytes(destination) or not store.has_room_for(message, spared):
                self.miss(backlog, stored.pop(backlog) & 3, "store_full")

    def _lag_bytes(self, destination: Destination) -> int:
        """Return how long a backlog may be and still use the headroom."""
        # A connected consumer may fall behind in a burst, but it may also have stalled.
        return max(SHORT_BYTES, destination.online * self._registry.store.headroom_bytes() // 3)

    def _ration(self, message: Message, stored: dict[Backlog, int]) -> None:
        """Beyond the wear budget, a Direct message goes only where it pushes no other out."""
        if message.first_chunk or (message.retain and not message.size):
            return  # The first is on flash already, and a lost deletion would never be mended.
        size, store = MESSAGE_BYTES + len(message.topic) + message.size, self._registry.store
        is_tight = store.used_bytes() > store.spool_bytes() // 8 * 7  # Then some give way early.
        for backlog in list(stored):
            is_full = backlog.size + size > backlog.quota or 0 < backlog.count_max <= backlog.count
            if (
                is_full
                or (is_tight and backlog.size > SHORT_BYTES)
                or not self._wear.allows(FILLING)
            ):
                self.miss(backlog, stored.pop(backlog) & 3, "wear")

    def refusal(self, message: Message, origin: object, is_taken: bool) -> str:
        """Return why the publisher has to keep a message that some have missed, or nothing."""
        registry = self._registry
        is_link = origin in registry.neighbours
        retries = not is_taken and isinstance(origin, Destination) and origin.retries()
        for backlog, (qos, cause) in self.missed.items():
            if backlog is None:
                refuses = retries
            elif is_link:
                refuses = self._is_worth_waiting_for(registry.destinations[backlog.id], message)
            else:
                refuses = retries or backlog.when_full == REFUSE
            if qos and refuses and not message.is_last_try:
                registry.monitor.blame("refused/" + cause, name_of(origin), message.topic)
                if backlog is None:
                    return "there is no room for another retained topic"
                full = "is full" if cause == "backlog_full" else "has no room in the store"
                return "backlog %r %s" % (backlog.name.decode(), full)
        return ""

    def record(self, message: Message, origin: object) -> bool:
        """Record the gaps, and tell whether any backlog has missed a Guaranteed delivery."""
        registry, was_promised = self._registry, False
        for backlog, (qos, cause) in self.missed.items():
            registry.monitor.blame("dropped/" + cause, name_of(origin), message.topic)
            if backlog is None:
                self._losses.note(RETAINED, b"", 1, qos > 0)
            elif not backlog.expendable:
                self._losses.note(backlog.kind, backlog.name, 1, qos > 0)
            was_promised |= qos > 0
        return was_promised

    def _is_worth_waiting_for(self, destination: Destination, message: Message) -> bool:
        """Tell whether a link should wait for room, which delays every message behind it."""
        registry, backlog = self._registry, destination.backlog
        if destination.leads_up and not any(
            other.leads_up and other.online and other is not destination
            for other in registry.neighbours
        ):
            return True
        is_in_vpn = vpn.is_inside(message.topic) and destination not in registry.neighbours
        if backlog.when_full == REFUSE and not is_in_vpn:
            return True
        if not destination.online:
            return False
        waited, uptime = destination.waited_for, registry.clock.uptime
        if not waited or (waited[1] != backlog.position and not is_in_vpn):
            waited = destination.waited_for = uptime, backlog.position
        return uptime - waited[0] < (_VPN_SECONDS if is_in_vpn else _STALLED_SECONDS)
