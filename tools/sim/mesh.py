"""Whole brokers on model flash, joined by model carriers, in one process and simulated time."""

from collections.abc import Callable
from typing import Any

from midge import Broker
from midge.clock import Clock
from midge.compat import Buffer
from midge.core.destination import ECHO
from midge.core.subscriber import Subscriber
from midge.message import Message
from midge.topics.filters import EITHER, compile_filter
from tools.flash.nor import NorFlash, nor_medium
from tools.kit import packets
from tools.sim.wire import Alarm, Cable, Dice, End, Timeline, Weather

_KIND = b"T"


class PowerCut(BaseException):
    pass


class Inbox(Subscriber):
    """A subscriber that takes each stored message once, as a QoS 2 client would.

    Its own node may offer a record again after a power cut. A copy made by a link is
    another record, and so shows up in `received`.
    """

    def __init__(self, site: "Site", name: str, durable: bool) -> None:
        node = site.broker.node
        found = [backlog for backlog in node.backlogs(_KIND) if backlog.name == name.encode()]
        super().__init__(node.router, found[0] if found else None)
        if durable:
            node.store.define(self.backlog, _KIND, name.encode(), b"")
        self._site = site
        self._taken: set[tuple[int, int]] = set()
        self.received: list[Message] = []
        if found:
            self._taken, self.received = site.inboxes[name]._taken, site.inboxes[name].received
        self.online = True
        self.backlog.rewind()
        self.wake()

    @property
    def payloads(self) -> list[bytes]:
        return [bytes(message.payload) for message in self.received]

    def has_room(self, qos: int) -> bool:
        return True

    def send(self, message: Message, options: int, held: bool = False) -> bool:
        if not held or (message.boot, message.seq) not in self._taken:
            self._taken.add((message.boot, message.seq))
            message.payload = self.router.store.payload(message)
            self.received.append(message.own())
        if held:
            self.backlog.release(message.seq)
        return True

    def cancel(self) -> None:
        self.remove()
        self._site.wake()


class Sensor:
    """An MQTT 5 client that only publishes. Its connection ends with its node's power."""

    def __init__(self, site: "Site", on_acknowledged: Callable[[bytes], object] = len) -> None:
        self._site, self._broker, self._on_acknowledged = site, site.broker, on_acknowledged
        self._unread, self._packet_id, self._is_closed = b"", 0, False
        self.unanswered: list[tuple[int, bytes]] = []  # Packet ids and payloads, oldest first.
        self._connection = site.broker.server.accept(self, {})
        self._send(packets.connect(b"", 5))

    def is_connected(self) -> bool:
        return self._site.is_on and self._site.broker is self._broker and not self._is_closed

    def publish(
        self, messages: list[tuple[str, bytes]], qos: int = 1, retain: bool = False
    ) -> None:
        """Send these topics and payloads in one write."""
        data = b""
        for topic, payload in messages:
            self._packet_id = self._packet_id % 0xFFFF + 1
            self.unanswered += [(self._packet_id, payload)] * qos
            data += packets.publish(5, topic.encode(), payload, qos, retain, self._packet_id)
        self._send(data)

    def write(self, buffer: Buffer, count: int) -> int:
        found, self._unread = packets.split(self._unread + bytes(buffer[:count]))
        for first, body in found:
            if first >> 4 == packets.PUBACK:
                packet_id, payload = self.unanswered.pop(0)
                assert packet_id == packets.packet_id_of(body), "acknowledged out of order"
                if body[2:] < b"\x80":
                    self._on_acknowledged(payload)
        return count

    def close(self) -> None:
        self._is_closed = True

    def _send(self, data: bytes) -> None:
        self._site.attempt(lambda: self._connection.feed(data))


class Site:
    """One node, its flash and its ends of the cables."""

    broker: Broker

    def __init__(self, mesh: "Mesh", name: str, blocks: int, settings: dict[str, Any]) -> None:
        self.mesh, self.name, self.settings = mesh, name, settings
        self.flash = NorFlash(blocks, 1)
        self.upward: list[End] = []
        self.downward: list[tuple[End, str]] = []
        self.inboxes: dict[str, Inbox] = {}
        self.log: list[str] = []
        self.is_on = False
        self.wake = Alarm(mesh.timeline, self._turn).wake

    def boot(self) -> None:
        """Start, as after a power cut if it was running."""
        timeline = self.mesh.timeline
        settings: dict[str, Any] = dict(self.settings, name=self.name)
        self.flash.watcher = None
        if self.upward:
            via = [self._plug(end, self.name) for end in self.upward]
            settings["uplink"] = dict(settings.get("uplink", {}), via=via)
        settings.setdefault("role", "board" if self.upward else "bridge")
        settings["downlinks"] = [self._plug(end, child) for end, child in self.downward]
        self.broker = Broker(settings, nor_medium(self.flash), Clock(lambda: timeline.now))
        self.broker.node.log = self.log.append
        self.is_on = True
        for backlog in self.broker.node.backlogs(_KIND):
            self.inboxes[backlog.name.decode()] = Inbox(self, backlog.name.decode(), True)
        self.wake()

    def cut_power(self, after_writes: int = 0) -> None:
        """Lose power now, or in the middle of a later flash operation."""

        def watch(address: int, data: bytes | None) -> None:
            nonlocal after_writes
            after_writes -= 1
            if not after_writes:
                self.flash.memory[:] = self.flash.torn(address, data, self.mesh.dice.below(9999))
                raise PowerCut

        self.flash.watcher = watch
        self.is_on &= after_writes > 0

    def wipe(self) -> None:
        self.flash = NorFlash(len(self.flash.erases), 1)
        self.boot()

    def attempt(self, action: Callable[[], object]) -> bool:
        """Run the node's code, and return False if it had or then lost no power."""
        if self.is_on:
            try:
                self.broker.node.clock.update()
                action()
                self.wake()
            except PowerCut:
                self.is_on = False
        return self.is_on

    def publish(self, topic: str, payload: bytes, qos: int = 1, retain: bool = False) -> bool:
        return self.attempt(lambda: self.broker.publish(topic, payload, qos, retain))

    def listen(self, *filters: str, durable: bool = False, qos: int = 2) -> Inbox:
        name = f"inbox {len(self.inboxes)}"
        inbox = self.inboxes[name] = Inbox(self, name, durable)
        for text in filters:
            compiled = compile_filter(text.encode(), EITHER)
            inbox.subscribe(compiled, ECHO | qos)
            inbox.want_retained(compiled, qos)
        self.broker.node.flush()
        self.wake()
        return inbox

    def retained(self, topic: str) -> bytes | None:
        message = self.broker.node.router.retainer.get(topic.encode())
        return self.broker.node.store.payload(message) if message else None

    def spool(self, child: str = "uplink") -> Any:
        """Return the Forwarder for a child, or by default for the parent."""
        neighbours = self.broker.node.router.neighbours
        return next((f for f in neighbours if f.backlog.name == child.encode()), None)

    def _plug(self, end: End, child: str) -> dict[str, Any]:
        link = end.plug(child.encode())
        feed = end.feed
        assert feed
        end.feed = lambda data, now: self.attempt(lambda: feed(data, now))
        return {"type": "link", "link": link}

    def _turn(self, now: int) -> int:
        try:
            return self.broker.poll() if self.is_on else 1000
        except PowerCut:
            self.is_on = False
            return 1000


class Mesh:
    """Add the sites and join them, then start()."""

    def __init__(self, seed: int = 0) -> None:
        self.timeline = Timeline()
        self.dice = Dice(seed)
        self.run = self.timeline.run
        self.sites: list[Site] = []
        self.cables: list[Cable] = []

    def add(self, name: str, blocks: int = 64, **settings: Any) -> Site:
        self.sites.append(Site(self, name, blocks, settings))
        return self.sites[-1]

    def join(self, child: Site, parent: Site, udp: bool = False, **weather: Any) -> Cable:
        cable = Cable(self.timeline, self.dice, Weather(**weather), udp)
        child.upward.append(cable.child)
        parent.downward.append((cable.parent, child.name))
        self.cables.append(cable)
        return cable

    def start(self) -> None:
        for site in self.sites:
            site.boot()
        self.run_until_quiet()

    def is_quiet(self) -> bool:
        """Tell whether every child has joined, and no spool has anything left to send."""
        return all(
            site.is_on
            and (not site.upward or site.spool().online)
            and not any(f.backlog.count for f in site.broker.node.router.neighbours)
            for site in self.sites
        )

    def run_until_quiet(self, ms: int = 1000, patience_ms: int = 600_000) -> None:
        """Run until the mesh has been found quiet twice, `ms` apart."""
        was_quiet, deadline = False, self.timeline.now + patience_ms
        while self.timeline.now < deadline:
            self.run(ms)
            if was_quiet and self.is_quiet():
                return
            was_quiet = self.is_quiet()
        raise AssertionError("the mesh does not fall quiet")
