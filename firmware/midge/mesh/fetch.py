"""Finds out when the retained values for a node's filters have all come down to it.

A child says "fetch" after its filters. Its parent first does the same, and answers
"fetched" after the last value. The first $get on a node or below it loads this module.
"""

from midge.compat import TYPE_CHECKING, Iterator, const
from midge.core.node import Node

if TYPE_CHECKING:
    from midge.mesh.reconciler import Reconciler

_UPSTREAM_SECONDS = const(2)  # MQTT has no end marker, so an upstream broker gets this long.
_IDLE_MS = const(1000)


class Task:
    """A service that resumes a generator after every turn, until it ends."""

    def __init__(self, node: Node, steps: Iterator[None]) -> None:
        self._node, self._steps = node, steps
        node.hooks.services.append(self)

    def tick(self, now: int) -> int:
        for _ in self._steps:
            return _IDLE_MS
        self._node.hooks.stop_service(self)
        return 0


def fetch(node: Node) -> Iterator[None]:
    """Yield until the values from above are here, or their link is down."""
    deadline = node.clock.uptime + _UPSTREAM_SECONDS
    for spool in [neighbour for neighbour in node.router.neighbours if neighbour.leads_up]:
        reconciler: Reconciler | None = getattr(spool, "reconciler", None)
        if reconciler:
            while reconciler.peer.is_open and not reconciler.has_asked():
                yield
            number = reconciler.fetch_asked = reconciler.fetch_asked + 1
            reconciler.peer.tell("fetch", number)
            while reconciler.peer.is_open and reconciler.fetch_answered < number:
                yield
        else:
            while spool.online and node.clock.uptime < deadline:
                yield


def on_control(node: Node, reconciler: "Reconciler", kind: str, number: int) -> None:
    if (kind == "fetched") != reconciler.forwarder.leads_up:
        raise ValueError
    if kind == "fetched":
        reconciler.fetch_answered = number
    elif number > reconciler.fetch_asked:
        if reconciler.fetch_answered == reconciler.fetch_asked:  # A running task would take it up.
            Task(node, _answer(node, reconciler))
        reconciler.fetch_asked = number


def _answer(node: Node, reconciler: "Reconciler") -> Iterator[None]:
    forwarder, peer = reconciler.forwarder, reconciler.peer
    while reconciler.fetch_answered < reconciler.fetch_asked:
        number = reconciler.fetch_asked
        for _ in fetch(node):
            if not peer.is_open:
                return
            yield
        newest = forwarder.backlog.newest
        while not (forwarder.has_delivered(newest) and reconciler.is_idle()):
            if not peer.is_open:
                return
            yield
        reconciler.fetch_answered = number
        peer.tell("fetched", number)
