"""The points at which a feature attaches to a node. It appends to a list, and replaces nothing."""

from midge.compat import TYPE_CHECKING, Callable
from midge.core.destination import Destination
from midge.core.prefixes import Prefixes
from midge.message import Message
from midge.store.backlog import Backlog

if TYPE_CHECKING:
    from typing import Protocol

    from midge.core.commands import Request

    class Service(Protocol):
        def tick(self, now: int) -> int:
            """Do what is due, and return the milliseconds until the next call is needed."""


class Hooks:
    def __init__(self) -> None:
        # What each first level that starts with $ means.
        self.prefixes = Prefixes()
        # The handlers of $admin commands, by name.
        self.commands: dict[str, Callable[[Request], object]] = {}
        # Ticked after every commit.
        self.services: list[Service] = []
        # Run once a second, before the commit.
        self.chores: list[Callable[[], object]] = []
        # Run last first when the node closes, to release sockets and files.
        self.on_close: list[Callable[[], object]] = []
        # Given the count of trie.hits and the publisher, a screen takes out the subscribers that
        # may not see the topic. It returns the new count, or -1 to forbid the message.
        self.screens: list[Callable[[int, object], int]] = []
        # Asked whether a message may join a backlog, or be retained if the backlog is None.
        self.quotas: list[Callable[[Message, Backlog | None], bool]] = []
        # Asked to remove other filters when a destination finds no room. True if it did.
        self.filter_reclaimers: list[Callable[[Destination], bool]] = []
        # Returns the queue at an address, having made it with these options if there was none.
        self.queue_makers: list[Callable[[bytes, dict[str, object]], Destination]] = []
        # Told that a destination's filter has changed, or is about to go.
        self.on_interest: list[Callable[[Destination, bytes], object]] = []
        # Told of each new retained value, and who published it. A listener must not route.
        self.on_retain: list[Callable[[Message, object], object]] = []

    def close(self) -> None:
        while self.on_close:
            self.on_close.pop()()

    def stop_service(self, service: "Service") -> None:
        """The list is replaced, since the turn may be walking it."""
        self.services = [other for other in self.services if other is not service]

    def stop_chore(self, chore: Callable[[], object]) -> None:
        self.chores = [other for other in self.chores if other is not chore]
