"""Starts nodes, Mosquitto, `midge` commands as a user would, and scripts on the unix port."""

import json
import subprocess
import sys
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from midge_host.build import firmware
from midge_host.common.waiting import is_listening, wait_until
from midge_host.sim import runtimes
from midge_host.sim.processes import Midge, Mosquitto, Process, free_port

__all__ = ["Midge", "Mosquitto", "Process", "free_port", "is_listening", "wait_until"]

ROOT = Path(__file__).parents[2]
_START_SECONDS = 300  # A bridge may have a million messages to look through.


class Node(Midge):
    """`midge sim` or `midge bridge`, which is serving on `port` once it has been made.

    settings is a file, or else TOML or a dict for a file that is written beside the store.
    """

    def __init__(
        self,
        command: str,
        store: Path,
        *flags: object,
        settings: Path | str | dict[str, Any] = "",
        port: int | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.port = port or free_port()
        if isinstance(settings, dict):
            settings = "".join(f"{key} = {_toml(value)}\n" for key, value in settings.items())
        if isinstance(settings, str):
            text, settings = settings, store.with_name(f"{store.name}-{self.port}.toml")
            settings.write_text(text)
        super().__init__(command, settings, "--port", self.port, "--store", store, *flags, env=env)
        self._wait_until_ready()

    def power_cycle(self) -> None:
        """Kill it, and return once it serves again. kill() and start() do not wait for that."""
        self.kill()
        self.start()
        self._wait_until_ready()

    def _wait_until_ready(self) -> None:
        try:
            self.wait_for("ready", _START_SECONDS)
        except BaseException:
            self.kill()
            raise


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)


def run_midge(*arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run a `midge` command to its end. options go to subprocess.run."""
    command = [sys.executable, "-m", "midge_host", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def start_micropython(
    script: Path | str, *arguments: object, heap: str = "8M", path: Iterable[Path] = ()
) -> Process:
    """Start a script (a Path, or source text) that can import the firmware, tools/ and path."""
    source = [script] if isinstance(script, Path) else ["-c", textwrap.dedent(script)]
    command = runtimes.micropython(), "-X", f"heapsize={heap}", *source, *arguments
    return Process(*command, env=runtimes.micropython_environment(*path, ROOT))


def run_micropython(
    script: Path | str, *arguments: object, seconds: float = 120, **options: Any
) -> str:
    """Run a script to its end and return what it printed. It must succeed."""
    with start_micropython(script, *arguments, **options) as process:
        assert process.wait(seconds) == 0, process.output
        return process.output


def board_build() -> Path:
    """Return the firmware as a board gets it, compiled for the unix port that the tests use."""
    mpy = int(run_micropython("import sys; print(sys.implementation._mpy)"))
    return firmware.build(firmware.architecture_of(mpy))
