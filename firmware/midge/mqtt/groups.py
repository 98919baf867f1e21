"""The members of a shared subscription, who take turns. A message joins one member's session."""

from midge.compat import TYPE_CHECKING
from midge.core.destination import Destination
from midge.mqtt.session import SHARED, shared_filter

if TYPE_CHECKING:
    from midge.message import Message
    from midge.mqtt.session import Session


class Group:
    def __init__(self) -> None:
        self.members: list[Member] = []  # The longest wait comes first.
        self._message: Message | None = None

    def choose(self, message: "Message") -> "Member":
        """Return whose turn it is: a member with room, or else a connected one, or else any."""
        members = self.members
        if message is not self._message:  # Every member asks, and the first starts the turn.
            self._message = message
            chosen = max(members, key=lambda member: member.readiness(message.qos))
            members.append(chosen)  # This may need heap, so it comes first.
            members.remove(chosen)
        return members[-1]


class Member(Destination):
    """Has an id of its own in the trie, but uses its session's backlog."""

    def __init__(self, session: "Session", groups: "dict[bytes, Group]", key: bytes) -> None:
        self.router = router = session.router
        self.session, self.backlog = session, session.backlog
        self.compiled = shared_filter(key)
        self._groups, self._key, self.options = groups, key, 0
        session.shares = session.shares or {}
        self.id = router.new_id()
        session.shares[key] = self  # From here on, remove() undoes whatever has been done.

    def join(self, options: int, tag: int) -> None:
        """Join the group, or change the options. After a MemoryError it may be repeated."""
        router, self.options = self.router, options
        router.destinations[self.id] = self
        members = self._groups.setdefault(self._key, Group()).members
        router.trie.add(self.compiled, self.id, options | SHARED, tag)
        if self not in members:
            members.insert(0, self)
        router.announce_interest(self, self.compiled)

    def readiness(self, qos: int) -> int:
        return self.session.online + self.session.has_room(min(qos, self.options & 3))

    def pick(self, message: "Message", options: int, origin: object) -> "Destination | None":
        group = self._groups.get(self._key)
        return self.session if group and group.members and group.choose(message) is self else None

    def remove(self) -> None:
        self.router.announce_interest(self, self.compiled)  # This needs heap, so it is first.
        del self.session.shares[self._key]
        group = self._groups.get(self._key)
        if group is not None:
            if self in group.members:
                group.members.remove(self)
            if not group.members:
                del self._groups[self._key]
        self.router.abandon(self.id)
