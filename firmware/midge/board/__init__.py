"""What only a real board has: Wi-Fi, a watchdog, interrupts. Each loads when it is asked for."""

from midge.compat import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Any, Protocol

    from midge.core.node import Node
    from midge.mqtt.server import Server

    class HasNode(Protocol):
        node: Node

    class Guard(Protocol):
        def arm(self) -> None: ...
        def feed(self) -> None: ...
        def release(self) -> None: ...

    class OwnGuard(Guard, Protocol):
        def is_armed(self) -> bool: ...

    class Running(HasNode, Protocol):
        server: Server

        @property
        def watchdog(self) -> OwnGuard | None: ...

    class Hardware(Protocol):
        """What launch.py's Board offers, and the simulator stands in for."""

        root: str
        log: Any

        def reset(self) -> None: ...
        def watchdog(self, seconds: int) -> Guard: ...


def hostname(name: str) -> str:
    """Return a node's name as one DNS label."""
    return name.replace("_", "-").replace(".", "-")
