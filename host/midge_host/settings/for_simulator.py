"""Puts something of this computer's in place of the hardware that a board's settings name."""

from pathlib import Path

from midge.settings import normalise
from midge.store.mount import default_blocks
from midge_host.common.boards import Board
from midge_host.common.errors import CommandError
from midge_host.common.paths import DATA
from midge_host.settings import NodeSettings
from midge_host.settings.root import Settings

_CODE_BYTES = 560 << 10  # The firmware's files take this much of a board's filesystem.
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


def _default_store_bytes(board: Board) -> int:
    block_bytes = board.flash.block_bytes
    total = board.flash.filesystem_bytes // block_bytes
    free = total - _BARE_BLOCKS - _CODE_BYTES // block_bytes * (not board.frozen)
    return default_blocks(total, free, 0, board.heap_bytes + board.psram_bytes) * block_bytes
