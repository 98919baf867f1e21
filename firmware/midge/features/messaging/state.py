"""The feed of state, where only a topic's newest value matters: $latest."""

from midge.core.destination import KEEP, NOW
from midge.core.retainer import ram_bytes
from midge.core.router import Router
from midge.core.snapshot import Tap
from midge.features.messaging.consumer import Consumer
from midge.message import Message
from midge.store.backlog import DROP_OLDEST


class Latest(Tap):
    """While the consumer is busy, a topic's new value replaces the value that is waiting.

    Values wait in RAM. A value that does not fit there waits in the backlog instead.
    """

    def __init__(self, router: Router, consumer: Consumer, compiled: bytes) -> None:
        super().__init__(router, consumer, compiled)
        consumer.feed = self
        self.backlog.when_full, self.backlog.expendable = DROP_OLDEST, True
        self._values: dict[bytes, Message] = {}
        self._order: list[bytes] = []
        self._spare_bytes = 2 * router.limits.buffer_bytes
        self.want_retained(compiled, 1)

    def plan(self, message: Message, qos: int) -> int:
        older = self._values.get(message.topic)
        needed = ram_bytes(message) - (ram_bytes(older) if older else 0)
        # No topic is in both places, so no value overtakes another of its topic.
        if (
            needed > self._spare_bytes
            or message.first_chunk
            or (self.backlog.unread() and not older)
        ):
            if older:
                self._order.remove(message.topic)
                self._forget(message.topic)
            return KEEP
        return NOW

    def deliver(self, message: Message, options: int) -> None:
        topic = message.topic
        message.uptime = self.router.clock.uptime
        older = self._values.get(topic)
        if older is None:
            self._order.append(topic)
        self._values[topic] = message.own()
        self._spare_bytes -= ram_bytes(message) - (ram_bytes(older) if older else 0)
        self.wake()
        if older:
            self.router.monitor.count("dropped/elided")

    def work(self) -> bool:
        more = False
        # The retained values come first. After them, the backlog and RAM take turns.
        if self.scans or self.sent & 1:
            more = super().work()
        while self._order and self.has_room(1) and not self.scans:
            message = self._values.get(self._order[0])  # A MemoryError may have left no value.
            if message is not None:
                message.age = self.router.clock.uptime - message.uptime
                if message.expired():
                    self.router.monitor.count("dropped/expired")
                else:
                    self.send(message, 1)
                self._forget(message.topic)
            self._order.pop(0)
        return more or (not self.scans and super().work())

    def _forget(self, topic: bytes) -> None:
        self._spare_bytes += ram_bytes(self._values.pop(topic))
