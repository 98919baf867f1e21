"""Finds the message that a broker will not take.

Many brokers refuse a message by hanging up, and do not say which. So whatever was in flight goes
again one at a time, until the culprit shows. A spooled message is known by its number; any other,
such as a node's presence, by its topic.
"""

from dataclasses import dataclass, field

_STRIKES = 3  # unexplained failures of a message that went alone


@dataclass
class Suspicion:
    """Outlives connections."""

    until: int = 0  # the last number that has to go alone
    doubts_unspooled: bool = False
    refused_at: int | None = None  # while it is recent, every message goes alone
    suspect: int | str = 0
    strikes: int = 0
    shunned: set[str] = field(default_factory=set)

    def doubt(self, key: int | str) -> None:
        if isinstance(key, str):
            self.doubts_unspooled = True
        else:
            self.until = max(self.until, key)

    def strike(self, key: int | str) -> None:
        self.strikes = self.strikes + 1 if key == self.suspect else 1
        self.suspect = key

    def is_guilty(self, key: int | str) -> bool:
        return key in self.shunned or (key == self.suspect and self.strikes >= _STRIKES)

    def settle(self, key: int | str) -> None:
        """Note that a message was taken, or given up."""
        if isinstance(key, int):  # The spool goes after everything else, and in order.
            self.doubts_unspooled = False
            if isinstance(self.suspect, str) or self.suspect < key:
                self.strikes = 0
        if key == self.suspect:
            self.strikes = 0
