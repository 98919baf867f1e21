"""Lets Python code on the node publish, subscribe and keep timers. It cannot stop the node."""

import json

from midge.compat import Any, Callable, Sequence, const, ticks_diff
from midge.core.agenda import CROWDED, Worker
from midge.core.destination import AS_PUBLISHED, ECHO, NOW
from midge.core.router import FULL, NO_SUCH_QUEUE, Router
from midge.core.subscriber import Subscriber
from midge.errors import MidgeError, StoreFull, quoted
from midge.message import Message
from midge.topics.filters import EITHER, check_topic, compile_filter

_UNDECIDED = const(-1)  # This stands for the QoS while the message may still be refused.


class Publication:
    """What a callback is given: a message with its whole payload. It may be kept."""

    def __init__(self, message: Message, payload: bytes, options: int) -> None:
        self.topic = message.topic.decode()
        self.payload = payload
        self.qos = options & 3
        self.retained = message.retain and options & AS_PUBLISHED > 0
        self.properties = message.properties


def payload_of(router: Router, message: Message) -> bytes | None:
    """Return a message's whole payload, or report that RAM cannot hold such a large one."""
    if not message.first_chunk:
        return bytes(message.payload)
    try:
        return router.store.payload(message)
    except MemoryError:
        text = "no RAM to hand the application %d bytes on %s" % (
            message.size,
            quoted(message.topic),
        )
        router.monitor.event("dropped/memory", text, True)
        return None


def encode_payload(payload: object) -> bytes:
    if isinstance(payload, (bytes, bytearray, memoryview)):
        return bytes(payload)
    return (payload if isinstance(payload, str) else json.dumps(payload)).encode()


class Application:
    close_broker: Callable[[], None]  # The broker sets this.

    def __init__(self, router: Router) -> None:
        self.router = router
        self.on_error: Callable[[Exception], object] = self._report
        self.is_open = True
        self.is_in_turn = False
        self._joins_commit = False

    def compose(self, topic: str, payload: object, qos: int, retain: bool) -> Message:
        """Make a message from the application's values. Raises ValueError."""
        limits = self.router.limits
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
        router, agenda = self.router, self.router.agenda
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
        if not self.is_open:  # A callback has asked for that, and the turn had to end first.
            self.close_broker()
        if reason == FULL:
            raise StoreFull(refusal)
        if reason == NO_SUCH_QUEUE:
            raise MidgeError("there is no queue at %r" % message.topic.decode())
        return reason

    def subscribe(
        self, filters: Sequence[str], callback: Callable[[Publication], object], retained: bool
    ) -> "Subscription":
        all_compiled = [compile_filter(text.encode(), EITHER) for text in filters]
        subscription = Subscription(self, callback)
        try:
            for compiled in all_compiled:
                subscription.subscribe(compiled, ECHO | 1)
                if retained:
                    subscription.want_retained(compiled, 1)
        except MidgeError:
            subscription.cancel()
            raise
        self.router.agenda.request_turn()
        return subscription

    def every(self, seconds: float, callback: Callable[[], object]) -> "Timer":
        self.router.agenda.request_turn()
        return Timer(self, seconds, callback)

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
            self.router.monitor.is_heap_short = True

    def _report(self, error: Exception) -> None:
        self.router.monitor.event("application/error", "a callback raised %r" % error, True)


class Subscription(Subscriber):
    def __init__(self, application: Application, callback: Callable[[Publication], object]) -> None:
        super().__init__(application.router)
        self.backlog.name = b"application"
        self._application = application
        self._callback = callback
        self._calls_waiting = 0
        self._planned: Publication | None = None

    def cancel(self) -> None:
        """Stop the calls, also for messages that are waiting."""
        if self.online:
            self.online = False
            self.remove()

    def has_room(self, qos: int) -> bool:
        return self.online and not self.streaming

    def plan(self, message: Message, qos: int) -> int:
        plan = super().plan(message, qos)
        if plan == NOW:  # The heap is taken here, while the publisher can still be left to retry.
            self._planned = Publication(message, bytes(message.payload), qos)
            self._planned.qos = _UNDECIDED
            self.router.agenda.later(self._call, self._planned)
            self._count_waiting(1)
        return plan

    def deliver(self, message: Message, options: int) -> None:
        assert self._planned
        self._planned.qos, self._planned = options & 3, None

    def send(self, message: Message, options: int, awaits_ack: bool = False) -> bool:
        payload = payload_of(self.router, message)
        if payload is not None:
            self.router.agenda.later(self._call, Publication(message, payload, options))
            self._count_waiting(1)
            self.streaming |= message.first_chunk > 0  # RAM may hold only one large payload.
        return True

    def work(self) -> bool:
        # The calls that are waiting will have made room by the next turn.
        return self.online and (super().work() or bool(self.scans) or self.backlog.unread())

    def _call(self, publication: Publication) -> None:
        self._count_waiting(-1)
        if self.online and publication.qos != _UNDECIDED:
            self._application.call(self._callback, publication)

    def _count_waiting(self, change: int) -> None:
        self._calls_waiting += change
        self.streaming = self._calls_waiting >= CROWDED  # Further messages wait in the backlog.


class Timer(Worker):
    def __init__(
        self, application: Application, seconds: float, callback: Callable[[], object]
    ) -> None:
        if not seconds >= 0.001:
            raise ValueError("the period is %r seconds; the shortest is 0.001" % seconds)
        self._application, router = application, application.router
        self._callback = callback
        self._period_ms = self._left_ms = int(seconds * 1000)
        self._ticked_at = router.clock.ticks()
        router.hooks.services.append(self)
        router.agenda.wake(self)  # Another turn is needed if this one has ticked the services.

    def cancel(self) -> None:
        self._callback = int  # This turn may still tick it.
        self._application.router.hooks.stop_service(self)

    def tick(self, now: int) -> int:
        self._left_ms -= ticks_diff(now, self._ticked_at)
        self._ticked_at = now
        if self._left_ms <= 0:
            # Keep the beat, but do not make up for calls that were missed.
            self._left_ms = self._left_ms % self._period_ms or self._period_ms
            self._application.shield(self._callback)
        return self._left_ms
