"""The heap that the code takes, and the limits that each board finds for itself."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from midge.assemble import FEATURES
from midge_host.build import firmware
from midge_host.common.boards import all_boards
from midge_host.sim.simulator import SIMULATOR_BYTES
from tools.bench import Figure
from tools.bench.frozen import frozen32
from tools.bench.site import measured_limits, on_board
from tools.unix32 import micropython32

WHERE = "32-bit unix port"
_WEIGH = """
import gc, sys
sys.path.remove("")
gc.collect()
before = gc.mem_alloc()
for name in sys.argv[1:]:
    __import__(name)
gc.collect()
print(gc.mem_alloc() - before)
"""


def code_bytes(frozen: bool) -> int:
    """Return the heap that the code takes for a listener, users, an uplink and health."""
    features = [
        name for name, keys, *_ in FEATURES if not keys or {"users", "health"} & {*keys.split()}
    ]
    modules = ["midge.launch", "midge.broker", "midge.io.tcp", "midge.mesh.uplink", *features]
    command: list[str | Path] = [frozen32() if frozen else micropython32(), "-c", _WEIGH, *modules]
    # From inside the folder, as the path of each file is kept too, and a board's are short.
    return int(
        subprocess.check_output(command, cwd=firmware.build("x86"), env={"MICROPYPATH": "."})
    )


def measure() -> Iterator[Figure]:
    yield Figure("code, frozen", code_bytes(True), "B", WHERE, beside=("files", code_bytes(False)))
    heaps = {name: on_board(board) for name, board in all_boards().items()}
    heaps["esp32 in 85 KiB"] = heaps["esp32"][0], (85 << 10) + SIMULATOR_BYTES
    for name, (site, heap) in heaps.items():
        limits = measured_limits(site, heap)
        for table in "clients", "subscriptions", "retained", "sessions":
            yield Figure(f"{name}: {table}", limits[table], "", WHERE)
