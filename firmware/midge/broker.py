"""The broker as an application sees it."""

import json

from midge.compat import TYPE_CHECKING
from midge.core.destination import ECHO
from midge.core.router import FULL, NO_SUCH_QUEUE, SKIPPED
from midge.errors import SHORTAGES, MidgeError, StoreError, StoreFull
from midge.local import Subscription, Timer
from midge.message import Message
from midge.mqtt.connection import check_topic
from midge.topics.filters import EITHER, compile_filter

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any, Protocol

    from midge.board.watchdog import Watchdog
    from midge.clock import Clock
    from midge.core.node import Node
    from midge.features.messaging.messaging import Messaging
    from midge.io.aio import Alarm
    from midge.io.loop import Loop
    from midge.io.tcp import Listener
    from midge.local import Publication
    from midge.mqtt.server import Server
    from midge.store.medium import Medium

    class Cancellable(Protocol):
        def cancel(self) -> None: ...


_MESSAGING_PREFIXES = "$queue $endpoint $get $new $latest $replay"


def encode_payload(payload: object) -> bytes:
    if isinstance(payload, (bytes, bytearray, memoryview)):
        return bytes(payload)
    return (payload if isinstance(payload, str) else json.dumps(payload)).encode()


class Broker:
    node: "Node"
    server: "Server"
    loop: "Loop"
    listeners: "list[Listener]"
    messaging: "Messaging"  # if the settings ask for it
    watchdog: "Watchdog | None" = None

    def __init__(
        self,
        settings: "dict[str, Any] | None" = None,
        medium: "Medium | None" = None,
        clock: "Clock | None" = None,
    ) -> None:
        """Open the store and the listeners. The other arguments are for simulations."""
        from midge.assemble import start

        self.on_close: list[Callable[[], object]] = []  # called last first
        self.on_error: Callable[[Exception], object] = self._report
        self.is_open = True
        self._in_turn = self._joins_commit = False
        self._wait_ms = 0
        self._alarm: Alarm | None = None
        try:
            start(self, settings or {}, medium, clock)
        except BaseException:
            self._shut()
            raise

    def publish(
        self,
        topic: str,
        payload: object = b"",
        qos: int = 1,
        retain: bool = False,
        expiry: "int | None" = None,
    ) -> bool:
        """Publish bytes, text, or anything else as JSON, to expire after so many seconds.

        Unless qos is 0, this returns once the message is stored. It returns False if a
        full backlog has missed it, and raises StoreFull if one is set to refuse its publishers.
        """
        message = self.compose(topic, payload, qos, retain)
        if expiry is not None:
            message.expiry = min(max(0, int(expiry)), 0x3FFFFFFF)
        return self.route(message) != SKIPPED

    def compose(self, topic: str, payload: object, qos: int, retain: bool) -> Message:
        limits = self.node.limits
        message = Message(topic.encode(), encode_payload(payload), qos, bool(retain))
        if not check_topic(message.topic, limits.topic_bytes, limits.topic_levels):
            raise ValueError(
                "cannot publish to %r: a topic has 1 to %d bytes, up to %d levels, and no + or #"
                % (topic, limits.topic_bytes, limits.topic_levels)
            )
        if qos not in (0, 1, 2):
            raise ValueError("qos is %r, but must be 0, 1 or 2" % qos)
        if message.size > limits.packet_bytes:
            raise ValueError(
                "the payload is %d bytes, limit is %d; send less or raise limits.packet_bytes"
                % (message.size, limits.packet_bytes)
            )
        return message

    def route(self, message: Message, origin: object = None) -> int:
        """Publish a message that has been checked, and return its MQTT 5 reason code."""
        node = self.node
        if not self.is_open:
            raise MidgeError("the broker is closed")
        in_turn, self._in_turn = self._in_turn, True
        if not in_turn:
            node.clock.update()
            self.wake()
        try:
            if not in_turn:  # such as what the start has left for the first turn
                node.agenda.run_actions()
            reason = node.router.route(message, origin, message.qos == 2)
            refusal = node.router.refusal
            if not self._joins_commit:
                node.agenda.run_actions()
                if message.qos and node.store.log.urgent:
                    node.store.commit()
        except Exception:  # not Ctrl-C, which may land anywhere: see _stop()
            self._in_turn = in_turn
            raise
        self._in_turn = in_turn
        if not self.is_open:  # by a callback
            self.close()
        if reason == FULL:
            raise StoreFull(refusal)
        if reason == NO_SUCH_QUEUE:
            raise MidgeError("there is no queue at %r" % message.topic.decode())
        return reason

    def subscribe(
        self,
        filters: "str | Sequence[str]",
        callback: "Callable[[Publication], object]",
        retained: bool = True,
    ) -> "Cancellable":
        """Have callback(message) called for what matches; first, for what is retained."""
        texts = [filters] if isinstance(filters, str) else filters
        for text in texts:
            if text.split("/")[0] in _MESSAGING_PREFIXES.split():
                if len(texts) > 1 or not hasattr(self, "messaging"):
                    raise MidgeError("%s must stand alone, and needs messaging = true" % text)
                consumer: Cancellable = self.messaging.subscribe(text, callback)
                return consumer
        all_compiled = [compile_filter(text.encode(), EITHER) for text in texts]
        subscription = Subscription(self, callback)
        try:
            for compiled in all_compiled:
                subscription.subscribe(compiled, ECHO | 1)
                if retained:
                    subscription.want_retained(compiled, 1)
        except MidgeError:
            subscription.cancel()
            raise
        self.wake()
        return subscription

    def every(self, seconds: float, callback: "Callable[[], object]") -> Timer:
        """Have callback() called after each period."""
        self.wake()
        return Timer(self, seconds, callback)

    def set_time(self, unix_seconds: int) -> None:
        """Tell the broker the time, so that it can date messages: also those stored since boot."""
        self.node.clock.update()
        self.node.clock.set_time(int(unix_seconds))

    def poll(self, timeout_ms: int = 0) -> int:
        """Take one turn, waiting at most so long for input. Return the time until one is due."""
        if self._in_turn or not self.is_open:
            raise MidgeError("cannot poll from a callback, or once closed")
        self._wait(timeout_ms if timeout_ms < self._wait_ms else self._wait_ms)
        self._in_turn = True
        try:
            self.loop.dispatch()
        except SHORTAGES:  # The streams that were not reached are still ready in the next turn.
            self.node.monitor.is_heap_short = True
        except BaseException:
            self._shut()
            raise
        try:
            self._wait_ms = self.node.end_turn()
        except BaseException:
            self._shut()  # RAM is in doubt, so it ends as a power cut would
            raise
        self._in_turn = False
        if not self.is_open:  # by a callback
            self.close()
        return self._wait_ms

    def run(self) -> None:
        """Serve until close() or Ctrl-C."""
        try:
            self._start()
            while self.is_open:
                self.poll(self._wait_ms)
        finally:
            self._stop()

    async def serve(self) -> None:
        """Serve beside other asyncio tasks, until close() or cancellation."""
        from midge.io.aio import Alarm

        self._alarm = alarm = Alarm(self.loop)
        try:
            self._start()
            while self.is_open:
                await alarm.sleep(self.poll())
        finally:
            alarm.close()
            self._stop()

    def wake(self) -> None:
        """Have a turn taken soon, because something was done outside one."""
        self._wait_ms = 0
        if self._alarm is not None:
            self._alarm.ring()

    def close(self) -> None:
        """Commit, say goodbye to every client, and release the ports and the store."""
        self.is_open = False
        if self.on_close and not self._in_turn:
            self._in_turn = True
            try:
                self.node.end_turn()
                self.server.close()
                self.node.end_turn()
                self.node.flush()
            except StoreError:
                pass  # the store has reported it, and nothing that was acknowledged is waiting
            finally:
                self._shut()

    def call(self, callback: "Callable[[Any], object]", argument: object) -> None:
        """Run a subscriber's callback, whose publications join the turn's commit."""
        before, self._joins_commit = self._joins_commit, True
        try:  # as shield(), whose frame a Pico's stack cannot spare
            callback(argument)  # A star would need heap, and a failure would pass for its own.
        except Exception as error:
            self._complain(error)
        self._joins_commit = before

    def shield(self, callback: "Callable[..., object]", *arguments: object) -> None:
        """Run the application's code, and report what it raises."""
        try:
            callback(*arguments)
        except Exception as error:
            self._complain(error)

    def _wait(self, timeout_ms: int) -> None:
        try:
            self.loop.wait(timeout_ms)
        except MemoryError:
            self.node.monitor.is_heap_short = True

    def _complain(self, error: Exception) -> None:
        try:
            self.on_error(error)
        except MemoryError:  # Or the callback would be run a second time.
            self.node.monitor.is_heap_short = True

    def _report(self, error: Exception) -> None:
        self.node.monitor.event("application/error", "a callback raised %r" % error, True)

    def _start(self) -> None:
        if self.watchdog:
            self.watchdog.arm()

    def _stop(self) -> None:
        if self.watchdog:
            self.watchdog.release()
        if self._in_turn:  # cut short: see poll()
            self._shut()
        self.close()

    def _shut(self) -> None:
        self.is_open = False
        self.wake()
        while self.on_close:
            self.on_close.pop()()
