"""Runs scripts on the MicroPython unix port, and `midge` commands as a user would."""

import subprocess
import sys
import textwrap
from pathlib import Path

from midge_host.build import firmware
from midge_host.sim import runtimes
from midge_host.sim.processes import Process

ROOT = Path(__file__).parents[2]


def _micropython_command(script, arguments, heap):
    source = [script] if isinstance(script, Path) else ["-c", textwrap.dedent(script)]
    return [runtimes.micropython(), "-X", f"heapsize={heap}", *source, *map(str, arguments)]


def start_micropython(script, *arguments, heap="8M", path=()):
    """Start a script (a Path, or source text) that can import the firmware, tools/ and path."""
    environment = runtimes.micropython_environment(*path, ROOT)
    return Process(*_micropython_command(script, arguments, heap), env=environment)


def run_micropython(script, *arguments, heap="8M", path=(), seconds=120):
    """Run a script to its end and return what it printed. It must succeed."""
    with start_micropython(script, *arguments, heap=heap, path=path) as process:
        assert process.wait(seconds) == 0, process.output
        return process.output


def board_build():
    """Return the firmware as a board gets it, compiled for the unix port that the tests use."""
    mpy = int(run_micropython("import sys; print(sys.implementation._mpy)"))
    return firmware.build(firmware.architecture_of(mpy))


def run_midge(*arguments, **options):
    """Run a `midge` command to its end and return the CompletedProcess, with text output."""
    command = [sys.executable, "-m", "midge_host", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
