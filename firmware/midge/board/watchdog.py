"""Restarts a board whose loop has stood still, and lets go of it when the broker stops.

MicroPython cannot stop a watchdog, so after Ctrl-C one would reset the board under mpremote.
release() does it in each port's own way.
"""

import sys

import machine

from midge.compat import TYPE_CHECKING, const

if TYPE_CHECKING:
    from typing import Any

_RP2_TIMEOUT_MS = const(8000)
_RP2040_CLEAR_CONTROL = const(0x4005B000)
_RP2350_CLEAR_CONTROL = const(0x400DB000)
_RP2_ENABLE_BIT = const(30)
_WEEK_MS = const(604_800_000)


class Watchdog:
    """An rp2's hardware waits 8 s at most, but a Pico W's send can block for 10 s.

    So there a timer feeds it, for as long as the loop has been heard from lately. Whatever
    stops the interpreter stops that timer too.
    """

    def __init__(self, seconds: int) -> None:
        self._seconds = self._left = seconds
        self._hardware: Any = None
        self._timer: Any = None

    def arm(self) -> None:
        self._left = self._seconds
        if sys.platform == "rp2":
            self._timer = machine.Timer(-1, period=1000, callback=self._count_down)
        timeout_ms = _RP2_TIMEOUT_MS if self._timer else self._seconds * 1000
        self._hardware = machine.WDT(timeout=timeout_ms)

    def is_armed(self) -> bool:
        return self._hardware is not None

    def feed(self) -> None:
        self._left = self._seconds
        if self._hardware:
            self._hardware.feed()

    def tick(self, now: int) -> int:
        self.feed()
        return 1000

    def release(self) -> None:
        if self._timer:
            is_rp2350 = "RP2350" in sys.implementation._machine
            register = _RP2350_CLEAR_CONTROL if is_rp2350 else _RP2040_CLEAR_CONTROL
            machine.mem32[register] = 1 << _RP2_ENABLE_BIT
            self._timer.deinit()
        elif self._hardware:
            machine.WDT(timeout=_WEEK_MS).feed()
        self._hardware = self._timer = None

    def _count_down(self, timer: object) -> None:
        self._left -= 1
        if self._hardware and self._left >= 0:
            self._hardware.feed()
        elif self._hardware:
            from midge.board import crash

            crash.record("The watchdog fired: the loop stood still for %d s\n" % self._seconds)
            machine.reset()
