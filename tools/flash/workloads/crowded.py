"""A store that is too much for the heap at most starts. What was left on flash must all return."""

from midge.compat import TYPE_CHECKING
from tools.flash.clients import MAYBE, NO, Consumer
from tools.flash.workloads.mqtt import Traffic

if TYPE_CHECKING:
    from tools.flash.nor import Noise
    from tools.kit.rig import Rig, Wire


class Sleeper(Consumer):
    """Stays away while its session is on flash only, and is owed nothing new unless it is whole."""

    is_whole = True

    def connect(self, rig: "Rig", clean: bool = False) -> "Wire | None":
        is_unloaded = rig.node.store.catalog.is_unloaded(b"S", self.name)
        return None if is_unloaded else super().connect(rig, clean)

    def expect(self, number: int, topic: bytes) -> None:
        super().expect(number, topic)
        if number in self.owed and not self.is_whole:
            self.owed[number] = MAYBE


class Crowded(Traffic):
    mix = Traffic.mix + ("resubscribe",) * 2 + ("retain_rarely", "drain", "start_afresh")
    sizes = (1, 64, 700, 700, 2500)
    retain_percent = 20
    segments = 40

    def __init__(self) -> None:
        super().__init__()
        self.sleepers = [Sleeper(b"sleeper %d" % number) for number in range(5)]
        self.consumers[:] = self.sleepers
        self._to_subscribe = [(place, (place + n) % 5) for place in range(5) for n in range(3)]

    def room(self, noise: "Noise") -> "tuple[int, int, int] | None":
        if self._to_subscribe or not noise.below(4):
            return None
        return noise.below(6), noise.choice((0, 500, 9000)), noise.below(8)

    def step(self, rig: "Rig", noise: "Noise") -> None:
        catalog, sessions = rig.node.store.catalog, rig.broker.server.sessions
        for sleeper in self.sleepers:
            session = sessions.get(sleeper.name)
            sleeper.is_whole = session is not None and session.id not in catalog.unloaded
        self.publisher.session = NO  # It may have been left on flash.
        super().step(rig, noise)

    def audit(self, rig: "Rig") -> None:
        self.publisher.session = NO
        for sleeper in self.sleepers:
            sleeper.is_whole = True
        super().audit(rig)


WORKLOADS = {"crowded": Crowded}
