"""What a person waits for at the command line, from starting `midge` until it has ended."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tools.bench import Figure, median
from tools.kit.processes import Node

WHERE = "CPython"
LINES = 1000


def elapsed_ms(*arguments: object, given: str = "", expected: str = "") -> float:
    """Run Python with these arguments. It must succeed, and print what is expected."""
    command = [sys.executable, *map(str, arguments)]
    started = time.perf_counter()
    run = subprocess.run(command, input=given, capture_output=True, text=True)
    elapsed = time.perf_counter() - started
    if run.returncode or expected not in run.stdout:
        raise ChildProcessError(f"{command} printed:\n{run.stdout}{run.stderr}")
    return elapsed * 1000


def measure() -> Iterator[Figure]:
    midge = partial(elapsed_ms, "-m", "midge_host")
    bare = "Python doing nothing", median(partial(elapsed_ms, "-c", ""))
    start_up = median(partial(midge, "pub", "--help", expected="TOPIC"))
    yield Figure("Start-up: midge pub --help", start_up, "ms", WHERE, beside=bare)

    with (
        tempfile.TemporaryDirectory() as folder,
        Node("sim", Path(folder, "store"), "--heap", 2 << 20) as board,
    ):
        port = "--port", board.port
        publish = partial(midge, "pub", "tank/level", "73.25", "--retain", *port)
        read = partial(midge, "sub", "tank/level", "--count", 1, *port, expected="73.25")
        for name, trial in ("pub, until acknowledged", publish), ("sub, a retained value", read):
            beside = "start-up", start_up
            yield Figure(f"Round trip: midge {name}", median(trial), "ms", WHERE, beside=beside)

        stream = partial(midge, "pub", "log", "--lines", *port)
        usual = median(partial(stream, given="reading\n" * LINES), runs=3)
        tenfold = median(partial(stream, given="reading\n" * 10 * LINES), runs=3)
        name, beside = f"midge pub --lines, {10 * LINES:,} of them", (f"{LINES:,}", usual)
        yield Figure(name, tenfold, "ms", WHERE, beside=beside, at_most=10 * usual)
