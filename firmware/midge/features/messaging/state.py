"""Feeds of state, where only a topic's newest value matters: $get and $latest."""

from midge.compat import TYPE_CHECKING, const
from midge.core.destination import AS_PUBLISHED, DROP, KEEP, NOW
from midge.core.retainer import ram_bytes
from midge.core.subscriber import Subscriber
from midge.errors import MidgeError
from midge.store.backlog import DROP_OLDEST

if TYPE_CHECKING:
    from collections.abc import Iterator

    from midge.core.node import Node
    from midge.core.router import Router
    from midge.features.messaging.consumer import Consumer
    from midge.message import Message

_FETCH_SECONDS_MAX = const(30)


class Tap(Subscriber):
    """One filter, for as long as one consumer is bound."""

    sent = 0

    def __init__(self, router: "Router", consumer: "Consumer", compiled: bytes) -> None:
        super().__init__(router)
        self.backlog.name, self.is_privileged = consumer.owner, consumer.is_privileged
        try:
            self.subscribe(compiled, 1)
        except MidgeError:
            self.remove()
            raise
        self.consumer, consumer.feed = consumer, self

    def has_room(self, qos: int) -> bool:
        return self.online and self.consumer.has_room()

    def send(self, message: "Message", options: int, held: bool = False) -> bool:
        retain = message.retain  # put back, as other destinations may share the message
        message.retain = retain and options & AS_PUBLISHED > 0
        self.sent += 1
        try:
            self.consumer.send(message)
        finally:
            message.retain = retain
        return True

    def on_acknowledged(self, consumer: "Consumer", number: int, outcome: int) -> None:
        self.wake()

    def detach(self, consumer: "Consumer") -> None:
        self.online = False
        self.remove()


class Snapshot(Tap):
    """The retained messages, and nothing later. Its filter draws in those of other nodes."""

    _is_fetching = False

    def __init__(self, node: "Node", consumer: "Consumer", compiled: bytes) -> None:
        super().__init__(node.router, consumer, compiled)
        consumer.window = node.store.window
        self._compiled = compiled
        if node.router.neighbours:
            from midge.mesh.fetch import Task, fetch

            self._is_fetching = True
            self.ask_neighbours(compiled)
            Task(node, self._wait_for(fetch(node)))
        else:
            self.wake()

    def _wait_for(self, steps: "Iterator[None]") -> "Iterator[None]":
        router = self.router
        deadline = router.clock.uptime + _FETCH_SECONDS_MAX
        try:
            for _ in steps:
                if not self.online:
                    return
                if router.clock.uptime >= deadline:
                    text = "the uplink is too busy; $get answers with the values that are here"
                    router.monitor.event("retained/incomplete", text, True)
                    break
                yield
        finally:  # It must answer even if the heap runs out.
            self._is_fetching = False
            self.wake()

    def plan(self, message: "Message", qos: int) -> int:
        return super().plan(message, qos) if message.is_passing else DROP

    def deliver(self, message: "Message", options: int) -> None:
        self.send(message, options | AS_PUBLISHED)

    def work(self) -> bool:
        if self._is_fetching or not self.online:
            return False
        if self._compiled:
            self.scan_for(self._compiled, 1)
            self._compiled = b""
        for scan in self.scans:  # nothing comes live, so a value that changed meanwhile is wanted
            scan.seq = self.router.store.last_seq()
        more = super().work()
        if not (self.scans or self.backlog.unread()):
            self.consumer.caught_up(self.sent, True)
        return more


class Latest(Tap):
    """While the consumer is busy, a topic's new value replaces the value that is waiting.

    Values wait in RAM. A value that does not fit there waits in the backlog instead.
    """

    def __init__(self, router: "Router", consumer: "Consumer", compiled: bytes) -> None:
        super().__init__(router, consumer, compiled)
        self.backlog.when_full, self.backlog.expendable = DROP_OLDEST, True
        self._values: dict[bytes, Message] = {}
        self._order: list[bytes] = []
        self._spare_bytes = 2 * router.limits.buffer_bytes
        self.want_retained(compiled, 1)

    def plan(self, message: "Message", qos: int) -> int:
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
                self._take(message.topic)
            return KEEP
        return NOW

    def deliver(self, message: "Message", options: int) -> None:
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
                self._take(message.topic)
            self._order.pop(0)
        return more or (not self.scans and super().work())

    def _take(self, topic: bytes) -> "Message":
        message = self._values.pop(topic)
        self._spare_bytes += ram_bytes(message)
        return message
