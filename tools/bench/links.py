"""Links and the mesh"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from midge_host.build.firmware import compile_module
from midge_host.common.waiting import wait_until
from midge_host.sim import runtimes
from midge_host.sim.processes import Midge, Mosquitto, Process, free_port
from tools.bench import DEVICE, Figure, cpu_seconds
from tools.pico.emulator import Pico, flash_image, frozen_program
from tools.sim.mesh import Mesh
from tools.sim.wire import KEY

_PAYLOAD_BYTES = 64
_BAUD = 115200
_BOARDS = 100
_MESSAGES_EACH = 1000


def _drain_rate(seed: int, udp: bool, **weather: float) -> float:
    """Return the messages a second at which a board hands over a backlog of random payloads."""
    mesh, count = Mesh(seed), 2000
    host, board = mesh.add("host", limits={"window": 256}), mesh.add("board", 256)
    mesh.join(board, host, udp, **weather)
    mesh.start()
    inbox = host.listen("#")
    payloads = [mesh.dice.data(_PAYLOAD_BYTES) for _ in range(count)]
    for number, payload in enumerate(payloads):
        board.publish(f"site/greenhouse/sensor/{number % 4}", payload)
    start = mesh.timeline.now
    mesh.run(600_000, lambda: len(inbox.received) >= count)
    assert inbox.payloads == payloads
    return count * 1000 / (mesh.timeline.now - start)


def _resume_seconds(udp: bool, outage_ms: int) -> float:
    """Return the time from a carrier's return to the next delivery."""
    mesh = Mesh(outage_ms)
    host, board = mesh.add("host"), mesh.add("board")
    weather = mesh.join(board, host, udp, delay_ms=10, baud=0 if udp else _BAUD).weather
    mesh.start()
    inbox = host.listen("#")
    weather.cut = True
    board.publish("a", b"waiting")
    mesh.run(outage_ms)
    weather.cut, start = False, mesh.timeline.now
    assert mesh.run(60_000, lambda: inbox.received)
    return (mesh.timeline.now - start) / 1000


def _many_boards(folder: Path) -> tuple[float, float]:
    """Return the rate from real boards to Mosquitto, and the bridge's CPU time a message."""
    names, port, total = [f"b{n}" for n in range(_BOARDS)], free_port(), _BOARDS * _MESSAGES_EACH
    config = folder / "bridge.toml"
    keys = "".join(f'keys.{name} = "{KEY}{name}"\n' for name in names)
    config.write_text(f'[[downlinks]]\ntype = "udp"\nhost = "127.0.0.1"\nport = {port}\n{keys}')
    with ExitStack() as stack:
        mosquitto = stack.enter_context(Mosquitto(folder / "mosquitto"))
        upstream = f'[[upstreams]]\nurl = "{mosquitto.url}"\ndrain_rate = 0\n'
        config.write_text(config.read_text() + upstream)
        watch = "-h", "127.0.0.1", "-p", mosquitto.port, "-t", "site/#", "-v"
        reader = stack.enter_context(Process(runtimes.mosquitto("mosquitto_sub"), *watch))
        for name in names:
            script = DEVICE / "hoarder.py", name, folder / name, port, KEY + name, _MESSAGES_EACH
            board = Process(runtimes.micropython(), *script, env=runtimes.micropython_environment())
            stack.enter_context(board).wait_for("ready")
        flags = "--port", free_port(), "--store", folder / "store"
        bridge = stack.enter_context(Midge("bridge", config, *flags))
        wait_until(lambda: reader.lines, "the first message")
        start, cpu = time.monotonic(), cpu_seconds(bridge.popen.pid)
        wait_until(lambda: len(reader.lines) >= total, "every message", 300)
        seconds, cpu = time.monotonic() - start, cpu_seconds(bridge.popen.pid) - cpu
    numbers: dict[str, list[int]] = {}
    for line in reader.lines:
        numbers.setdefault(line.split()[0], []).append(int(line.split()[1]))
    assert list(numbers.values()) == [list(range(_MESSAGES_EACH))] * _BOARDS
    return total / seconds, cpu / total * 1e6


def _pico_drain_ms() -> float:
    """Return the time that a Pico spends on each message that it hands over, flash included."""
    script = compile_module("drain", (DEVICE / "drain.py").read_bytes(), "armv6m")
    program = frozen_program(downlinks=[{"type": "uart"}])  # The parent runs on the same Pico.
    with Pico(flash_image({"drain.mpy": script}, program=program)) as pico:
        return float(pico.run("import drain").split()[-1]) / 1000


def measure() -> Iterator[Figure]:
    share = 100 * _drain_rate(0, False, baud=_BAUD) * _PAYLOAD_BYTES * 10 / _BAUD
    yield Figure("115200 baud filled by Guaranteed payloads", share, "%", "model", at_least=70)
    line_ms = _PAYLOAD_BYTES * 10_000 / _BAUD / (share / 100)
    name = "a board's time for each of those messages"
    yield Figure(name, _pico_drain_ms(), "ms", "emulated Pico", beside=("the line's", line_ms))

    clean = _drain_rate(0, True, delay_ms=10)
    lossy = statistics.median(_drain_rate(s, True, delay_ms=10, loss=0.1) for s in range(5))
    name = "UDP, 20 ms round trip, 10% loss each way"
    yield Figure(name, lossy, "msg/s", "model", beside=("no loss", clean), at_least=clean / 2)

    for udp, carrier in (False, "serial"), (True, "UDP"):
        worst = max(_resume_seconds(udp, outage) for outage in range(100, 9000, 130))
        yield Figure(f"longest pause after {carrier} returns", worst, "s", "model", at_most=2)

    with tempfile.TemporaryDirectory() as folder:
        rate, cpu = _many_boards(Path(folder))
    name = f"{_BOARDS} UDP boards through one bridge to Mosquitto"
    yield Figure(name, rate, "msg/s", "unix port", at_least=5000)
    yield Figure("the bridge's CPU time for each of those", cpu, "µs", "CPython")
