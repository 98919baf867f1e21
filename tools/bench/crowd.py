"""A bridge's CPU time for each subscription, as its clients grow from 50 to 500."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from tools.bench import Figure, cpu_seconds, median
from tools.bench.deployed import midge_edge
from tools.kit.sockets import RawClient

_FILTERS = 10  # Half of them are the client's own, and every client has the other half.


def cost(clients: int) -> float:
    """Return the µs for each SUBSCRIBE, with a board below the bridge and a broker above."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bridge = stack.enter_context(midge_edge(folder / "site", "cable")).bridge
        assert bridge
        bridge.wait_for("board ")
        names = (f"client{number}" for number in range(clients))
        crowd = [stack.enter_context(closing(RawClient(bridge.port, name))) for name in names]
        before = cpu_seconds(bridge.popen.pid)
        for number, client in enumerate(crowd):
            for index in range(_FILTERS // 2):
                client.subscribe(b"device/%d/set%d" % (number, index), 1)
                client.subscribe(b"site/+/alarm%d" % index, 1)
        return (cpu_seconds(bridge.popen.pid) - before) / (clients * _FILTERS) * 1e6


def measure() -> Iterator[Figure]:
    few, many = median(lambda: cost(50), 3), median(lambda: cost(500), 3)
    yield Figure(
        "a SUBSCRIBE, with 500 clients",
        many,
        "µs",
        "CPython",
        beside=("50", few),
        at_most=1.5 * few,
    )
