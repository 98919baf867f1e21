"""A durable backlog that sends each message to one consumer at a time.

A message leaves only when a consumer is done with it, or once it is stored as a dead letter.
The backlog's marks count the deliveries of the messages in flight, so max_redeliveries
holds across power cuts.
"""

from midge.compat import Any, const
from midge.core.dead_letters import EXPIRED, add_dead_letter
from midge.core.destination import Destination
from midge.core.router import Router
from midge.errors import StoreError, quoted
from midge.features.messaging.consumer import DONE, PREFIX, REJECTED, RETRY, UNTRIED, Consumer
from midge.message import Message
from midge.store.backlog import DROP_OLDEST, REFUSE, Backlog
from midge.store.records import read_message

# A mark is a message's number << 8 | its count of deliveries, or one of the two states below.
_DELIVERIES_MAX = const(253)
_TO_BE_MOVED = const(254)  # The message was rejected, and is not yet stored as a dead letter.
MOVED = const(255)  # The message was stored elsewhere, in the same record as this mark.
_CHECK_SECONDS = const(60)  # The oldest message is checked for expiry at least this often.
_NEARBY = const(256)  # Reading through this many records is quicker than searching.


class Queue(Destination):
    """The name of a queue's backlog is the queue's address."""

    router: Router
    options: dict[str, Any]

    def __init__(self, router: Router, backlog: Backlog | None = None) -> None:
        super().__init__(router, backlog)
        backlog = self.backlog
        self.consumers: list[Consumer] = []  # The first with room gets the next message.
        self.idle_since = self.router.clock.uptime
        self._usual_quota = backlog.quota
        self._deliveries = {mark >> 8: mark & 0xFF for mark in backlog.marks}
        self._waiting = dict.fromkeys(backlog.flight)  # No consumer has these yet.
        self._cursor = self.router.store.cursor(0)  # This reads the waiting messages again.
        self._checking = False  # While True, dead letters are sought even if no consumer has room.
        self._check_at = 0
        backlog.cursor.jump(backlog.position)

    def configure(self, options: dict[str, Any]) -> None:
        self.options, backlog = options, self.backlog
        backlog.quota = options.get("quota", self._usual_quota)
        backlog.count_max = int(options.get("last_value", 0))
        backlog.when_full = DROP_OLDEST if backlog.count_max else options.get("when_full", REFUSE)
        self.router.trim(backlog)
        self._check_at = 0

    def attach(self, consumer: Consumer) -> None:
        options, most = self.options, self.router.store.window
        # A message that crashes the board must not use up the deliveries of those behind it.
        usual = 1 if "max_redeliveries" in options else most if self.is_exclusive() else most // 4
        consumer.feed, consumer.window = self, options.get("window", usual or 1)
        self.online = True
        self.wake()
        self.consumers.append(consumer)  # This is last, so a MemoryError leaves it out.

    def detach(self, consumer: Consumer) -> None:
        if consumer in self.consumers:
            self.consumers.remove(consumer)
        self.online = bool(self.consumers)
        self.idle_since = self.router.clock.uptime
        while consumer.unacknowledged:
            self._waiting[consumer.unacknowledged.pop()[1]] = None
        self._checking = True
        self.wake()

    def is_exclusive(self) -> bool:
        return bool(self.options.get("exclusive", True))

    def on_acknowledged(self, consumer: Consumer, number: int, outcome: int) -> None:
        if outcome == DONE or number not in self.backlog.flight:
            self.release(number)
        else:
            self._waiting[number] = None
            self._checking = True
            consumer.is_paused |= outcome == RETRY
            if outcome == REJECTED:
                self._mark(number, _TO_BE_MOVED, True)
            elif outcome == UNTRIED:
                self._mark(number, self._deliveries.get(number, 0) - 1, False)
        self.wake()

    def tick(self) -> None:
        """Once a second: end the consumers' pauses, and see whether anything has expired."""
        for consumer in self.consumers:
            if consumer.is_paused:
                consumer.is_paused = False
                self.wake()
        is_due = self.backlog.count and self.router.clock.uptime >= self._check_at
        # A message is left with nobody if the heap ran out, or its dead letter found no room.
        sent = [number for consumer in self.consumers for _, number in consumer.unacknowledged]
        for number in self.backlog.flight:
            if number not in sent and number not in self._waiting:
                self._waiting[number] = None
                is_due = True
        if is_due:
            self._checking = True
            self.wake()

    def starve(self) -> bool:
        return False  # tick() finds the message that was on its way.

    def work(self) -> bool:
        backlog, router = self.backlog, self.router
        for step in range(router.limits.turn_records):
            if router.clock.is_late(step):
                break
            consumer = self._next_consumer()
            if not (backlog.kind and (consumer or self._checking)):
                return False
            if self._waiting:
                record = self._read_again(min(self._waiting))
            elif backlog.unread() and len(backlog.flight) < router.store.window:
                record = backlog.next(1)
            else:
                self._checking = False
                return False
            if record:
                self._dispatch(read_message(record, router.clock).own(), consumer)
        return True

    def _next_consumer(self) -> Consumer | None:
        for consumer in self.consumers:
            if consumer.has_room():
                return consumer
            if self.is_exclusive():
                break
        return None

    def _read_again(self, number: int) -> memoryview | None:
        del self._waiting[number]
        cursor = self._cursor
        if not 0 < number - cursor.seq < _NEARBY:
            cursor.jump(number - 1)
        while number in self.backlog.flight and (record := cursor.read(number)):
            if cursor.seq == number:
                return record
        self.release(number)  # The message was dropped for room, or its segment is damaged.
        return None

    def _dispatch(self, message: Message, consumer: Consumer | None) -> None:
        """Send a message that is in flight, make a dead letter of it, or leave it waiting."""
        options, router, number = self.options, self.router, message.seq
        deliveries, life = self._deliveries.get(number, 0), options.get("ttl", message.expiry)
        if 0 <= message.expiry < life:
            life = message.expiry
        message.retain = False
        if deliveries == MOVED:
            self.release(number)
        elif not router.store.is_intact(message):
            text = "part of %s is lost" % quoted(message.topic)
            router.monitor.event("store/damaged", text, True)
            self.release(number)
        elif deliveries == _TO_BE_MOVED:
            self._move_to_dead(message, b"rejected")
        elif 0 <= life < message.age:
            self._move_to_dead(message, EXPIRED)
        elif deliveries > options.get("max_redeliveries", _DELIVERIES_MAX):
            self._move_to_dead(message, b"redeliveries")
        elif not consumer:
            self._waiting[number] = None
            self._checking = False
            wait = _CHECK_SECONDS if life < 0 else min(_CHECK_SECONDS, life - message.age + 1)
            self._check_at = router.clock.uptime + wait
        else:
            self._send(message, consumer, deliveries)

    def _send(self, message: Message, consumer: Consumer, deliveries: int) -> None:
        is_limited = "max_redeliveries" in self.options
        self._mark(message.seq, min(deliveries + 1, _DELIVERIES_MAX), is_limited)
        if not self.is_exclusive():
            self.consumers.append(consumer)  # This is first, as it may need heap.
            self.consumers.remove(consumer)
        try:
            if is_limited:  # The count is stored first, in case this message crashes the board.
                self.router.store.commit()
            consumer.send(message, message.seq, deliveries)
        except StoreError:
            self._mark(message.seq, deliveries, False)
            self._waiting[message.seq] = None
            consumer.is_paused = True

    def _move_to_dead(self, message: Message, cause: bytes) -> None:
        backlog, number = self.backlog, message.seq
        name = self.options.get("dead", "dead").encode()
        marks = [mark for mark in backlog.marks if mark >> 8 != number] + [number << 8 | MOVED]
        root, _, own_name = backlog.name.partition(PREFIX)
        address = root + PREFIX + name
        if name in (b"", own_name):
            self.router.monitor.count("dropped/" + cause.decode())
        elif not add_dead_letter(self.router, message, own_name, cause, address, (backlog, marks)):
            return  # tick() tries again.
        self.release(number)

    def release(self, number: int) -> None:
        self.backlog.release(number)
        self._mark(number, 0, False)
        self._check_at = 0

    def _mark(self, number: int, deliveries: int, urgent: bool) -> None:
        counts = self._deliveries
        if deliveries > 0:
            counts[number] = deliveries
            if len(counts) > self.router.store.window:  # Some of the messages have been dropped.
                for gone in [other for other in counts if not self.backlog.holds(other, 1)]:
                    del counts[gone]
        else:
            counts.pop(number, 0)
        self.backlog.touch(urgent)
        self.backlog.marks = [other << 8 | counts[other] for other in counts]
