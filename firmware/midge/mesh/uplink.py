"""A child's half of the hello: one parent, over the first of its carriers that answers."""

from midge.clock import EPOCH
from midge.compat import TYPE_CHECKING, Any, const
from midge.core.kinds import UPLINK
from midge.core.node import Node
from midge.errors import quoted
from midge.link.link import FIRST_RELAY, Channel, Link
from midge.mesh import history
from midge.mesh.peer import CHANNEL, VERSION, Peer
from midge.mesh.spool import PeerSpool
from midge.mqtt.server import Server
from midge.topics.filters import is_exception

if TYPE_CHECKING:
    from midge.link.link import Sink
    from midge.mesh.downlinks import Downlinks
    from midge.settings import Settings

_EXPORT_BYTES = const(200)  # A join has to fit the parent's buffer, so its filters are limited.


class Uplink:
    downlinks: "Downlinks | None" = None  # It passes on the path to the root, and the time.
    _joining: Peer | None = None
    _complaint = ""

    def __init__(self, node: Node, server: Server, settings: "Settings") -> None:
        self._node, self._server = node, server
        export = list(settings["uplink"].get("export", ["#"]))
        if settings.get("downlinks"):
            export += "$SYS/mesh/presence/+", "$SYS/mesh/gap/+"
        self.forwarder = PeerSpool(node, UPLINK, b"uplink", dict(settings["uplink"], export=export))
        self._links: list[Link] = []  # The preferred link comes first.
        self._waiting: list[Peer] = []  # Each of these has had the parent's hello.
        node.hooks.chores.append(self._each_second)

    def attach(self, link: Link) -> None:
        link.on_channel = self._on_channel
        self._links.append(link)
        self._node.hooks.services.append(link)

    def on_control(self, peer: Peer, kind: str, fields: list[Any]) -> None:
        node = self._node
        if kind == "hello" and fields[0] != VERSION:
            self._give_up(peer, "it has link version %d; install the same Midge" % fields[0])
        elif kind == "hello" and peer not in self._waiting:
            self._waiting.append(peer)
            self._choose()
        elif kind == "refused":
            self._give_up(peer, "it says %s" % quoted(bytes("" + fields[0], "utf-8")))
        elif kind == "welcome" and peer is self._joining and not peer.started:
            peer.start(self.forwarder, fields[1], fields[2:])
            self.forwarder.peer_name, self._complaint = b"" + fields[0], ""
            node.monitor.event("link/up", "joined %s" % quoted(fields[0]))
        elif kind == "news" and peer is self._joining:
            path, date = [boot + 0 for boot in fields[0]], fields[1] & 0x3FFFFFFF
            if node.clock.boot in path:
                return self._give_up(peer, "the links form a cycle")
            if date and abs(node.clock.date() - date) > 1:
                node.clock.set_time(EPOCH + date)
            if self.downlinks:
                self.downlinks.set_path(path)
        else:
            raise ValueError

    def on_closed(self, peer: Peer) -> None:
        if peer in self._waiting:
            self._waiting.remove(peer)
        if peer.started:
            self._node.monitor.event("link/down", "lost %s" % quoted(self.forwarder.peer_name))
        if peer is self._joining:
            if self.downlinks:
                self.downlinks.set_path([])
            self._joining = None
            self._choose()

    def _on_channel(self, channel: Channel) -> "Sink":
        link = channel.link
        if channel.number == CHANNEL:
            return Peer(self._node, link, channel, self)
        if channel.number >= FIRST_RELAY:
            from midge.mesh.relay import Relay

            children = self.downlinks.children if self.downlinks else {}
            return Relay(self._node.memory, channel, children)
        # The parent has proved itself, and opens a channel only for an administrator.
        return self._server.accept(channel, {"admin": True, "checks_login": not link.trusted})

    def _choose(self) -> None:
        ready = [p for link in self._links for p in self._waiting if p.link is link and p.is_open]
        if self._joining and ready and ready[0] is not self._joining:
            self._joining.close()  # on_closed() then chooses again.
        elif ready and not self._joining:
            peer, forwarder = ready[0], self.forwarder
            # What a leaf exports anyway, its parent need not ask for.
            exports_all = b"\xfd" in forwarder.export and not self.downlinks
            export = [compiled for compiled in forwarder.export if not is_exception(compiled)]
            if sum(map(len, export)) > _EXPORT_BYTES:
                export = [b"\xfd", b"$\xfc/\xfd"]  # The parent then keeps every copy.
            name, boot = self._node.name.encode(), self._node.clock.boot
            lineage = history.lineage(self._node.store, forwarder.backlog)
            peer.tell("join", name, boot, peer.terms(forwarder, exports_all), export, *lineage)
            self._joining = peer

    def _give_up(self, peer: Peer, complaint: str) -> None:
        if complaint != self._complaint:
            self._complaint = complaint
            self._node.monitor.event("link/refused", "cannot join the parent: " + complaint, True)
        peer.close()

    def _each_second(self) -> None:
        peer, forwarder = self._joining, self.forwarder
        if not peer:
            self._choose()  # The last choice may have run out of heap.
        elif peer.started:
            peer.retry()
            if not peer.is_drained and forwarder.has_delivered(forwarder.connected_at):
                peer.tell("drained")
                peer.is_drained = True
