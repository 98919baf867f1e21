"""A parent's half of the hello, and a spool for each child that has ever joined."""

from midge.clock import random_id
from midge.compat import Any, Callable, const
from midge.core.kinds import DOWNLINK
from midge.core.node import Node
from midge.errors import MidgeError, quoted
from midge.link.link import Link
from midge.mesh.peer import CHANNEL, VERSION, Peer
from midge.mesh.spool import PeerSpool
from midge.message import Message

PRESENCE = b"$SYS/mesh/presence/"
_DEPTH_MAX = const(8)  # A node has at most this many ancestors.
_NAME_BYTES = const(32)
_NAME_CHARACTERS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_."
_NEWS_SECONDS = const(600)  # A board's crystal drifts by less than 0.1 s in this time.


class Downlinks:
    on_change: Callable[[bytes, bool], object] | None = None  # It gets a name and its presence.

    def __init__(self, node: Node) -> None:
        self._node = node
        names = [backlog.name for backlog in node.backlogs(DOWNLINK)]
        self.children = {name: PeerSpool(node, DOWNLINK, name, None) for name in names}
        self._peers: dict[Link, Peer | None] = {}
        self._boots: dict[Peer, int] = {}  # These are the boot ids of the joined children.
        self._complaints: dict[Link, str] = {}
        self._path: list[int] = []  # These are the boot ids of this node's ancestors.
        self._told: object = None
        node.hooks.chores.append(self._each_second)
        for name in names:  # This waits until the spools that lead up have been claimed.
            node.agenda.later(self._announce, name)

    def attach(self, link: Link) -> None:
        self._peers[link] = None
        link.on_up = self._greet
        self._node.hooks.services.append(link)

    def forget(self, name: bytes) -> None:
        """Drop an absent child's spool, filters and presence."""
        if self.children[name].online:
            raise MidgeError("%s is connected; unplug it first" % name.decode())
        self.children[name].remove()
        del self.children[name]
        self._node.router.route(Message(PRESENCE + name, b"", 1, True))

    def set_path(self, path: list[int]) -> None:
        self._path = path
        clock = self._node.clock
        news = path, clock.boot_date, clock.uptime // _NEWS_SECONDS
        if news != self._told:
            for peer in self._boots:
                self._tell_news(peer)
            self._told = news

    def on_control(self, peer: Peer, kind: str, fields: list[Any]) -> None:
        if kind == "join" and not peer.started:
            self._join(peer, b"" + fields[0], fields[1] + 0, fields[2:])
        elif kind == "drained":
            peer.is_drained = True
            if peer.started:  # The mark of Direct messages is otherwise only in RAM.
                peer.forwarder.remember(peer.forwarder.direct_mark)
        else:
            raise ValueError

    def _join(self, peer: Peer, name: bytes, boot: int, fields: list[Any]) -> None:
        node = self._node
        try:
            self._check(peer.link, name, boot)
            if name not in self.children:
                self.children[name] = self._spool_for(name)
            forwarder = self.children[name]
            if isinstance(forwarder.connection, Peer):  # The child has moved to another carrier.
                forwarder.connection.close()
            peer.start(forwarder, fields[0], fields[1:])
            peer.reconciler.child_boot = boot
        except MidgeError as error:
            if self._complaints.get(peer.link) != str(error):
                self._complaints[peer.link] = str(error)
                node.monitor.event("link/refused", "refused %s: %s" % (quoted(name), error), True)
            peer.tell("refused", str(error))
            return peer.close()
        self._complaints.pop(peer.link, "")
        self._boots[peer], forwarder.peer_name = boot, name
        self._tell_news(peer)
        age = peer.reconciler.age
        peer.tell("welcome", node.name.encode(), peer.terms(forwarder, False), (), age)
        node.agenda.later(self._announce, name)

    def _spool_for(self, name: bytes) -> PeerSpool:
        for spool in self._node.router.neighbours:  # A join that ran out of heap may have left one.
            if isinstance(spool, PeerSpool) and not spool.leads_up and spool.hop == name:
                return spool
        return PeerSpool(self._node, DOWNLINK, name, None)

    def on_closed(self, peer: Peer) -> None:
        if self._peers.get(peer.link) is peer:
            self._peers[peer.link] = None
        if peer in self._boots and not peer.forwarder.online:
            self._announce(peer.forwarder.hop)
        self._boots.pop(peer, 0)

    def _check(self, link: Link, name: bytes, boot: int) -> None:
        node = self._node
        peer = self.children[name].connection if name in self.children else None
        if name.strip(_NAME_CHARACTERS) or not name.strip(b".") or len(name) > _NAME_BYTES:
            raise MidgeError("a name has up to 32 letters, digits, '-', '_' or '.'")
        if link.name not in (None, name):
            raise MidgeError("its key belongs to another name")
        if boot == node.clock.boot or boot in self._path:
            raise MidgeError("the links form a cycle")
        if len(self._path) >= _DEPTH_MAX:
            raise MidgeError("the tree is more than %d links deep" % _DEPTH_MAX)
        if isinstance(peer, Peer) and peer.is_open and self._boots.get(peer) != boot:
            raise MidgeError("another board of that name is connected; rename one")

    def _greet(self, link: Link) -> None:
        try:
            channel = link.open(None, CHANNEL)
            if channel:
                channel.sink = self._peers[link] = peer = Peer(self._node, link, channel, self)
                peer.tell("hello", VERSION)
        except MemoryError:  # Nothing else would close the channel.
            link.must_reset = True

    def _tell_news(self, peer: Peer) -> None:
        clock = self._node.clock
        peer.tell("news", self._path + [clock.boot], clock.date())

    def _announce(self, name: bytes) -> None:
        node, is_online = self._node, name in self.children and self.children[name].online
        state = (b"online " if is_online else b"offline ") + node.name.encode()
        before = node.router.retainer.get(PRESENCE + name)
        if not before or before.payload != state:
            node.router.route(Message(PRESENCE + name, state, 1, True))
        if is_online or self._told:
            node.monitor.event("link/up" if is_online else "link/down", quoted(name))
        if self.on_change:
            self.on_change(name, is_online)

    def _each_second(self) -> None:
        self.set_path(self._path)
        for link, peer in self._peers.items():
            if peer:
                peer.retry()
            elif link.up and random_id() & 1:  # Chance makes a cycle break in only one place.
                self._greet(link)
