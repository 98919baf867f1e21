"""The heap that the code takes, and the limits that each board finds for itself."""

import json
import subprocess
from collections.abc import Iterator

from midge_host.build import firmware
from midge_host.build.linker import BUNDLES
from midge_host.common.boards import all_boards
from midge_host.sim.simulator import SIMULATOR_BYTES
from tools.bench import DEVICE, ROOT, Figure
from tools.bench.site import measured_limits, on_board
from tools.unix32 import micropython32

WHERE = "32-bit unix port"
# What stays loaded on a Wi-Fi board with a serial uplink.
RESIDENT = [
    *("midge.broker", "midge.core.node", "midge.mqtt.server", "midge.io.loop", "midge.clock"),
    *("midge.limits", "midge.launch", "midge.io.tcp", "midge.mqtt.burst", "midge.store.inplace"),
    *("midge.mesh.uplink", "midge.link.link", "midge.io.serial", "midge.features.health.report"),
    "midge.features.health.reporter",
]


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
    heaps = {name: on_board(board) for name, board in all_boards().items()}
    heaps["esp32 in 85 KiB"] = heaps["esp32"][0], (85 << 10) + SIMULATOR_BYTES
    for name, (site, heap) in heaps.items():
        limits = measured_limits(site, heap)
        for table in "clients", "subscriptions", "retained", "sessions":
            yield Figure(f"{name}: {table}", limits[table], "", WHERE)
