"""Tells one neighbour which filters are wanted on this side of it.

What the neighbour was told is not remembered, as the trie has the answer: a changed filter is
looked up again, and its level is sent. Where the connection merges filters, one that a wider
one covers is withdrawn, but only once the wider one has been sent.

A copy of one of the neighbour's retained values goes with the last filter that kept it fresh.
"""

from midge.compat import TYPE_CHECKING, Iterator, Sequence, const
from midge.core.router import Router
from midge.forward.stamp import came_from, is_from_upstream
from midge.kernels import EXCEPTION, HIT, NEXT, PARENT, VALUE
from midge.message import Message
from midge.store.records import read_message
from midge.topics.covers import covers
from midge.topics.filters import is_exact, is_exception, matches

if TYPE_CHECKING:
    from typing import Protocol

    from midge.forward.connection import NeighbourConnection

    class Neighbour(Protocol):
        id: int
        router: Router
        hop: bytes
        leads_up: bool
        unasked: Sequence[bytes] | None

        def drop_copy(self, topic: bytes) -> None: ...


# A filter's level says how much it is wanted. Level 0 withdraws it.
DIRECT = const(1)
CONNECTED = const(2)  # Guaranteed messages are wanted, but only while the link is up.
DURABLE = const(3)

_CHANGES_MAX = const(32)  # With more changes than this, a full pass is as quick.
_CROWD = const(32)  # A filter's level is remembered if it takes so many subscribers to find.


def may_cross(topic: bytes) -> bool:
    """Tell whether a topic or filter means anything beyond its own node."""
    if topic[:5] == b"$SYS/":
        return topic[5:10] in (b"node/", b"mesh/")
    return topic[:7] != b"$admin/"


def is_anchored(compiled: bytes) -> bool:
    """Tell whether a filter is one that a bridge passes on to its upstream brokers."""
    first = compiled.split(b"/", 1)[0]
    return first[:1] != b"$" and first[-1:] < b"\xfc"


class Interest:
    """It lasts as long as one connection, and starts with a pass over all filters."""

    _must_prune = False
    _pruning: Iterator[memoryview] | None = None

    def __init__(self, neighbour: "Neighbour", connection: "NeighbourConnection") -> None:
        self._neighbour, self._router, self._connection = neighbour, neighbour.router, connection
        self._changes: list[bytes] | None = None  # None asks for a full pass.
        self._steps: Iterator[None] | None = None
        self._last = (b"", 0)
        # These may have been sent in place of narrower filters. Each has the level at which all
        # of those were last looked at, or 0.
        self._hiding: dict[bytes, int] = {}
        # For each filter that has a crowd: its level, and a subscriber that wants it so much.
        self._crowded: dict[bytes, tuple[int, int]] = {}
        self._has_hurried = False

    def changed(self, compiled: bytes, subscriber: int = 0) -> None:
        """Have a subscriber's filter looked up again, or all filters if it is empty."""
        changes, self._changes = self._changes, None  # A MemoryError then leads to a full pass.
        if compiled in self._crowded:
            known = level, keenest = self._crowded.pop(compiled)
            own = self._router.trie.get(compiled, subscriber) or (0, 0)
            if subscriber != keenest and self._level(compiled, subscriber << 8 | own[0]) <= level:
                self._crowded[compiled] = known
        if changes is not None and compiled:
            if self._concerns(compiled) and compiled not in changes:
                changes.append(compiled)
            if len(changes) <= _CHANGES_MAX:
                self._changes = changes
        self._has_hurried = False
        if self._changes or self._changes is None:
            self._connection.wake()

    def hurry(self) -> None:
        """Send new filters at once, and leave the withdrawals to step()."""
        if self._changes and not self._has_hurried:
            self._has_hurried = True
            for compiled in self._changes:
                if self._connection.has_room(0):
                    self._advertise(compiled, False)

    def is_idle(self) -> bool:
        return self._steps is None and self._changes is not None and not self._changes

    def step(self) -> bool:
        """Deal with one filter. Return False if there was nothing left to do."""
        if self.is_idle():
            return False
        self._steps = self._steps or self._run()
        for _ in self._steps:
            return True
        self._steps = None
        return True

    def keeps_fresh(self, message: Message) -> bool:
        """Tell whether the neighbour will say when a retained value of its own side changes."""
        topic, unasked = message.topic, self._neighbour.unasked
        if unasked is None or any(matches(compiled, topic) for compiled in unasked):
            return True
        filters = self.matching(topic)
        return any(map(is_anchored, filters)) if is_from_upstream(message) else bool(filters)

    def prune(self) -> bool:
        """Look at one retained value. Return False if there was nothing left to do."""
        if self._must_prune and not self._pruning:
            self._router.retainer.flush()
            self._pruning, self._must_prune = self._router.store.retained.scan(), False
        for record in self._pruning or ():
            message = read_message(record)
            if message.stamp:
                self._drop_if_stale(message.topic)
            return True
        self._pruning = None
        return self._must_prune

    def _drop_if_stale(self, topic: bytes) -> None:
        retainer = self._router.retainer
        message = retainer.get(topic)
        if message and came_from(message, self._neighbour.hop) and not self.keeps_fresh(message):
            self._router.store.retained.lacks_copies |= bool(self.matching(topic))
            self._neighbour.drop_copy(topic)

    def _concerns(self, compiled: bytes) -> bool:
        return (
            not is_exception(compiled) and may_cross(compiled) and self._connection.wants(compiled)
        )

    def _run(self) -> Iterator[None]:
        wide = self._changes.pop(0) if self._changes else b""
        level = self._advertise(wide, False) if wide else 0
        if level and self._hiding.get(wide) == level:
            return  # Only the number of its subscribers has changed.
        if not wide:
            self._changes, self._hiding, self._last = [], {}, (b"", 0)
            self._connection.mark_pass(False)
        if (
            not wide
            or wide in self._hiding
            or (self._connection.merges and self._may_cover_others(wide))
        ):
            self._hiding.pop(wide, None)
            for number in list(self._router.destinations):
                # A list of the filters would be strewn over the heap, and leave no gap for a frame.
                for narrow in self._router.trie.newest_first(number):
                    if not wide or (narrow != wide and covers(wide, narrow)):
                        self._advertise(narrow, bool(wide))
                    yield
            if level and wide not in (self._changes or ()):  # It has not changed meanwhile.
                self._hiding[wide] = level
        if wide:
            self._advertise(wide, True)
        else:
            self._connection.mark_pass(True)
        if wide and is_exact(wide):
            self._drop_if_stale(wide)
        elif self._neighbour.unasked is not None and not (wide and wide in self.matching(wide)):
            self._must_prune = True

    def _may_cover_others(self, wide: bytes) -> bool:
        """Tell whether the trie branches after a filter's leading text, and so a pass is due."""
        tree = self._router.trie.tree
        node = 0 if is_exact(wide) else tree.find(wide + b"/")
        stem = wide[: wide.replace(b"\xfd", b"\xfc").find(b"\xfc") + 1].rfind(b"/") + 1
        return node > 0 and len(tree.path(tree.nodes.words[node + PARENT])) >= stem

    def _advertise(self, compiled: bytes, may_be_known: bool) -> int:
        """Tell the neighbour of a filter, or of one that covers it. Return the filter's level."""
        if not self._concerns(compiled):
            return 0
        wanted = self.matching(compiled)
        widest, level = compiled, wanted.get(compiled, 0)
        for other, other_level in wanted.items() if self._connection.merges else ():
            if 0 < level <= other_level and covers(other, widest):
                widest, level = other, other_level
        if (widest, level) != self._last and (level or may_be_known):
            self._last = widest, level
            self._connection.advertise(widest, level)
        if widest != compiled:
            if self._hiding.get(widest) != level:
                self._hiding[widest] = 0
            if may_be_known:
                self._connection.advertise(compiled, 0)
        return wanted.get(compiled, 0)

    def matching(self, compiled: bytes) -> dict[bytes, int]:
        """Return the levels of the filters that match this text. They include all that cover it."""
        tree, wanted = self._router.trie.tree, {}
        for step in range(0, tree.walk(compiled, 0, len(compiled)), 2):
            node = tree.trail[step]
            if not tree.trail[step + 1] and tree.nodes.words[node + VALUE]:
                text = tree.path(node)[:-1]
                level = self._highest_level(text, tree.nodes.words[node + VALUE])
                if level and self._concerns(text):
                    wanted[text] = level
        return wanted

    def _highest_level(self, compiled: bytes, cell: int) -> int:
        """Return the level of a filter, whose subscriptions begin at this cell of the trie."""
        if compiled in self._crowded:
            return self._crowded[compiled][0]
        cells, highest, keenest, count = self._router.trie.cells.words, 0, 0, 0
        while cell and highest < DURABLE:
            hit, cell, count = cells[cell + HIT], cells[cell + NEXT], count + 1
            level = self._level(compiled, hit) if hit < EXCEPTION else 0
            if level > highest:
                highest, keenest = level, hit >> 8
        if highest and count >= _CROWD:
            self._crowded[compiled] = highest, keenest
        return highest

    def _level(self, compiled: bytes, hit: int) -> int:
        destination = self._router.destinations.get(hit >> 8)
        if not destination or destination.id == self._neighbour.id or not destination.spreads:
            return 0
        if not self._neighbour.leads_up and destination.exports_by_name(compiled):
            return DURABLE
        if destination in self._router.neighbours:  # A neighbour's tag is the filter's level.
            return (self._router.trie.get(compiled, destination.id) or (0, 0))[1]
        return DIRECT if not hit & 3 else DURABLE if destination.backlog.kind else CONNECTED
