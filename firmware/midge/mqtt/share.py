"""Shared subscriptions (4.8.2): $share/GROUP/FILTER.

The members of a group take turns, and a message then belongs to that member's session. A session
remembers each membership as a key: an exception filter that matches no topic. That makes the
membership exactly as durable as the session.
"""

from midge.core.destination import ECHO, Destination
from midge.message import Message
from midge.mqtt.prefixes import ClientPrefix
from midge.mqtt.session import SHARED, Session, shared_filter
from midge.mqtt.wire import PROTOCOL_ERROR, ProtocolError
from midge.topics.filters import is_exception

_KEY_START = b"\xfe$share/"


class Group:
    def __init__(self) -> None:
        self.members: list[Member] = []  # The longest wait comes first.
        self._message: Message | None = None

    def choose(self, message: Message) -> "Member":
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

    def __init__(self, session: Session, groups: dict[bytes, Group], key: bytes) -> None:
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

    def pick(self, message: Message, options: int, origin: object) -> Destination | None:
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


class Shares(ClientPrefix):
    may_publish = may_subscribe = False

    def __init__(self) -> None:
        self._groups: dict[bytes, Group] = {}

    def subscribe(self, session: Session, text: bytes, options: int, tag: int) -> int:
        if not options & ECHO:  # 3.8.3.1
            raise ProtocolError(PROTOCOL_ERROR)
        head, rest = _split(text)
        compiled = session.grant(rest, True)
        if is_exception(compiled):
            raise ValueError
        session.subscribe(head + compiled, options, tag)
        self._join(session, head + compiled, options, tag)
        return options & 3

    def unsubscribe(self, session: Session, text: bytes) -> bool:
        head, rest = _split(text)
        key = head + session.compile(rest)
        was_there = session.unsubscribe(key)
        if key in session.shares:
            session.shares[key].remove()
        return was_there

    def rejoin(self, session: Session) -> None:
        """Restore the memberships that a restart, or a lack of heap or flash, has undone."""
        filters = session.router.trie.filters(session.id)
        for key, options, tag in [each for each in filters if each[0].startswith(_KEY_START)]:
            self._join(session, key, options, tag)

    def _join(self, session: Session, key: bytes, options: int, tag: int) -> None:
        member = session.shares.get(key)
        if not isinstance(member, Member):
            member = Member(session, self._groups, key)
        member.join(options, tag)


def _split(text: bytes) -> tuple[bytes, bytes]:
    """Return the start of a key, and the filter. Raises ValueError."""
    _, name, rest = text.split(b"/", 2)
    if not name or b"+" in name or b"#" in name:
        raise ValueError
    return _KEY_START + name + b"/", rest
