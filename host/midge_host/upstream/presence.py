"""Who is online, from the bridge's point of view."""

from collections.abc import Callable

from midge.broker import Broker
from midge.local import Publication
from midge.mesh.downlinks import PRESENCE

_DEPTH_MAX = 8  # links, as in the mesh


class Presence:
    """Follows what each parent in the mesh says about its children."""

    def __init__(self, broker: Broker) -> None:
        self.root = broker.node.name
        self.on_change: list[Callable[[], object]] = []
        self._reports: dict[str, tuple[bool, str]] = {}  # node -> (linked, parent)
        broker.subscribe(PRESENCE.decode() + "+", self._hear)

    def _hear(self, report: Publication) -> None:
        name = report.topic.rpartition("/")[2]
        state, _, parent = report.payload.decode(errors="replace").partition(" ")
        if state:
            self._reports[name] = state == "online", parent
        else:
            self._reports.pop(name, None)
        for tell in self.on_change:
            tell()

    def nodes(self) -> dict[str, bool]:
        """Return whether each node is online, which takes every link between it and the bridge."""
        return {self.root: True} | {name: self._is_reachable(name) for name in self._reports}

    def _is_reachable(self, name: str) -> bool:
        for _ in range(_DEPTH_MAX):  # Bounded, as stale reports can form a ring.
            is_linked, name = self._reports.get(name, (False, ""))
            if not is_linked or name == self.root:
                return is_linked
        return False
