"""Lets an administrator's connection carry an MQTT connection to a board next to the bridge.

`tunnel/open` opens a client channel, and `tunnel/send` writes to it. The board's bytes come as
further replies to the first request, and an error ends them.
"""

from os.path import realpath
from typing import TYPE_CHECKING

from midge.core.commands import Request
from midge.errors import MidgeError
from midge.forward.forwarder import Forwarder
from midge.link.link import Link
from midge.mesh.peer import Peer
from midge_host.bridge.app import Bridge

if TYPE_CHECKING:
    from midge.core.commands import Caller

_UNSENT_BYTES_MAX = 4 << 20


class _Tunnel:
    """The sink of a channel."""

    def __init__(self, request: Request, link: Link) -> None:
        self._request = request
        self._unsent = bytearray()
        channel = link.open(self)
        if not channel:
            raise MidgeError("the link to that board is down, or has no free channel")
        self.channel = channel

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
        if self._request.client.is_open:
            self._request.reply({"result": bytes(data)})

    def close(self) -> None:
        if self._request.client.is_open:
            self._request.reply({"error": "the board closed the connection"})


def _find_link(bridge: Bridge, wanted: str) -> Link:
    for cable in bridge.cables:
        if wanted == cable.device or realpath(wanted) == realpath(cable.device):
            return cable.link
    boards = {
        neighbour.peer_name.decode(): neighbour.connection.link
        for neighbour in bridge.node.router.neighbours
        if isinstance(neighbour, Forwarder) and isinstance(neighbour.connection, Peer)
        if not neighbour.leads_up
    }
    if wanted not in boards:
        raise MidgeError(f"no board {wanted!r} is linked; there is {', '.join(boards) or 'none'}")
    return boards[wanted]


def install(bridge: Bridge) -> None:
    tunnels: dict[Caller, _Tunnel] = {}

    def open_tunnel(request: Request) -> dict[str, bool]:
        if request.client in tunnels:
            raise MidgeError("this connection has a tunnel already")
        link = _find_link(bridge, request.get("to", str))
        tunnels[request.client] = _Tunnel(request, link)
        return {"trusted": link.trusted}

    def send(request: Request) -> None:
        if request.client not in tunnels:
            raise MidgeError("open a tunnel first")
        tunnels[request.client].send(request.get("data", bytes))

    def close_abandoned() -> None:
        for client in [client for client in tunnels if not client.is_open]:
            tunnels.pop(client).channel.close()

    bridge.broker.node.hooks.commands.update({"tunnel/open": open_tunnel, "tunnel/send": send})
    bridge.node.hooks.chores.append(close_abandoned)
