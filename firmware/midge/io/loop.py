"""Waits for sockets and serial ports, and calls the handlers of those that are ready."""

from midge.clock import Clock
from midge.compat import ON_MICROPYTHON, Any, Callable, const

if ON_MICROPYTHON:
    from select import poll
else:
    from midge.io.cpython import Poll as poll  # type: ignore[assignment]

READ = const(1)
WRITE = const(4)


def poll_of(stream: object, events: int) -> Any:
    """Return an object whose ipoll() tells whether one stream is ready."""
    single: Any = poll()
    single.register(stream, events)
    return single


class Loop:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._poll: Any = poll()
        self.watched: dict[object, tuple[Callable[[int], object], int]] = {}
        self.on_change: Callable[[object, int], object] | None = None
        self._ready: list[Any] = []  # Streams alternate with events, and every stream has room.
        self._ready_end = 0

    def watch(self, stream: object, on_ready: Callable[[int], object], events: int = READ) -> None:
        """Call on_ready(events) whenever stream is ready for READ or WRITE, or has failed."""
        if len(self._ready) <= 2 * len(self.watched):
            self._ready += None, 0
        self.watched[stream] = on_ready, events
        self._poll.register(stream, events)
        if self.on_change:
            self.on_change(stream, events)

    def forget(self, stream: object) -> None:
        """Stop watching. Do this before closing the stream."""
        if self.watched.pop(stream, None):
            self._poll.unregister(stream)
            if self.on_change:
                self.on_change(stream, 0)

    def wait(self, timeout_ms: int) -> None:
        """Wait until something is ready."""
        if self._ready_end and self._ready[self._ready_end - 2] is not None:
            # A handler raised. Those after it go first, or one that always does would starve them.
            return self._clock.update()
        # Streams are handled later, as ipoll() does not survive a change to what it watches.
        self._ready_end = 0
        for entry in self._poll.ipoll(timeout_ms):
            self._ready[self._ready_end] = entry[0]
            self._ready[self._ready_end + 1] = entry[1]
            self._ready_end += 2
        self._clock.update()

    def dispatch(self) -> None:
        ready, at = self._ready, 0
        while at < self._ready_end:
            watch, ready[at] = self.watched.get(ready[at]), None
            if watch:
                watch[0](ready[at + 1])
            at += 2
