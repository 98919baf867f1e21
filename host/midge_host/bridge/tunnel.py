"""Lets an administrator's connection carry an MQTT connection to any board of the mesh.

`tunnel/open` opens a client channel, and `tunnel/send` writes to it. The board's bytes come as
further replies to the first request, and an error ends them.
"""

from os.path import realpath
from typing import TYPE_CHECKING

from midge.core.commands import Request
from midge.errors import MidgeError
from midge.forward.stamp import hops
from midge.link.link import Link
from midge.mesh.downlinks import PRESENCE
from midge.mesh.peer import Peer
from midge.mesh.relay import open_towards
from midge.store.records import topic_of
from midge_host.bridge.app import Bridge

if TYPE_CHECKING:
    from midge.core.commands import Caller

_UNSENT_BYTES_MAX = 4 << 20
_CLOSED = "the board closed the connection"
_NOT_RELAYED = (
    "a board on the way did not pass the connection on; its link is down, or its Midge is too old "
    "to reach the boards behind it, and `midge flash` upgrades that"
)


class _Tunnel:
    """The sink of a channel."""

    def __init__(self, request: Request, link: Link, beyond: list[bytes]) -> None:
        self._request = request
        self._unsent = bytearray()
        self._is_in_doubt = bool(beyond)  # Nothing shows yet that the boards between can relay.
        channel, start = open_towards(link, self, beyond)
        if not channel:
            raise MidgeError("the link to that board is down, or has no free channel")
        self.channel = channel
        self.send(start)

    def send(self, data: bytes) -> None:
        if len(self._unsent) > _UNSENT_BYTES_MAX:
            self.channel.close()
            raise MidgeError("the board is not reading")
        self._unsent += data
        self.writable()

    def writable(self) -> None:
        piece = bytes(self._unsent[:8192])
        del self._unsent[: self.channel.write(piece, len(piece))]

    def feed(self, data: bytes) -> None:
        self._is_in_doubt = False
        if self._request.client.is_open:
            self._request.reply({"result": bytes(data)})

    def close(self) -> None:
        if self._request.client.is_open:
            self._request.reply({"error": _NOT_RELAYED if self._is_in_doubt else _CLOSED})


def _route_to(bridge: Bridge, name: bytes) -> list[bytes]:
    """Return the boards on the way, as their parents announce them. The last is that board."""
    child, presence = (
        bridge.downlinks.children.get(name),
        bridge.node.router.retainer.get(PRESENCE + name),
    )
    if child and child.online:
        return [name]
    if not presence:
        topics = map(topic_of, bridge.node.store.retained.scan())
        names = sorted(t.removeprefix(PRESENCE).decode() for t in topics if t.startswith(PRESENCE))
        raise MidgeError(
            f"no board {name.decode()!r} has joined; there is {', '.join(names) or 'none'}"
        )
    return [*hops(presence), name] if presence.stamp else [name]


def _find_link(bridge: Bridge, wanted: str) -> tuple[Link, list[bytes]]:
    """Return the link that leads to a board or a port, and the boards beyond its far end."""
    for cable in bridge.cables:
        if wanted == cable.device or realpath(wanted) == realpath(cable.device):
            return cable.link, []
    first, *beyond = _route_to(bridge, wanted.encode())
    for name in beyond:
        presence = bridge.node.router.retainer.get(PRESENCE + name)
        if presence and bytes(presence.payload).startswith(b"offline"):
            raise MidgeError(f"{name.decode()} is away; `midge status` says since when")
    child = bridge.downlinks.children.get(first)
    if not (child and isinstance(child.connection, Peer)):
        raise MidgeError(f"{first.decode()} is away; `midge status` says since when")
    return child.connection.link, beyond


def install(bridge: Bridge) -> None:
    tunnels: dict[Caller, _Tunnel] = {}

    def open_tunnel(request: Request) -> dict[str, bool]:
        if request.client in tunnels:
            raise MidgeError("this connection has a tunnel already")
        link, beyond = _find_link(bridge, request.get("to", str))
        tunnels[request.client] = _Tunnel(request, link, beyond)
        return {"trusted": link.trusted and not beyond}

    def route(request: Request) -> list[str]:
        return [name.decode() for name in _route_to(bridge, request.get("to", str).encode())]

    def send(request: Request) -> None:
        if request.client not in tunnels:
            raise MidgeError("open a tunnel first")
        tunnels[request.client].send(request.get("data", bytes))

    def close_abandoned() -> None:
        for client in [client for client in tunnels if not client.is_open]:
            tunnels.pop(client).channel.close()

    commands = bridge.node.hooks.commands
    commands.update({"tunnel/open": open_tunnel, "tunnel/send": send, "tunnel/route": route})
    bridge.node.hooks.chores.append(close_abandoned)
