"""The application as a consumer and as a requester."""

from struct import pack

from midge.compat import TYPE_CHECKING, Callable, const
from midge.core.application import Application, Publication, payload_of
from midge.core.destination import AS_PUBLISHED
from midge.core.node import Node
from midge.core.router import NOBODY
from midge.errors import LimitError, MidgeError
from midge.features.messaging.bindings import Bindings
from midge.features.messaging.consumer import DONE, REJECTED, RETRY, UNTRIED, Consumer
from midge.message import Message
from midge.mqtt.wire import read_passed, sized
from midge.topics.vpn import inward, name_in

if TYPE_CHECKING:
    from typing import TypeAlias

    OnReply: TypeAlias = Callable[[Publication | None], object]

_RESPONSE_TOPIC = const(0x08)
_CORRELATION = const(0x09)
_WAITING_CALLS_MAX = const(4)  # Each waiting call has its payload in RAM.


def reply_to(application: Application, request: Publication, payload: object) -> Message:
    properties = read_passed(request.properties)
    topic = properties.get(_RESPONSE_TOPIC, b"").decode()
    # The requester chose the topic, and must not gain the application's privileges by it.
    if topic[:1] in ("", "$") and topic[:7] != "$inbox/" and topic[:8] != "$queue/~":
        raise MidgeError("the message on %r has no usable response topic" % request.topic)
    message = application.compose(topic, payload, request.qos, False)
    message.topic = inward(name_in(request.topic.encode()), message.topic)
    if _CORRELATION in properties:
        message.properties = b"\x09" + sized(properties[_CORRELATION])
    return message


class Delivery(Publication):
    """A message that has to be acknowledged. Only the first of these calls counts."""

    id = redeliveries = 0
    consumer: Consumer

    def ack(self) -> None:
        self.consumer.acknowledge(self, DONE)

    def retry(self) -> None:
        self.consumer.acknowledge(self, RETRY)

    def reject(self) -> None:
        self.consumer.acknowledge(self, REJECTED)


class CallbackConsumer(Consumer):
    _is_bound = True
    _is_calling = False

    def __init__(
        self,
        bindings: Bindings,
        callback: Callable[[Delivery], object],
        auto_ack: bool,
        on_end: Callable[[int], object] | None,
    ) -> None:
        super().__init__()
        self._bindings, self._node = bindings, bindings.node
        self._callback, self._auto_ack, self._on_end = callback, auto_ack, on_end

    def cancel(self) -> None:
        """Stop the calls. A queue takes back the messages that are unacknowledged."""
        was_bound, self._is_bound = self._is_bound, False
        if was_bound and not self._is_calling:  # During a call, _call() unbinds afterwards.
            self._bindings.unbind(self)
            self._node.agenda.request_turn()

    def has_room(self) -> bool:
        is_busy = self._auto_ack and len(self.unacknowledged) >= _WAITING_CALLS_MAX
        return self._is_bound and not is_busy and super().has_room()

    def send(self, message: Message, number: int = 0, redeliveries: int = 0) -> None:
        node = self._node
        payload = payload_of(node.router, message)
        delivery = Delivery(message, payload or b"", AS_PUBLISHED | min(message.qos, 1))
        delivery.id, delivery.redeliveries, delivery.consumer = number, redeliveries, self
        self.unacknowledged.append((delivery, number))
        if payload is None:
            return delivery.reject()
        try:
            node.agenda.later(node.application.call, self._call, delivery)
        except MemoryError:
            self.unacknowledged.pop()
            raise

    def acknowledge(self, key: object, outcome: int) -> None:
        super().acknowledge(key, outcome)
        self._node.agenda.request_turn()

    def caught_up(self, count: int, is_last: bool) -> None:
        if self._on_end:
            self._node.agenda.later(self._node.application.call, self._on_end, count)
        if is_last:
            self.feed.detach(self)
            self._node.agenda.later(self.cancel)

    def _call(self, delivery: Delivery) -> None:
        if self.is_paused or not self._is_bound:  # A message that failed must be retried first.
            return self.acknowledge(delivery, UNTRIED)
        self._is_calling = True
        try:
            self._callback(delivery)
            if self._auto_ack:
                delivery.ack()
        except Exception:
            delivery.retry()
            raise
        finally:
            self._is_calling = False
            if not self._is_bound:
                self._bindings.unbind(self)


class Requester:
    """Sends requests, and matches the replies in its inbox to them by their correlation data."""

    def __init__(self, node: Node) -> None:
        self._node, self._inbox, self._count = node, "", 0
        self._waiting: dict[bytes, Callable[[Publication], object]] = {}

    def ask(
        self,
        topic: str,
        payload: object,
        callback: "OnReply",
        seconds: float,
        resends: int,
        is_survey: bool,
    ) -> None:
        node, application, waiting = self._node, self._node.application, self._waiting
        message = application.compose(topic, payload, 1, False)
        if not self._inbox:  # The inbox waits for a request, since every node learns of its filter.
            inbox = "$inbox/$%s/%x" % (node.name, node.clock.boot)
            application.subscribe([inbox], self._on_reply, False)
            self._inbox = inbox
        if len(waiting) >= node.limits.consumers:
            raise LimitError("%d requests await replies; raise limits.consumers" % len(waiting))
        self._count += 1
        correlation = pack(">I", self._count & 0x3FFFFFFF)
        message.properties = b"\x08" + sized(self._inbox.encode()) + b"\x09" + sized(correlation)
        message.expiry = int(seconds + 0.999)  # Nobody should serve a request that has timed out.

        def finish() -> None:
            timer.cancel()
            waiting.pop(correlation, None)

        def on_reply(reply: Publication) -> None:
            if not is_survey:
                finish()
            callback(reply)

        def on_timeout() -> None:
            nonlocal resends
            resends -= 1
            if resends >= 0:
                application.route(message)
            elif correlation in waiting:
                finish()
                callback(None)

        timer = application.every(seconds, on_timeout)
        waiting[correlation] = on_reply
        try:
            if application.route(message) == NOBODY and not is_survey:
                raise MidgeError("nobody serves %r" % topic)
        except MidgeError:
            finish()
            raise

    def _on_reply(self, reply: Publication) -> None:
        on_reply = self._waiting.get(read_passed(reply.properties).get(_CORRELATION, b""))
        if on_reply:
            on_reply(reply)
        else:
            self._node.monitor.count("dropped/late_reply")
