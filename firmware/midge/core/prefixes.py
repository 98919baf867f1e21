"""The first levels that start with $, and what each of them means.

A feature subclasses Prefix, or mqtt.prefixes.ClientPrefix if it also handles MQTT subscriptions,
and adds an instance to node.hooks.prefixes. A level that nobody has added is an ordinary topic.
"""

from midge.compat import TYPE_CHECKING, Any, Callable, Sequence
from midge.errors import MidgeError
from midge.message import Message
from midge.topics import vpn

if TYPE_CHECKING:
    from typing import Protocol, TypeAlias

    class Cancellable(Protocol):
        def cancel(self) -> None: ...

    Callback: TypeAlias = Callable[[Any], object]


class Prefix:
    # What MQTT clients may do. To subscribe here means to name the level in an ordinary filter.
    may_publish = may_retain = may_subscribe = True
    needs = ""  # The setting that is off, and without which subscriptions are refused.
    # Takes over Broker.subscribe(), and is given the filter and the callback.
    subscribe_callback: "Callable[[str, Callback], Cancellable] | None" = None

    def __init__(self, may_publish: bool = True, may_subscribe: bool = True) -> None:
        if not (may_publish and may_subscribe):  # An instance's own attributes take heap.
            self.may_publish, self.may_subscribe = may_publish, may_subscribe

    def intercept(self, message: Message, origin: object) -> int | None:
        """See a message first, in any VPN. Return its reason code, or None to have it routed."""
        return None


ORDINARY = Prefix()
READ_ONLY = Prefix(may_publish=False)
CLOSED = Prefix(may_publish=False, may_subscribe=False)


class Prefixes:
    def __init__(self) -> None:
        # A node relays these for its neighbours, so it guards them whichever features it runs.
        self._by_level = {b"$SYS": READ_ONLY, b"$lend": CLOSED, vpn.LEVEL: CLOSED}

    def add(self, prefix: Prefix, *levels: bytes) -> None:
        """Give some first levels a meaning, in place of any that they had."""
        for level in levels:
            self._by_level[level] = prefix

    def reserve(self, setting: str, *levels: bytes) -> None:
        """Refuse subscriptions to the levels of a feature that is off, and name its setting."""
        prefix = Prefix(may_subscribe=False)
        prefix.needs = setting
        self.add(prefix, *levels)

    def of(self, text: bytes) -> Prefix:
        """Return the prefix of a topic or filter as a client or the application spells it."""
        return self._by_level.get(text.split(b"/", 1)[0], ORDINARY)

    def within(self, topic: bytes) -> Prefix:
        """Return the prefix of one of the router's topics, which may be in a VPN."""
        return self._by_level.get(vpn.first_level(topic), ORDINARY)

    def subscribe(self, filters: Sequence[str], callback: "Callback") -> "Cancellable | None":
        """Hand the application's subscription to its prefix. Return None if it is ordinary."""
        for text in filters:
            prefix = self.of(text.encode())
            if prefix.needs:
                raise MidgeError("%s must stand alone, and needs %s = true" % (text, prefix.needs))
            if prefix.subscribe_callback:
                if len(filters) > 1:
                    raise MidgeError("%s must stand alone" % text)
                return prefix.subscribe_callback(text, callback)
        return None
