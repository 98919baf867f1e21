"""A destination with somebody at the other end, who is sent messages in order.

Messages go out at once while nothing is waiting. Otherwise they queue in the
backlog, behind the retained messages of a new subscription too, so that an old
value never follows a newer one.
"""

from midge.compat import TYPE_CHECKING, Any, Iterator, Sequence, const
from midge.core.destination import AS_PUBLISHED, DROP, KEEP, NOW, Destination
from midge.core.router import Router
from midge.core.scan import Scan
from midge.errors import quoted
from midge.message import Message
from midge.store.backlog import Backlog
from midge.store.records import read_message
from midge.topics.filters import is_exact, is_exception

if TYPE_CHECKING:
    from midge.core.scan import Found

# Direct messages that may wait on flash behind a scan or a large message; later ones are dropped.
_SPILLED_MAX = const(256)
_ROOMY_BYTES = const(48 << 10)
_SMALL_BYTES = const(256)  # Every connection has room for a message of this size.


def _first(results: "Iterator[Found]") -> "Found | None":
    for found in results:
        return found
    return None


class Subscriber(Destination):
    router: Router
    online = True
    _spilled = 0

    def __init__(self, router: Router, backlog: Backlog | None = None) -> None:
        self.streaming = False  # It is busy with what it was sent, such as a large message.
        self.scans: Sequence[Scan] = ()  # One may be running, while a second gathers filters.
        super().__init__(router, backlog)  # From here on, the router may call work().

    def has_room(self, qos: int) -> bool:
        raise NotImplementedError

    def may_queue(self, size: int) -> bool:
        """Tell whether spare RAM can take a Direct message although has_room() is False."""
        return False

    def send(self, message: Message, options: int, awaits_ack: bool = False) -> bool:
        """Pass a message on; if it awaits an acknowledgement, release it when that comes.

        Return False to be offered such a message again later.
        """
        raise NotImplementedError

    def send_retained(self, message: Message, options: int) -> None:
        """Pass on what a scan has found, with the options that Scan.add() was given."""
        self.send(message, options)

    def takes_now(self, qos: int) -> bool:
        """Tell whether a message could go out at once, neither stored nor overtaking another."""
        backlog = self.backlog
        waits = (backlog.kind or backlog.unread()) if qos else backlog.direct_size
        return not (waits or self.scans or self.streaming) and self.has_room(qos)

    def plan(self, message: Message, qos: int) -> int:
        is_large = message.first_chunk or (
            message.size > _SMALL_BYTES and not self._may_copy(message)
        )
        if not is_large and self.takes_now(qos):
            return NOW
        if qos:
            return KEEP
        if not self.online:
            return DROP
        if not self.backlog.direct_size:
            self._spilled = 0
        behind = self.scans or self.streaming or is_large or self.backlog.direct_size
        if behind and self._spilled < _SPILLED_MAX:
            self._spilled += 1
            return KEEP
        if not behind and self.may_queue(message.size + len(message.topic + message.properties)):
            return NOW
        self.router.monitor.count("dropped/slow_subscriber")
        self.router.losses.note_dropped(self.backlog.name)
        return DROP

    def _may_copy(self, message: Message) -> bool:
        """Tell whether RAM could hold a message for one more reader that does not take it."""
        router = self.router
        router.copied += message.size
        # The application's payloads come whole, however large.
        most = 2 * router.limits.buffer_bytes
        return message.size <= most and router.copied <= max(most, router.memory.spare())

    def deliver(self, message: Message, options: int) -> None:
        self.send(message, options)

    def want_retained(self, compiled: bytes, options: int) -> None:
        """Have the retained messages that match a filter sent."""
        self.ask_neighbours(compiled)
        self.scan_for(compiled, options)

    def ask_neighbours(self, compiled: bytes) -> None:
        """Have the neighbours send the retained values that this node has no copy of."""
        neighbours: list[Any] = self.router.neighbours
        for neighbour in neighbours:
            neighbour.ask_for_retained(self, compiled)

    def scan_for(self, compiled: bytes, options: int) -> None:
        """Have the matching retained values that are on this node sent."""
        router = self.router
        if is_exact(compiled):
            found = bool(router.retainer.get(compiled))
        else:
            found = bool(router.store.retained.count or router.retainer.waiting)
        if found and not is_exception(compiled):
            if not self.scans or self.scans[-1].results:
                self.scans = list(self.scans) + [Scan(router)]
            self.scans[-1].add(compiled, options)
            self.wake()

    def work(self) -> bool:
        for step in range(self.router.limits.turn_records):
            if self.router.clock.is_late(step):
                break
            scan = self.scans[0] if self.scans else None
            if self.backlog.unread() and (scan is None or self.backlog.cursor.seq < scan.seq):
                if not self._may_send():
                    return False
                message = self._read_queued(0 if scan is None else scan.seq)
                if message is not None and not self._send_queued(message):
                    return False
            elif scan is None or not self.has_room(1):
                return False
            elif scan.results or self._may_start_scan():
                self._advance(scan)
            else:
                break
        return True

    def _may_start_scan(self) -> bool:
        """After a power cut every client wants a scan, and a small heap cannot hold them all.

        There a scan waits for the one that is running, unless that one waits for its reader.
        """
        router = self.router
        other = router.destinations.get(router.scanning)
        is_busy = isinstance(other, Subscriber) and other.scans and other.has_room(1)
        if is_busy and other is not self and router.memory.spare() < _ROOMY_BYTES:
            return False
        router.scanning = self.id
        return True

    def _may_send(self) -> bool:
        return self.has_room(1) and not self.backlog.window_is_full(self.router.store.window)

    def _read_queued(self, last: int) -> Message | None:
        """Read one record, and if it is a message of the backlog put it in flight."""
        record = self.backlog.next(1, last)
        return read_message(record, self.router.clock) if record else None

    def _send_queued(self, message: Message) -> bool:
        """Send what was last put in flight. Return False if an acknowledgement must come first."""
        backlog = self.backlog
        awaits_ack = backlog.kind != b"" and (backlog.options & 3) > 0
        if not self._is_deliverable(message):
            awaits_ack = False
        elif not self.send(message, backlog.options, awaits_ack):
            backlog.cursor.jump(message.seq - 1)
            return False
        if not awaits_ack:
            backlog.release(message.seq)
        return True

    def _advance(self, scan: Scan) -> None:
        # A generator does not outlive an exception, so after one the scan starts again.
        results, scan.results = scan.results or scan.run(), None
        found = _first(results)
        if found is None:
            self.scans = self.scans[1:]
            return
        message = found[0]
        if message is not None and self._concerns(message, scan):
            options = found[1] & ~3 | AS_PUBLISHED | min(message.qos, found[1] & 3)
            self.send_retained(message, options)
        scan.results = results

    def _concerns(self, value: Message, scan: Scan) -> bool:
        """Tell whether to send what a scan has found. A value that has expired is dropped."""
        if value.expired():
            self.router.retainer.drop(value.topic)
            return False
        is_wanted = value.seq <= scan.seq and self.is_subscribed_to(value.topic)
        return is_wanted and self._is_deliverable(value)

    def is_subscribed_to(self, topic: bytes) -> bool:
        """Tell whether a topic matches its filters, and passes their exceptions and the rules."""
        for place in range(self.router.match(topic)):
            if self.router.trie.hits[place] >> 8 == self.id:
                return True
        return False

    def _is_deliverable(self, message: Message) -> bool:
        router = self.router
        if message.expired():
            router.monitor.count("dropped/expired")
        elif message.first_chunk and not router.store.is_intact(message):
            text = "part of a large message on %s is lost" % quoted(message.topic)
            router.monitor.event("store/damaged", text, True)
        else:
            return True
        return False
