"""Where and when a message entered the mesh.

A stamp is its origin's boot id, uptime, date and sequence number, then the
route from here to the origin, spelled like a path: `..` is the parent, and
`esp/pico` a child's child. Each receiver adds its sender's name, so no node
can claim another's messages. A message published on this node has no stamp.
"""

from struct import pack, unpack_from

from midge.clock import Clock
from midge.compat import ON_MICROPYTHON, const
from midge.core.node import Node
from midge.message import Message

PARENT = b".."  # This stands for the parent in a route.
UPSTREAM = b"@"  # This starts the name of an upstream broker.
UNCHANGED = b"\0\x80\x80"  # This is the short form of a Direct stamp that equals the last.
NEXT = b"\x41\x81\x80"  # This is that of a QoS 1 stamp whose two numbers are one higher.

_STAMP = const("<IIIHI")  # It packs boot id, uptime, date, and a sequence number in two parts.
_ROUTE_AT = const(18)
_HOP = const("<BIHI")  # It packs the QoS, then the sender's own boot id and sequence number.
_HOP_BYTES = const(11)
_STAMP_BYTES_MAX = const(255)
_ZERO = const(0x80)  # This is added to a signed step, so that it fits a byte.


def make(boot: int, uptime: int, date: int, seq: int, route: bytes) -> bytes:
    return pack(_STAMP, boot, uptime, date, seq & 0xFFFF, seq >> 16) + route


def _unpack(stamp: bytes) -> tuple[int, int, int, int, bytes]:
    boot, uptime, date, low, high = unpack_from(_STAMP, stamp)
    return boot, uptime, date, high << 16 | low, stamp[_ROUTE_AT:]


def read(message: Message, clock: Clock) -> tuple[int, int, int, int, bytes]:
    """Return boot id, uptime, date (0 if unknown), sequence number and route."""
    if message.stamp:
        return _unpack(message.stamp)
    if message.boot:
        return message.boot, message.uptime, message.date, message.sent_as or message.seq, b""
    return clock.boot, clock.uptime, clock.date(), 0, b""


def hops(message: Message) -> list[bytes]:
    return message.stamp[_ROUTE_AT:].split(b"/")


def came_from(message: Message, neighbour: bytes) -> bool:
    return hops(message)[0] == neighbour


def cut_detour(message: Message, name: bytes) -> bool:
    """If a child's value has come back from the parent, give it its old route and say so."""
    detour = PARENT + b"/" + name + b"/"
    route = message.stamp[_ROUTE_AT:]
    is_detour = route.startswith(detour) and PARENT not in route[len(detour) :].split(b"/")
    if is_detour:
        message.stamp = message.stamp[:_ROUTE_AT] + route[len(detour) :]
    return is_detour


def is_from_upstream(message: Message) -> bool:
    return hops(message)[-1].startswith(UPSTREAM)


def is_handed_back(message: Message) -> bool:
    """Tell whether a retained value went down the tree and came back up, and so may be old."""
    if PARENT not in message.stamp:  # This is the usual case, and needs no heap.
        return False
    route = hops(message)
    return PARENT in route[route.count(PARENT) :]


if not ON_MICROPYTHON:  # Only a host spells stamps out, so a board is spared the code.
    import time

    from midge.clock import EPOCH

    def describe(message: Message, node: Node) -> list[tuple[str, str]]:
        """Return a stamp as MQTT user properties. Only a Guaranteed message has a number."""
        boot, uptime, date, seq, route = read(message, node.clock)
        origin = route.decode() or node.name
        pairs = [("origin", origin), ("boot", "%08x" % boot), ("uptime", str(uptime))]
        if seq and message.qos:
            pairs.append(("seq", str(seq)))
        if date:
            moment = time.gmtime(EPOCH + date)[:6]
            pairs.append(("time", "%04d-%02d-%02dT%02d:%02d:%02dZ" % moment))
        return pairs


class Coder:
    """One direction of a peer connection. A stamp that is close to the last takes three bytes."""

    def __init__(self) -> None:
        self._source = (-1, 0, 0, b"")  # Sender's boot id; origin's boot id, boot date and route.
        self._counts = (0, 0, 0)  # Sender's sequence number; origin's number and uptime.
        self._direct: tuple[int, tuple[int, int], bytes] | None = None  # UNCHANGED means this.

    def encode(self, message: Message, clock: Clock, qos: int, spooled: bool) -> bytes:
        boot, uptime, date, seq, route = read(message, clock)
        last_hop, last_seq, last_uptime = self._counts
        hop_boot, hop = clock.boot, last_hop
        if spooled:
            hop_boot, hop = message.boot, message.sent_as or message.seq
        seq = seq if message.qos else last_seq
        source = hop_boot, boot, date and date - uptime, route
        is_same = source == self._source
        self._source, self._counts = source, (hop, seq, uptime)
        steps = hop - last_hop, seq - last_seq + _ZERO, uptime - last_uptime + _ZERO
        if is_same and not (steps[0] >> 6 or (steps[1] | steps[2]) >> 8):
            return pack("BBB", qos << 6 | steps[0], steps[1], steps[2])
        head = pack(_HOP, qos << 6, hop_boot, hop & 0xFFFF, hop >> 16)
        return head + make(boot, uptime, date, seq, route)

    def skip(self, count: int) -> None:
        """Account for so many more of our own messages, which were each sent with NEXT."""
        hop, seq, uptime = self._counts
        self._counts = hop + count, seq + count, uptime

    def decode(self, data: bytes, sender: bytes) -> tuple[int, tuple[int, int], bytes]:
        """Return the QoS, the sender's (boot id, sequence number), and the stamp to store."""
        if data == UNCHANGED and self._direct is not None:
            return self._direct
        if len(data) >= _HOP_BYTES + _ROUTE_AT:
            _, hop_boot, low, high = unpack_from(_HOP, data)
            boot, uptime, date, seq, route = _unpack(data[_HOP_BYTES:])
            route = (sender + b"/" + route if route else sender)[: _STAMP_BYTES_MAX - _ROUTE_AT]
            if max(route) > 0x7E or min(route) <= 0x20:
                raise ValueError
            hop = high << 16 | low
            self._source = hop_boot, boot, date and date - uptime, route
        else:
            hop = self._counts[0] + (data[0] & 0x3F)
            seq = self._counts[1] + data[1] - _ZERO
            uptime = self._counts[2] + data[2] - _ZERO
        hop_boot, boot, boot_date, route = self._source
        date = boot_date and boot_date + uptime
        if min(hop_boot, seq, uptime, date) < 0 or (uptime | date | (seq | hop) >> 16) >> 32:
            raise ValueError
        self._counts = hop, seq, uptime
        decoded = data[0] >> 6, (hop_boot, hop), make(boot, uptime, date, seq, route)
        self._direct = None if decoded[0] else decoded
        return decoded
