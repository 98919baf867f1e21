"""MQTT clients that know what the broker has promised them, and assert that it keeps its word.

They go by packets. Each message carries its number, and its properties and
payload follow from that and its topic, so a torn one cannot pass. A reading has the
number in its payload, so that the store can repeat it. Others have it as correlation data.
"""

from struct import pack, unpack

from midge.compat import TYPE_CHECKING
from tools.flash.nor import Noise
from tools.kit import packets
from tools.kit.packets import CONNACK, PUBACK, PUBCOMP, PUBLISH, PUBREC, PUBREL, SUBACK, UNSUBACK
from tools.kit.rig import Wire

if TYPE_CHECKING:
    from tools.kit.rig import Rig

# Whether a session, a subscription or a queued message is there.
NO, MAYBE, YES = 0, 1, 2
IF_ACKNOWLEDGED = 3
_NO_VALUE = 0
_REFUSED = 0x80
_SKIP_COUNTERS = "dropped/backlog_full", "dropped/store_full", "dropped/retained_limit"


def _is_reading(size: int) -> bool:
    return 4 <= size <= 100


def payload_for(number: int, size: int) -> bytes:
    head = pack(">I", number) * _is_reading(size)
    return head + Noise(number).take(size - len(head))


def tag_for(number: int, size: int, topic: bytes) -> bytes:
    """Return the properties by which a message is known. Every other one expires, in years."""
    expiry = b"\x02\x10\x80\0\0" * (number & 1)
    return (
        pack(">BHII", 0x09, 8 + len(topic), 0 if _is_reading(size) else number, size)
        + topic
        + expiry
    )


def identify(message: packets.Delivery) -> int:
    """Return a delivered message's number, having checked that it is whole."""
    properties, payload = message.properties, message.payload
    number = unpack(">I", properties[3:7])[0] if len(properties) > 7 else 0
    if _is_reading(len(payload)):
        number = unpack(">I", payload[:4])[0]
    tag = tag_for(number, len(payload), message.topic)
    if number & 1:  # Its life has grown shorter.
        tag = tag[:-4] + b"\x10" + properties[-3:]
    is_whole = properties == tag and payload == payload_for(number, len(payload))
    assert is_whole, f"message {number} is torn"
    return number


class Client:
    """A persistent session."""

    def __init__(self, name: bytes) -> None:
        self.name = name
        self.session = NO
        self.wire: Wire | None = None

    def is_online(self) -> bool:
        return bool(self.wire and self.wire.is_open)

    def connect(self, rig: "Rig", clean: bool = False) -> "Wire | None":
        if clean or not self.is_online():
            self.hang_up()
            if clean or self.session == NO:
                self.session = MAYBE
            self.wire = Wire(rig, self.on_packet)
            self.wire.connect(self.name, True, clean)
            rig.run_until_idle()
        return self.wire if self.is_online() else None

    def hang_up(self) -> None:
        if self.wire:
            self.wire.hang_up()

    def on_packet(self, kind: int, flags: int, body: bytes) -> None:
        if kind == CONNACK and not body[1]:
            assert body[0] or self.session != YES, f"session {self.name!r} is lost"
            self.session = YES
            self.on_connect(bool(body[0]))

    def on_connect(self, present: bool) -> None:
        raise NotImplementedError


class Consumer(Client):
    def __init__(self, name: bytes) -> None:
        super().__init__(name)
        self.filters: dict[bytes, int] = {}
        self.owed: dict[int, int] = {}  # By message number. Any other must not arrive.
        self.inbox: list[tuple[int, int, int]] = []  # Unanswered: number, QoS, packet id.
        self._answered: list[int] = []
        self._unreleased: dict[int, int] = {}  # QoS 2: the number under each packet id.
        self._newest = 0  # On this connection.
        self._request = b"", NO

    def start_afresh(self, rig: "Rig") -> None:
        self.owed = dict.fromkeys(self.owed, MAYBE)
        self.filters = dict.fromkeys(self.filters, MAYBE)
        self.connect(rig, True)

    def set_subscribed(self, rig: "Rig", topic: bytes, wanted: bool) -> None:
        if wire := self.connect(rig):
            self._request = topic, self.filters.get(topic, NO)
            self.filters[topic] = MAYBE
            if wanted:
                wire.subscribe(topic, 0x20 | 2)  # Without the retained message.
            else:
                wire.send(packets.unsubscribe(5, topic))
            rig.run_until_idle()

    def expect(self, number: int, topic: bytes) -> None:
        if subscribed := self.filters.get(topic):
            self.owed[number] = IF_ACKNOWLEDGED if subscribed == YES else MAYBE

    def answer(self, rig: "Rig", places: "list[int]") -> None:
        """Acknowledge the messages at these places in the inbox."""
        if self.wire and self.wire.is_open:
            for number, qos, packet_id in [self.inbox[place] for place in places]:
                self.inbox.remove((number, qos, packet_id))
                self.owed[number] = MAYBE
                self._answered.append(number)
                self.wire.acknowledge(PUBACK if qos == 1 else PUBREC, packet_id)
            rig.run_until_idle()
            if rig.is_committed() and self.wire.is_open:
                while self._answered:
                    self.owed.pop(self._answered.pop(), 0)

    def drain(self, rig: "Rig") -> None:
        assert self.connect(rig), f"{self.name!r} cannot connect"
        while self.inbox:
            assert self.is_online(), f"{self.name!r} was disconnected"
            self.answer(rig, list(range(len(self.inbox))))
        lost = sorted(number for number in self.owed if self.owed[number] == YES)
        assert not lost, f"{self.name!r} lost the acknowledged messages {lost}"
        assert not self._unreleased, f"{self.name!r} lost the PUBRELs of {self._unreleased}"

    def on_connect(self, present: bool) -> None:
        self.inbox, self._answered, self._newest = [], [], 0
        if not present:
            self.filters, self.owed, self._unreleased = {}, {}, {}

    def on_packet(self, kind: int, flags: int, body: bytes) -> None:
        super().on_packet(kind, flags, body)
        if kind in (SUBACK, UNSUBACK):
            topic, before = self._request
            done = YES if kind == SUBACK else NO
            self.filters[topic] = before if body[-1] >= _REFUSED else done
        elif kind == PUBREL and self.wire:
            packet_id = packets.packet_id_of(body)
            self.owed.pop(self._unreleased.pop(packet_id, 0), 0)
            self.wire.acknowledge(PUBCOMP, packet_id)
        elif kind == PUBLISH:
            message = packets.Delivery(5, flags, body)
            self.receive(identify(message), message.qos, message.packet_id)

    def receive(self, number: int, qos: int, packet_id: int) -> None:
        what = f"message {number} for {self.name!r}"
        assert number in self.owed, what + " was deleted, or never meant for it"
        assert number > self._newest, what + " is out of order or repeated"
        for older in [older for older in self.owed if self._newest < older < number]:
            assert self.owed.pop(older) != YES, f"{what} came, but acknowledged {older} did not"
        self._newest = number
        self.owed[number] = YES  # Having been seen, it must not be undone.
        if qos == 2:
            if self._unreleased.get(packet_id) != number:
                assert number not in self._unreleased.values(), what + " came twice at QoS 2"
                assert packet_id not in self._unreleased, what + " has the id of another"
            self._unreleased[packet_id] = number
        self.inbox.append((number, qos, packet_id))


class Publisher(Client):
    def __init__(self, consumers: "list[Consumer]") -> None:
        super().__init__(b"publisher")
        self.consumers = consumers
        self.number = 0
        self.accepted = 0
        self.retained: dict[bytes, list[int]] = {}  # The values that each topic may have.
        self.in_doubt: tuple[bytes, int, int, bool] | None = None  # QoS 2 is sent until answered.
        self._releasing = 0
        self._retaining: dict[int, tuple[bytes, int]] = {}
        self._counters: dict[str, int] = {}  # Those of the broker that got the last message.
        self._skips_before = 0

    def connect(self, rig: "Rig", clean: bool = False) -> "Wire | None":
        if not self.is_online():
            if self.in_doubt and self._skips() > self._skips_before:
                # Midge does not promise that a skipped message, if sent again, arrives only once.
                self.in_doubt, self._releasing = None, self._packet_id()
            self._counters = rig.counters
            self._skips_before = self._skips()
        return super().connect(rig, clean)

    def publish(self, topic: bytes, size: int, qos: int, retain: bool) -> None:
        """Send a message, unless the last one at QoS 2 is still on its way."""
        if self.in_doubt or self._releasing or not self.is_online():
            return
        self.number += 1
        for consumer in self.consumers:
            consumer.expect(self.number, topic)
        if retain:
            value = self.number if size else _NO_VALUE
            self.retained.setdefault(topic, [_NO_VALUE]).append(value)
            if qos:
                self._retaining[self.number] = topic, value
        request = topic, size, qos, retain
        self.in_doubt = request if qos == 2 else None
        self._send(*request)

    def note_flush(self, prefix: bytes) -> None:
        """Take note that the values sent under a prefix at QoS 0 have had time to be stored."""
        for topic, values in self.retained.items():
            if topic.startswith(prefix):
                values[:] = values[-1:]

    def check_retained(self, rig: "Rig") -> None:
        found = {}

        def on_packet(kind: int, flags: int, body: bytes) -> None:
            if kind == PUBLISH:
                message = packets.Delivery(5, flags, body)
                assert message.topic not in found, f"{message.topic!r} has two retained values"
                found[message.topic] = identify(message)

        wire = Wire(rig, on_packet)
        wire.connect(b"reader", False, True)
        wire.subscribe(b"#", 0)
        rig.run_until_idle()
        wire.hang_up()
        for topic in sorted(set(found) | set(self.retained)):
            value, allowed = found.get(topic, _NO_VALUE), self.retained.get(topic, [])
            assert value in allowed, f"{topic!r} retains message {value}, not one of {allowed}"

    def on_connect(self, present: bool) -> None:
        if self.in_doubt:
            self._send(*self.in_doubt, again=True)
        elif self._releasing and self.wire:
            self.wire.acknowledge(PUBREL, self._releasing)

    def on_packet(self, kind: int, flags: int, body: bytes) -> None:
        super().on_packet(kind, flags, body)
        if kind == PUBCOMP:
            self._releasing = 0
        elif kind in (PUBACK, PUBREC) and self.wire:
            packet_id = packets.packet_id_of(body)
            number = self.number - (self._packet_id() - packet_id) % 16
            accepted = len(body) < 3 or body[2] < _REFUSED
            self._conclude(number, accepted, kind == PUBREC and self._skips() == self._skips_before)
            if kind == PUBREC:
                self.in_doubt = None
                if accepted:
                    self._releasing = packet_id
                    self.wire.acknowledge(PUBREL, packet_id)

    def _conclude(self, number: int, accepted: bool, all_or_nothing: bool) -> None:
        topic, value = self._retaining.pop(number, (b"", 0))
        if accepted:
            self.accepted += 1
            if topic:
                values = self.retained[topic]
                values[:] = values[values.index(value) :]
        for consumer in self.consumers:
            if accepted and consumer.owed.get(number) == IF_ACKNOWLEDGED:
                consumer.owed[number] = YES
            elif all_or_nothing and not accepted:
                consumer.owed.pop(number, 0)

    def _skips(self) -> int:
        """No packet tells a message that was refused from one that only some have missed."""
        return sum(self._counters.get(name, 0) for name in _SKIP_COUNTERS)

    def _packet_id(self) -> int:
        return self.number % 16 + 1  # Few, so that an id left behind by a cut is met again.

    def _send(self, topic: bytes, size: int, qos: int, retain: bool, again: bool = False) -> None:
        assert self.wire
        self._skips_before = self._skips()
        payload, tag = payload_for(self.number, size), tag_for(self.number, size, topic)
        self.wire.publish(topic, payload, qos, retain, self._packet_id(), tag, again)
