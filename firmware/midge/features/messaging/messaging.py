"""Installs messaging, and offers it to the application as broker.messaging."""

from binascii import crc32

from midge.compat import TYPE_CHECKING, Callable, Sequence
from midge.core.application import Publication
from midge.core.destination import Destination
from midge.core.node import Node
from midge.errors import LimitError, MidgeError, StoreError, quoted
from midge.features.messaging.admin import Commands
from midge.features.messaging.application import CallbackConsumer, Delivery, Requester, reply_to
from midge.features.messaging.bindings import Bindings
from midge.features.messaging.clients import Clients
from midge.features.messaging.consumer import address_of
from midge.features.messaging.queues import Queues, compile_filters
from midge.message import Message
from midge.mqtt.server import Server

if TYPE_CHECKING:
    from midge.core.prefixes import Cancellable
    from midge.features.messaging.application import OnReply
    from midge.settings import Settings


def install(node: Node, server: Server, settings: "Settings") -> "Messaging":
    bindings = Bindings(node, Queues(node, [vpn["name"] for vpn in settings.get("vpns", ())]))
    messaging = Messaging(bindings)
    Clients(bindings, server, messaging.subscribe)
    Commands(bindings)
    if settings["role"] == "bridge" or settings.get("uplink") or settings.get("downlinks"):
        from midge.features.messaging.remote import QueueServer  # Only a node with links needs it.

        QueueServer(bindings)
    for queue in settings.get("queues", ()):
        options = dict(queue)
        name, filters, vpn = options.pop("name"), options.pop("filters", ()), options.pop("vpn", "")
        _apply(node, "queue %r" % name, bindings.queues.declare_named, name, filters, vpn, options)
    if replay := settings.get("replay"):
        _apply(node, "replay", messaging.record, replay["filters"], replay.get("quota", 0))
    return messaging


def _apply(node: Node, what: str, action: Callable[..., object], *arguments: object) -> None:
    try:
        action(*arguments)
    except ValueError as error:
        raise MidgeError("%s: %s" % (what, error)) from None
    except (LimitError, StoreError) as error:  # Only a node that has started can be given room.
        node.monitor.event("queue/not_declared", "%s is not as set: %s" % (what, error), True)


class Messaging:
    def __init__(self, bindings: Bindings) -> None:
        self._node = node = bindings.node
        self.bindings, self.queues = bindings, bindings.queues
        self._requester = Requester(node)
        self._publishers: dict[int, int] = {}  # This maps a topic's hash to its publisher's.
        node.hooks.on_retain.append(self._on_retain)

    def queue(
        self, name: str, filters: str | Sequence[str] = (), vpn: str = "", **options: object
    ) -> None:
        """Create a queue, or replace its filters and options. It keeps its messages."""
        self.queues.declare_named(name, filters, vpn, options)
        self._commit()

    def delete_queue(self, name: str) -> None:
        """Delete a queue that has no consumers, with its messages."""
        self.queues.delete(self.queues.find(address_of(name.encode())))
        self._commit()

    def record(self, filters: str | Sequence[str], quota: int = 0) -> None:
        """Choose the topics of the replay log, and its bytes of store."""
        self.bindings.replay_log().record(compile_filters(filters), quota)
        self._commit()

    def subscribe(
        self,
        text: str,
        callback: Callable[[Delivery], object],
        auto_ack: bool = True,
        on_end: Callable[[int], object] | None = None,
    ) -> "Cancellable":
        """Bind a callback to $queue/, $endpoint/, $get/, $latest/, $new/ or $replay/...

        on_end(count) is called once $get or $replay has sent what was stored.
        """
        if text.startswith("$new/"):  # Its callback is given a plain Publication.
            return self._node.application.subscribe([text[5:]], callback, False)  # type: ignore[arg-type]
        consumer = CallbackConsumer(self.bindings, callback, auto_ack, on_end)
        self.bindings.bind(consumer, text.encode())
        self._node.agenda.request_turn()
        return consumer

    def request(
        self, topic: str, payload: object, callback: "OnReply", timeout: float = 5, resends: int = 0
    ) -> None:
        """Have callback called once: with the first reply, or with None after the last timeout."""
        self._requester.ask(topic, payload, callback, timeout, resends, False)

    def survey(self, topic: str, payload: object, callback: "OnReply", seconds: float = 1) -> None:
        """Have callback called with each reply, and with None at the deadline."""
        self._requester.ask(topic, payload, callback, seconds, 0, True)

    def reply(self, request: Publication, payload: object = b"") -> None:
        """Answer a message at its response topic."""
        application = self._node.application
        application.route(reply_to(application, request, payload))

    def _commit(self) -> None:
        self._node.store.commit()
        self._node.agenda.request_turn()

    def _on_retain(self, message: Message, origin: object) -> None:
        """Report a second publisher of a retained topic, for as many topics as fit the table."""
        if message.topic.startswith(b"$SYS/"):
            return
        name = origin.backlog.name if isinstance(origin, Destination) else b""
        table, topic, publisher = self._publishers, crc32(message.topic) >> 2, crc32(name) >> 2
        before = table.pop(topic, publisher)
        if message.size and len(table) <= self._node.limits.retained // 4:
            table[topic] = publisher
            if before != publisher:
                who = name or b"this node"
                text = "%s is a second publisher retaining %s" % (
                    quoted(who),
                    quoted(message.topic),
                )
                self._node.monitor.event("retained/second_publisher", text)
