"""Finds the message that a broker will not take.

Many brokers refuse a message by hanging up, and do not say which. So whatever was in flight goes
again one at a time, until the culprit shows. A spooled message is known by its number; any other,
such as a node's presence, by its topic.
"""

from dataclasses import dataclass, field

_FAILURES_MAX = 3  # A message that went alone may fail so often without a reason.


@dataclass
class CulpritSearch:
    """The search outlives connections."""

    until: int = 0  # Messages up to this number go alone.
    isolates_unspooled: bool = False
    refused_at: int | None = None  # After a recent refusal, every message goes alone.
    suspect: int | str = 0
    failures: int = 0
    left_out: set[str] = field(default_factory=set)

    def isolate(self, key: int | str) -> None:
        if isinstance(key, str):
            self.isolates_unspooled = True
        else:
            self.until = max(self.until, key)

    def count_failure(self, key: int | str) -> None:
        self.failures = self.failures + 1 if key == self.suspect else 1
        self.suspect = key

    def is_culprit(self, key: int | str) -> bool:
        return key in self.left_out or (key == self.suspect and self.failures >= _FAILURES_MAX)

    def on_done(self, key: int | str) -> None:
        """Note that a message was taken, or given up."""
        if isinstance(key, int):  # The spool goes after everything else, and in order.
            self.isolates_unspooled = False
            if isinstance(self.suspect, str) or self.suspect < key:
                self.failures = 0
        if key == self.suspect:
            self.failures = 0
