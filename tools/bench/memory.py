"""The heap that the code takes, and that the reference site needs."""

import json
import subprocess
from collections.abc import Iterator
from functools import partial

from midge_host.build import firmware
from midge_host.build.linker import BUNDLES
from tools.bench import DEVICE, ROOT, Figure
from tools.bench.site import Site, exercise, least_heap, with_everything
from tools.unix32 import micropython32

WHERE = "32-bit unix port"
ROOMY = 320 << 10
# What stays loaded on a Wi-Fi board with a serial uplink.
RESIDENT = [
    *("midge.broker", "midge.node", "midge.mqtt.server", "midge.io.loop", "midge.clock"),
    *("midge.limits", "midge.launch", "midge.io.tcp", "midge.mqtt.burst", "midge.store.inplace"),
    *("midge.mesh.uplink", "midge.link.link", "midge.io.serial", "midge.health.report"),
    "midge.health.reporter",
]
# Each with the heap in KiB that it was meant to fit.
SITES = {
    "reference site": (Site(), 96),
    "reference site, frozen": (Site(frozen=True), 96),
    "reference site, no uplink": (Site(uplink=False), None),
    "every feature": (with_everything(Site()), 160),
    "every feature, frozen": (with_everything(Site(frozen=True)), 160),
}


def code_sizes(joined: bool) -> dict[str, int]:
    """Return the heap that each resident module keeps, and under "names" what they share."""
    homes = {root: bundle for bundle, roots in BUNDLES.items() for root in roots}
    modules = [homes.get(name, name) if joined else name for name in RESIDENT]
    # From inside the folder, as the path of each file is kept too, and a board's are short.
    output = subprocess.check_output(
        [micropython32(), DEVICE / "code_size.py", *modules],
        cwd=firmware.build("x86", joined=joined),
        env={"MICROPYPATH": f".:{ROOT}"},
    )
    return dict(sorted(json.loads(output).items()))


def measure() -> Iterator[Figure]:
    apart = code_sizes(joined=False)
    for name, size in apart.items():
        yield Figure(f"code: {name}", size, "B", WHERE)
    joined = sum(code_sizes(joined=True).values())
    yield Figure("code, as flashed", joined, "B", WHERE, beside=("not joined", sum(apart.values())))
    for name, (site, target) in SITES.items():
        start = exercise(site, ROOMY) + (8 << 10)  # though a small heap gets smaller buffers
        least, used = least_heap(partial(exercise, site), start, step=4 << 10)
        yield Figure(f"{name}: in use there", used / 1024, "KiB", WHERE)
        yield Figure(f"{name}: smallest heap", least / 1024, "KiB", WHERE, at_most=target)
