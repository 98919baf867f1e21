"""Lets Python code on the node publish, subscribe and keep timers. It cannot stop the node."""

import json

from midge.compat import Any, Callable, Sequence
from midge.core.callbacks import Publication, Subscription, Timer
from midge.core.destination import ECHO
from midge.core.router import FULL, NO_SUCH_QUEUE, Router
from midge.errors import MidgeError, StoreFull
from midge.message import Message
from midge.topics.filters import EITHER, check_topic, compile_filter


def encode_payload(payload: object) -> bytes:
    if isinstance(payload, (bytes, bytearray, memoryview)):
        return bytes(payload)
    return (payload if isinstance(payload, str) else json.dumps(payload)).encode()


class Application:
    def __init__(self, router: Router) -> None:
        self._router = router
        self.on_error: Callable[[Exception], object] = self._report
        self.is_open = True
        self.is_in_turn = False
        self._joins_commit = False

    def compose(self, topic: str, payload: object, qos: int, retain: bool) -> Message:
        """Make a message from the application's values. Raises ValueError."""
        limits = self._router.limits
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
        """Publish a composed message, and return its MQTT 5 reason code."""
        router, agenda = self._router, self._router.agenda
        if not self.is_open:
            raise MidgeError("the broker is closed")
        was_in_turn, self.is_in_turn = self.is_in_turn, True
        try:
            if not was_in_turn:
                router.clock.update()
                agenda.request_turn()
                agenda.run_actions()  # The start leaves some for the first turn.
            reason = router.route(message, origin, message.qos == 2)
            refusal = router.refusal
            if not self._joins_commit:
                agenda.run_actions()
                if message.qos and router.store.needs_commit():
                    router.store.commit()
        except Exception:  # After Ctrl-C the turn stays open, so that nothing more is committed.
            self.is_in_turn = was_in_turn
            raise
        self.is_in_turn = was_in_turn
        if reason == FULL:
            raise StoreFull(refusal)
        if reason == NO_SUCH_QUEUE:
            raise MidgeError("there is no queue at %r" % message.topic.decode())
        return reason

    def subscribe(
        self, filters: Sequence[str], callback: Callable[[Publication], object], retained: bool
    ) -> Subscription:
        all_compiled = [compile_filter(text.encode(), EITHER) for text in filters]
        subscription = Subscription(self._router, self.call, callback)
        try:
            for compiled in all_compiled:
                subscription.subscribe(compiled, ECHO | 1)
                if retained:
                    subscription.want_retained(compiled, 1)
        except MidgeError:
            subscription.cancel()
            raise
        self._router.agenda.request_turn()
        return subscription

    def every(self, seconds: float, callback: Callable[[], object]) -> Timer:
        self._router.agenda.request_turn()
        return Timer(self._router, seconds, self.shield, callback)

    def call(self, callback: Callable[[Any], object], argument: object) -> None:
        """Run a subscriber's callback, whose publications join the turn's commit."""
        before, self._joins_commit = self._joins_commit, True
        try:  # This repeats shield(), because a Pico's stack cannot spare another frame.
            callback(argument)
        except Exception as error:
            self._complain(error)
        self._joins_commit = before

    def shield(self, callback: Callable[[], object]) -> None:
        """Run the application's code, and report what it raises."""
        try:
            callback()
        except Exception as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        try:
            self.on_error(error)
        except MemoryError:  # The agenda would run the callback a second time.
            self._router.monitor.is_heap_short = True

    def _report(self, error: Exception) -> None:
        self._router.monitor.event("application/error", "a callback raised %r" % error, True)
