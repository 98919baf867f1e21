"""MQTT clients as consumers: what the prefixes mean in SUBSCRIBE, and what PUBACK means."""

from midge.compat import TYPE_CHECKING, const
from midge.core.router import ACCEPTED, NO_SUCH_QUEUE
from midge.errors import LimitError, MidgeError, StoreError
from midge.features.messaging.consumer import (
    DONE,
    PREFIX,
    REJECTED,
    RETRY,
    Consumer,
    address_of,
)
from midge.message import Message, user_property
from midge.mqtt.prefixes import ClientPrefix
from midge.mqtt.session import Session
from midge.mqtt.wire import Forbidden
from midge.topics.vpn import outward

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeAlias

    from midge.core.prefixes import Callback, Cancellable
    from midge.features.messaging.bindings import Bindings
    from midge.mqtt.server import Server

    Subscribe: TypeAlias = Callable[[str, Callback], Cancellable]

# A persistent session remembers a binding as a filter that can match nothing: an exception
# that starts with NUL, followed by what the client subscribed to.
_BOUND = b"\xfe\0"
_ONE_OFF = (b"$get", b"$replay")
_END = b"$end"
_UNSPECIFIED_ERROR = const(0x80)
_IMPLEMENTATION_ERROR = const(0x83)
_FILTER_INVALID = const(0x8F)


class ClientConsumer(Consumer):
    qos = tag = 0

    def __init__(self, outlet: "Outlet", text: bytes) -> None:
        super().__init__()
        self._outlet, self._session, self._text = outlet, outlet.session, text
        self.owner = outlet.session.client_id

    def compile(self, text: bytes) -> bytes:
        return self._session.grant(text, True)

    def address(self, name: bytes) -> bytes:
        user = self._session.user
        address = user.inward(address_of(name))
        user.check(self._session, address, True)
        return address

    def has_room(self) -> bool:
        if self._session.has_room(self.qos):
            return super().has_room()
        self._outlet.is_blocked = True
        return False

    def send(self, message: Message, number: int = 0, redeliveries: int = 0) -> None:
        properties = message.properties
        try:
            if number:
                message.properties += user_property(b"midge-id", b"%d" % number)
            if redeliveries:
                message.properties += user_property(b"midge-redeliveries", b"%d" % redeliveries)
            packet_id = self._session.lend(message, self.qos, self.tag)
            self.unacknowledged.append((packet_id, number))
        except MemoryError:  # The client has to go, and a queue then takes the message back.
            self._session.starve()
            return
        finally:
            message.properties = properties
        if packet_id <= 0:  # too large for the client, or sent at QoS 0
            self.acknowledge(packet_id, REJECTED if packet_id else DONE)

    def caught_up(self, count: int, is_last: bool) -> None:
        session = self._session
        if self._outlet.wants_ends:
            session.lend(Message(session.user.inward(_END), b"%d" % count), 0, self.tag)
        if is_last:
            self._outlet.unbind(self._text)


class Outlet:
    """The bindings of one connection, by the filter that made each."""

    is_blocked = False  # a feed found the connection with no room
    wants_ends = False

    def __init__(self, bindings: "Bindings", session: Session) -> None:
        self.session = session
        self.consumers: dict[bytes, ClientConsumer] = {}
        self._bindings = bindings

    def bind(self, text: bytes, options: int, tag: int, waits_for_queue: bool) -> None:
        if text.split(b"/")[0] in _ONE_OFF:
            self.unbind(text)
        consumer = self.consumers.get(text)
        if not consumer:
            consumer = ClientConsumer(self, text)
            consumer.waits_for_queue, consumer.is_privileged = (
                waits_for_queue,
                self.session.is_privileged,
            )
            self.consumers[text] = consumer  # first, as it may need heap
            try:
                self._bindings.bind(consumer, text)
            except Exception:
                del self.consumers[text]
                raise
        consumer.qos, consumer.tag = min(options & 3, 1), tag

    def unbind(self, text: bytes) -> bool:
        consumer = self.consumers.get(text)
        if consumer:
            self._bindings.unbind(consumer)
            del self.consumers[text]
        return bool(consumer)

    def acknowledged(self, packet_id: int, reason: int) -> None:
        outcome = RETRY if reason in (_UNSPECIFIED_ERROR, _IMPLEMENTATION_ERROR) else REJECTED
        for consumer in self.consumers.values():
            consumer.acknowledge(packet_id, outcome if reason >= 0x80 else DONE)

    def settle(self, name: bytes, wanted: bytes, outcome: int) -> bool:
        """Settle the message from that queue whose id is wanted, or with no id, the oldest."""
        for text, consumer in self.consumers.items():
            if text.split(b"/")[:2] in ([b"$queue", name], [b"$endpoint", name]):
                for key, number in consumer.unacknowledged:
                    if wanted in (b"", b"%d" % number):
                        consumer.acknowledge(key, outcome)
                        return True
        return False

    def resume(self) -> None:
        if self.is_blocked and self.session.has_room(0):
            for consumer in self.consumers.values():
                consumer.feed.wake()
            self.is_blocked = False


class _FeedPrefix(ClientPrefix):
    def __init__(self, bindings: "Bindings", server: "Server", subscribe: "Subscribe") -> None:
        self._bindings = bindings
        self._monitor = server.node.monitor
        self.subscribe_callback = subscribe

    def subscribe(self, session: Session, text: bytes, options: int, tag: int) -> int:
        prefix, _, rest = text.partition(b"/")
        if prefix == b"$new":
            session.subscribe(session.grant(rest), options, tag)
            return options & 3
        outlet = self._outlet_of(session)
        if text == _END:
            outlet.wants_ends = True
            return 0
        for other in list(outlet.consumers) if prefix == b"$endpoint" else ():
            if other != text and other.split(b"/")[:2] == text.split(b"/")[:2]:
                session.grant(rest.partition(b"/")[2], True)
                self.unsubscribe(session, other)  # the client is changing its endpoint's filter
        try:
            outlet.bind(text, options, tag, False)
            if session.backlog.kind and prefix not in _ONE_OFF:
                session.subscribe(_BOUND + text, options & 3, tag)
        except (LimitError, StoreError):
            outlet.unbind(text)
            raise
        except MidgeError as error:  # a SUBACK has no room for the explanation
            self._monitor.event("refused/binding", "%r: %s" % (session.client_id, error))
            return _FILTER_INVALID
        return min(options & 3, 1)

    def unsubscribe(self, session: Session, text: bytes) -> bool:
        if text.startswith(b"$new/"):
            return session.unsubscribe(session.compile(text[5:]))
        session.unsubscribe(_BOUND + text)
        outlet = self._outlet_of(session)
        if text == _END:
            wanted, outlet.wants_ends = outlet.wants_ends, False
            return wanted
        return outlet.unbind(text)

    def _outlet_of(self, session: Session) -> Outlet:
        outlet = session.outlet = session.outlet or Outlet(self._bindings, session)
        return outlet

    def _on_presence(self, session: Session, reason: int) -> None:
        if session.outlet:  # On arrival, there is one only if a lack of heap has delayed this.
            for text in list(session.outlet.consumers):
                session.outlet.unbind(text)
            session.outlet = None
        if session.online:
            filters = session.router.trie.filters(session.id)
            for compiled, options, tag in [f for f in filters if f[0].startswith(_BOUND)]:
                try:
                    self._outlet_of(session).bind(compiled[2:], options, tag, True)
                except (MidgeError, Forbidden) as error:
                    text = "%r is no longer bound: %s" % (session.client_id, error)
                    self._monitor.event("refused/binding", text, True)


class Clients(_FeedPrefix):
    may_subscribe = False  # A filter that matched a queue's address would copy its messages.

    def __init__(self, bindings: "Bindings", server: "Server", subscribe: "Subscribe") -> None:
        super().__init__(bindings, server, subscribe)
        others = _FeedPrefix(bindings, server, subscribe)
        server.node.hooks.prefixes.add(others, b"$endpoint", b"$new", b"$latest", _END, *_ONE_OFF)
        server.node.hooks.prefixes.add(self, b"$queue")
        server.on_presence.append(self._on_presence)

    def intercept(self, message: Message, origin: object) -> "int | None":
        """Take $queue/NAME/reject and /retry, and refuse what is sent to no queue."""
        _, found, rest = outward(message.topic).partition(PREFIX)
        if not found:
            return None
        message.retain = False  # or each link that repairs the value would queue it again
        name, _, verb = rest.partition(b"/")
        if verb in (b"reject", b"retry") and isinstance(origin, Session) and origin.outlet:
            outcome = REJECTED if verb == b"reject" else RETRY
            if not message.first_chunk and origin.outlet.settle(
                name, bytes(message.payload), outcome
            ):
                return ACCEPTED
        if not verb and self._bindings.queues.may_exist(message.topic, origin):
            return None
        self._monitor.count("refused/no_queue" if message.qos else "dropped/no_queue")
        return NO_SUCH_QUEUE
