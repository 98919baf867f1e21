"""Publish and subscribe rules. Each is one more subscriber in the router's trie.

So the match that finds a message's subscribers also finds the rules that it
passes, and screening costs one more look at each hit. The usual rule allows "#".
Such a rule is inverted: the trie holds what it forbids, which is the $ topics that
it does not list. So most matches find no rule at all.
"""

from midge.compat import Any, const
from midge.core.router import Router
from midge.mqtt.identity import ANONYMOUS
from midge.topics.covers import covers
from midge.topics.filters import is_exception, matches

_SMALL_INT = const(0x3FFFFFFF)
_EVERYTHING = const(b"\xfd")  # This is "#",
_THE_REST = const(b"$\xfc/\xfd")  # and this matches the topics that it leaves out.
_NO_USER: Any = ANONYMOUS  # Only a session has a user, and every user's rules are Rules.


def overlaps(one: bytes, other: bytes) -> bool:
    """Tell whether any topic matches both compiled filters, neither being an exception."""
    if (one[0] >= 0xFC and other[:1] == b"$") or (other[0] >= 0xFC and one[:1] == b"$"):
        return False
    ours, theirs = one.split(b"/"), other.split(b"/")
    for a, b in zip(ours, theirs):
        if b"\xfd" in (a, b):
            return True
        if a != b and not (_level_covers(a, b) or _level_covers(b, a)):
            return False
    return ours[len(theirs) :] + theirs[len(ours) :] in ([], [b"\xfd"])


def _level_covers(wide: bytes, narrow: bytes) -> bool:
    return wide.endswith(b"\xfc") and narrow.startswith(wide[:-1])


class Rule:
    """The topics that match one of some filters, and none of their exceptions."""

    def __init__(self, filters: tuple[bytes, ...]) -> None:
        self._allowed = [compiled for compiled in filters if not is_exception(compiled)]
        self._denied = [compiled[1:] for compiled in filters if is_exception(compiled)]
        self.is_inverted = _EVERYTHING in filters and not self._denied
        self.found = -1  # This is the number of the last match that found the rule.

    def matches(self, topic: bytes) -> bool:
        """Match without the trie, whose hits may be in use."""
        return any(matches(compiled, topic) for compiled in self._allowed) and not any(
            matches(compiled, topic) for compiled in self._denied
        )

    def permits(self, wanted: bytes, whole: bool) -> bool:
        """Tell whether the rule passes all that a filter matches; unless whole, some of it."""
        allows, denies = (covers, overlaps) if whole else (overlaps, covers)
        return any(allows(compiled, wanted) for compiled in self._allowed) and not any(
            denies(compiled, wanted) for compiled in self._denied
        )


class Screen:
    def __init__(self, router: Router) -> None:
        self._trie = router.trie
        self._destinations = router.destinations
        self._rules: dict[int, Rule] = {}  # The keys are subscriber ids.
        self._match = 0
        self._is_open = True  # Every rule is inverted, so a topic that finds none passes all.
        router.hooks.screens.append(self.apply)

    def add(self, router: Router, filters: tuple[bytes, ...]) -> Rule:
        """Put a rule into the trie, on top of the limit on subscriptions."""
        subscriber = router.new_id()
        rule = self._rules[subscriber] = Rule(filters)
        self._is_open &= rule.is_inverted
        router.limits.subscriptions += len(filters)
        for compiled in filters:
            if rule.is_inverted:
                compiled = _THE_REST if compiled == _EVERYTHING else b"\xfe" + compiled
            router.trie.add(compiled, subscriber, 0)
        return rule

    def apply(self, count: int, origin: object) -> int:
        """Screen the trie's hits. This allocates nothing, as the fast path calls it."""
        self._match = self._match + 1 & _SMALL_INT
        if not self._find_rules(count) and self._is_open:
            return count
        may_write = self._passes(getattr(origin, "user", _NO_USER).writes)
        return self._keep_readers(count) if may_write else -1

    def _find_rules(self, count: int) -> bool:
        hits, has_any = self._trie.hits, False
        while count:
            count -= 1
            if hits[count] >> 8 in self._rules:
                self._rules[hits[count] >> 8].found = self._match
                has_any = True
        return has_any

    def _passes(self, rule: Rule | None) -> bool:
        return rule is None or (rule.found == self._match) != rule.is_inverted

    def _keep_readers(self, count: int) -> int:
        hits = self._trie.hits
        place = kept = 0
        while place < count:
            if self._may_read(hits[place] >> 8):
                hits[kept] = hits[place]
                kept += 1
            place += 1
        return kept

    def _may_read(self, subscriber: int) -> bool:
        user = getattr(self._destinations.get(subscriber), "user", _NO_USER)
        return subscriber not in self._rules and self._passes(user.reads)
