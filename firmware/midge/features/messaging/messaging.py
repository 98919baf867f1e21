"""broker.messaging: what the application calls, and where every binding is made.

Only queues are always loaded. The other parts come with their first use, unless
the settings say messaging = true.
"""

from binascii import crc32

from midge.compat import TYPE_CHECKING
from midge.core.destination import Destination
from midge.errors import LimitError, MidgeError
from midge.features.messaging.consumer import address_of
from midge.features.messaging.queues import Queues, check_options
from midge.topics.filters import EITHER, compile_filter

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from midge.broker import Broker
    from midge.core.commands import Request
    from midge.features.messaging.application import Delivery, Requester
    from midge.features.messaging.consumer import Consumer
    from midge.features.messaging.replay_log import ReplayLog
    from midge.local import Publication
    from midge.message import Message


def compile_filters(texts: "str | Sequence[str]") -> "list[bytes]":
    texts = [texts] if isinstance(texts, str) else texts
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("filters must be text")
    return [compile_filter(text.encode(), EITHER) for text in texts]


def in_vpn(vpn: str, text: bytes) -> bytes:
    if not vpn:
        return text
    from midge.topics.vpn import inward

    return inward(vpn, text)


class Messaging:
    _replay_log: "ReplayLog | None" = None
    has_links = False
    _requester: "Requester | None" = None

    def __init__(self, broker: "Broker") -> None:
        self._broker = broker
        self._router = router = broker.node.router
        self.queues = Queues(broker.node)
        self._bindings = 0
        self._retainers: dict[int, int] = {}  # hash of a topic -> hash of its last publisher
        router.hooks.on_retain.append(self._on_retain)

    def queue(
        self, name: str, filters: "str | Sequence[str]" = (), vpn: str = "", **options: "Any"
    ) -> None:
        """Create a queue, or replace its filters and options. It keeps its messages."""
        self.declare(name, filters, vpn, options)
        self._commit()

    def delete_queue(self, name: str) -> None:
        """Delete a queue that has no consumers, with its messages."""
        self.queues.delete(self.queues.find(address_of(name.encode())))
        self._commit()

    def record(self, filters: "str | Sequence[str]", quota: int = 0) -> None:
        """Choose the topics of the replay log, and its bytes of store."""
        self.replay_log().record(compile_filters(filters), quota)
        self._commit()

    def subscribe(
        self,
        text: str,
        callback: "Callable[[Delivery], object]",
        auto_ack: bool = True,
        on_end: "Callable[[int], object] | None" = None,
    ) -> "Any":
        """Bind a callback to $queue/, $endpoint/, $get/, $latest/, $new/ or $replay/...

        on_end(count) is called once $get or $replay has sent what was stored.
        """
        from midge.features.messaging.application import Binding

        broker = self._broker
        if text.startswith("$new/"):
            return broker.subscribe(text[5:], callback, False)  # type: ignore[arg-type]
        binding = Binding(broker, callback, auto_ack, on_end)
        self.bind(binding, text.encode())
        broker.wake()
        return binding

    def request(
        self,
        topic: str,
        payload: object,
        callback: "Callable[[Publication | None], object]",
        timeout: float = 5,
        resends: int = 0,
    ) -> None:
        """Have callback called once: with the first reply, or with None after the last timeout."""
        message = self._broker.node.application.compose(topic, payload, 1, False)
        self._get_requester().ask(message, callback, timeout, resends, False)

    def survey(
        self,
        topic: str,
        payload: object,
        callback: "Callable[[Publication | None], object]",
        seconds: float = 1,
    ) -> None:
        """Have callback called with each reply, and with None at the deadline."""
        message = self._broker.node.application.compose(topic, payload, 1, False)
        self._get_requester().ask(message, callback, seconds, 0, True)

    def reply(self, request: "Publication", payload: object = b"") -> None:
        """Answer a message at its response topic."""
        from midge.features.messaging.application import reply_to

        message = reply_to(self._broker, request, payload)
        if request.topic.startswith("$vpn/"):
            message.topic = in_vpn(request.topic.split("/")[1].rstrip("$"), message.topic)
        self._broker.node.application.route(message)

    def declare(
        self, name: str, filters: "str | Sequence[str]", vpn: str, options: "dict[str, Any]"
    ) -> None:
        gate = self._broker.server.gate
        if vpn and not (gate and vpn in gate.guests):
            raise ValueError("there is no VPN called %r" % vpn)
        check_options(options)
        compiled = [in_vpn(vpn, each) for each in compile_filters(filters)]
        self.queues.declare(in_vpn(vpn, address_of(name.encode())), compiled, options)

    def bind(self, consumer: "Consumer", text: bytes) -> None:
        """Give a consumer the feed that a prefixed filter names."""
        router = self._router
        if self._bindings >= router.limits.consumers:
            router.monitor.count("refused/consumers")
            raise LimitError("there are %d consumers; raise limits.consumers" % self._bindings)
        number = router.next_id()
        try:
            self._find_feed(consumer, text)
        except MemoryError:
            if not (self._replay_log and self._replay_log.id == number):
                router.abandon(number)
            raise
        self._bindings += 1

    def _find_feed(self, consumer: "Consumer", text: bytes) -> None:
        router = self._router
        prefix, _, rest = text.partition(b"/")
        if prefix == b"$queue":
            if not (self.queues.bind(consumer, rest) or self._borrow(consumer, rest)):
                raise MidgeError("there is no queue at %r" % text.decode())
        elif prefix == b"$endpoint":
            self.queues.bind_endpoint(consumer, rest)
        elif prefix in (b"$get", b"$latest"):
            from midge.features.messaging.state import Latest, Snapshot

            if prefix == b"$get":
                Snapshot(self._broker.node, consumer, consumer.compile(rest))
            else:
                Latest(router, consumer, consumer.compile(rest))
        elif prefix == b"$replay":
            from midge.features.messaging.replay import Replay

            Replay(self.replay_log(), consumer, rest)
        else:
            raise ValueError("%r does not start with a messaging prefix" % text.decode())

    def unbind(self, consumer: "Consumer") -> None:
        """End a binding. After a MemoryError this may be repeated."""
        consumer.feed.detach(consumer)
        self._bindings -= 1
        consumer.held.clear()

    def command(self, name: str) -> "Callable[[Request], object]":
        """Return the handler of an $admin command, whose code is loaded when it is first used."""

        def handle(request: "Request") -> object:
            from midge.features.messaging.admin import COMMANDS

            return COMMANDS[name](self, request)

        return handle

    def replay_log(self) -> "ReplayLog":
        if not self._replay_log:
            from midge.features.messaging.replay_log import ReplayLog

            self._replay_log = ReplayLog(self._broker.node)
        return self._replay_log

    def _borrow(self, consumer: "Consumer", name: bytes) -> bool:
        """Bind a consumer to a queue on another node. Return False if there is none to expect."""
        address = consumer.address(name)
        is_expected = consumer.is_patient or self._router.trie.match(address, 0, len(address))
        if not (self.has_links and is_expected):
            return False
        from midge.features.messaging.borrower import Borrower

        Borrower(self._broker.node, consumer, address)
        return True

    def _get_requester(self) -> "Requester":
        from midge.features.messaging.application import Requester

        # Made late, since every node in the mesh learns of its inbox.
        self._requester = self._requester or Requester(self._broker)
        return self._requester

    def _commit(self) -> None:
        self._router.store.commit()
        self._broker.wake()

    def _on_retain(self, message: "Message", origin: object) -> None:
        """Report a second publisher of a topic's state, for as many topics as fit the table."""
        name = origin.backlog.name if isinstance(origin, Destination) else b""
        table, topic, publisher = self._retainers, crc32(message.topic) >> 2, crc32(name) >> 2
        if message.topic.startswith(b"$SYS/"):
            return
        before = table.pop(topic, publisher)
        if message.size and len(table) <= self._router.limits.retained // 4:
            table[topic] = publisher
            if before != publisher:
                text = "%r is a second publisher retaining %r" % (
                    name or b"this node",
                    message.topic,
                )
                self._router.monitor.event("retained/second_publisher", text)
