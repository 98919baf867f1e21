"""An uplink: the spool on the way up, and stamps and receipts on the way down.

The workload plays the parent, in the peers' own protocol. A hop must lose nothing and repeat
nothing, whatever the two ends have had acknowledged when the power goes. That includes the
messages for which the parent's commit stands in.
"""

from struct import pack

from midge.cbor import dumps, loads
from midge.clock import Clock
from midge.compat import TYPE_CHECKING
from midge.forward.forwarder import GAP
from midge.forward.stamp import Coder
from midge.mesh.peer import CHANNEL, VERSION
from midge.message import Message
from midge.mqtt.wire import STAMP
from tools.flash.clients import (
    IF_ACKNOWLEDGED,
    YES,
    Consumer,
    Publisher,
    identify,
    payload_for,
    tag_for,
)
from tools.flash.workloads import Workload
from tools.kit.packets import PUBACK, PUBLISH, Delivery, frame, packet_id_of, text
from tools.kit.rig import Wire

if TYPE_CHECKING:
    from typing import Any

    from tools.flash.nor import Noise
    from tools.kit.rig import Rig

_UP, _DOWN = b"up", b"down"
_CONTROL = 15
_PARENTS_BOOT = 7
_SIZES = (1, 64, 64, 300, 700, 2500)


class Cable:
    """Stands in for a link, which has nothing on flash."""

    on_channel: "Any" = None

    def tick(self, now: int) -> int:
        return 1000

    def is_stalled(self) -> bool:
        return False


class PeerWire(Wire):
    number = CHANNEL

    def accept(self, rig: "Rig", listener: object) -> "Any":
        link: Any = next(one for one in rig.node.hooks.services if isinstance(one, Cable))
        self.link = link
        self.encoder, self.decoder = Coder(), Coder()
        return link.on_channel(self)

    def tell(self, *fields: object) -> None:
        self.send(frame(_CONTROL << 4, dumps(fields)))


class Parent(Consumer):
    """Takes each message once, on all its connections together, and says so by its mark."""

    wire: "Any"
    is_deaf = False  # Messages are lost on their way to it, until the next connection.

    def __init__(self, below: Consumer) -> None:
        super().__init__(b"parent")
        self.filters[_UP] = YES
        self._below = below
        self._mark: tuple[int, ...] = ()
        self._sizes: list[int] = []  # Of the messages for the way down, which count from 1.
        self._sent = self._stored = 0

    def connect(self, rig: "Rig", clean: bool = False) -> "Wire | None":
        if not self.is_online():
            self.wire, self.inbox = PeerWire(rig, self.on_packet), []
            self.is_deaf = False
            self.wire.tell("hello", VERSION)
            rig.run_until_idle()
        return self.wire if self.is_online() else None

    def send_down(self, rig: "Rig", sizes: "list[int]") -> None:
        """Send these new messages, after whatever the child is not known to have."""
        for size in sizes if len(self._sizes) < self._stored + 4 else ():
            self._sizes.append(size)
            self._below.expect(len(self._sizes), _DOWN)
        while self._sent < len(self._sizes) and self.is_online():
            self._sent = number = self._sent + 1
            size, message = self._sizes[number - 1], Message(_DOWN, b"", 1)
            message.boot, message.seq = _PARENTS_BOOT, number
            stamp = self.wire.encoder.encode(message, Clock(lambda: 0), 1, True)
            properties = pack("B", STAMP) + text(stamp) + tag_for(number, size, _DOWN)
            self.wire.publish(_DOWN, payload_for(number, size), 1, False, number, properties)
        rig.run_until_idle()

    def answer(self, rig: "Rig", places: "list[int]") -> None:
        for _ in places if self.is_online() else ():  # A peer answers in order.
            self.wire.acknowledge(PUBACK, self.inbox.pop(0)[2])
        rig.run_until_idle()

    def on_packet(self, kind: int, flags: int, body: bytes) -> None:
        if kind == _CONTROL and (fields := loads(body))[0] == "join":
            mark = fields[3][2][0]
            self._sent = mark[1] if mark else 0
            assert self._sent >= self._stored, f"the receipt for message {self._stored} is lost"
            self._note_stored(self._sent)
            self.wire.tell("welcome", b"parent", [[9000, 2048, 250, 32], 0, [self._mark], False])
        elif kind == PUBACK and body[2:]:
            self.hang_up()  # It is full. The next hello says where to go on.
        elif kind == PUBACK:
            self._note_stored(packet_id_of(body))
        elif kind == PUBLISH and not self.is_deaf:
            message = Delivery(5, flags, body)
            end = 3 + message.properties[2]
            self._mark = self.wire.decoder.decode(message.properties[3:end], b"child")[1]
            message.properties = message.properties[end:]
            if message.topic.startswith(GAP):  # A failed write has had a large message refused.
                self.inbox.append((0, 1, message.packet_id))
                return
            number = identify(message)
            self.receive(number, 1, message.packet_id)
            del self.owed[number]

    def _note_stored(self, newest: int) -> None:
        while self._stored < newest:
            self._stored += 1
            if self._below.owed.get(self._stored) == IF_ACKNOWLEDGED:  # It may have it already.
                self._below.owed[self._stored] = YES


class Hop(Workload):
    segments = 20

    def __init__(self) -> None:
        self.device = Consumer(b"device")
        self.parent = Parent(self.device)
        self.sensor = Publisher([self.parent])

    def settings(self) -> "dict[str, Any]":
        uplink = {"export": ["up"], "via": [{"type": "link", "link": Cable()}]}
        return {"limits": {"backlog_percent": 25, "window": 4}, "uplink": uplink}

    def step(self, rig: "Rig", noise: "Noise") -> None:
        device, parent, choice = self.device, self.parent, noise.below(20)
        if device.filters.get(_DOWN) != YES:
            device.set_subscribed(rig, _DOWN, True)
        elif choice < 4 and self.sensor.connect(rig):
            self.sensor.publish(_UP, noise.choice(_SIZES), 1, False)
            rig.turn()
        elif choice < 8 and parent.connect(rig):
            parent.answer(rig, list(range(noise.below(len(parent.inbox) + 1))))
        elif choice < 11 and parent.connect(rig):
            parent.send_down(rig, [noise.choice(_SIZES) for _ in range(1 + noise.below(2))])
        elif choice < 15 and device.connect(rig):
            device.answer(rig, [place for place in range(len(device.inbox)) if noise.below(4)])
        elif 15 <= choice < 19:
            self._hand_over(rig, noise)
        else:
            parent.hang_up()
            rig.run_until_idle()

    def _hand_over(self, rig: "Rig", noise: "Noise") -> None:
        """Publish while the spool is idle. The parent answers in time, too late or never."""
        parent = self.parent
        for _ in range(8):
            if parent.connect(rig) and parent.inbox:
                parent.answer(rig, list(range(len(parent.inbox))))
        rig.wait(6 * noise.below(2))
        for _ in range(1 + noise.below(4)):
            parent.is_deaf |= noise.below(6) == 0
            if self.sensor.connect(rig):
                self.sensor.publish(_UP, noise.choice(_SIZES[:4]), 1, False)
                rig.run_until_idle()
        parent.answer(rig, list(range(noise.below(len(parent.inbox) + 1))))
        rig.wait(noise.below(2))
        if parent.is_deaf:
            parent.hang_up()
            rig.run_until_idle()

    def audit(self, rig: "Rig") -> None:
        self.parent.drain(rig)
        self.device.drain(rig)
        self.parent.connect(rig)
        self.parent.send_down(rig, [])  # What a cut undid comes again, and what it left does not.
        self.device.drain(rig)


WORKLOADS = {"link": Hop}
