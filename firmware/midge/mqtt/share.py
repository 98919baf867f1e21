"""Shared subscriptions (4.8.2): $share/GROUP/FILTER.

Each member has a seat in the trie, with its own options, and the seats of a
group take turns. The message then belongs to that member's session. The session
remembers its seat as an exception that matches no topic, which makes the seat
exactly as durable as the session.
"""

from midge.compat import TYPE_CHECKING
from midge.core.destination import ECHO, Destination
from midge.mqtt.prefixes import ClientPrefix
from midge.mqtt.session import SEAT, SHARED
from midge.mqtt.wire import PROTOCOL_ERROR, ProtocolError
from midge.topics.filters import is_exception

if TYPE_CHECKING:
    from midge.message import Message
    from midge.mqtt.session import Session


class Group:
    def __init__(self) -> None:
        self.seats: list[Seat] = []  # the one that has waited longest first
        self._message: Message | None = None

    def choose(self, message: "Message") -> "Seat":
        """Return whose turn it is: a member with room, or else a connected one, or else any."""
        seats = self.seats
        if message is not self._message:  # every seat asks, but only the first starts a turn
            self._message = message
            chosen = max(seats, key=lambda seat: seat.readiness(message.qos))
            seats.append(chosen)  # first, as it may need heap
            seats.remove(chosen)
        return seats[-1]


class Seat(Destination):
    """Has an id of its own, but its session's backlog."""

    def __init__(self, session: "Session", groups: "dict[bytes, Group]", key: bytes) -> None:
        self.router = router = session.router
        self.session, self.backlog = session, session.backlog
        self.compiled = key.split(b"/", 2)[2]
        self._groups, self._key, self.options = groups, key, 0
        session.seats = session.seats or {}
        self.id = router.new_id()
        session.seats[key] = self  # From here on, remove() undoes whatever has been done.

    def take(self, options: int, tag: int) -> None:
        """Join the group, or change the options. After a MemoryError it may be repeated."""
        router, self.options = self.router, options
        router.destinations[self.id] = self
        seats = self._groups.setdefault(self._key, Group()).seats
        router.trie.add(self.compiled, self.id, options | SHARED, tag)
        if self not in seats:
            seats.insert(0, self)
        router.announce_interest(self, self.compiled)

    def readiness(self, qos: int) -> int:
        return self.session.online + self.session.has_room(min(qos, self.options & 3))

    def pick(self, message: "Message", options: int, origin: object) -> "Destination | None":
        group = self._groups.get(self._key)
        return self.session if group and group.seats and group.choose(message) is self else None

    def remove(self) -> None:
        self.router.announce_interest(self, self.compiled)  # first, as it needs heap
        del self.session.seats[self._key]
        group = self._groups.get(self._key)
        if group is not None:
            if self in group.seats:
                group.seats.remove(self)
            if not group.seats:
                del self._groups[self._key]
        self.router.abandon(self.id)


class Shares(ClientPrefix):
    may_publish = may_subscribe = False

    def __init__(self) -> None:
        self._groups: dict[bytes, Group] = {}

    def subscribe(self, session: "Session", text: bytes, options: int, tag: int) -> int:
        if not options & ECHO:  # 3.8.3.1
            raise ProtocolError(PROTOCOL_ERROR)
        head, rest = _split(text)
        compiled = session.grant(rest, True)
        if is_exception(compiled):
            raise ValueError
        session.subscribe(head + compiled, options, tag)
        self.seat(session, head + compiled, options, tag)
        return options & 3

    def unsubscribe(self, session: "Session", text: bytes) -> bool:
        head, rest = _split(text)
        key = head + session.compile(rest)
        was_there = session.unsubscribe(key)
        if key in session.seats:
            session.seats[key].remove()
        return was_there

    def seat(self, session: "Session", key: bytes, options: int, tag: int) -> None:
        (session.seats.get(key) or Seat(session, self._groups, key)).take(options, tag)


def _split(text: bytes) -> "tuple[bytes, bytes]":
    """Return the start of a seat's key, and the filter. Raises ValueError."""
    _, name, rest = text.split(b"/", 2)
    if not name or b"+" in name or b"#" in name:
        raise ValueError
    return SEAT + name + b"/", rest
