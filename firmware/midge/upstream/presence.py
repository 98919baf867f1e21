"""Which nodes are online, as the root of a mesh tells its upstream brokers."""

from midge.compat import Callable, const
from midge.core.kinds import DOWNLINK
from midge.core.node import Node
from midge.message import Message
from midge.store.records import read_message

_REPORTS = const(b"$SYS/mesh/presence/")
_DEPTH_MAX = const(8)  # links, as in the mesh


def status_topic(name: bytes) -> bytes:
    return b"midge/" + name + b"/status"


class Presence:
    """Follows what each parent in the mesh says about its children."""

    def __init__(self, node: Node, wake: Callable[[], object]) -> None:
        self._root, self._wake = node.name.encode(), wake
        self._parents: dict[bytes, bytes] = {}  # A child whose link is down has an empty one.
        self.states: dict[bytes, bytes] = {}  # by topic, as on this connection
        self.has_changed = True
        for record in node.store.retained.scan() if node.backlogs(DOWNLINK) else ():
            self._note(read_message(record))
        node.hooks.on_retain.append(self._on_retain)

    def add_changes(self, owed: dict[bytes, None]) -> None:
        if self.has_changed:
            states = dict.fromkeys(self.states, b"")  # A forgotten node's is deleted.
            for name in list(self._parents) + [self._root]:
                states[status_topic(name)] = b"online" if self._is_online(name) else b"offline"
            for topic, state in states.items():
                if state != self.states.get(topic):
                    owed[topic] = None
            self.states, self.has_changed = states, False

    def state_of(self, topic: bytes) -> Message | None:
        return Message(topic, self.states[topic], 1, True) if topic in self.states else None

    def _on_retain(self, message: Message, origin: object) -> None:
        if self._note(message):
            self._wake()

    def _note(self, message: Message) -> bool:
        if not message.topic.startswith(_REPORTS):
            return False
        name = message.topic[len(_REPORTS) :]
        state, _, parent = bytes(message.payload).partition(b" ")
        self._parents[name], self.has_changed = parent if state == b"online" else b"", True
        if not state:
            del self._parents[name]
        return True

    def _is_online(self, name: bytes) -> bool:
        """That takes every link on the way. Stale reports can form a ring."""
        for _ in range(_DEPTH_MAX):
            name = name if name == self._root else self._parents.get(name, b"")
        return name == self._root
