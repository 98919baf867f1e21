"""Gives the broker its date from a clock such as a DS3231, and the system the broker's."""

import time

from midge.clock import EPOCH, Clock
from midge.compat import TYPE_CHECKING, const

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from midge.board import HasNode

_REFRESH_SECONDS = const(3600)
_FIRST_YEAR = const(2025)  # An unset clock shows an earlier one.


def use_clock(broker: "HasNode", read: "Callable[[], Sequence[int]]") -> None:
    """Call read() now and every hour, for (year, month, day, hour, minute, second) in UTC.

    A date is asked for, because time.time() counts from 2000 on an ESP32 and from 1970 on
    a Pico. One before 2025 is what an unset clock shows, and is ignored.
    """
    clock, application = broker.node.clock, broker.node.application

    def refresh() -> None:
        date = tuple(read()[:6])
        if date[0] >= _FIRST_YEAR:
            clock.update()
            clock.set_time(_unix_seconds(*date))

    application.shield(refresh)
    application.every(_REFRESH_SECONDS, refresh)


def set_system_clock(clock: Clock) -> bool:
    """Give MicroPython's own clock the broker's date, if any. Return whether it then has one."""
    if clock.date():
        seconds = clock.date() + EPOCH - _unix_seconds(*time.gmtime(0)[:6])
        if abs(time.time() - seconds) > 60:
            from machine import RTC

            year, month, day, hour, minute, second, weekday = time.gmtime(seconds)[:7]
            RTC().datetime((year, month, day, weekday, hour, minute, second, 0))
    return time.gmtime()[0] >= _FIRST_YEAR


def _unix_seconds(year: int, month: int, day: int, hour: int, minute: int, second: int) -> int:
    # Counted from March, a year ends with its leap day.
    year, month = divmod(year * 12 + month - 3, 12)
    days = year * 365 + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day
    return (days - 719_469) * 86_400 + hour * 3600 + minute * 60 + second
