"""Finds the topics, or the filters, that a broker will not take.

Many brokers refuse by hanging up, and do not say what they refuse. So what was unanswered goes
again one at a time, and each failure of a lone item is a strike. A broker that is full hangs up
too, so strikes prove nothing until something else has got through in between.
"""

from midge.clock import Clock
from midge.compat import const

_STRIKES = const(3)
_PAUSE_SECONDS_MAX = const(30)
_REST_SECONDS_MAX = const(5)
_ASIDE_SECONDS_MIN = const(15)
_ASIDE_SECONDS_MAX = const(3600)


class Suspect:
    strikes = 0
    due = until = 0  # It is tried again from the first uptime, and set aside until the second.
    is_doomed = False  # The message that was found at fault has yet to be given up.
    is_rested = False  # Its last try has been put off.
    wants_witness = False  # It has just failed, so another message is to be tried.

    def __init__(self, size: int, passes: int, aside_seconds: int) -> None:
        self.size = size  # A smaller message on the same topic is not suspected.
        self.passes = passes  # So many others had got through when the suspicion began.
        self.aside_seconds = aside_seconds  # Its next conviction lasts so long.


class Suspects:
    """They outlive connections."""

    passes = passed_at = 0  # The second is the uptime of the last.
    largest = 0  # A message of this size has got through.

    def __init__(self, clock: Clock, most: int, aside_seconds: int) -> None:
        self._clock, self._most, self._aside_seconds = clock, most, aside_seconds
        self.known: dict[bytes, Suspect] = {}

    def find(self, key: bytes, size: int = 0) -> Suspect | None:
        suspect = self.known.get(key)
        return suspect if suspect and size >= suspect.size else None

    def is_aside(self, key: bytes, size: int = 0) -> bool:
        suspect = self.find(key, size)
        return suspect is not None and (suspect.is_doomed or self._clock.uptime < suspect.until)

    def suspect(self, key: bytes, size: int = 0) -> Suspect:
        suspect, known = self.find(key, size), self.known
        if not suspect:
            if len(known) >= self._most:
                del known[min(known, key=lambda other: (known[other].until, known[other].due))]
            suspect = known[key] = Suspect(size, self.passes, self._aside_seconds)
        return suspect

    def rests(self, suspect: Suspect) -> bool:
        """A witness may have taken a slow broker's only room, so the last try waits a little."""
        if suspect.aside_seconds or suspect.strikes < _STRIKES - 1:
            return False
        if not suspect.is_rested:
            suspect.due = self.passed_at + min(suspect.strikes, _REST_SECONDS_MAX)
            suspect.is_rested = True
        return self._clock.uptime < suspect.due

    def strike(self, key: bytes, size: int, is_named: bool) -> bool:
        """Count a failure, which the broker may have named. Return True if it proves a fault."""
        suspect = self.suspect(key, size)
        suspect.strikes += 1 + is_named
        if suspect.strikes >= _STRIKES and (is_named or self.passes > suspect.passes):
            suspect.size = size  # A smaller one may have failed only because the broker was full.
            self.convict(suspect)
            return True
        suspect.due = self._clock.uptime + min(suspect.strikes - 2, _PAUSE_SECONDS_MAX)
        suspect.wants_witness, suspect.is_rested = suspect.strikes >= _STRIKES - 1, False
        return False

    def convict(self, suspect: Suspect) -> None:
        """Set a suspect aside, for longer each time. One more failure will do that again."""
        seconds = suspect.aside_seconds
        suspect.due = suspect.until = self._clock.uptime + seconds
        suspect.aside_seconds = min(max(4 * seconds, _ASIDE_SECONDS_MIN), _ASIDE_SECONDS_MAX)
        suspect.strikes, suspect.passes = _STRIKES - 1, self.passes
        suspect.wants_witness = False
        if suspect.size <= self.largest:  # Then its size was not the reason.
            suspect.size = 0

    def acquit(self, key: bytes, size: int) -> None:
        """A suspect has got through, so the broker was at fault, and perhaps for the others too."""
        if self.find(key, size) and self.known.pop(key).strikes:
            for other in [name for name, each in self.known.items() if not each.until]:
                self.known[other].passes, self.known[other].due = self.passes + 1, 0
                self.known[other].strikes = min(self.known[other].strikes, 1)
