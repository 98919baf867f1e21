"""Routing on real Pico firmware, in counted cycles at 125 MHz, with the flash's delays."""

import json
from collections.abc import Iterator

from midge_host.build.firmware import compile_module
from tools.bench import DEVICE, Figure
from tools.pico.emulator import Pico, flash_image, frozen_program

WHERE = "emulated Pico"


def measure() -> Iterator[Figure]:
    script = compile_module("bench.py", (DEVICE / "pico_routing.py").read_bytes(), "armv6m")
    settings = {"store": {"size": 256 << 10}}
    files = {"bench.mpy": script, "midge.json": json.dumps(settings).encode()}
    with Pico(flash_image(files, program=frozen_program())) as pico:
        results = json.loads(pico.run("import bench; bench.main()").splitlines()[-1])
    rate, allocated, pause = results["direct"]
    yield Figure("Direct, 16 a write", rate, "a second", WHERE, at_least=4000)
    alone = results["direct alone"][0]
    yield Figure("Direct, one at a time", alone, "a second", WHERE, at_least=1500)
    yield Figure("Direct, heap allocated for each (with the chores)", allocated, "B", WHERE)
    yield Figure("Direct, longest turn", pause, "ms", WHERE)
    trials = {
        "first lap": ("committed, 8 a write, in the log's first lap", 200),
        "committed": ("committed, 8 a write", 200),
        "committed alone": ("committed, one at a time", 200),
        "delivered": ("committed, delivered and acknowledged, 8 a write", 300),
        "delivered alone": ("committed, delivered and acknowledged, one at a time", 150),
    }
    for key, (name, target) in trials.items():
        yield Figure(f"Guaranteed, {name}", results[key][0], "a second", WHERE, at_least=target)
    yield Figure("Guaranteed, longest turn", max(results[key][2] for key in trials), "ms", WHERE)
