"""The broker's CPU time for each message delivered, beside Mosquitto's and amqtt's."""

import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from midge_host.settings.passwords import hash_password
from midge_host.sim.processes import Mosquitto
from tools.bench import Figure, cpu_seconds
from tools.bench.load import Workload, load
from tools.bench.peers import Amqtt
from tools.kit.processes import Node

Server = Node | Mosquitto | Amqtt

# Each with its target: Mosquitto's cost divided by ours.
WORKLOADS = [
    ("QoS 0, 16 a write", Workload(16), 3),
    ("the same to 6 subscribers", Workload(16, subscribers=6), 5),
    ("QoS 1, clean sessions, 8 a write", Workload(8, qos=1), 2),
    ("2,000 topics, 400 other filters", Workload(16, topics=2000, other_filters=400), 1.5),
    ("1,500-byte payloads, 2 a write", Workload(2, payload_bytes=1500), 1),
    ("one message at a time", Workload(1), 0.8),
]  # fmt: skip
LIMITS = {"subscriptions": 512}  # the default is too few for the fourth workload
LOGIN = "bench", "correct horse"
RULES = {"publish": ["site/#", "!site/office/#"], "subscribe": ["site/+/+/value", "alarms/#"]}
HEAP = 2 << 20  # as `midge sim` has by default, and so with its 4 KiB buffers


@contextmanager
def apart(servers: Sequence[Server]) -> Iterator[None]:
    """Keep the brokers on one core and the load on another; sharing one halves every cost."""
    cores = sorted(os.sched_getaffinity(0))
    for server in servers:
        os.sched_setaffinity(server.popen.pid, cores[:1])
    os.sched_setaffinity(0, cores[-1:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def costs(*trials: tuple[Server, Workload], writes: int = 150, rounds: int = 9) -> list[float]:
    """Return each trial's median µs a message. They take turns, so noise falls on all alike."""
    samples: list[list[float]] = [[] for _ in trials]
    with ExitStack() as stack:
        loads = [stack.enter_context(load(server.port, work)) for server, work in trials]
        stack.enter_context(apart([server for server, _ in trials]))
        for _ in range(rounds):
            for (server, _), traffic, taken in zip(trials, loads, samples, strict=True):
                traffic.run(3)
                before = cpu_seconds(server.popen.pid)
                delivered = traffic.run(writes)
                taken.append((cpu_seconds(server.popen.pid) - before) / delivered * 1e6)
    return [statistics.median(taken) for taken in samples]


def measure() -> Iterator[Figure]:
    user = {"name": LOGIN[0], "password": hash_password(LOGIN[1]), **RULES}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(name: str, **settings: object) -> Node:
            settings.setdefault("limits", LIMITS)
            return stack.enter_context(
                Node("sim", folder / name, "--heap", HEAP, settings=settings)
            )

        plain, second, guarded = start("plain"), start("second"), start("guarded", users=[user])
        slow = start("slow", limits={"burst_bytes": 0})
        small = start("small", limits={"buffer_bytes": 2048})
        mosquitto = stack.enter_context(Mosquitto(folder / "mosquitto"))
        amqtt = stack.enter_context(Amqtt(folder))
        rival = "Mosquitto " + mosquitto.wait_for(" running").split()[-2]

        for name, work, factor in WORKLOADS:
            ours, theirs = costs((plain, work), (mosquitto, work))
            beside = rival, theirs
            yield Figure(name, ours, "µs", "unix port", beside=beside, at_most=theirs / factor)
            beside = "amqtt", costs((amqtt, work), writes=20, rounds=3)[0]
            yield Figure(name, ours, "µs", "unix port", beside=beside)

        for name, work, _ in WORKLOADS[0], WORKLOADS[2]:
            base, five, ruled = costs(
                (plain, work),
                (second, replace(work, version=5)),
                (guarded, replace(work, login=LOGIN)),
            )
            for label, cost in ("MQTT 5", five), ("access rules", ruled):
                beside = "MQTT 3.1.1, no rules", base
                yield Figure(
                    f"{name}, {label}", cost, "µs", "unix port", beside=beside, at_most=1.3 * base
                )

        for server, (name, work, _), setting in (
            (slow, WORKLOADS[0], "no fast path"),
            (small, WORKLOADS[4], "with a 2 KiB buffer"),
        ):
            ours, theirs = costs((server, work), (mosquitto, work))
            yield Figure(f"{name}, {setting}", ours, "µs", "unix port", beside=(rival, theirs))
