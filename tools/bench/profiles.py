"""Local traffic under each board's profile, beside Mosquitto.

Each board has the settings that `midge init` writes, and its clients log in. Only `export` is
narrowed, as a message that is exported is not local.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from midge_host.common.boards import all_boards
from tools.bench import Figure
from tools.bench.cpu import WORKLOADS, costs
from tools.bench.deployed import initialise
from tools.kit.processes import Mosquitto, Node

_TARGETS = 4.2, 9.2, 2.5, 4.0
_FILTERS = 64  # A simulated ESP32 has room for few more.


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch, Mosquitto(Path(scratch, "peer")) as mosquitto:
        rival = "Mosquitto " + mosquitto.wait_for(" running").split()[-2]
        for board, profile in all_boards().items():
            folder = Path(scratch, board)
            settings, login = initialise(folder, "--board", board)
            settings.write_text(settings.read_text().replace('export = ["#"]', 'export = ["up/#"]'))
            with Node("sim", folder / "flash", settings=settings) as node:
                for (name, work, _), factor in zip(WORKLOADS, _TARGETS, strict=False):
                    subscribers = min(work.subscribers, (profile.clients or 7) - 1)
                    filters = min(work.other_filters, _FILTERS)
                    work = replace(work, subscribers=subscribers, other_filters=filters)
                    ours, theirs = costs((node, replace(work, login=login)), (mosquitto, work))
                    name = name.replace("6 sub", f"{subscribers} sub").replace("400", f"{filters}")
                    beside, most = (rival, theirs), theirs / factor
                    yield Figure(
                        f"{board}: {name}", ours, "µs", "unix port", beside=beside, at_most=most
                    )
