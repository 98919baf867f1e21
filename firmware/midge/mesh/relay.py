"""Passes a client's channel on from the parent to a child, so that any depth can be reached.

A relayed channel starts with two zero bytes, a length, and the names of the nodes that are still
to come, with slashes between them. A node that knows no relays takes that for bad MQTT, and closes.
"""

from midge.compat import TYPE_CHECKING, Mapping, const
from midge.link.link import FIRST_RELAY, Channel, Link
from midge.memory import Memory
from midge.mesh.peer import Peer

if TYPE_CHECKING:
    from midge.link.link import Sink
    from midge.mesh.spool import PeerSpool

_RELAYS = const(16)
_ROUTE_AT = const(4)
_PIECE_OVERHEAD = const(48)


def open_towards(link: Link, sink: "Sink", beyond: list[bytes]) -> "tuple[Channel | None, bytes]":
    """Open a channel to a child, or through it to those beyond. Return what it must start with."""
    if not beyond:
        return link.open(sink), b""
    route = b"/".join(beyond)
    for number in range(FIRST_RELAY, FIRST_RELAY + _RELAYS):
        if channel := link.open(sink, number):
            break
    return channel, len(route).to_bytes(_ROUTE_AT, "big") + route


class End:
    """The sink of one of a relay's two channels. What it is fed leaves by the other."""

    channel: Channel | None = None
    other: "End"

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._unsent: list[bytes] = []
        self._is_closing = False

    def feed(self, data: bytes) -> None:
        self.other.send(data)

    def close(self) -> None:
        self._hang_up()
        self.other.finish()

    def send(self, data: bytes) -> None:
        if self.channel and data:
            self._unsent.append(data)
            self._memory.lendable -= len(data) + _PIECE_OVERHEAD
            self.writable()
        if self._unsent and self._memory.spare() < 0:  # A link cannot pause one channel.
            self.close()

    def finish(self) -> None:
        """Close once all has been sent."""
        self._is_closing = True
        self.writable()

    def writable(self) -> None:
        unsent = self._unsent
        while unsent and self.channel:
            try:
                count = self.channel.write(unsent[0], len(unsent[0]))
                unsent[0] = unsent[0][count:]
            except MemoryError:  # Nobody knows how much of it went.
                return self.close()
            self._memory.repay(count)
            if unsent[0]:
                return
            unsent.pop(0)
            self._memory.repay(_PIECE_OVERHEAD)
        if self._is_closing:
            self._hang_up()

    def _hang_up(self) -> None:
        while self._unsent:
            self._memory.repay(len(self._unsent.pop()) + _PIECE_OVERHEAD)
        if self.channel:
            self.channel.close()
            self.channel = None


class Relay(End):
    """The end that faces the parent."""

    def __init__(
        self, memory: Memory, channel: Channel, children: "Mapping[bytes, PeerSpool]"
    ) -> None:
        super().__init__(memory)
        self.channel, self._children = channel, children
        self.other = End(memory)
        self.other.other = self
        self._start: bytes | None = b""  # Input gathers here until the route is whole.

    def feed(self, data: bytes) -> None:
        if self._start is not None:
            self._start = data = self._start + data
            end = _ROUTE_AT + int.from_bytes(data[2:_ROUTE_AT], "big")
            if len(data) < end < 512:
                return
            name, *beyond = data[_ROUTE_AT:end].split(b"/")
            peer = self._children[name].connection if name in self._children else None
            if not isinstance(peer, Peer):
                return self.close()
            self.other.channel, start = open_towards(peer.link, self.other, beyond)
            self._start, data = None, start + data[end:]
        if not self.other.channel:
            return self.close()
        self.other.send(data)
