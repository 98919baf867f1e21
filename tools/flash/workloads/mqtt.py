"""Sessions and retained messages, in several mixes. All of them run long enough to compact."""

from midge.compat import TYPE_CHECKING
from midge.core.wear import REPLACING
from tools.flash.clients import YES, Consumer, Publisher
from tools.flash.workloads import Workload
from tools.kit import packets
from tools.kit.rig import Wire

if TYPE_CHECKING:
    from typing import Any

    from tools.flash.nor import Noise
    from tools.kit.rig import Rig

_TOPICS = [b"t/%d" % number for number in range(5)]
_LAZY = b"lazy/"


class Traffic(Workload):
    """A publisher and two consumers. A subclass says how often each thing happens."""

    mix: "tuple[str, ...]" = ("publish",) * 4 + ("consume",) * 4 + ("hang_up",)
    sizes: "tuple[int, ...]" = (1, 64, 200, 700)
    levels: "tuple[int, ...]" = (1,)
    retain_percent = 0
    backlog_percent = 30

    def __init__(self) -> None:
        self.consumers = [Consumer(b"first"), Consumer(b"second")]
        self.publisher = Publisher(self.consumers)
        self._to_subscribe = [(0, 0), (0, 1), (0, 2), (1, 2), (1, 3)]

    def settings(self) -> "dict[str, Any]":
        return {"limits": {"backlog_percent": self.backlog_percent, "window": 4, "retained": 64}}

    def step(self, rig: "Rig", noise: "Noise") -> None:
        if not self.publisher.connect(rig) or self.publisher.in_doubt:
            rig.run_until_idle()  # It resends first, and the subscriptions must stay as they were.
        elif self._to_subscribe:
            place, topic = self._to_subscribe[-1]
            self.consumers[place].set_subscribed(rig, _TOPICS[topic], True)
            if self.consumers[place].filters.get(_TOPICS[topic]) == YES:
                self._to_subscribe.pop()
        else:
            getattr(self, noise.choice(self.mix))(rig, noise, noise.choice(self.consumers))

    def audit(self, rig: "Rig") -> None:
        publisher = self.publisher
        publisher.check_retained(rig)
        if publisher.in_doubt:
            publisher.connect(rig)
        for consumer in self.consumers:
            consumer.drain(rig)
        # Drained, the store has room again, and these show which subscriptions it has.
        assert publisher.connect(rig), "the publisher cannot connect"
        accepted = publisher.accepted
        for topic in _TOPICS:
            publisher.publish(topic, 1, 1, False)
        rig.run_until_idle()
        assert publisher.accepted == accepted + len(_TOPICS), "a drained store refuses messages"
        for consumer in self.consumers:
            consumer.drain(rig)

    def publish(self, rig: "Rig", noise: "Noise", consumer: Consumer) -> None:
        for _ in range(1 + noise.below(3)):
            retain = noise.below(100) < self.retain_percent
            size = 0 if retain and not noise.below(4) else noise.choice(self.sizes)
            self.publisher.publish(noise.choice(_TOPICS), size, noise.choice(self.levels), retain)
        rig.turn()  # Only one, so that the next step can fall in the middle of a compaction.
        if self.publisher.in_doubt or noise.below(2):
            rig.run_until_idle()

    def retain_rarely(self, rig: "Rig", noise: "Noise", consumer: Consumer) -> None:
        """Change one of many values, so that most lie still and get carried forward."""
        size = noise.choice((0, 30, 300, 600))
        self.publisher.publish(b"still/%d" % noise.below(30), size, 1, True)
        rig.turn()

    def retain_lazily(self, rig: "Rig", noise: "Noise", consumer: Consumer) -> None:
        counters = rig.counters
        topic, before = _LAZY + b"%d" % noise.below(3), self.publisher.number
        self.publisher.publish(topic, noise.choice((0, 20)), 0, True)
        if noise.below(2) and self.publisher.number > before:
            rig.turn(1000 * (1 + rig.node.limits.lazy_seconds))
            has_failed = counters.get("store/failed") or counters.get("dropped/retained_store_full")
            if not has_failed and rig.node.router.wear.allows(REPLACING):  # Or it may wait longer.
                self.publisher.note_flush(topic)
        rig.run_until_idle()

    def consume(self, rig: "Rig", noise: "Noise", consumer: Consumer) -> None:
        if consumer.connect(rig):
            consumer.answer(rig, [place for place in range(len(consumer.inbox)) if noise.below(4)])

    def drain(self, rig: "Rig", noise: "Noise", consumer: Consumer) -> None:
        for _ in range(noise.below(12)):
            self.consume(rig, noise, consumer)

    def hang_up(self, rig: "Rig", noise: "Noise", consumer: Consumer) -> None:
        consumer.hang_up()

    def resubscribe(self, rig: "Rig", noise: "Noise", consumer: Consumer) -> None:
        consumer.set_subscribed(rig, noise.choice(_TOPICS), noise.below(3) > 0)

    def start_afresh(self, rig: "Rig", noise: "Noise", consumer: Consumer) -> None:
        consumer.start_afresh(rig)


class Retained(Traffic):
    mix = ("publish",) * 3 + ("retain_rarely",) * 6 + ("retain_lazily", "consume", "consume")
    retain_percent = 80


class Readings(Traffic):
    """Short messages, which are stored as repeats, and which leave in any order."""

    mix: "tuple[str, ...]" = ("burst",) * 8 + (
        "publish",
        "consume",
        "drain",
        "drain",
        "hang_up",
        "retain_rarely",
    )
    sizes = (5, 5, 1500)
    retain_percent = 25

    def burst(self, rig: "Rig", noise: "Noise", consumer: Consumer) -> None:
        for _ in range(1 + noise.below(12)):
            retain = noise.below(100) < self.retain_percent
            self.publisher.publish(noise.choice(_TOPICS), noise.choice((5, 5, 90)), 1, retain)
        rig.turn(noise.choice((0, 0, 1000, 60_000)))
        if noise.below(2):
            rig.run_until_idle()


class Sessions(Traffic):
    mix = Traffic.mix + ("resubscribe",) * 4 + ("start_afresh",)


class Full(Traffic):
    """No quota stops the backlogs short of filling the store."""

    mix = ("publish",) * 24 + ("consume",) * 4 + ("drain", "resubscribe", "hang_up")
    sizes = (64, 700, 1500)
    backlog_percent = 100


class ExactlyOnce(Traffic):
    levels = (1, 2, 2)
    retain_percent = 20


class Large(Traffic):
    sizes = (64, 2100, 3000, 5000)
    levels = (1, 1, 2)
    retain_percent = 15
    segments = 20


class Device:
    """Says "online" on a retained topic, under a new id each time, and has the will "offline"."""

    def __init__(self, number: int) -> None:
        self.topic, self._qos = b"state/%d" % number, number % 3
        self._payload = b"offline" * (1, 1, 1, 340)[number]  # The last is stored in chunks.
        self.wire: Wire | None = None
        self.has_left = False  # It said goodbye, and "online" may stay until the broker is idle.
        self.is_born = False  # On this connection, and acknowledged.
        self._was_online = False

    def visit(self, rig: "Rig", noise: "Noise") -> None:
        """Connect and say so. The connection before stays open, as after a restart."""
        name = b"%d" % noise.below(1 << 20)
        will = self.topic, self._payload, self._qos << 1 | 1, b""
        self.is_born, self.wire = False, Wire(rig, self._on_packet)
        self.wire.send(packets.connect(name, keepalive=2, will=will))
        rig.run_until_idle()
        if self.wire.is_open:
            self._was_online = _state_of(rig, self) == b"online"
            self.wire.publish(self.topic, b"online", 1, True)
            rig.run_until_idle()

    def leave(self, rig: "Rig", politely: bool) -> None:
        self.is_born = False
        if self.wire and self.wire.is_open:
            if politely:
                self.has_left = True
                self.wire.send(packets.GOODBYE)
            else:
                self.wire.hang_up()
            rig.run_until_idle()

    def _on_packet(self, kind: int, flags: int, body: bytes) -> None:
        if kind == packets.PUBACK and body[2:] < b"\x80":
            self.is_born = True
            self.has_left &= self._was_online


class Wills(Traffic):
    """Devices come and go. None is up after a cut, so none may then be found online."""

    mix = ("publish", "consume", "visit", "visit", "leave", "pass_time")
    segments = 20

    def __init__(self) -> None:
        super().__init__()
        self.devices = [Device(number) for number in range(4)]

    def settings(self) -> "dict[str, Any]":
        return {"limits": {"backlog_percent": 20, "window": 4, "retained": 64, "clients": 16}}

    def visit(self, rig: "Rig", noise: "Noise", consumer: Consumer) -> None:
        noise.choice(self.devices).visit(rig, noise)

    def leave(self, rig: "Rig", noise: "Noise", consumer: Consumer) -> None:
        noise.choice(self.devices).leave(rig, not noise.below(3))

    def pass_time(self, rig: "Rig", noise: "Noise", consumer: Consumer) -> None:
        """Let the stale connections time out, while the newest ones keep talking."""
        for _ in range(4):
            for device in self.devices:
                if device.wire and device.wire.is_open:
                    device.wire.send(packets.PING)
            rig.turn(1100)
            rig.run_until_idle()
        for device in self.devices:
            if device.is_born and device.wire and device.wire.is_open:
                assert _state_of(rig, device) == b"online", f"{device.topic!r} is up, but offline"
                device.has_left &= "store/failed" in rig.counters

    def audit(self, rig: "Rig") -> None:
        rig.run_until_idle()
        for device in self.devices:
            is_true = device.has_left or _state_of(rig, device) != b"online"
            assert is_true, f"{device.topic!r} died with the board, but is online"
            rig.broker.publish(device.topic.decode(), b"", 1, True)  # The rest knows nothing of it.
        super().audit(rig)


def _state_of(rig: "Rig", device: Device) -> bytes:
    message = rig.node.router.retainer.get(device.topic)
    return bytes(message.payload) if message else b""


WORKLOADS = {
    "queued": Traffic,
    "retained": Retained,
    "readings": Readings,
    "sessions": Sessions,
    "full": Full,
    "qos2": ExactlyOnce,
    "large": Large,
    "wills": Wills,
}
