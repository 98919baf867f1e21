"""Widens a neighbour's filters when they do not all fit. The first that does not loads this.

Filters of one level give way to the narrowest that covers two of them, so the link
carries more than is wanted, and never less. The next connection starts afresh.

A bare # reaches no upstream broker, so it stands beside a child's filters, not in their place.
"""

from midge.compat import Iterator, const
from midge.errors import quoted
from midge.forward.forwarder import Forwarder
from midge.forward.interest import is_anchored
from midge.mesh.reconciler import Reconciler
from midge.topics.covers import covers
from midge.topics.vpn import is_inside, root_of

_REST = b"\xfd"
_EXTRA_MAX = const(4)  # Only this many filters use the reserve, which an administrator needs too.


def _wider(compiled: bytes) -> Iterator[bytes]:
    """Yield ever wider filters that cover this one, within its VPN and its kind of $ topic."""
    levels = compiled.split(b"/")
    if is_inside(compiled):
        fixed = 3 if root_of(compiled).endswith(b"$/") else 2
    else:
        fixed = 2 if levels[0] == b"$SYS" else int(compiled.startswith(b"$"))
    # A wildcard would claim queues that do not exist, or lose the owners of inboxes.
    if b"$queue" not in levels[:fixed] and levels[0] != b"$owner":
        for kept in range(len(levels) - 1, fixed - 1, -1):
            yield b"/".join(levels[:kept] + [_REST])


class Overflow:
    _extra = 0

    def __init__(self, forwarder: Forwarder, reconciler: Reconciler) -> None:
        self._forwarder, self._reconciler, self._router = forwarder, reconciler, forwarder.router
        self.stand_ins: dict[bytes, int] = {}  # These keep their level whatever the neighbour says.
        self._waiting: dict[bytes, int] = {}  # These wait for room in the store.
        text = "the filters of %s do not all fit, so wider ones stand in"
        self._router.monitor.event("link/filters_widened", text % quoted(forwarder.peer_name), True)

    def want(self, compiled: bytes, level: int) -> bool:
        """Return False if the filter can neither be placed nor wait, so the link must restart."""
        had_to_wait = bool(self._waiting)
        self._waiting.pop(compiled, 0)
        if self._place(compiled, level):
            return True
        if len(self._waiting) < self._router.limits.subscriptions:
            self._waiting[compiled] = level
        if not had_to_wait:
            text = "there is no room yet for a filter of %s" % quoted(self._forwarder.peer_name)
            self._router.monitor.event("link/filter_refused", text, True)
        return compiled in self._waiting or self.stand_ins.get(_REST, 0) >= level

    def retry(self) -> None:
        for compiled, level in list(self._waiting.items()):
            if not self._place(compiled, level):
                break
            del self._waiting[compiled]
            self._reconciler.offer(compiled)

    def _place(self, compiled: bytes, level: int) -> bool:
        forwarder = self._forwarder
        level = max(level, self.stand_ins.get(compiled, 0))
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
            elif self._extra >= _EXTRA_MAX - 1 and self.stand_ins.get(_REST, 0) < level:
                self._extra += self._stand_in(_REST, level)  # The mesh's messages still come.
        is_placed = self._extra < _EXTRA_MAX and self._use_reserve(compiled, level)
        self._extra += is_placed
        return is_placed

    def _merge_the_commonest(self, level: int, equals: list[bytes]) -> bool:
        """Make room by widening the filters that share a first level with the most others."""
        counts: dict[bytes, int] = {}
        for compiled in equals:
            if is_anchored(compiled):
                wide = compiled.split(b"/", 1)[0] + b"/" + _REST
                counts[wide] = counts.get(wide, 0) + 1
        count, wide = max([(count, wide) for wide, count in counts.items()] or [(0, b"")])
        return count > 1 and self._merge(wide, level, equals)

    def _merge(self, wide: bytes, level: int, equals: list[bytes]) -> bool:
        """Put a filter in the place of those that it covers, if there are any."""
        covered = [other for other in equals if covers(wide, other)]
        # The wide filter comes first, so that a power cut leaves no gap.
        if not ((covered or self._forwarder.level(wide) >= level) and self._stand_in(wide, level)):
            return False
        for other in covered:
            if other != wide:
                self.stand_ins.pop(other, 0)
                self._forwarder.want(other, 0)
        return True

    def _stand_in(self, wide: bytes, level: int) -> bool:
        before = self._forwarder.level(wide)
        if not self._use_reserve(wide, max(level, before)):
            return False
        if not before:  # If the neighbour asks for this filter later, that will prompt no offer.
            self._reconciler.offer(wide)
        self.stand_ins[wide] = max(level, self.stand_ins.get(wide, 0))
        return True

    def _use_reserve(self, compiled: bytes, level: int) -> bool:
        self._forwarder.is_privileged = True
        try:
            return self._forwarder.want(compiled, level)
        finally:
            self._forwarder.is_privileged = False
