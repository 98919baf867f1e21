"""Keeps an inbox to one user in the whole mesh. Loaded by the first inbox on a node with links.

Its session also holds a claim: the filter $owner/INBOX/USER, with checksums for the two names.
No client can name that, and it spreads like any other filter. So where the trie branches after
INBOX, two users want the same one.
"""

from binascii import crc32

from midge.compat import TYPE_CHECKING, const
from midge.core.destination import name_of
from midge.core.router import NOBODY
from midge.mqtt.wire import Forbidden

if TYPE_CHECKING:
    from midge.core.destination import Destination
    from midge.core.router import Router
    from midge.message import Message

_STEM_BYTES = const(16)


def inbox_of(topic: bytes) -> bytes:
    """Return the inbox that one of the router's topics is in, or nothing."""
    levels = topic.split(b"/", 4)
    at = 2 if levels[0] == b"$vpn" else 0
    return b"/".join(levels[: at + 2]) if levels[at : at + 1] == [b"$inbox"] else b""


def claim(session: "Destination", inbox: bytes, user: bytes) -> None:
    """Raise Forbidden if another user has this inbox on another node."""
    trie, stem = session.router.trie, _stem(inbox)
    compiled = stem + ("%08x" % (crc32(user) >> 2)).encode()
    if trie.get(compiled, session.id):
        return
    for older in [entry[0] for entry in trie.filters(session.id) if entry[0].startswith(stem)]:
        session.unsubscribe(older)  # The session has passed to a new user.
    session.subscribe(compiled, 1)
    if trie.tree.find(stem) > 0:
        session.unsubscribe(compiled)
        raise Forbidden


def contest(router: "Router", compiled: bytes) -> None:
    """Check a neighbour's claim. Two can be made while a link is down, and then neither counts."""
    if router.trie.tree.find(compiled[:_STEM_BYTES]) <= 0 or router.guards_inboxes:
        return
    earlier = router.intercept

    def withhold(message: "Message", origin: object) -> "int | None":
        inbox = inbox_of(message.topic)
        if not inbox or router.trie.tree.find(_stem(inbox)) <= 0:
            return earlier(message, origin)
        router.monitor.blame("dropped/inbox_contested", name_of(origin), message.topic)
        router.losses.note(b"", inbox, 1, message.qos > 0)
        return NOBODY

    router.intercept, router.guards_inboxes = withhold, True


def _stem(inbox: bytes) -> bytes:
    return ("$owner/%08x/" % (crc32(inbox) >> 2)).encode()
