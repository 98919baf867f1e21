"""Benchmarks. Each module here that defines `measure()` is one; it yields Figures.

`make bench` runs them all, and `make bench ARGS="cpu trie"` some. Programs that a benchmark
runs on MicroPython live in `device/`.
"""

import statistics
import subprocess
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from midge_host.sim import runtimes
from tools.unix32 import micropython32

ROOT = Path(__file__).parents[2]
DEVICE = Path(__file__).parent / "device"


@dataclass
class Figure:
    """One measurement, beside the peer or baseline that was measured in the same run."""

    name: str
    value: float
    unit: str
    where: str  # "unix port", "32-bit unix port", "CPython", "emulated Pico" or "model"
    _: KW_ONLY
    beside: tuple[str, float] | None = None  # in the same unit
    at_most: float | None = None
    at_least: float | None = None

    @property
    def missed(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        return too_high or (self.at_least is not None and self.value < self.at_least)


def median(trial: Callable[[], float], runs: int = 5) -> float:
    return statistics.median(trial() for _ in range(runs))


def cpu_seconds(pid: int) -> float:
    """Return the CPU time, user and system, that a process's threads have used."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def on_unix_port(script: Path, *arguments: object, heap: str = "8M", bits: int = 64) -> str:
    """Run a script that may import the firmware and tools.usage, and return what it printed."""
    interpreter = micropython32() if bits == 32 else runtimes.micropython()
    command = [interpreter, "-X", f"heapsize={heap}", script, *arguments]
    environment = runtimes.micropython_environment(ROOT)
    run = subprocess.run(list(map(str, command)), env=environment, text=True, capture_output=True)
    if run.returncode:
        raise ChildProcessError(f"{script.name} failed:\n{run.stdout}{run.stderr}")
    return run.stdout
