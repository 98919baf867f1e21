"""A queue that is acknowledged, retried and rejected out of order, and a replay log."""

from midge.compat import TYPE_CHECKING
from tools.flash.nor import Noise
from tools.flash.workloads import Workload
from tools.kit import packets
from tools.kit.rig import Wire

if TYPE_CHECKING:
    from typing import Any

    from tools.kit.rig import Rig

_DONE, _RETRY, _REJECT = 0x00, 0x80, 0x99
_MAX_REDELIVERIES = 2
_OLD_ENOUGH = 3  # The replay log's quota holds at least this many of the largest messages.
# Where a message may be found.
_QUEUE, _DEAD, _NOWHERE = 1, 2, 4


def _payload(number: int, size: int) -> bytes:
    return b"%d:" % number + Noise(number).take(size)


class Reader:
    """A consumer, which checks that each message is whole."""

    def __init__(self, rig: "Rig", text: bytes, sizes: "dict[int, int]") -> None:
        self.inbox: list[tuple[int, int, bytes]] = []  # Unanswered: number, packet id, properties.
        self.deliveries: dict[int, int] = {}
        self._sizes = sizes
        self.wire = Wire(rig, self._on_packet)
        self.wire.connect(text, False, True)
        self.wire.subscribe(text, 1)

    def answer(self, place: int, reason: int) -> None:
        packet_id = self.inbox.pop(place)[1]
        self.wire.send(packets.acknowledge(packets.PUBACK, packet_id, bytes([reason])))

    def drain(self, rig: "Rig") -> "list[tuple[int, int, bytes]]":
        taken = []
        rig.run_until_idle()
        while self.inbox:
            taken += self.inbox
            while self.inbox:
                self.answer(0, _DONE)
            rig.run_until_idle()
        self.wire.hang_up()
        return taken

    def _on_packet(self, kind: int, flags: int, body: bytes) -> None:
        if kind == packets.PUBLISH:
            message = packets.Delivery(5, flags, body)
            payload = message.payload
            number = int(payload.split(b":")[0])
            assert payload == _payload(number, self._sizes[number]), f"message {number} is torn"
            self.inbox.append((number, message.packet_id, message.properties))
            self.deliveries[number] = self.deliveries.get(number, 0) + 1


class Jobs(Workload):
    segments = 20
    sizes: "tuple[int, ...]" = (1, 64, 64, 300, 700, 2500)

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self._places: dict[int, int] = {}  # By number: where it may be.
        self._once_committed: dict[int, int] = {}  # What _places then becomes.
        self._deliveries: dict[int, int] = {}
        self._accepted: list[int] = []
        self._publisher: Wire | None = None
        self._worker: Reader | None = None

    def settings(self) -> "dict[str, Any]":
        jobs = {"name": "jobs", "filters": ["job"], "quota": 9000, "window": 4}
        return {
            "limits": {"window": 4},
            "queues": [dict(jobs, max_redeliveries=_MAX_REDELIVERIES), {"name": "dead"}],
            "replay": {"filters": ["#"], "quota": 2700 * _OLD_ENOUGH},
        }

    def step(self, rig: "Rig", noise: "Noise") -> None:
        if not self._publisher:  # A new life, in which uncommitted answers may have been undone.
            self._once_committed = {}
        if not (self._publisher and self._publisher.is_open):
            self._publisher = Wire(rig, self._on_answer)
            self._publisher.connect(b"publisher", False, True)
        noise.choice([self._publish] * 3 + [self._work] * 5 + [self._clear_dead])(rig, noise)
        rig.turn(noise.choice((0, 0, 1000)))
        rig.run_until_idle()
        if rig.is_committed() and not rig.counters.get("store/failed"):
            self._places.update(self._once_committed)
        self._once_committed = {}

    def audit(self, rig: "Rig") -> None:
        self._count_deliveries()
        logged = [entry[0] for entry in Reader(rig, b"$replay/all/#", self._sizes).drain(rig)]
        assert logged == sorted(set(logged)), f"the replay log repeats or reorders: {logged}"
        newest = self._accepted[-1:] if len(logged) < _OLD_ENOUGH else []
        for number in [n for n in self._accepted if logged and n >= logged[0]] + newest:
            assert number in logged, f"message {number} is missing from the replay log"
        queued = Reader(rig, b"$queue/jobs", self._sizes).drain(rig)
        dead = [entry[0] for entry in Reader(rig, b"$queue/dead", self._sizes).drain(rig)]
        numbers = [entry[0] for entry in queued]
        assert numbers == sorted(numbers), f"the queue is out of order: {numbers}"
        for number, _, properties in queued:
            before = self._deliveries.get(number, 0)
            assert before <= _MAX_REDELIVERIES, f"message {number} is delivered too often"
            assert not before or packets.text(b"midge-redeliveries") in properties, (
                f"{number} seems new"
            )
        for number, places in self._places.items():
            copies = numbers.count(number) + dead.count(number)
            assert copies <= 1, f"message {number} is there {copies} times"
            found = _QUEUE if number in numbers else _DEAD if copies else _NOWHERE
            # A cut can use up a delivery unseen, so a queued message may always turn out dead.
            assert found & (places | (places & _QUEUE) * _DEAD), (
                f"message {number} is in place {found}, not one of {places}"
            )

    def _publish(self, rig: "Rig", noise: "Noise") -> None:
        assert self._publisher
        number = len(self._sizes) + 1
        self._sizes[number] = noise.choice(self.sizes)
        # The log alone takes a note, and is never why one is refused: not even if writes fail.
        is_failing = rig.failures or rig.counters.get("store/failed")
        topic = b"job" if is_failing or noise.below(4) else b"note"
        if topic == b"job":
            self._places[number] = _QUEUE | _NOWHERE
        self._publisher.publish(topic, _payload(number, self._sizes[number]), 1, False, number)

    def _on_answer(self, kind: int, flags: int, body: bytes) -> None:
        if kind == packets.PUBACK and body[2:] < b"\x80":
            number = packets.packet_id_of(body)
            self._accepted.append(number)
            if number in self._places:
                self._places[number] &= ~_NOWHERE

    def _work(self, rig: "Rig", noise: "Noise") -> None:
        worker = self._worker
        if not (worker and worker.wire and worker.wire.is_open):
            self._count_deliveries()
            worker = self._worker = Reader(rig, b"$queue/jobs", self._sizes)
        if not noise.below(12):
            worker.wire.hang_up()
        while worker.inbox and worker.wire.is_open and noise.below(4):
            place = noise.below(len(worker.inbox))
            number, reason = worker.inbox[place][0], noise.choice((_DONE, _DONE, _RETRY, _REJECT))
            if reason != _RETRY:
                self._once_committed[number] = _NOWHERE if reason == _DONE else _DEAD
                self._places[number] |= self._once_committed[number]
            worker.answer(place, reason)

    def _clear_dead(self, rig: "Rig", noise: "Noise") -> None:
        reader = Reader(rig, b"$queue/dead", self._sizes)
        rig.run_until_idle()
        while reader.inbox and reader.wire.is_open:
            number = reader.inbox[0][0]
            assert self._places[number] != _NOWHERE, f"message {number} has come back"
            self._places[number], self._once_committed[number] = _DEAD | _NOWHERE, _NOWHERE
            reader.answer(0, _DONE)
        rig.run_until_idle()
        reader.wire.hang_up()

    def _count_deliveries(self) -> None:
        for number, count in self._worker.deliveries.items() if self._worker else ():
            self._deliveries[number] = self._deliveries.get(number, 0) + count
        self._worker = None


WORKLOADS = {"queue": Jobs}
