"""Holds each node's name to its place in the tree, so that no board can speak for another.

Only the first hop of a route is certain: a board may invent whatever lies behind it. So a name
stays where it was first heard until it is forgotten, and each branch gets only so many.
"""

from copy import copy

from midge.core.node import Node
from midge.core.prefixes import Prefix
from midge.core.router import FORBIDDEN
from midge.forward.forwarder import Forwarder
from midge.forward.stamp import PARENT, hops
from midge.mesh.downlinks import PRESENCE
from midge.message import Message
from midge.store.records import read_message, topic_of

REPORTS = b"$SYS/node/"
_NAMES_MAX = 250  # So many nodes may lie behind one child of the bridge.


class Roster(Prefix):
    """Screens reports and presence before they are routed."""

    may_publish = False

    def __init__(self, node: Node) -> None:
        self._node = node
        self._places: dict[bytes, list[bytes]] = {}  # These are the routes to the farther nodes.
        self._rivals: dict[bytes, Message] = {}  # A refused presence is kept, as its node may move.
        for record in node.store.retained.scan():
            if (topic := topic_of(record)).startswith(PRESENCE):
                name, presence = topic.removeprefix(PRESENCE), read_message(record, node.clock)
                if presence.stamp and PARENT not in hops(presence):
                    self._places[name] = [*hops(presence), name]
        node.hooks.prefixes.add(self, b"$SYS")

    def forget(self, name: bytes) -> set[bytes]:
        """Free a name and those behind it. Return those that lay beyond the children."""
        freed = {other for other, place in self._places.items() if name in place}
        for other in freed:
            if not self._is_child(other):
                self._node.router.route(Message(PRESENCE + other, b"", 1, True))
        for other in freed | {name}:
            self._free(other)
        return freed

    def _free(self, name: bytes) -> None:
        self._places.pop(name, None)
        if rival := self._rivals.pop(name, None):
            self._node.agenda.later(self._node.router.route, rival)

    def intercept(self, message: Message, origin: object) -> int | None:
        if message.stamp and message.topic.startswith(REPORTS):
            name = message.topic.removeprefix(REPORTS).partition(b"/")[0]
            return None if self._claim(name, hops(message)) else FORBIDDEN
        name = message.topic.rpartition(b"/")[2]
        if message.stamp and message.topic == PRESENCE + name:
            return None if self._takes_presence(name, message) else FORBIDDEN
        return None

    def _takes_presence(self, name: bytes, presence: Message) -> bool:
        place = [*hops(presence), name]  # It is the parent that speaks.
        if PARENT in place:  # This is a copy that was handed down.
            return False
        if not presence.size:
            is_own = self._place_of(name) == place
            if is_own:
                self._free(name)
            return is_own
        if self._claim(name, place):
            return True
        if self._place_of(name) and not presence.first_chunk:
            self._rivals[name] = copy(presence).own()
        return False

    def _claim(self, name: bytes, place: list[bytes]) -> bool:
        known, sender = self._place_of(name), b"/".join(place).decode(errors="replace")
        if place == known:
            return True
        if known or place[-1] != name:
            text = f"{sender!r} spoke for {name.decode()!r}, a name that it does not hold"
            self._complain("dropped/misnamed_report", text)
            return False
        if sum(other[0] == place[0] for other in self._places.values()) >= _NAMES_MAX:
            text = f"{place[0].decode()!r} names more than {_NAMES_MAX} nodes behind it"
            self._complain("dropped/too_many_nodes", text)
            return False
        self._places[name] = place
        return True

    def _place_of(self, name: bytes) -> list[bytes] | None:
        if name == self._node.name.encode():
            return [b"."]
        return [name] if self._is_child(name) else self._places.get(name)

    def _is_child(self, name: bytes) -> bool:
        spools = (one for one in self._node.router.neighbours if isinstance(one, Forwarder))
        return any(spool.backlog.name == name and not spool.leads_up for spool in spools)

    def _complain(self, counter: str, text: str) -> None:
        monitor = self._node.monitor
        monitor.event(counter, text, counter not in monitor.counters)
