"""The consumer's end of a loan from a queue on another node. lender.py has the protocol."""

from midge import cbor
from midge.clock import random_id
from midge.compat import TYPE_CHECKING, const
from midge.core.destination import DROP, KEEP, NOW
from midge.features.messaging.consumer import RETRY, Consumer
from midge.features.messaging.lender import HOLDING, LEAVING, LOAN, lending_topic
from midge.features.messaging.state import Tap
from midge.message import Message

if TYPE_CHECKING:
    from midge.core.node import Node

_BEAT_SECONDS = const(2)


def _read_note(properties: bytes) -> "tuple[int, int, bytes, bytes]":
    """Return a loan's number, redeliveries, topic and own properties; or raise ValueError."""
    at = 5 + len(LOAN)
    end = at + int.from_bytes(properties[at - 2 : at], "big")
    if properties[3 : at - 2] != LOAN:
        raise ValueError
    number, redeliveries, topic = properties[at:end].split(b" ", 2)
    return int(number), int(redeliveries), topic, properties[end:]


class Borrower(Tap):
    """The feed of a consumer whose queue is on another node."""

    def __init__(self, node: "Node", consumer: Consumer, address: bytes) -> None:
        self._token = random_id()
        super().__init__(node.router, consumer, lending_topic(address, b"%x" % self._token))
        consumer.window = node.router.store.window
        self._node, self._address = node, address
        self._arrived: list[int] = []  # and not settled: with the consumer, or in the backlog
        self._beat_at = 0
        self._chore = self._tick
        self._tick()
        node.hooks.chores.append(self._chore)

    def _tick(self) -> None:
        consumer, uptime = self.consumer, self.router.clock.uptime
        consumer.resting = False
        self.wake()
        if not self.backlog.count:  # forget any that expired there, or found no room
            self._arrived = [number for _, number in consumer.held]
        if uptime >= self._beat_at:
            self._beat_at = uptime + _BEAT_SECONDS
            self._say(HOLDING, self._arrived)

    def plan(self, message: Message, qos: int) -> int:
        try:
            self._arrived.append(_read_note(message.properties)[0])
        except ValueError:
            self.router.monitor.count("refused/loan")
            return DROP
        return KEEP if message.first_chunk or self.backlog.unread() or not self.has_room(1) else NOW

    def send(self, message: Message, options: int, held: bool = False) -> bool:
        wrapping = message.topic, message.properties
        number, redeliveries, message.topic, message.properties = _read_note(message.properties)
        try:
            self.consumer.send(message, number, redeliveries)
        finally:
            message.topic, message.properties = wrapping
        return True

    def settle(self, consumer: Consumer, number: int, verdict: int) -> None:
        consumer.resting |= verdict == RETRY
        self._arrived = [other for other in self._arrived if other != number]
        self._say(verdict, [number])
        self.wake()

    def detach(self, consumer: Consumer) -> None:
        self._node.hooks.stop_chore(self._chore)
        self._say(LEAVING, [])
        super().detach(consumer)

    def _say(self, verb: int, numbers: "list[int]") -> None:
        payload = cbor.dumps([self._token, verb, numbers])
        message = Message(lending_topic(self._address), payload, int(verb != HOLDING))
        self.router.agenda.later(self.router.route, message)
