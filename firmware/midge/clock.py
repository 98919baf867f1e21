"""Time for a board that has no calendar: ticks, uptime, and a date once somebody supplies it."""

import os

from midge.compat import Callable, const, ticks_diff, ticks_ms

# Dates count seconds from 2020, which keeps them small integers on a board until 2054.
EPOCH = const(1577836800)
_SHARE_MS = const(8)  # A long job gets this much of a turn, as live messages wait meanwhile.


def random_id() -> int:
    """Return 30 random bits, the most that a board holds without allocating."""
    return int.from_bytes(os.urandom(4), "little") >> 2


class Clock:
    def __init__(self, ticks: Callable[[], int] = ticks_ms) -> None:
        self.ticks = ticks
        self.now = ticks()  # as of the last update(); compare with ticks_diff only
        self.uptime = 0  # seconds
        self.boot = random_id()
        self.boot_date = 0  # 0 while unknown
        self._spare_ms = self._began = 0

    def update(self) -> None:
        now = self.ticks()
        elapsed = self._spare_ms + ticks_diff(now, self.now)
        self.now = now
        if elapsed >= 1000:
            self.uptime += elapsed // 1000
            elapsed %= 1000
        self._spare_ms = elapsed

    def is_late(self, step: int) -> bool:
        """Ask before each step of a long job, from 0. True leaves the rest for the next turn."""
        if not step:
            self._began = self.ticks()
        return step > 0 and ticks_diff(self.ticks(), self._began) >= _SHARE_MS

    def set_time(self, unix_seconds: int) -> None:
        """Learn the time. One from before 2020 comes from an unset clock, and is ignored."""
        self.boot_date = max(0, unix_seconds - EPOCH - self.uptime) or self.boot_date

    def date(self) -> int:
        """Return seconds since EPOCH, or 0 while the date is unknown."""
        return self.boot_date and self.boot_date + self.uptime

    def age(self, boot: int, uptime: int, date: int) -> int:
        """Return a lower bound on the seconds since that moment."""
        if boot == self.boot:
            return self.uptime - uptime
        return max(self.uptime, self.date() - date if date else 0)
