"""Lets a consumer take from a queue on another node, by way of ordinary messages.

    $lend/from/NAME   to the queue's node: a consumer's token, a verb and message numbers
    $lend/to/TOKEN    to the consumer's node: a message, with its number and topic in front

Nothing here is durable, and any of these messages may be lost. So the consumer's node keeps listing
the messages that it has. If it stops listing one, the queue takes back all that it has sent there.
"""

from binascii import crc32

from midge import cbor
from midge.clock import random_id
from midge.compat import const
from midge.core.destination import DROP, KEEP, NOW, Destination
from midge.core.node import Node
from midge.core.router import ACCEPTED, Router
from midge.core.snapshot import Tap
from midge.errors import MidgeError, StoreError, quoted
from midge.features.messaging.bindings import Bindings
from midge.features.messaging.consumer import DONE, PREFIX, RETRY, UNTRIED, Consumer
from midge.message import Message, user_property
from midge.store.copying import with_own_chunks

# A verb is an outcome, or one of these.
_HEARTBEAT = const(4)
_UNBIND = const(5)

_TO_QUEUE = const(b"$lend/from/")
_TO_CONSUMER = const(b"$lend/to/")
_HEADER = const(b"midge-loan")  # This user property comes first, and has the number and the topic.
_HEARTBEAT_SECONDS = const(2)
_SILENCE_SECONDS_MAX = const(15)


def _topic_of_queue(address: bytes) -> bytes:
    return address.replace(PREFIX, _TO_QUEUE, 1)


def _topic_of_consumer(address: bytes, token: int) -> bytes:
    """The topic is in the same VPN as the queue."""
    return address.partition(PREFIX)[0] + _TO_CONSUMER + b"%x" % token


def _read_header(properties: bytes) -> tuple[int, int, bytes, bytes]:
    """Return a message's number, redeliveries, topic and own properties. Raises ValueError."""
    at = 5 + len(_HEADER)
    end = at + int.from_bytes(properties[at - 2 : at], "big")
    if properties[3 : at - 2] != _HEADER:
        raise ValueError
    number, redeliveries, topic = properties[at:end].split(b" ", 2)
    return int(number), int(redeliveries), topic, properties[end:]


class RemoteQueue(Tap):
    """The feed that stands in for a queue on another node."""

    consumer: Consumer

    def __init__(self, node: Node, consumer: Consumer, address: bytes) -> None:
        self._token = random_id()
        super().__init__(node.router, consumer, _topic_of_consumer(address, self._token))
        consumer.feed, consumer.window = self, node.store.window
        self._address = address
        self._arrived: list[int] = []  # Each is with the consumer or in the backlog.
        self._heartbeat_at = 0
        self._chore = self._tick
        self._tick()
        node.hooks.chores.append(self._chore)

    def _tick(self) -> None:
        consumer, uptime = self.consumer, self.router.clock.uptime
        consumer.is_paused = False
        self.wake()
        if not self.backlog.count:  # Some messages may have expired there, or found no room.
            self._arrived = [number for _, number in consumer.unacknowledged]
        if uptime >= self._heartbeat_at:
            self._heartbeat_at = uptime + _HEARTBEAT_SECONDS
            self._tell_queue(_HEARTBEAT, self._arrived)

    def plan(self, message: Message, qos: int) -> int:
        try:
            self._arrived.append(_read_header(message.properties)[0])
        except ValueError:
            self.router.monitor.count("refused/loan")
            return DROP
        return KEEP if message.first_chunk or self.backlog.unread() or not self.has_room(1) else NOW

    def send(self, message: Message, options: int, awaits_ack: bool = False) -> bool:
        wrapping = message.topic, message.properties
        number, redeliveries, message.topic, message.properties = _read_header(message.properties)
        try:
            self.consumer.send(message, number, redeliveries)
        finally:
            message.topic, message.properties = wrapping
        return True

    def on_acknowledged(self, consumer: Consumer, number: int, outcome: int) -> None:
        consumer.is_paused |= outcome == RETRY
        self._arrived = [other for other in self._arrived if other != number]
        self._tell_queue(outcome, [number])
        self.wake()

    def detach(self, consumer: Consumer) -> None:
        self.router.hooks.stop_chore(self._chore)
        self._tell_queue(_UNBIND, [])
        super().detach(consumer)

    def _tell_queue(self, verb: int, numbers: list[int]) -> None:
        payload = cbor.dumps([self._token, verb, numbers])
        message = Message(_topic_of_queue(self._address), payload, int(verb != _HEARTBEAT))
        self.router.agenda.later(self.router.route, message)


class RemoteConsumer(Consumer):
    """Stands in for a consumer on another node."""

    def __init__(self, router: Router, address: bytes, topic: bytes, offset: int) -> None:
        super().__init__()
        self._router, self._address, self._topic, self._offset = router, address, topic, offset
        self.heard_at = {0: router.clock.uptime}  # The key is a message's, or 0 for the consumer.

    def address(self, name: bytes) -> bytes:
        return self._address  # The consumer's own node has checked its rights.

    def send(self, message: Message, number: int = 0, redeliveries: int = 0) -> None:
        router, key = self._router, number + self._offset
        header = b"%d %d %s" % (key, redeliveries, message.topic)
        message.properties = user_property(_HEADER, header) + message.properties
        message.topic, message.stamp, message.qos = self._topic, b"", 1
        if with_own_chunks(router.store, message, router.route) != ACCEPTED:
            raise StoreError("the link cannot take it")
        self.heard_at[key] = router.clock.uptime  # This is first, so every message can time out.
        self.unacknowledged.append((key, number))


class QueueServer(Destination):
    """Offers this node's queues to the consumers on other nodes."""

    router: Router

    def __init__(self, bindings: Bindings) -> None:
        super().__init__(bindings.node.router)
        self._bindings = bindings
        self._consumers: dict[bytes, RemoteConsumer] = {}  # The key is the consumer's topic.
        bindings.bind_remote, bindings.queues.on_change = RemoteQueue, self._offer
        for address in bindings.queues.by_address:
            self._offer(address, True)
        self.router.hooks.chores.append(self._drop_silent_consumers)

    def plan(self, message: Message, qos: int) -> int:
        return NOW

    def deliver(self, message: Message, options: int) -> None:
        self.router.agenda.later(self._receive, message.topic, bytes(message.payload))

    def starve(self) -> bool:
        return True  # The protocol survives a lost message, so the link need not resend it.

    def _offer(self, address: bytes, exists: bool) -> None:
        if exists and PREFIX + b"~" not in address:
            self.subscribe(_topic_of_queue(address), 1)
        else:
            self.unsubscribe(_topic_of_queue(address))

    def _receive(self, topic: bytes, payload: bytes) -> None:
        try:
            address = topic.replace(_TO_QUEUE, PREFIX, 1)
            token, verb, numbers = cbor.loads(payload)
            topic = _topic_of_consumer(address, token)
            is_new = verb == _HEARTBEAT and topic not in self._consumers
            if is_new and address in self._bindings.queues.by_address:
                self._bind(address, topic)
            if topic in self._consumers:
                self._obey(topic, verb, numbers)
        except (MidgeError, MemoryError, TypeError, ValueError):
            self.router.monitor.count("refused/loan")

    def _bind(self, address: bytes, topic: bytes) -> None:
        # Numbers are offset, as queues of one name on two nodes may serve the same consumer.
        offset = crc32(self._bindings.node.name.encode()) >> 3
        # The table grows first, so that a MemoryError leaves no binding that it does not list.
        consumer = self._consumers[topic] = RemoteConsumer(self.router, address, topic, offset)
        try:
            self._bindings.bind(consumer, PREFIX + address.partition(PREFIX)[2])
        except Exception:
            del self._consumers[topic]
            raise

    def _obey(self, topic: bytes, verb: int, numbers: list[int]) -> None:
        consumer = self._consumers[topic]
        if verb == _UNBIND:
            self._bindings.unbind(consumer)
            del self._consumers[topic]
        elif verb == _HEARTBEAT:
            for number in [0] + numbers:
                if number in consumer.heard_at:
                    consumer.heard_at[number] = self.router.clock.uptime
        elif DONE <= verb <= UNTRIED and numbers and numbers[0]:
            consumer.acknowledge(numbers[0], verb)
            consumer.heard_at.pop(numbers[0], 0)

    def _drop_silent_consumers(self) -> None:
        for topic, consumer in list(self._consumers.items()) if self._consumers else ():
            if self.router.clock.uptime - min(consumer.heard_at.values()) > _SILENCE_SECONDS_MAX:
                self.router.monitor.event("queue/consumer_lost", "no word from %s" % quoted(topic))
                self._obey(topic, _UNBIND, [])
