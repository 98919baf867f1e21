"""Holds a neighbour's filters when there is no room for them all. Loaded by the first such one.

Filters of one level give way to the narrowest that covers two of them, so the link
carries more than is wanted, and never less. The next connection starts afresh.

A bare # reaches no upstream broker, so it stands beside a child's filters, not in their place.
"""

from midge.compat import TYPE_CHECKING, const
from midge.forward.interest import is_anchored
from midge.topics.covers import covers

if TYPE_CHECKING:
    from collections.abc import Iterator

    from midge.mesh.peer import Peer

_REST = b"\xfd"
_EXTRA_MAX = const(4)  # filters in the room that is kept back, which an administrator needs too


def _wider(compiled: bytes) -> "Iterator[bytes]":
    """Yield ever wider filters that cover this one, within its VPN and its kind of $ topic."""
    levels = compiled.split(b"/")
    fixed = 2 if levels[0] in (b"$SYS", b"$vpn") else 0
    if levels[0] == b"$vpn" and levels[1:2] and levels[1].endswith(b"$"):
        fixed = 3
    fixed = fixed or int(compiled.startswith(b"$"))
    # A wildcard would claim queues that do not exist, or lose the owners of inboxes.
    if b"$queue" not in levels[:fixed] and levels[0] != b"$owner":
        for kept in range(len(levels) - 1, fixed - 1, -1):
            yield b"/".join(levels[:kept] + [_REST])


class Overflow:
    _extra = 0

    def __init__(self, peer: "Peer") -> None:
        self._peer, self._forwarder, self._router = peer, peer.forwarder, peer.node.router
        self._wide: dict[bytes, int] = {}  # kept at this level, whatever the neighbour says
        self._waiting: dict[bytes, int] = {}  # for room in the store
        text = "the filters of %r do not all fit, so wider ones stand in"
        self._router.monitor.event("link/filters_widened", text % peer.forwarder.peer_name, True)

    def want(self, compiled: bytes, level: int) -> None:
        had_to_wait = bool(self._waiting)
        self._waiting.pop(compiled, 0)
        if not self._hold(compiled, level):
            if len(self._waiting) < self._router.limits.subscriptions:
                self._waiting[compiled] = level
            elif self._wide.get(_REST, 0) < level:
                self._peer.close()
            if not had_to_wait:
                text = "there is no room yet for a filter of %r" % self._forwarder.peer_name
                self._router.monitor.event("link/filter_refused", text, True)

    def retry(self) -> None:
        for compiled, level in list(self._waiting.items()):
            if not self._hold(compiled, level):
                break
            del self._waiting[compiled]
            self._peer.reconciler.offer(compiled)

    def _hold(self, compiled: bytes, level: int) -> bool:
        forwarder = self._forwarder
        level = max(level, self._wide.get(compiled, 0))
        if forwarder.want(compiled, level):
            return True
        if not level:
            return False
        equals = [
            other
            for other, _, its_level in self._router.trie.filters(forwarder.id)
            if its_level == level and other not in forwarder.export
        ]
        goes_up = not forwarder.leads_up and any(n.leads_up for n in self._router.neighbours)
        if any(self._merge(w, level, equals) for w in _wider(compiled) if w != _REST):
            return True
        if self._merge_the_commonest(level, equals) and forwarder.want(compiled, level):
            return True
        if compiled[:1] != b"$":
            if not (goes_up and is_anchored(compiled)):
                covered = [other for other in equals if not (goes_up and is_anchored(other))]
                if self._merge(_REST, level, covered):
                    return True
            elif self._extra >= _EXTRA_MAX - 1 and self._wide.get(_REST, 0) < level:
                self._extra += self._stand_in(_REST, level)  # The mesh's messages still come.
        is_held = self._extra < _EXTRA_MAX and self._squeeze_in(compiled, level)
        self._extra += is_held
        return is_held

    def _merge_the_commonest(self, level: int, equals: "list[bytes]") -> bool:
        """Make room by widening the filters that share a first level with the most others."""
        counts: dict[bytes, int] = {}
        for compiled in equals:
            if is_anchored(compiled):
                wide = compiled.split(b"/", 1)[0] + b"/" + _REST
                counts[wide] = counts.get(wide, 0) + 1
        count, wide = max([(count, wide) for wide, count in counts.items()] or [(0, b"")])
        return count > 1 and self._merge(wide, level, equals)

    def _merge(self, wide: bytes, level: int, equals: "list[bytes]") -> bool:
        """Put a filter in the place of those that it covers, if there are any."""
        covered = [other for other in equals if covers(wide, other)]
        # The wide one comes first, so that a power cut leaves no gap.
        if not ((covered or self._forwarder.level(wide) >= level) and self._stand_in(wide, level)):
            return False
        for other in covered:
            if other != wide:
                self._wide.pop(other, 0)
                self._forwarder.want(other, 0)
        return True

    def _stand_in(self, wide: bytes, level: int) -> bool:
        before = self._forwarder.level(wide)
        if not self._squeeze_in(wide, max(level, before)):
            return False
        if not before:  # the neighbour may ask for it later, as no news
            self._peer.reconciler.offer(wide)
        self._wide[wide] = max(level, self._wide.get(wide, 0))
        if self._peer.stale:
            self._peer.stale.discard(wide)
        return True

    def _squeeze_in(self, compiled: bytes, level: int) -> bool:
        self._forwarder.is_privileged = True
        try:
            return self._forwarder.want(compiled, level)
        finally:
            self._forwarder.is_privileged = False
