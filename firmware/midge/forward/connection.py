"""What a Forwarder needs of one connection to its neighbour. Only type checkers import this.

To reach a new kind of neighbour, give it a Forwarder and implement this protocol. Pass the
connection to forwarder.connect() once it is up, and call forwarder.disconnect() when it ends.
Route what the neighbour sends with the forwarder as its origin, so that it never goes back.
"""

from midge.compat import TYPE_CHECKING
from midge.core.destination import Destination
from midge.message import Message

if TYPE_CHECKING:
    from typing import Protocol

    class NeighbourConnection(Protocol):
        merges: bool  # A wide filter is advertised in place of the narrower ones that it covers.

        def wake(self) -> None:
            """Have forwarder.work() called after the commit."""

        def has_room(self, qos: int) -> bool:
            """Tell whether it can take a spooled message (1), or anything else (0)."""

        def forward(self, message: Message, spooled: bool) -> None:
            """Send a message. Call forwarder.release() once a spooled one is acknowledged."""

        def wants(self, compiled: bytes) -> bool:
            """Tell whether this filter may be advertised at all."""

        def advertise(self, compiled: bytes, level: int) -> None:
            """Tell the neighbour how much a filter is wanted. interest.py has the levels."""

        def mark_pass(self, done: bool) -> None:
            """Begin or end a pass over all filters. A filter that it leaves out is withdrawn."""

        def ask_again(self, asker: Destination, compiled: bytes) -> None:
            """Ask for the retained values that have no copy here. An empty filter asks for all."""

    class SparingConnection(NeighbourConnection, Protocol):
        """One that can spare the flash. It sets forwarder.sparing to itself after connect()."""

        def may_queue(self, size: int) -> bool:
            """Tell whether spare RAM can take a Direct message although has_room() is False."""

        def may_send_ahead(self, message: Message) -> bool:
            """Tell whether it could forward a message as spooled, now. The store does not have it.

            Release it as usual. If it is refused, forwarder.rewind() has it stored and sent again.
            """
