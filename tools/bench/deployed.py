"""The main job: a client publishes to the edge, and a subscriber at an upstream Mosquitto gets it.

Midge has the files that `midge init` writes, a Pico W's profile, and a bridge. The peer is a
second Mosquitto that bridges everything to an upstream of its own.
"""

import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tools.bench import Figure, cpu_seconds
from tools.bench.cpu import apart, costs
from tools.bench.load import Load, Workload
from tools.kit.processes import Mosquitto, Node, free_port, run_midge
from tools.kit.sockets import RawClient

# Each with its target: Mosquitto's cost divided by ours.
MAIN_JOBS = [
    ("QoS 0, 16 a write", Workload(16), 2),
    ("QoS 1, 8 a write", Workload(8, qos=1), 1),
    ("one at a time", Workload(1), 0.7),
]
_BRIDGE_MICROSECONDS = 40


@dataclass
class Edge:
    broker: Node | Mosquitto
    upstream: Mosquitto
    login: tuple[str, str] | None = None
    bridge: Node | None = None


def initialise(folder: Path, *flags: str) -> tuple[Path, tuple[str, str] | None]:
    """Run `midge init`. Return the settings file, and a device's login if there are users."""
    folder.mkdir()
    run_midge("init", folder / "midge.toml", *flags, check=True)
    lines = [
        line for file in folder.glob("midge.passwords") for line in file.read_text().splitlines()
    ]
    password = dict(map(str.split, lines)).get("device")
    return folder / "midge.toml", ("device", password) if password else None


@contextmanager
def midge_edge(folder: Path, carrier: str) -> Iterator[Edge]:
    """Start a Pico W and its bridge, which are joined by "cable" or by "UDP"."""
    over_udp = carrier == "UDP"
    settings, login = initialise(folder, "--board", "pico-w", *["--uplink", "127.0.0.1"] * over_udp)
    board_flags: list[object] = ["--serial", folder / "cable"]
    bridge_flags: list[object] = ["--device", folder / "cable"]
    bridge_settings: Path | str = ""
    if over_udp:
        port, board_flags, bridge_flags = free_port(), [], []
        bridge_settings = folder / "bridge.toml"
        _add(settings, 'host = "127.0.0.1",', f" port = {port},")
        _add(bridge_settings, 'type = "udp"\n', f'host = "127.0.0.1"\nport = {port}\n')
    with (
        Mosquitto(folder / "upstream") as upstream,
        Node("sim", folder / "flash", *board_flags, settings=settings) as board,
        Node(
            "bridge",
            folder / "disk",
            *bridge_flags,
            "--upstream",
            upstream.url,
            settings=bridge_settings,
        ) as bridge,
    ):
        yield Edge(board, upstream, login, bridge)


def _add(path: Path, after: str, text: str) -> None:
    path.write_text(path.read_text().replace(after, after + text, 1))


@contextmanager
def mosquitto_edge(folder: Path) -> Iterator[Edge]:
    with Mosquitto(folder / "upstream") as upstream:
        lines = "connection up", f"address 127.0.0.1:{upstream.port}", "topic # out 1"
        with Mosquitto(folder / "edge", *lines) as edge:
            yield Edge(edge, upstream)


@contextmanager
def main_job(edge: Edge, work: Workload) -> Iterator[Load]:
    with (
        closing(RawClient(edge.upstream.port, "subscriber")) as subscriber,
        closing(RawClient(edge.broker.port, "publisher", login=edge.login)) as publisher,
    ):
        subscriber.subscribe(b"site/+/+/value", work.qos)
        yield Load(work, publisher, [subscriber])


def main_costs(
    edges: list[Edge], work: Workload, writes: int = 150, rounds: int = 7
) -> list[list[float]]:
    """Return the median µs a message of each edge and its bridge. They take turns."""
    samples: list[list[list[float]]] = [[] for _ in edges]
    with apart([edge.broker for edge in edges]):
        for _ in range(rounds):
            for edge, taken in zip(edges, samples, strict=True):
                pids = [each.popen.pid for each in (edge.broker, edge.bridge) if each]
                with main_job(edge, work) as traffic:
                    traffic.run(3)
                    before = list(map(cpu_seconds, pids))
                    count = traffic.run(writes)
                    spent = zip(map(cpu_seconds, pids), before, strict=True)
                    taken.append([(after - first) / count * 1e6 for after, first in spent])
    return [list(map(statistics.median, zip(*taken, strict=True))) for taken in samples]


def measure() -> Iterator[Figure]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        peer = stack.enter_context(mosquitto_edge(folder / "peer"))
        rival = "Mosquitto " + peer.upstream.wait_for(" running").split()[-2]
        for carrier in ("cable", "UDP"):
            with midge_edge(folder / carrier, carrier) as edge:
                for name, work, factor in MAIN_JOBS:
                    (ours, bridge), (theirs,) = main_costs([edge, peer], work)
                    name, beside = f"{carrier}: {name}", (rival, theirs)
                    yield Figure(
                        name, ours, "µs", "unix port", beside=beside, at_most=theirs / factor
                    )
                    most = _BRIDGE_MICROSECONDS if work.per_write > 1 else None
                    yield Figure(f"{name}, the bridge", bridge, "µs", "CPython", at_most=most)
                if carrier == "cable":  # This comes last, as it leaves a backlog.
                    work = MAIN_JOBS[0][1]
                    ours, theirs = costs(
                        (edge.broker, replace(work, login=edge.login)), (peer.broker, work)
                    )
                    name = "cable: QoS 0, 16 a write, faster than the link"
                    yield Figure(name, ours, "µs", "unix port", beside=(rival, theirs))
