"""Where every layer counts its drops and refusals, and reports what the owner should know."""

from midge.clock import Clock
from midge.compat import const

_EVENTS_MAX = const(8)
_BLAMED_BYTES = const(64)


class Monitor:
    received = received_bytes = sent = 0  # messages; attributes, as these change all the time

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # These two are set where a MemoryError is caught, as counting may need heap itself.
        self.is_heap_short = False
        self.starved = 0  # connections
        self.blamed: dict[str, tuple[int, bytes, bytes]] = {}  # by counter: uptime, who and what
        self.counters: dict[str, int] = {}
        self.events: list[tuple[str, str, bool]] = []  # until the end of the turn
        self.recent: list[tuple[int, str, str]] = []  # uptime, name and text of serious events

    def count(self, name: str, amount: int = 1) -> None:
        self.counters[name] = self.counters.get(name, 0) + amount

    def blame(self, name: str, who: bytes, what: bytes) -> None:
        """Count a refusal, and remember the start of the last one's client and topic."""
        self.count(name)
        self.blamed[name] = self._clock.uptime, _shortened(who), _shortened(what)

    def event(self, name: str, text: str, serious: bool = False) -> None:
        """Count an event and have it published under $SYS/event; a serious one is logged too.

        Put anything that a peer chose into the text with errors.quoted(), so that it stays text.
        """
        self.count(name)
        if len(self.events) < _EVENTS_MAX << serious:
            self.events.append((name, text, serious))
        else:
            self.count("dropped/event")


def _shortened(text: bytes) -> bytes:
    end = _BLAMED_BYTES
    while len(text) > end > 0 and text[end] & 0xC0 == 0x80:  # inside a character
        end -= 1
    return text[:end]
