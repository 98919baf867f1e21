"""Runs the loop's turns as an asyncio task, which sleeps until a stream or a timer wakes it."""

import asyncio

from midge.compat import (
    ON_MICROPYTHON,
    TYPE_CHECKING,
    Any,
    Callable,
    Iterator,
    ticks_diff,
    ticks_ms,
)
from midge.io.loop import READ, WRITE, Loop

if TYPE_CHECKING:
    from typing import TypeAlias

    Action: TypeAlias = Callable[[], object]


class Alarm:
    """Rings when any stream that the loop watches is ready."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._event = asyncio.Event()
        self.ring = self._event.set
        self._cancellers: dict[tuple[object, int], Action] = {}
        self._timer: Any = None  # This task rings so many milliseconds after it was set.
        self._timer_ms = self._timer_set_at = 0
        loop.on_change = self._follow
        for stream, (_, events) in loop.watched.items():
            self._follow(stream, events)

    async def sleep(self, timeout_ms: int) -> None:
        """Return when it rings, and at the latest after so long."""
        self._event.clear()
        if not timeout_ms:
            return await asyncio.sleep(0)
        # A timer that rings too early costs one idle turn, and setting one costs nearly as much.
        # wait_for() would also lose a cancellation that comes together with a ring.
        now = ticks_ms()
        if self._timer is None or ticks_diff(now, self._timer_set_at) + timeout_ms < self._timer_ms:
            self._stop_timer()
            self._timer = asyncio.create_task(self._ring_after(timeout_ms))
            self._timer_ms, self._timer_set_at = timeout_ms, now
        await self._event.wait()

    async def _ring_after(self, timeout_ms: int) -> None:
        await asyncio.sleep(timeout_ms / 1000)
        self._timer = None
        self.ring()

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def close(self) -> None:
        self._stop_timer()
        self._loop.on_change = None
        while self._cancellers:
            self._cancellers.popitem()[1]()

    def _follow(self, stream: object, events: int) -> None:
        # Both directions start again, as MicroPython forgets a stream when one waiter is cancelled.
        for direction in (READ, WRITE):
            if (stream, direction) in self._cancellers:
                self._cancellers.pop((stream, direction))()
        for direction in (READ, WRITE):
            if events & direction:
                self._cancellers[stream, direction] = _listen(stream, direction, self.ring)


if ON_MICROPYTHON:

    def _ring_when_ready(stream: object, direction: int, ring: "Action") -> Iterator[None]:
        queue = getattr(asyncio, "core")._io_queue  # noqa: B009 - It is private, and in no stub.
        while True:
            yield queue.queue_read(stream) if direction == READ else queue.queue_write(stream)
            ring()

    def _listen(stream: Any, direction: int, ring: "Action") -> "Action":
        watcher: Any = _ring_when_ready(stream, direction, ring)
        return asyncio.create_task(watcher).cancel

else:

    def _listen(stream: Any, direction: int, ring: "Action") -> "Action":
        loop = asyncio.get_running_loop()
        if direction == READ:
            loop.add_reader(stream, ring)
            return lambda: loop.remove_reader(stream)
        loop.add_writer(stream, ring)
        return lambda: loop.remove_writer(stream)
