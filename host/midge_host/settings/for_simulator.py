"""Puts something of this computer's in place of the hardware that a board's settings name."""

import math
from pathlib import Path

from midge.settings import normalise
from midge.store.mount import default_blocks
from midge_host.common.boards import Board
from midge_host.common.errors import CommandError
from midge_host.common.paths import DATA, FIRMWARE
from midge_host.settings import NodeSettings
from midge_host.settings.root import Settings

_COMPILED_SHARE = 0.38  # of a module's source
_BARE_BLOCKS = 7  # The filesystem itself and the settings take these.
_PINS = ("console", "uart")


def for_simulator(file: Settings, config: Path | None, board: Board | None) -> NodeSettings:
    """Return the settings of a file, whose path is config, for a simulation of that board."""
    if cause := file.why_upstreams_need_a_bridge():
        raise CommandError(cause)
    given = file.for_broker()
    given |= {"name": file.name or "sim", "wifi": None, "watchdog": None}
    for table, key in ((given, "downlinks"), (given.get("uplink", {}), "via")):
        if key in table:
            table[key] = [carrier for carrier in table[key] if carrier["type"] not in _PINS]
    settings = normalise(given | {"listeners": given.get("listeners") or [{}]})
    # A board's address is on the board's network. Trying it out must not open this computer.
    for listener in settings["listeners"] if file.board else ():
        listener["host"] = "127.0.0.1"

    store, limits = settings["store"], settings["limits"]
    if config and "path" in store and not file.board:
        store["path"] = str(config.absolute().parent / Path(store["path"]).expanduser())
    else:
        store["path"] = str(DATA / "sim" / settings["name"])
    if board:
        settings["board"] = board.name
        store.setdefault("size", _default_store_bytes(board))
    if board and board.has_wifi:  # This computer has sockets for many more.
        limits["clients"] = min(limits.get("clients", board.clients), board.clients)
    return settings


def _code_blocks(block_bytes: int) -> int:
    """Return about how much of a filesystem Midge's files take. A package takes two blocks."""
    modules = list((FIRMWARE / "midge").rglob("*.py"))
    sizes = [path.stat().st_size * _COMPILED_SHARE for path in modules]
    packages = sum(path.name == "__init__.py" for path in modules)
    return packages + sum(math.ceil(size / block_bytes) for size in sizes)


def _default_store_bytes(board: Board) -> int:
    block_bytes = board.flash.block_bytes
    total = board.flash.filesystem_bytes // block_bytes
    free = total - _BARE_BLOCKS - (0 if board.frozen else _code_blocks(block_bytes))
    return default_blocks(total, free, 0, board.heap_bytes + board.psram_bytes) * block_bytes
