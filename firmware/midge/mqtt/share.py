"""Shared subscriptions (4.8.2): $share/GROUP/FILTER.

A session remembers each membership as a key: an exception filter that matches no topic. That makes
the membership exactly as durable as the session.
"""

from midge.compat import TYPE_CHECKING
from midge.core.destination import ECHO
from midge.mqtt.prefixes import ClientPrefix
from midge.mqtt.wire import PROTOCOL_ERROR, ProtocolError
from midge.topics.filters import is_exception

if TYPE_CHECKING:
    from midge.mqtt.groups import Group
    from midge.mqtt.session import Session

_KEY_START = b"\xfe$share/"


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
        self._join(session, head + compiled, options, tag)
        return options & 3

    def unsubscribe(self, session: "Session", text: bytes) -> bool:
        head, rest = _split(text)
        key = head + session.compile(rest)
        was_there = session.unsubscribe(key)
        if key in session.shares:
            session.shares[key].remove()
        return was_there

    def rejoin(self, session: "Session") -> None:
        """Restore the memberships that a restart, or a lack of heap or flash, has undone."""
        filters = session.router.trie.filters(session.id)
        for key, options, tag in [each for each in filters if each[0].startswith(_KEY_START)]:
            self._join(session, key, options, tag)

    def _join(self, session: "Session", key: bytes, options: int, tag: int) -> None:
        from midge.mqtt.groups import Member  # Most boards never have a shared subscription.

        member = session.shares.get(key)
        if not isinstance(member, Member):
            member = Member(session, self._groups, key)
        member.join(options, tag)


def _split(text: bytes) -> "tuple[bytes, bytes]":
    """Return the start of a key, and the filter. Raises ValueError."""
    _, name, rest = text.split(b"/", 2)
    if not name or b"+" in name or b"#" in name:
        raise ValueError
    return _KEY_START + name + b"/", rest
