"""$inbox/CLIENT: replies that only one client can read, on whichever node of the mesh it is.

On a node with neighbours, the client's session also holds a claim: the filter $owner/INBOX/USER,
with checksums for the two names. No client can name that filter, and it spreads like any other.
So where the trie branches after INBOX, two users want the same inbox.
"""

from binascii import crc32

from midge.core.destination import Destination, name_of
from midge.core.prefixes import CLOSED, Prefix
from midge.core.router import NOBODY, Router
from midge.message import Message
from midge.mqtt.wire import Forbidden
from midge.topics.vpn import root_of


class Inboxes(Prefix):
    may_retain = False  # A retained reply would outlast the inbox's owner.

    def __init__(self, router: Router) -> None:
        self._router = router
        router.hooks.prefixes.add(self, b"$inbox")
        router.hooks.prefixes.add(CLOSED, b"$owner")

    def intercept(self, message: Message, origin: object) -> int | None:
        """Two users can claim an inbox while a link is down, and then neither gets its messages."""
        router, inbox = self._router, inbox_of(message.topic)
        if not router.neighbours or router.trie.tree.find(_stem(inbox)) <= 0:
            return None
        router.monitor.blame("dropped/inbox_contested", name_of(origin), message.topic)
        router.losses.note(b"", inbox, 1, message.qos > 0)
        return NOBODY


def inbox_of(topic: bytes) -> bytes:
    """Return the inbox that one of the router's topics is in, or nothing."""
    root = root_of(topic)
    levels = topic[len(root) :].split(b"/", 2)
    return root + b"/".join(levels[:2]) if levels[0] == b"$inbox" else b""


def is_claim(compiled: bytes) -> bool:
    return compiled.startswith(b"$owner/")


def claim(session: Destination, inbox: bytes, user: bytes) -> None:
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


def _stem(inbox: bytes) -> bytes:
    return ("$owner/%08x/" % (crc32(inbox) >> 2)).encode()
