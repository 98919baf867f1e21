"""The store: flash wear, and a backlog of a million messages"""

import json
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import harmonic_mean

from midge import Broker
from midge.message import Message
from midge.mqtt.session import Session
from tools.bench import DEVICE, Figure, on_unix_port
from tools.bench.site import receive_all
from tools.kit.packets import PUBLISH, Delivery
from tools.kit.processes import Node
from tools.kit.rig import Rig, Wire
from tools.kit.sockets import RawClient

_TOPIC = b"site/greenhouse/temp/001"


def measure() -> Iterator[Figure]:
    yield from _wear()
    yield from _backlog()


def _wear() -> Iterator[Figure]:
    figures = json.loads(on_unix_port(DEVICE / "wear.py", heap="32M"))
    for port, (ours, theirs) in sorted(figures["plain"].items()):
        name, beside = f"erases per Guaranteed message, {port}", ("littlefs append", theirs)
        yield Figure(name, ours, "", "model", beside=beside, at_most=0.035)
    name = "the same, with half of the store retained"
    yield Figure(name, figures["half"], "", "model", at_most=0.08)
    most, mean = figures["evenness"]
    name = "erases of the most worn segment, with half retained"
    yield Figure(name, most, "", "model", beside=("the mean", mean))


def _backlog() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        # Again and again in one store, so that the small backlog pays for compaction too.
        few = [_fill_and_drain(small, 10_000) for _ in range(20)]
        heap, rate = _fill_and_drain(large, 1_000_000)
    few_heap, few_rate = few[-1][0], harmonic_mean([rate for _, rate in few])
    name = "heap with a backlog of 1,000,000"
    yield Figure(name, heap / 1024, "KiB", "CPython", beside=("of 10,000", few_heap / 1024))
    name = "messages drained from it a CPU second"
    yield Figure(name, rate, "", "CPython", beside=("from 10,000", few_rate))
    name, beside = "a bridge's peak RAM while it drains 1,000,000", ("10,000", _peak_ram(10_000))
    yield Figure(name, _peak_ram(1_000_000), "MiB", "CPython", beside=beside)


def _peak_ram(count: int) -> float:
    """Return the most MiB that a bridge holds, from starting on a backlog until that has gone."""
    with tempfile.TemporaryDirectory() as folder:
        _fill(f"{folder}/store", count)
        with Node("bridge", Path(folder, "store")) as bridge:
            with closing(RawClient(bridge.port, "absent", 5, None, True)) as client:
                for _ in range(count // 1000):
                    receive_all(client, 1000)
            status = Path(f"/proc/{bridge.popen.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def _fill(folder: str, count: int) -> None:
    with closing(Broker({"store": {"path": folder}})) as broker:
        session = broker.server.sessions.get(b"absent") or Session(broker.node.router, b"absent")
        session.set_expiry(0xFFFFFFFF)
        session.subscribe(_TOPIC, 1)
        for _ in range(count):
            broker.node.router.route(Message(_TOPIC, bytes(64), 1))


def _fill_and_drain(folder: str, count: int) -> tuple[int, float]:
    """Return the heap of a broker that has started on the backlog, and the rate of draining it."""
    _fill(folder, count)
    tracemalloc.start()
    rig = Rig(storage="files", store={"path": folder}, limits={"window": 64})
    heap = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    received = 0

    def on_packet(kind: int, flags: int, body: bytes) -> None:
        nonlocal received
        if kind == PUBLISH:
            received += 1
            wire.send(Delivery(5, flags, body).answer())

    with closing(rig.broker):
        started = time.process_time()
        wire = Wire(rig, on_packet)
        wire.connect(b"absent", True)
        while rig.turn():
            pass
        if received != count:
            raise RuntimeError(f"{received} messages came, out of {count}")
        return heap, count / (time.process_time() - started)
