"""The two ends of a binding: a feed has messages, and a consumer takes and acknowledges them.

Any consumer (an MQTT client, a callback, another node) can be bound to any feed
(a queue, a replay, the retained messages).
"""

from midge.compat import TYPE_CHECKING, const
from midge.message import Message
from midge.topics.filters import EITHER, check_topic, compile_filter

if TYPE_CHECKING:
    from typing import Protocol

    class Feed(Protocol):
        def wake(self) -> None:
            """Send more after the commit, as the consumer may have room."""

        def on_acknowledged(self, consumer: "Consumer", number: int, outcome: int) -> None: ...

        def detach(self, consumer: "Consumer") -> None: ...


# The outcomes with which a consumer acknowledges a message. They are also sent between nodes.
DONE = const(0)
RETRY = const(1)
REJECTED = const(2)
UNTRIED = const(3)  # The consumer never saw the message, so no delivery is counted.

PREFIX = b"$queue/"
_NAME_BYTES_MAX = const(64)


def address_of(name: bytes) -> bytes:
    """Return the topic that sends straight to a queue."""
    if not check_topic(name, _NAME_BYTES_MAX, 1) or b"*" in name or b">" in name:
        raise ValueError("a queue's name has 1 to 64 bytes, and none of / + # * >")
    return PREFIX + name


class Consumer:
    feed: "Feed"
    window = 1  # The feed sets how many messages may be unacknowledged.
    is_paused = False  # A consumer that asks for a retry gets nothing until the next second.
    owner = b""  # An MQTT client puts its id here.
    is_privileged = False  # An administrator may use the room that is kept from others.
    waits_for_queue = True  # A queue that is unknown now may yet appear on another node.

    def __init__(self) -> None:
        # Each message has the consumer's key for it and the feed's number. The oldest is first.
        self.unacknowledged: list[tuple[object, int]] = []

    def compile(self, text: bytes) -> bytes:
        """Return a filter as the trie has it. Raise unless the consumer may read all of it."""
        return compile_filter(text, EITHER)

    def address(self, name: bytes) -> bytes:
        """Return a queue's address as the router has it. Raise unless the consumer may use it."""
        return address_of(name)

    def has_room(self) -> bool:
        return len(self.unacknowledged) < self.window and not self.is_paused

    def send(self, message: Message, number: int = 0, redeliveries: int = 0) -> None:
        """Take a message, whose payload lasts only for this call. Number 0 means no number."""
        raise NotImplementedError

    def caught_up(self, count: int, is_last: bool) -> None:
        """Learn that the stored messages have all been sent, and whether the binding now ends."""

    def acknowledge(self, key: object, outcome: int) -> None:
        for entry in self.unacknowledged:
            if entry[0] == key:
                self.unacknowledged.remove(entry)
                return self.feed.on_acknowledged(self, entry[1], outcome)
