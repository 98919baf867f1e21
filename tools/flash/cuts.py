"""Cuts the power at every storage operation of one workload, and audits what each cut leaves.

Now and then the workload carries on from a cut, often several times running, so
recovery is cut too, and damage piles up as it does in a brown-out. With an odd
seed, writes also fail. Runs on CPython and on the unix port:

    micropython cuts.py WORKLOAD STORAGE SEED CUTS [FIRST]
"""

import os
import sys

import midge.assemble
import midge.broker  # first, as on a board: the other way round, imports nest too deeply
import midge.store.recovery
from midge.compat import TYPE_CHECKING
from midge.core.node import Node
from tools.flash import workloads
from tools.flash.nor import BLOCK_BYTES, Noise
from tools.kit.rig import Rig, Wire

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from tools.flash.workloads import Workload
    from tools.kit.rig import Tear

_CALM_OPERATIONS = 150  # The most between two cuts that the workload carries on from.
_BROWN_OUT_OPERATIONS = 6
_IDLE_STEPS_MAX = 2000


def all_workloads() -> "dict[str, Callable[[], Workload]]":
    found = {}
    for name in sorted(os.listdir(workloads.__file__.rsplit("__init__", 1)[0])):
        if name.endswith(".py") and name != "__init__.py":
            module = __import__(workloads.__name__ + "." + name[:-3], None, None, ["WORKLOADS"])
            found.update(module.WORKLOADS)
    return found


class Run:
    def __init__(self, name: str, storage: str, seed: int) -> None:
        self.name, self.storage, self.seed = name, storage, seed
        self.count = 0
        self._new_workload = all_workloads()[name]
        self._workload = self._new_workload()
        self._noise = Noise(seed)
        self._cuts: list[tuple[list[bytes], Workload]] = []
        self._until_restart = self._noise.below(_CALM_OPERATIONS)

    def run(self, cuts: int, first: int = 0) -> None:
        """Make so many cuts, and audit those from first on."""
        try:
            rig, idle = self._start_afresh(), 0
            while self.count < cuts:
                idle = 0 if self._cuts else idle + 1
                assert idle < _IDLE_STEPS_MAX, "the broker has stopped writing"
                if self._cuts:
                    rig = self._take_cut(first) or rig
                else:
                    if self.seed & 1 and not self._noise.below(25):
                        rig.failures = self._noise.choice((1, 1, 2, 4, 30))
                    self._workload.step(rig, self._noise)
        except Exception as error:
            where = f"--workload {self.name} --storage {self.storage} --seed {self.seed}"
            print(f"{error!r}\nSee it again with: {where} --only {self.count}")
            raise

    def _take_cut(self, first: int) -> "Rig | None":
        blocks, workload = self._cuts.pop(0)
        image = b"".join(blocks)
        if self.count >= first:
            rig = Rig(workload.segments, self.storage, image, **workload.settings())
            lost = [text for _, text, _ in rig.node.monitor.events if "overwritten" in text]
            assert not lost, "a cut was taken for the loss of a segment"
            _copy(workload, {}).audit(rig)
            rig.check_user_files()
        self.count += 1
        if workload.cuts_max and not self.count % workload.cuts_max:
            return self._start_afresh()
        self._until_restart -= 1
        if self._until_restart >= 0:
            return None
        is_calm = self._noise.below(8) == 0
        most = _CALM_OPERATIONS if is_calm else _BROWN_OUT_OPERATIONS
        self._until_restart = self._noise.below(most) + is_calm * _CALM_OPERATIONS
        self._workload, self._cuts = workload, []
        return self._boot(image)

    def _start_afresh(self) -> Rig:
        self._workload, self._cuts = self._new_workload(), []
        return self._boot(self._workload.first_image(self.storage, self._noise))

    def _boot(self, image: bytes) -> Rig:
        workload, recover = self._workload, Node.recover
        share = workload.room(self._noise)  # An audit loads everything.
        Node.recover = lambda self, room=None: recover(self, share)  # type: ignore[method-assign]
        try:
            return Rig(workload.segments, self.storage, image, self._cut, **workload.settings())
        finally:
            Node.recover = recover  # type: ignore[method-assign]

    def _cut(self, tear: "Tear") -> None:
        """A first start makes thousands of images, so each shares blocks with the one before."""
        image = tear(self._noise.below(1 << 30))
        blocks = [image[at : at + BLOCK_BYTES] for at in range(0, len(image), BLOCK_BYTES)]
        for index, before in enumerate(self._cuts[-1][0][: len(blocks)] if self._cuts else ()):
            if before == blocks[index]:
                blocks[index] = before
        self._cuts.append((blocks, _copy(self._workload, {})))


def _copy(value: "Any", copies: "dict[int, Any]") -> "Any":
    """Copy deeply, as far as workloads need; MicroPython has no copy module."""
    if value is None or isinstance(value, (bool, int, bytes, str, tuple)):
        return value
    if isinstance(value, Wire):
        return None
    if isinstance(value, (list, set)):
        return type(value)(_copy(item, copies) for item in value)
    if isinstance(value, dict):
        return {key: _copy(item, copies) for key, item in value.items()}
    if id(value) not in copies:
        copies[id(value)] = object.__new__(type(value))
        for name, item in value.__dict__.items():
            setattr(copies[id(value)], name, _copy(item, copies))
    return copies[id(value)]


class _RoomyHeap:
    """Stands for gc, as weighing so large a heap at every start would take most of the time."""

    collect = threshold = mem_alloc = staticmethod(lambda *_: 0)
    mem_free = staticmethod(lambda: 256 << 20)


def main(name: str, storage: str, seed: str, cuts: str, first: str = "0") -> None:
    # There is no compiling or collecting at every start.
    midge.assemble.ON_MICROPYTHON = False  # type: ignore[attr-defined]
    if loader := sys.modules.get("midge.loader"):  # The linked build keeps its globals there.
        stand_ins = {"random_id": lambda: 1, "gc": _RoomyHeap, "_gc": _RoomyHeap}
        sys.modules["gc"] = _RoomyHeap  # type: ignore[assignment]
        for table in loader._tables:
            table.update({name: stand_ins[name] for name in stand_ins if name in table})
    Run(name, storage, int(seed)).run(int(cuts), int(first))


if __name__ == "__main__":
    main(*sys.argv[1:])
