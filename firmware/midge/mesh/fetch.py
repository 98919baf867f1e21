"""Finds out when the retained values for a node's filters have all come down to it.

A child says "fetch" after its filters. Its parent first does the same, and answers
"fetched" after the last value. Loaded by the first $get on a node or below it.
"""

from midge.compat import TYPE_CHECKING, const

if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from midge.core.node import Node
    from midge.mesh.peer import Peer

_UPSTREAM_SECONDS = const(2)  # MQTT has no end marker, so a broker above the bridge gets this long
_IDLE_MS = const(1000)


class Task:
    """A service that resumes a generator after every turn, until it ends."""

    def __init__(self, node: "Node", steps: "Iterator[None]") -> None:
        self._node, self._steps = node, steps
        node.hooks.services.append(self)

    def tick(self, now: int) -> int:
        for _ in self._steps:
            return _IDLE_MS
        self._node.hooks.stop_service(self)
        return 0


def fetch(node: "Node") -> "Iterator[None]":
    """Yield until the values from above are here, or their link is down."""
    deadline = node.clock.uptime + _UPSTREAM_SECONDS
    neighbours: list[Any] = node.router.neighbours
    for forwarder in [neighbour for neighbour in neighbours if neighbour.leads_up]:
        peer = forwarder.port
        if forwarder.link:
            while forwarder.link and forwarder.port is peer and not peer.reconciler.has_asked():
                yield
            number = peer.fetch_asked = peer.fetch_asked + 1
            peer.tell("fetch", number)
            while forwarder.port is peer and peer.fetch_answered < number:
                yield
        else:
            while forwarder.online and node.clock.uptime < deadline:
                yield


def on_control(peer: "Peer", kind: str, number: int) -> None:
    if (kind == "fetched") != peer.forwarder.leads_up:
        raise ValueError
    if kind == "fetched":
        peer.fetch_answered = number
    elif number > peer.fetch_asked:
        if peer.fetch_answered == peer.fetch_asked:  # or else one is under way, and takes this too
            Task(peer.node, _answer(peer))
        peer.fetch_asked = number


def _answer(peer: "Peer") -> "Iterator[None]":
    forwarder = peer.forwarder
    while peer.fetch_answered < peer.fetch_asked:
        number = peer.fetch_asked
        for _ in fetch(peer.node):
            if not peer.is_open:
                return
            yield
        newest = forwarder.backlog.newest
        while not (forwarder.has_delivered(newest) and peer.reconciler.is_idle()):
            if not peer.is_open:
                return
            yield
        peer.fetch_answered = number
        peer.tell("fetched", number)
