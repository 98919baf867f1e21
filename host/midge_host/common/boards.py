"""The board profiles in boards/, which flashing, simulation and tests all read."""

import tomllib
from functools import cache
from typing import Literal

from pydantic import BaseModel, ConfigDict

from midge_host.common.errors import CommandError
from midge_host.common.paths import BOARDS


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Firmware(_Table):
    build: str  # MicroPython's name for the board
    offset: int = 0  # where esptool writes the image


class Flash(_Table):
    filesystem_bytes: int
    block_bytes: int
    program_bytes: int


class Uart(_Table):
    id: int
    tx: int
    rx: int


class Board(_Table):
    name: str
    title: str
    port: Literal["rp2", "esp32"]
    chip: str
    architecture: str
    machine: str
    heap_bytes: int
    frozen: bool = False  # `midge flash` freezes Midge into its image, instead of copying files
    frozen_clients: int = 0
    psram_bytes: int = 0
    tcp_connections: int
    firmware: Firmware
    flash: Flash
    uart: Uart

    @property
    def a_title(self) -> str:
        return f"{'an' if self.title[0] in 'AEIOU' else 'a'} {self.title}"

    @property
    def clients(self) -> int:
        """Return how many its sockets allow, as `midge flash` leaves it. One stays spare."""
        return self.frozen_clients or max(0, self.tcp_connections - 1)

    @property
    def has_wifi(self) -> bool:
        return self.tcp_connections > 0


@cache
def all_boards() -> dict[str, Board]:
    return {
        path.stem: Board(name=path.stem, **tomllib.loads(path.read_text()))
        for path in sorted(BOARDS.glob("*.toml"), key=lambda path: path.stem)
    }


def load_board(name: str) -> Board:
    if name not in all_boards():
        raise CommandError(f"no board is called {name!r}; choose from {', '.join(all_boards())}", 2)
    return all_boards()[name]


def identify(machine: str) -> Board | None:
    """Return the profile for a board's sys.implementation._machine, if there is one."""
    # MicroPython has spelled the same chip both "ESP32S3" and "ESP32-S3".
    plain = machine.replace("-", "")
    matches = (b for b in all_boards().values() if plain.endswith(b.machine.replace("-", "")))
    return next(matches, None)
