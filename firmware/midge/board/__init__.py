"""What only a real board has: Wi-Fi, a watchdog, interrupts. Each loads when it is asked for."""

from midge.compat import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Protocol

    from midge.core.node import Node

    class HasNode(Protocol):
        node: Node


def hostname(name: str) -> str:
    """Return a node's name as one DNS label."""
    return name.replace("_", "-").replace(".", "-")
