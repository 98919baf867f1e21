"""MQTT clients as consumers: what the prefixes mean in SUBSCRIBE, and what PUBACK means."""

from midge.compat import TYPE_CHECKING, Callable, const
from midge.core.router import ACCEPTED, NO_SUCH_QUEUE
from midge.errors import LimitError, MidgeError, StoreError, quoted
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
from midge.mqtt.server import Server
from midge.mqtt.session import Session
from midge.mqtt.wire import Forbidden
from midge.topics.vpn import outward

if TYPE_CHECKING:
    from typing import TypeAlias

    from midge.core.prefixes import Callback, Cancellable
    from midge.features.messaging.bindings import Bindings

    Subscribe: TypeAlias = Callable[[str, Callback], Cancellable]

# A persistent session remembers a binding as a filter that can match nothing: an exception
# that starts with NUL, followed by what the client subscribed to.
_BOUND = b"\xfe\0"
_ONE_OFF = (b"$get", b"$replay")
_UNSPECIFIED_ERROR = const(0x80)
_IMPLEMENTATION_ERROR = const(0x83)
_FILTER_INVALID = const(0x8F)


class ClientConsumer(Consumer):
    qos = tag = 0

    def __init__(self, consumers: "Consumers", text: bytes) -> None:
        super().__init__()
        self._consumers, self._session, self._text = consumers, consumers.session, text
        self.owner, self.is_privileged = self._session.client_id, self._session.is_privileged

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
        self._consumers.is_blocked = True
        return False

    def send(self, message: Message, number: int = 0, redeliveries: int = 0) -> None:
        properties = message.properties
        try:
            if number:
                message.properties += user_property(b"midge-id", b"%d" % number)
            if redeliveries:
                message.properties += user_property(b"midge-redeliveries", b"%d" % redeliveries)
            packet_id = self._session.send_external(message, self.qos, self.tag)
            self.unacknowledged.append((packet_id, number))
        except MemoryError:  # The client has to go, and a queue then takes the message back.
            self._session.starve()
            return
        finally:
            message.properties = properties
        if packet_id <= 0:  # The message was too large for the client, or went at QoS 0.
            self.acknowledge(packet_id, REJECTED if packet_id else DONE)

    def caught_up(self, count: int, is_last: bool) -> None:
        self._session.send_end(count, self.tag)
        if is_last:
            self._consumers.unbind(self._text)


class Consumers:
    """The consumers that one connection's subscriptions have made."""

    is_blocked = False  # A feed has found the connection without room.

    def __init__(self, bindings: "Bindings", session: Session) -> None:
        self.session = session
        self.by_filter: dict[bytes, ClientConsumer] = {}
        self._bindings = bindings

    def bind(self, text: bytes, options: int, tag: int, waits_for_queue: bool) -> None:
        if text.split(b"/")[0] in _ONE_OFF:
            self.unbind(text)
        consumer = self.by_filter.get(text)
        if not consumer:
            consumer = ClientConsumer(self, text)
            consumer.waits_for_queue = waits_for_queue
            self.by_filter[text] = consumer  # This may need heap, so it comes first.
            try:
                self._bindings.bind(consumer, text)
            except Exception:
                del self.by_filter[text]
                raise
        consumer.qos, consumer.tag = min(options & 3, 1), tag

    def unbind(self, text: bytes) -> bool:
        consumer = self.by_filter.get(text)
        if consumer:
            self._bindings.unbind(consumer)
            del self.by_filter[text]
        return bool(consumer)

    def acknowledged(self, packet_id: int, reason: int) -> None:
        outcome = RETRY if reason in (_UNSPECIFIED_ERROR, _IMPLEMENTATION_ERROR) else REJECTED
        for consumer in self.by_filter.values():
            consumer.acknowledge(packet_id, outcome if reason >= 0x80 else DONE)

    def hand_back(self, name: bytes, wanted: bytes, outcome: int) -> bool:
        """Hand back a queue's message with the wanted id, or its oldest if no id is given."""
        for text, consumer in self.by_filter.items():
            if text.split(b"/")[:2] in ([b"$queue", name], [b"$endpoint", name]):
                for key, number in consumer.unacknowledged:
                    if wanted in (b"", b"%d" % number):
                        consumer.acknowledge(key, outcome)
                        return True
        return False

    def resume(self) -> None:
        if self.is_blocked and self.session.has_room(0):
            for consumer in self.by_filter.values():
                consumer.feed.wake()
            self.is_blocked = False


class _FeedPrefix(ClientPrefix):
    def __init__(self, bindings: "Bindings", server: Server, subscribe: "Subscribe") -> None:
        self._bindings = bindings
        self._monitor = server.node.monitor
        self.subscribe_callback = subscribe

    def subscribe(self, session: Session, text: bytes, options: int, tag: int) -> int:
        prefix, _, rest = text.partition(b"/")
        if prefix == b"$new":
            session.subscribe(session.grant(rest), options, tag)
            return options & 3
        consumers = self._consumers_of(session)
        for other in list(consumers.by_filter) if prefix == b"$endpoint" else ():
            if other != text and other.split(b"/")[:2] == text.split(b"/")[:2]:
                session.grant(rest.partition(b"/")[2], True)
                self.unsubscribe(session, other)  # The endpoint is getting a new filter.
        try:
            consumers.bind(text, options, tag, False)
            if session.backlog.kind and prefix not in _ONE_OFF:
                session.subscribe(_BOUND + text, options & 3, tag)
        except (LimitError, StoreError):
            consumers.unbind(text)
            raise
        except MidgeError as error:  # A SUBACK has no room for the explanation.
            self._monitor.event("refused/binding", "%s: %s" % (quoted(session.client_id), error))
            return _FILTER_INVALID
        return min(options & 3, 1)

    def unsubscribe(self, session: Session, text: bytes) -> bool:
        if text.startswith(b"$new/"):
            return session.unsubscribe(session.compile(text[5:]))
        session.unsubscribe(_BOUND + text)
        return self._consumers_of(session).unbind(text)

    def _consumers_of(self, session: Session) -> Consumers:
        if not isinstance(session.consumers, Consumers):
            session.consumers = Consumers(self._bindings, session)
        return session.consumers

    def _on_presence(self, session: Session, reason: int) -> None:
        if session.consumers:  # An arriving client has some only if the heap ran out as it left.
            for text in list(session.consumers.by_filter):
                self._consumers_of(session).unbind(text)
            session.consumers = None
        if session.online:
            filters = session.router.trie.filters(session.id)
            for compiled, options, tag in [f for f in filters if f[0].startswith(_BOUND)]:
                try:
                    self._consumers_of(session).bind(compiled[2:], options, tag, True)
                except (MidgeError, Forbidden) as error:
                    notice = "%s is no longer bound: %s" % (quoted(session.client_id), error)
                    self._monitor.event("refused/binding", notice, True)


class Clients(_FeedPrefix):
    may_subscribe = False  # A filter that matched a queue's address would copy its messages.

    def __init__(self, bindings: "Bindings", server: Server, subscribe: "Subscribe") -> None:
        super().__init__(bindings, server, subscribe)
        others = _FeedPrefix(bindings, server, subscribe)
        server.node.hooks.prefixes.add(others, b"$endpoint", b"$new", b"$latest", *_ONE_OFF)
        server.node.hooks.prefixes.add(self, b"$queue")
        server.on_presence.append(self._on_presence)

    def intercept(self, message: Message, origin: object) -> int | None:
        """Take $queue/NAME/reject and /retry, and refuse what is sent to no queue."""
        _, found, rest = outward(message.topic).partition(PREFIX)
        if not found:
            return None
        message.retain = False  # Otherwise each link that repairs the value would queue it again.
        name, _, verb = rest.partition(b"/")
        consumers = origin.consumers if isinstance(origin, Session) else None
        if (
            verb in (b"reject", b"retry")
            and isinstance(consumers, Consumers)
            and not message.first_chunk
        ):
            outcome = REJECTED if verb == b"reject" else RETRY
            if consumers.hand_back(name, bytes(message.payload), outcome):
                return ACCEPTED
        if not verb and self._bindings.queues.may_exist(message.topic, origin):
            return None
        self._monitor.count("refused/no_queue" if message.qos else "dropped/no_queue")
        return NO_SUCH_QUEUE
