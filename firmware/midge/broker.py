"""The broker as an application sees it: its calls, and the loop that takes the turns."""

from midge.assemble import Assembly
from midge.clock import Clock
from midge.compat import TYPE_CHECKING, Any, Callable, Sequence
from midge.core.application import Publication, Timer
from midge.core.router import SKIPPED
from midge.errors import SHORTAGES, MidgeError, StoreError

if TYPE_CHECKING:
    from midge.core.prefixes import Cancellable
    from midge.store.medium import Medium


class Broker(Assembly):
    def __init__(
        self,
        settings: dict[str, Any] | None = None,
        medium: "Medium | None" = None,
        clock: Clock | None = None,
    ) -> None:
        """Open the store and the listeners. The other arguments are for simulations."""
        super().__init__(settings or {}, medium, clock)
        self._application, self._agenda = self.node.application, self.node.agenda
        self._application.close_broker = self.close

    @property
    def is_open(self) -> bool:
        return self._application.is_open

    @property
    def on_error(self) -> Callable[[Exception], object]:
        """Is called with whatever a callback raises."""
        return self._application.on_error

    @on_error.setter
    def on_error(self, handler: Callable[[Exception], object]) -> None:
        self._application.on_error = handler

    def publish(
        self,
        topic: str,
        payload: object = b"",
        qos: int = 1,
        retain: bool = False,
        expiry: int | None = None,
    ) -> bool:
        """Publish bytes, text, or anything else as JSON, to expire after so many seconds.

        Unless qos is 0, this returns once the message is stored. It returns False if a
        full backlog has missed it, and raises StoreFull if one is set to refuse its publishers.
        """
        application = self._application
        message = application.compose(topic, payload, qos, retain)
        if expiry is not None:
            message.expiry = min(max(0, int(expiry)), 0x3FFFFFFF)
        return application.route(message) != SKIPPED

    def subscribe(
        self,
        filters: str | Sequence[str],
        callback: Callable[[Publication], object],
        retained: bool = True,
    ) -> "Cancellable":
        """Have callback(message) called for what matches; first, for what is retained."""
        texts = [filters] if isinstance(filters, str) else filters
        special = self.node.hooks.prefixes.subscribe(texts, callback)
        return special or self._application.subscribe(texts, callback, retained)

    def every(self, seconds: float, callback: Callable[[], object]) -> Timer:
        """Have callback() called after each period."""
        return self._application.every(seconds, callback)

    def set_time(self, unix_seconds: int) -> None:
        """Tell the broker the time, so that it can date messages: also those stored since boot."""
        self.node.clock.update()
        self.node.clock.set_time(int(unix_seconds))

    def poll(self, timeout_ms: int = 0) -> int:
        """Take one turn, waiting at most so long for input. Return the time until one is due."""
        self._begin_turn(timeout_ms)
        try:
            self.loop.dispatch()
        except SHORTAGES:  # The streams that were not reached are still ready in the next turn.
            self.node.monitor.is_heap_short = True
        except BaseException:
            self._shut()
            raise
        try:
            self._agenda.wait_ms = self.node.end_turn()
        except BaseException:
            self._shut()  # RAM is in doubt, so the broker ends as it would in a power cut.
            raise
        self._application.is_in_turn = False
        if not self._application.is_open:  # A callback has closed the broker.
            self.close()
        return self._agenda.wait_ms

    def run(self) -> None:
        """Serve until close() or Ctrl-C."""
        application, agenda = self._application, self._agenda
        try:
            self._start()
            while application.is_open:
                self.poll(agenda.wait_ms)
        finally:
            self._stop()

    async def serve(self) -> None:
        """Serve beside other asyncio tasks, until close() or cancellation."""
        from midge.io.aio import Alarm  # asyncio is large, and most boards never need it.

        alarm = Alarm(self.loop)
        self._agenda.ring = alarm.ring
        try:
            self._start()
            while self.is_open:
                await alarm.sleep(self.poll())
        finally:
            alarm.close()
            self._stop()

    def wake(self) -> None:
        """Have a turn taken soon, because something was done outside one."""
        self._agenda.request_turn()

    def close(self) -> None:
        """Commit, say goodbye to every client, and release the ports and the store."""
        node = self.node
        node.application.is_open = False
        if node.hooks.on_close and not node.application.is_in_turn:
            node.application.is_in_turn = True
            try:
                node.end_turn()
                self.server.close()
                node.end_turn()
                node.flush()
            except StoreError:
                pass  # The store has reported it, and nothing that was acknowledged is waiting.
            finally:
                self._shut()

    def _begin_turn(self, timeout_ms: int) -> None:
        if self._application.is_in_turn or not self._application.is_open:
            raise MidgeError("cannot poll from a callback, or once closed")
        if timeout_ms > self._agenda.wait_ms:
            timeout_ms = self._agenda.wait_ms
        try:
            self.loop.wait(timeout_ms)
        except MemoryError:
            self.node.monitor.is_heap_short = True
        self._application.is_in_turn = True

    def _start(self) -> None:
        if self.watchdog:
            self.watchdog.arm()

    def _stop(self) -> None:
        if self.watchdog:
            self.watchdog.release()
        if self._application.is_in_turn:  # Ctrl-C has cut a turn short, so RAM is in doubt.
            self._shut()
        self.close()

    def _shut(self) -> None:
        self._application.is_open = False
        self.wake()
        self.node.hooks.close()
