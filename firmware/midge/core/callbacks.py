"""Subscriptions and timers that call the application's functions."""

from midge.compat import Any, Callable, const, ticks_diff
from midge.core.agenda import CROWDED, Worker
from midge.core.destination import AS_PUBLISHED, NOW
from midge.core.router import Router
from midge.core.subscriber import Subscriber
from midge.message import Message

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
        text = "no RAM to hand the application %d bytes on %r" % (message.size, message.topic)
        router.monitor.event("dropped/memory", text, True)
        return None


class Subscription(Subscriber):
    def __init__(
        self, router: Router, call: Callable[[Any, Any], None], callback: Callable[[Any], object]
    ) -> None:
        super().__init__(router)
        self.backlog.name = b"application"
        self._call_shielded = call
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

    def send(self, message: Message, options: int, held: bool = False) -> bool:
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
            self._call_shielded(self._callback, publication)

    def _count_waiting(self, change: int) -> None:
        self._calls_waiting += change
        self.streaming = self._calls_waiting >= CROWDED  # Further messages wait in the backlog.


class Timer(Worker):
    def __init__(
        self,
        router: Router,
        seconds: float,
        shield: Callable[[Any], None],
        callback: Callable[[], Any],
    ) -> None:
        if not seconds >= 0.001:
            raise ValueError("the period is %r seconds; the shortest is 0.001" % seconds)
        self._hooks = router.hooks
        self._shield = shield
        self._callback = callback
        self._period_ms = self._left_ms = int(seconds * 1000)
        self._ticked_at = router.clock.ticks()
        router.hooks.services.append(self)
        router.agenda.wake(self)  # Another turn is needed if this one has ticked the services.

    def cancel(self) -> None:
        self._callback = int  # This turn may still tick it.
        self._hooks.stop_service(self)

    def tick(self, now: int) -> int:
        self._left_ms -= ticks_diff(now, self._ticked_at)
        self._ticked_at = now
        if self._left_ms <= 0:
            # Keep the beat, but do not make up for calls that were missed.
            self._left_ms = self._left_ms % self._period_ms or self._period_ms
            self._shield(self._callback)
        return self._left_ms
