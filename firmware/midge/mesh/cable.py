"""The cable of a board that is the root of its mesh. It carries clients, and takes no parent."""

from midge.compat import TYPE_CHECKING
from midge.link.link import FIRST_CLIENT, FIRST_RELAY, Channel, Link
from midge.mqtt.server import Server

if TYPE_CHECKING:
    from midge.link.link import Sink
    from midge.mesh.downlinks import Downlinks


class Cable:
    downlinks: "Downlinks | None" = None

    def __init__(self, server: Server) -> None:
        self._server = server

    def attach(self, link: Link) -> None:
        link.on_channel = self._on_channel
        self._server.node.hooks.services.append(link)

    def _on_channel(self, channel: Channel) -> "Sink | None":
        if channel.number >= FIRST_RELAY and self.downlinks:
            from midge.mesh.relay import Relay

            return Relay(self._server.node.memory, channel, self.downlinks.children)
        if FIRST_CLIENT <= channel.number < FIRST_RELAY:
            return self._server.accept(channel, {"admin": channel.link.trusted})
        return None
