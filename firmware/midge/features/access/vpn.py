"""Message VPNs: separate sets of topics, made of hidden topic levels and a quota.

topics/vpn.py spells the levels. A backlog belongs to a VPN if its name does.
"""

from midge.compat import TYPE_CHECKING, Mapping, const
from midge.core.destination import Destination
from midge.core.router import Router
from midge.message import Message
from midge.store.backlog import Backlog
from midge.store.records import MESSAGE_BYTES, read_message, topic_of
from midge.topics.vpn import name_in

if TYPE_CHECKING:
    from midge.settings import Table

_RECOUNT_SECONDS = const(60)
_OWN_STAMP_BYTES = const(18)  # A longer stamp has a route, so its message came over a link.


def _weight(message: Message) -> int:
    return MESSAGE_BYTES + len(message.topic) + len(message.properties) + message.size


def _retained_weight(message: Message | None) -> int:
    """A copy of another node's value is a cache that gives way, so it counts for nothing."""
    is_own = message is not None and len(message.stamp) <= _OWN_STAMP_BYTES
    return _weight(message) if message and message.size and is_own else 0


class Vpn:
    _short_at = -2  # At this uptime the size quota last refused a message.

    def __init__(self, router: Router, name: str, settings: dict[str, int], shares: int) -> None:
        self._router = router
        self.name = name
        self._settings = settings
        self._shares = shares  # The clients that are in no VPN get one too.
        self._queued_bytes = router.store.size  # This upper bound is recounted when it matters.
        self._count_retained()

    def quota(self, key: str) -> int:
        """The default is a share of the node's limit, which is known only once it has started."""
        if key in self._settings:
            return self._settings[key]
        limits = self._router.limits
        if key == "size":
            return self._router.store.size // 100 * limits.backlog_percent // self._shares
        most: int = getattr(limits, key) + limits.clients * (key == "sessions")
        return most // self._shares

    def owns(self, name: bytes) -> bool:
        return name_in(name) == self.name

    def has_all_sessions(self, sessions: Mapping[bytes, Destination], persistent: bool) -> bool:
        """The quota bounds the persistent sessions, and apart from them the connected ones."""
        most = self.quota("sessions")
        return len(sessions) >= most and most <= sum(
            self.owns(name) and bool(session.backlog.kind if persistent else session.online)
            for name, session in sessions.items()
        )

    def is_short(self) -> bool:
        return self._router.clock.uptime - self._short_at <= 1

    def has_all_subscriptions(self) -> bool:
        router, most = self._router, self.quota("subscriptions")
        if router.trie.count < most:
            return False
        members = [each for each in router.destinations.values() if self.owns(each.backlog.name)]
        return sum(router.trie.count_of(member.id) for member in members) >= most

    def allows(self, message: Message, backlog: Backlog | None) -> bool:
        """Tell whether a message may join a backlog, or be retained if that is None."""
        self._count_last_retained()
        if backlog:
            allowed = not self.owns(backlog.name) or self._fits(_weight(message))
            self._queued_bytes += _weight(message) * allowed
        else:
            allowed = self._may_retain(message)
            if not allowed and self._router.clock.uptime - self._counted_at >= _RECOUNT_SECONDS:
                self._count_retained()  # Some values may have expired.
                allowed = self._may_retain(message)
        if not allowed:
            self._router.monitor.blame("refused/vpn_quota", self.name.encode(), message.topic)
        return allowed

    def _fits(self, size: int) -> bool:
        room = self.quota("size") - self._retained_bytes - size
        if self._queued_bytes > room:
            backlogs = self._router.store.catalog.backlogs.values()
            self._queued_bytes = sum(b.size - b.direct_size for b in backlogs if self.owns(b.name))
        if self._queued_bytes > room:
            self._short_at = self._router.clock.uptime
        return self._queued_bytes <= room

    def _may_retain(self, message: Message) -> bool:
        before = _retained_weight(self._router.retainer.get(message.topic))
        self._uncounted = message.topic, before
        growth = _retained_weight(message) - before
        has_slot = before or self._retained < self.quota("retained")
        return growth <= 0 or bool(has_slot and self._fits(growth))

    def _count_last_retained(self) -> None:
        """Account for what became of the last retained message, which others may have refused."""
        topic, before = self._uncounted
        if topic:
            after = _retained_weight(self._router.retainer.get(topic))
            self._retained += bool(after) - bool(before)
            self._retained_bytes += after - before
            self._uncounted = b"", 0

    def _count_retained(self) -> None:
        router = self._router
        router.retainer.flush()
        self._retained = self._retained_bytes = 0
        self._uncounted = b"", 0
        self._counted_at = router.clock.uptime
        for record in router.store.retained.scan():
            router.store.progress()
            if self.owns(topic_of(record)) and (weight := _retained_weight(read_message(record))):
                self._retained += 1
                self._retained_bytes += weight


def make_vpns(router: Router, entries: "list[Table]") -> dict[str, Vpn]:
    """Return the VPNs by name, and have the router ask their quotas."""
    vpns = {each["name"]: Vpn(router, each["name"], each, len(entries) + 1) for each in entries}

    def allows(message: Message, backlog: Backlog | None) -> bool:
        vpn = vpns.get(name_in(message.topic))
        return not vpn or vpn.allows(message, backlog)

    router.hooks.quotas.append(allows)
    return vpns
