"""Lets a test move the board's time on. It replaces the time and select modules.

While time is owed, every wait returns at once and the clock jumps by as much. So each timer
fires in turn, as it would have, whether the broker, asyncio or the application is waiting.
Ticks wrap at 2**30, as on a board, for the first time half a minute after the start.
"""

import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PERIOD = 1 << 30
_STEPS_MAX = 10_000  # The broker wakes twice a second, which would make a week slow to skip.
_real: "Any" = time


class Time:
    def __init__(self, control: "Any") -> None:
        self.control = control
        self.neighbours: list[Any] = []  # These are the broker's, once it runs.
        self.owed_ms = self._least_step_ms = 0
        self._answer_due, self._needs_link = False, 0
        self._skipped_ms = 0
        self._origin_ms: int = _real.ticks_ms() + 30_000
        for name in dir(_real):  # MicroPython 1.25 imports attributes by name, but not methods.
            if name[0] != "_":
                setattr(self, name, getattr(self if hasattr(Time, name) else _real, name))

    def ticks_ms(self) -> int:
        return int(_real.ticks_ms() + self._skipped_ms - self._origin_ms) % _PERIOD

    def ticks_us(self) -> int:
        return int(_real.ticks_us() + self._skipped_ms * 1000) % _PERIOD

    def ticks_add(self, ticks: int, delta: int) -> int:
        return (ticks + delta) % _PERIOD

    def ticks_diff(self, later: int, earlier: int) -> int:
        return (later - earlier + _PERIOD // 2) % _PERIOD - _PERIOD // 2

    def time(self) -> int:
        return int(_real.time() + self._skipped_ms / 1000)

    def gmtime(self, seconds: "int | None" = None) -> "Any":
        return _real.gmtime(self.time() if seconds is None else seconds)[:8]

    localtime = gmtime

    def sleep(self, seconds: float) -> None:
        self.sleep_ms(int(seconds * 1000))

    def sleep_ms(self, wait_ms: int) -> None:
        _real.sleep_ms(self.skip(wait_ms))

    def skip(self, wait_ms: int) -> int:
        """Jump over what is owed of a wait (-1 is for ever), and return the rest."""
        if self.owed_ms and wait_ms:
            step = min(self.owed_ms, max(wait_ms % _PERIOD, self._least_step_ms))
            self.owed_ms -= step
            self._skipped_ms += step
            _hasten_tasks(step)
            return max(0, wait_ms - step)
        # A wait shows that nothing is left to do at the new time.
        if self._answer_due and wait_ms and (not self._needs_link or self._is_linked()):
            self._answer_due = False
            print("midge: time advanced")
        return wait_ms

    def _is_linked(self) -> bool:
        """Tell whether the parent has been told, and has taken, all of the board's interest."""
        parents = [each for each in self.neighbours if each.leads_up and each.link]
        return any(each.interest.is_idle() and not each.link.queue for each in parents)

    def obey(self) -> None:
        """Read the milliseconds to skip, the least step, and whether to wait for the link."""
        skip_ms, step_ms, self._needs_link = map(int, self.control.readline().split())
        self.owed_ms += skip_ms
        self._least_step_ms = max(step_ms, self.owed_ms // _STEPS_MAX)
        self._answer_due = True


def _keep_asyncio_on_real_ticks() -> None:
    """Its task queue is written in C, and reads the real clock whatever we put in its way."""
    if core := sys.modules.get("asyncio.core"):
        setattr(core, "ticks", _real.ticks_ms)  # noqa: B010 - in no stub
        for name in ("ticks_add", "ticks_diff"):
            setattr(core, name, getattr(_real, name))


def _hasten_tasks(skipped_ms: int) -> None:
    """So time is skipped for asyncio by bringing each sleeping task forward."""
    if queue := getattr(sys.modules.get("asyncio.core"), "_task_queue", None):
        tasks = []
        while queue.peek():
            tasks.append(queue.pop())
        for task in tasks:
            cancellation = task.data  # which push() forgets
            queue.push(task, _real.ticks_add(task.ph_key, -skipped_ms))
            task.data = cancellation


class Poll:
    def __init__(self, clock: Time) -> None:
        _keep_asyncio_on_real_ticks()  # It makes a poller as it is imported.
        self._clock = clock
        self._poll: Any = select.poll()
        self._poll.register(clock.control, select.POLLIN)

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._poll, name)

    def poll(self, timeout_ms: int = -1) -> "list[Any]":
        clock = self._clock
        ready: list[Any] = self._poll.poll(0)
        if not ready:  # What has arrived is handled before any time passes.
            skipping = clock.owed_ms
            timeout_ms = clock.skip(timeout_ms)
            ready = self._poll.poll(0 if skipping else timeout_ms)
        if (clock.control, select.POLLIN) in ready:
            ready.remove((clock.control, select.POLLIN))
            clock.obey()
        return ready

    ipoll = poll


class Select:
    def __init__(self, clock: Time) -> None:
        self.poll = lambda: Poll(clock)

    def __getattr__(self, name: str) -> "Any":
        return getattr(select, name)


def take_over(control: str) -> None:
    """Call before anything imports time or select. control is a named pipe."""
    clock = Time(open(control, "r+b"))  # Open for writing too, or it would end with each writer.
    modules: Any = sys.modules
    modules["time"], modules["select"] = clock, Select(clock)
