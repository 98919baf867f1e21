"""Runs the loop's turns as an asyncio task, which sleeps until a stream or a timer wakes it."""

import asyncio

from midge.compat import ON_MICROPYTHON, TYPE_CHECKING, Any, Callable, Iterator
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
        loop.on_change = self._follow
        for stream, (_, events) in loop.watched.items():
            self._follow(stream, events)

    async def sleep(self, timeout_ms: int) -> None:
        self._event.clear()
        if not timeout_ms:
            return await asyncio.sleep(0)
        # wait_for() would lose a cancellation that comes together with a ring.
        timer = asyncio.create_task(self._ring_after(timeout_ms))
        try:
            await self._event.wait()
        finally:
            timer.cancel()

    async def _ring_after(self, timeout_ms: int) -> None:
        await asyncio.sleep(timeout_ms / 1000)
        self.ring()

    def close(self) -> None:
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
