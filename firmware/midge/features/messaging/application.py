"""The application as a consumer and as a requester."""

from struct import pack

from midge.compat import TYPE_CHECKING, const
from midge.core.callbacks import payload_of
from midge.core.destination import AS_PUBLISHED
from midge.core.router import NOBODY
from midge.errors import LimitError, MidgeError
from midge.features.messaging.consumer import DONE, REJECTED, RETRY, UNTRIED, Consumer
from midge.local import Publication
from midge.mqtt.wire import read_passed, sized

if TYPE_CHECKING:
    from collections.abc import Callable

    from midge.broker import Broker
    from midge.message import Message

_RESPONSE_TOPIC = const(0x08)
_CORRELATION = const(0x09)
_HELD_MAX = const(4)  # each has its payload in RAM


def reply_to(broker: "Broker", request: Publication, payload: object) -> "Message":
    properties = read_passed(request.properties)
    topic = properties.get(_RESPONSE_TOPIC, b"").decode()
    # The requester chose the topic, and must not borrow the application's privileges.
    if topic[:1] in ("", "$") and topic[:7] != "$inbox/" and topic[:8] != "$queue/~":
        raise MidgeError("the message on %r has no usable response topic" % request.topic)
    message = broker.node.application.compose(topic, payload, request.qos, False)
    if _CORRELATION in properties:
        message.properties = b"\x09" + sized(properties[_CORRELATION])
    return message


class Delivery(Publication):
    """A message that has to be settled. Only the first call to settle it counts."""

    id = redeliveries = 0
    binding: "Binding"

    def ack(self) -> None:
        self.binding.settle(self, DONE)

    def retry(self) -> None:
        self.binding.settle(self, RETRY)

    def reject(self) -> None:
        self.binding.settle(self, REJECTED)


class Binding(Consumer):
    """A callback bound to a feed."""

    is_bound = True
    _is_calling = False

    def __init__(
        self,
        broker: "Broker",
        callback: "Callable[[Delivery], object]",
        auto_ack: bool,
        on_end: "Callable[[int], object] | None",
    ) -> None:
        super().__init__()
        self._broker, self._callback, self._on_end = broker, callback, on_end
        self._auto_ack = auto_ack

    def cancel(self) -> None:
        """Stop the calls. A queue takes back what has not been settled."""
        was_bound, self.is_bound = self.is_bound, False
        if was_bound and not self._is_calling:  # or else, once that message is settled
            self._broker.messaging.unbind(self)
            self._broker.wake()

    def has_room(self) -> bool:
        is_busy = self._auto_ack and len(self.held) >= _HELD_MAX
        return self.is_bound and not is_busy and super().has_room()

    def send(self, message: "Message", number: int = 0, redeliveries: int = 0) -> None:
        node = self._broker.node
        payload = payload_of(node.router, message)
        delivery = Delivery(message, payload or b"", AS_PUBLISHED | min(message.qos, 1))
        delivery.id, delivery.redeliveries, delivery.binding = number, redeliveries, self
        self.held.append((delivery, number))
        if payload is None:
            delivery.reject()
        else:
            try:
                node.agenda.later(self._broker.node.application.call, self._call, delivery)
            except MemoryError:
                self.held.pop()
                raise

    def settle(self, ticket: object, verdict: int) -> None:
        super().settle(ticket, verdict)
        self._broker.wake()

    def caught_up(self, count: int, is_last: bool) -> None:
        agenda = self._broker.node.agenda
        if self._on_end:
            agenda.later(self._broker.node.application.call, self._on_end, count)
        if is_last:
            self.feed.detach(self)
            agenda.later(self.cancel)

    def _call(self, delivery: Delivery) -> None:
        if self.resting or not self.is_bound:  # an earlier one failed, and comes first
            return self.settle(delivery, UNTRIED)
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
            if not self.is_bound:
                self._broker.messaging.unbind(self)


class Requester:
    """Sends requests, and matches what comes to its inbox with them by correlation data."""

    def __init__(self, broker: "Broker") -> None:
        self._broker = broker
        self._inbox = "$inbox/$%s/%x" % (broker.node.name, broker.node.clock.boot)
        self._count = 0
        self._waiting: dict[bytes, Callable[[Publication], object]] = {}
        broker.subscribe(self._inbox, self._on_reply, False)

    def ask(
        self,
        message: "Message",
        callback: "Callable[[Publication | None], object]",
        seconds: float,
        resends: int,
        is_survey: bool,
    ) -> None:
        broker, waiting = self._broker, self._waiting
        if len(waiting) >= broker.node.limits.consumers:
            raise LimitError("%d requests await replies; raise limits.consumers" % len(waiting))
        self._count += 1
        correlation = pack(">I", self._count & 0x3FFFFFFF)
        message.properties = b"\x08" + sized(self._inbox.encode()) + b"\x09" + sized(correlation)
        message.expiry = int(seconds + 0.999)  # so that it is not served long after we gave up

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
                broker.node.application.route(message)
            elif correlation in waiting:
                finish()
                callback(None)

        timer = broker.every(seconds, on_timeout)
        waiting[correlation] = on_reply
        try:
            if broker.node.application.route(message) == NOBODY and not is_survey:
                raise MidgeError("nobody serves %r" % message.topic.decode())
        except MidgeError:
            finish()
            raise

    def _on_reply(self, reply: Publication) -> None:
        on_reply = self._waiting.get(read_passed(reply.properties).get(_CORRELATION, b""))
        if on_reply:
            on_reply(reply)
        else:
            self._broker.node.monitor.count("dropped/late_reply")
