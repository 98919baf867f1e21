"""The two ends of a binding: a feed has messages, and a consumer takes and settles them.

Any consumer (an MQTT client, a callback, another node) can be bound to any feed
(a queue, a replay, the retained messages).
"""

from midge.compat import TYPE_CHECKING, const
from midge.topics.filters import EITHER, check_topic, compile_filter

if TYPE_CHECKING:
    from typing import Protocol

    from midge.message import Message

    class Feed(Protocol):
        def wake(self) -> None:
            """Carry on after the commit, as the consumer may have room."""

        def settle(self, consumer: "Consumer", number: int, verdict: int) -> None: ...

        def detach(self, consumer: "Consumer") -> None: ...


# What a consumer says of a message.
DONE = const(0)
RETRY = const(1)
REJECTED = const(2)
UNTRIED = const(3)  # handed back unseen, which does not count as a delivery

PREFIX = b"$queue/"
_NAME_BYTES_MAX = const(64)


def address_of(name: bytes) -> bytes:
    if not check_topic(name, _NAME_BYTES_MAX, 1) or b"*" in name or b">" in name:
        raise ValueError("a queue's name has 1 to 64 bytes, and none of / + # * >")
    return PREFIX + name


class Consumer:
    feed: "Feed"
    window = 1  # messages that it may hold unsettled; the feed decides
    resting = False  # it asked for a retry, and its queue lets it be for a moment
    owner = b""  # its client id, if it has one
    is_privileged = False  # an administrator, for whom room is kept
    is_patient = True  # it would rather wait for a queue on another node than be refused

    def __init__(self) -> None:
        self.held: list[tuple[object, int]] = []  # its ticket and the feed's number, oldest first

    def compile(self, text: bytes) -> bytes:
        """Return a filter as the trie has it, or raise unless it may read all that matches."""
        return compile_filter(text, EITHER)

    def address(self, name: bytes) -> bytes:
        """Return a queue's address as the router knows it, or raise unless it may consume there."""
        return address_of(name)

    def has_room(self) -> bool:
        return len(self.held) < self.window and not self.resting

    def send(self, message: "Message", number: int = 0, redeliveries: int = 0) -> None:
        """Take a message, whose payload is borrowed. Its number is 0 if it has none to show."""
        raise NotImplementedError

    def caught_up(self, count: int, is_last: bool) -> None:
        """Learn that what was stored has been sent, and whether that ends the binding."""

    def settle(self, ticket: object, verdict: int) -> None:
        for entry in self.held:
            if entry[0] == ticket:
                self.held.remove(entry)
                return self.feed.settle(self, entry[1], verdict)
