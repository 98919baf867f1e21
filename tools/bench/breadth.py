"""CPU time for each unit of a job, at a usual size and at ten times that, and by interface."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

from midge_host.sim.processes import Process
from tools.bench import DEVICE, Figure, cpu_seconds
from tools.bench.load import Workload, load
from tools.bench.site import publish_all, receive_all
from tools.kit.processes import Node
from tools.kit.sockets import RawClient

SETTINGS = {
    "store": {"size": 8 << 20},
    "limits": {"clients": 256, "subscriptions": 4096, "retained": 16384},
}
HEAP = 8 << 20
START = "the whole start, with 2,000 records"


def scattered_topics(count: int) -> list[bytes]:
    """Return topics of uneven depth and length, unlike those that the code was tuned on."""
    chance = random.Random(count)
    words = [chance.randbytes(chance.randint(1, 6)).hex().encode() for _ in range(30)]
    paths = (chance.choices(words, k=chance.randint(1, 5)) for _ in range(count))
    return [b"/".join([b"site", *path, b"%d" % number]) for number, path in enumerate(paths)]


def jobs(broker: Node, scale: int) -> dict[str, float]:
    """Return the µs for each unit of each job."""
    costs = {}

    @contextmanager
    def timed(job: str, units: int) -> Iterator[None]:
        before = cpu_seconds(broker.popen.pid)
        yield
        costs[job] = (cpu_seconds(broker.popen.pid) - before) / units * 1e6

    with ExitStack() as stack:

        def connect(name: str, persistent: bool = False) -> RawClient:
            return stack.enter_context(closing(RawClient(broker.port, name, 5, None, persistent)))

        topics, client = scattered_topics(1000 * scale), connect("worker")
        with timed("subscribe, of 200", 200 * scale):
            for topic in topics[: 200 * scale]:
                client.subscribe(b"+/" + topic)
        with timed("retain, of 1,000", len(topics)):
            publish_all(client, [(topic, bytes(100)) for topic in topics], retain=True)
        with timed("look up a retained topic, of 1,000", 200):
            for topic in topics[:: 5 * scale]:
                client.subscribe(topic)
                client.receive()
        with timed("look up a narrow wildcard, among 1,000", 20):
            for topic in topics[:: 50 * scale]:
                for text in topic + b"/#", topic:  # The second is answered once the scan is over.
                    client.subscribe(text)
                    client.receive()
        with timed("wildcard scan, each of 1,000 topics", len(topics)):
            client.subscribe(b"site/#", 1)
            receive_all(client, len(topics))

        absent = connect("absent", persistent=True)
        absent.subscribe(b"log", 1)
        absent.disconnect()
        with timed("queue for an absent session, of 1,000", 1000 * scale):
            publish_all(client, [(b"log", bytes(64))] * 1000 * scale)
        with timed("connect, in a storm of 20", 20 * scale):
            for number in range(20 * scale):
                connect(f"storm-{number}")
        broker.power_cycle()
        costs[START] = cpu_seconds(broker.popen.pid) * 1e6
        with timed("drain a session, of 1,000", 1000 * scale):
            receive_all(connect("absent", persistent=True), 1000 * scale)
    return costs


def relay_cost(broker: Process, port: int, work: Workload) -> float:
    with load(port, work) as traffic:
        before = cpu_seconds(broker.popen.pid)
        delivered = traffic.run(500)
        return (cpu_seconds(broker.popen.pid) - before) / delivered * 1e6


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(scratch, str(number)) for number in range(100))

        def start(where: str, *flags: object) -> Node:
            if where == "CPython":
                return Node("bridge", next(folders), settings=SETTINGS)
            return Node("sim", next(folders), "--heap", HEAP, *flags, settings=SETTINGS)

        def run(where: str) -> tuple[dict[str, float], dict[str, float]]:
            with start(where) as small, start(where) as large:
                return jobs(small, 1), jobs(large, 10)

        for where in "unix port", "CPython":
            runs = [run(where) for _ in range(3)]
            for job in runs[0][0]:
                usual, cost = (median(costs[size][job] for costs in runs) for size in (0, 1))
                beside = "at the usual size", usual
                most = usual * (10 if job == START else 2)
                yield Figure(f"{job} x 10", cost, "µs", where, beside=beside, at_most=most)

        for interface, where, flags in (
            ("run()", "unix port", ()),
            ("poll()", "unix port", ("--app", DEVICE / "polling.py")),
            ("serve()", "unix port", ("--app", DEVICE / "serving.py")),
            ("the bridge", "CPython", ()),
        ):
            with start(where, *flags) as broker:
                alone = "one at a time", relay_cost(broker, broker.port, Workload(1))
                cost = relay_cost(broker, broker.port, Workload(16))
            yield Figure(f"Direct, 16 a write, under {interface}", cost, "µs", where, beside=alone)
