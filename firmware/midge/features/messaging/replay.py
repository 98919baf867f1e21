"""The replay log, which records chosen topics, and the feed that reads it without consuming it.

The log is a drop_oldest backlog that takes every message as Direct. So it gives way to
Guaranteed messages, and never causes one to be refused. A feed keeps reading as the log grows,
so no message falls between the old ones and the live ones.
"""

from midge.clock import EPOCH
from midge.compat import Iterator, Sequence, const
from midge.core.agenda import Worker
from midge.core.destination import KEEP, Destination
from midge.core.kinds import declare
from midge.core.node import Node
from midge.errors import MidgeError
from midge.features.messaging.consumer import Consumer
from midge.features.messaging.queues import set_filters
from midge.message import Message, user_property
from midge.store.backlog import DROP_OLDEST
from midge.store.cursor import Cursor
from midge.store.records import read_message, topic_of
from midge.topics.filters import matches

REPLAY = declare(b"R", "replay")
_NO_TOPIC = b"\xff"  # This sorts after every topic.
_TOPIC_WORDS = const(16)  # A topic takes this much RAM, where a message's number takes one.


class ReplayLog(Destination):
    def __init__(self, node: Node) -> None:
        found = node.backlogs(REPLAY)
        super().__init__(node.router, found[0] if found else None)
        self.readers: list[Replay] = []
        self._is_guaranteed = False
        self.backlog.when_full, self.backlog.expendable = DROP_OLDEST, True
        self._set_quota()

    def record(self, filters: Sequence[bytes], quota: int) -> None:
        """Choose the topics. No filters empty the log, and a quota of 0 is the default."""
        if quota < 0:
            raise ValueError("the quota is %d bytes" % quota)
        self.router.store.define(self.backlog, REPLAY, b"$replay", b"%d" % quota)
        set_filters(self, filters, 0)
        if not filters:
            self.backlog.clear()
        self._set_quota()

    def _set_quota(self) -> None:
        self.backlog.quota = int(self.backlog.settings or b"0") or self.router.store.size // 4
        self.router.trim(self.backlog)

    def plan(self, message: Message, qos: int) -> int:
        self._is_guaranteed = message.qos > 0
        return KEEP

    def wake(self) -> None:
        # No publisher or reader may learn of a message that a power cut could still undo.
        if self._is_guaranteed or self.readers:
            self.router.store.request_commit()
        super().wake()

    def work(self) -> bool:
        for reader in self.readers:
            reader.wake()
        return False


class Replay(Worker):
    def __init__(self, log: ReplayLog, consumer: Consumer, text: bytes) -> None:
        """Bind START/FILTER, where START is all, after:ID, since:UNIX_TIME or last:COUNT."""
        start, _, wanted = text.partition(b"/")
        how, _, digits = start.partition(b":")
        if start != b"all" and not (how in (b"after", b"since", b"last") and digits.isdigit()):
            raise ValueError("a replay starts at all, after:ID, since:UNIX_TIME or last:COUNT")
        router, backlog, number = log.router, log.backlog, int(digits or b"0")
        self._compiled = consumer.compile(wanted)
        if not router.trie.count_of(log.id):
            raise MidgeError("the replay log records no topics")
        if how == b"after" and not backlog.position <= number <= router.store.last_seq():
            raise MidgeError("the replay log does not reach message %d" % number)
        if how == b"last" and number > router.limits.retained:
            raise MidgeError("last:%d is more than limits.retained" % number)
        if how == b"since" and not router.clock.date():
            raise MidgeError("this node does not know the time")
        self._log, self._consumer = log, consumer
        self._since = number - EPOCH if how == b"since" else 0
        self._sent = 0
        # _run() keeps its progress in these, so that it can start again after a MemoryError.
        self._after = number if how == b"after" else backlog.position
        self._end = backlog.newest  # This becomes -1 once the consumer has caught up.
        self._last_count = number if how == b"last" else -1
        self._messages: Iterator[bool] | None = None
        consumer.feed, consumer.window = self, router.store.window
        router.store.request_commit()  # A reader is shown only what is on flash.
        log.wake()
        log.readers.append(self)  # This is last, so a MemoryError leaves it out.

    def wake(self) -> None:
        self._log.router.agenda.wake(self)

    def on_acknowledged(self, consumer: Consumer, number: int, outcome: int) -> None:
        self.wake()

    def detach(self, consumer: Consumer) -> None:
        if self in self._log.readers:
            self._log.readers.remove(self)

    def starve(self) -> bool:
        self._messages = None  # A generator does not outlive an exception.
        return False

    def work(self) -> bool:
        for step in range(self._log.router.limits.turn_records):
            if self._log.router.clock.is_late(step):
                break
            if not (self in self._log.readers and self._consumer.has_room()):
                return False
            self._messages = self._messages or self._run()
            if not next(self._messages):
                return False
        return True

    def _run(self) -> Iterator[bool]:
        """Read one record a step. Yield False when there is nothing more for now."""
        router, backlog = self._log.router, self._log.backlog
        store = router.store
        while store.committed_seq() < self._end and backlog.count:
            yield True
        if self._last_count >= 0:
            yield from self._send_last(self._last_count, self._end)
            self._after, self._last_count = self._end, -1
        cursor, has_gap = store.cursor(self._after), False
        while True:
            if 0 <= self._end <= cursor.seq:
                self._consumer.caught_up(self._sent, False)
                self._end = -1
            if cursor.seq < backlog.position:
                router.monitor.count("dropped/replay_overtaken")
                has_gap = True
                cursor.jump(backlog.position)
            record = self._read(cursor, min(backlog.newest, store.committed_seq()))
            if record and self._send(record, has_gap):
                has_gap = False
            if not has_gap:
                self._after = cursor.seq
            yield self._end >= 0 or cursor.seq < backlog.newest

    def _send_last(self, count: int, end: int) -> Iterator[bool]:
        """Send each topic's last messages, in passes over as many topics as fit in RAM."""
        router, backlog = self._log.router, self._log.backlog
        done_to = b""
        while count and done_to != _NO_TOPIC:
            last: dict[bytes, list[int]] = {}  # Totals would not do, as the log's start may move.
            room, beyond = router.limits.retained, _NO_TOPIC  # Topics from beyond on must wait.
            cursor = router.store.cursor(backlog.position)
            while cursor.seq < end:
                record = self._read(cursor, end)
                topic = topic_of(record) if record else b""
                if record and done_to <= topic < beyond:
                    numbers = last.setdefault(topic, [])
                    room -= (len(numbers) < count) + _TOPIC_WORDS * (not numbers)
                    numbers.append(cursor.seq)
                    del numbers[:-count]
                    while room < 0 and len(last) > 1:
                        beyond = max(last)
                        room += _TOPIC_WORDS + len(last.pop(beyond))
                yield True
            cursor.jump(backlog.position)
            while last and cursor.seq < end:
                record = self._read(cursor, end)
                topic = topic_of(record) if record else b""
                if record and topic in last and cursor.seq >= last[topic][0]:
                    self._send(record, False)
                yield True
            done_to = beyond

    def _read(self, cursor: Cursor, last: int) -> memoryview | None:
        record = cursor.read(last)
        if record and self._log.backlog.options_in(record, cursor.seq) >= 0:
            return record if matches(self._compiled, topic_of(record)) else None
        return None

    def _send(self, record: memoryview, has_gap: bool) -> bool:
        router = self._log.router
        message = read_message(record, router.clock).own()
        if self._since > 0 and message.date < self._since:
            return False
        self._since = 0  # The following messages are later, even if their dates are unknown.
        if message.expired() or not router.store.is_intact(message):
            return False
        if has_gap:  # The id lets a reader tell this property from one that a publisher set.
            message.properties += user_property(b"midge-gap", b"%d" % message.seq)
        if message.date:
            message.properties += user_property(b"midge-logged", b"%d" % (EPOCH + message.date))
        message.retain = False
        self._sent += 1
        self._consumer.send(message, message.seq)
        return True
