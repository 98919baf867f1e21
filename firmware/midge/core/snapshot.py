"""$get: the retained messages that match a filter, for an MQTT client or a callback."""

from midge.compat import TYPE_CHECKING, Any, Iterator, const
from midge.core.destination import AS_PUBLISHED, DROP
from midge.core.router import Router
from midge.core.subscriber import Subscriber
from midge.errors import MidgeError
from midge.message import Message

if TYPE_CHECKING:
    from typing import Protocol

    class Receiver(Protocol):
        owner: bytes
        is_privileged: bool

        def has_room(self) -> bool: ...
        def send(self, message: Message) -> None: ...
        def caught_up(self, count: int, is_last: bool) -> None: ...


_FETCH_SECONDS_MAX = const(30)
_IDLE_MS = const(1000)


class Tap(Subscriber):
    """Passes what one filter matches to one consumer, until that is detached."""

    sent = 0
    _added_options = 0

    def __init__(self, router: Router, consumer: "Receiver", compiled: bytes) -> None:
        super().__init__(router)
        self.backlog.name, self.is_privileged = consumer.owner, consumer.is_privileged
        try:
            self.subscribe(compiled, 1)
        except MidgeError:
            self.remove()
            raise
        self.consumer = consumer

    def has_room(self, qos: int) -> bool:
        return self.online and self.consumer.has_room()

    def send(self, message: Message, options: int, awaits_ack: bool = False) -> bool:
        retain = message.retain  # The flag is put back, as other destinations share the message.
        message.retain = retain and (options | self._added_options) & AS_PUBLISHED > 0
        self.sent += 1
        try:
            self.consumer.send(message)
        finally:
            message.retain = retain
        return True

    def on_acknowledged(self, consumer: Any, number: int, outcome: int) -> None:
        self.wake()

    def detach(self, consumer: Any) -> None:
        self.online = False
        self.remove()


class Snapshot(Tap):
    """Sends the retained messages and nothing later. Its filter draws in those of other nodes."""

    _added_options = AS_PUBLISHED

    def __init__(
        self,
        router: Router,
        consumer: "Receiver",
        compiled: bytes,
        fetch: Iterator[None] | None,
    ) -> None:
        """The fetch yields until the neighbours have sent their values. A lone node needs none."""
        super().__init__(router, consumer, compiled)
        self._compiled, self._fetch = compiled, fetch
        if fetch is None:
            self.wake()
        else:
            self._deadline = router.clock.uptime + _FETCH_SECONDS_MAX
            self.ask_neighbours(compiled)
            router.hooks.services.append(self)

    def tick(self, now: int) -> int:
        """Wait for the fetch. A MemoryError ends that too, and the values that are here go out."""
        router = self.router
        if self.online and self._fetch is not None:
            for _ in self._fetch:
                if router.clock.uptime < self._deadline:
                    return _IDLE_MS
                text = "the uplink is too busy; $get answers with the values that are here"
                router.monitor.event("retained/incomplete", text, True)
                break
        self._fetch = None
        self.wake()
        router.hooks.stop_service(self)
        return 0

    def plan(self, message: Message, qos: int) -> int:
        # Only a value that leaves no copy on this node would be missed by the scan.
        return super().plan(message, qos) if message.is_passing else DROP

    def work(self) -> bool:
        if self._fetch is not None or not self.online:
            return False
        if self._compiled:
            self.scan_for(self._compiled, 1)
            self._compiled = b""
        for scan in self.scans:  # Nothing is sent live, so a value that has just changed is wanted.
            scan.seq = self.router.store.last_seq()
        more = super().work()
        if not (self.scans or self.backlog.unread()):
            self.consumer.caught_up(self.sent, True)
        return more
