"""`midge sim` for benchmarks: the firmware as a board gets it, on the unix port."""

import json
from pathlib import Path
from typing import Any

from midge_host.sim.processes import Midge, free_port


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)


def write_settings(folder: Path, settings: dict[str, Any]) -> Path:
    folder.mkdir(exist_ok=True)
    config = folder / "midge.toml"
    config.write_text("".join(f"{key} = {_toml(item)}\n" for key, item in settings.items()))
    return config


class Simulated(Midge):
    """A node that keeps its files in folder. It is listening once started."""

    def __init__(self, folder: Path, settings: dict[str, Any], *flags: object, heap: int) -> None:
        self.port = free_port()
        config = write_settings(folder, settings)
        store = folder / "store"
        super().__init__(
            "sim", config, "--port", self.port, "--store", store, "--heap", heap, *flags
        )

    def start(self) -> None:
        super().start()
        try:
            self.wait_for("ready")
        except BaseException:
            self.kill()
            raise
