"""Turns a plain MicroPython image into one that holds Midge and suits a board's settings."""

import hashlib
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from midge_host.build import esp32, firmware, pools, rp2
from midge_host.build.image import NoRoomForMachineCode, Refused
from midge_host.common.boards import Board
from midge_host.settings import NodeSettings


@dataclass(frozen=True)
class Origin:
    """What an edited image was made from. The image records it, in the module `midge_image`."""

    sha256: str  # of the plain file
    is_download: bool  # `midge flash` fetched it, so it can do that again
    is_forced: bool  # The user asked for edits that have not been tried on this file.

    def record(self) -> dict[str, int | str]:
        return {name.upper(): value for name, value in asdict(self).items()}

    @classmethod
    def recorded_in(cls, record: dict[str, Any]) -> Self | None:
        names = [field.name.upper() for field in fields(cls)]
        return cls(*map(record.__getitem__, names)) if record.keys() >= set(names) else None


def digest(board: Board, settings: NodeSettings, origin: Origin) -> str:
    """Name the image that `edit` would make. Only the settings that size the pools count."""
    modules = firmware.frozen_modules(board.architecture)
    tools = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    inputs = origin.sha256, origin.is_forced, _pools(board, settings), modules, tools
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def edit(
    plain: bytes, board: Board, settings: NodeSettings, origin: Origin
) -> tuple[bytes, list[str]]:
    """Return the file to install, and sentences for the user on how it has turned out."""
    record = origin.record() | {"DIGEST": digest(board, settings, origin)}
    if board.port == "esp32":
        try:
            return esp32.freeze(plain, firmware.frozen_modules(board.architecture, record)), []
        except NoRoomForMachineCode:
            note = "The image has no room for machine code, so the innermost loops run slower."
            return esp32.freeze(plain, firmware.frozen_modules("", record)), [note]
    if board.chip != "rp2040":
        raise Refused(f"Midge does not edit images for the {board.chip.upper()}")

    program, notes = rp2.from_uf2(plain), []
    try:
        if sizes := _pools(board, settings):
            if not (origin.is_forced or pools.is_known(program)):
                raise Refused("no traffic has run on this image with larger ones")
            program = pools.enlarge(program, sizes)
            record |= sizes.constants()
            notes = [f"The network's pools are sized for {sizes.clients} clients."]
    except Refused as refusal:
        notes = [f"The network keeps its pools, which admit only 4 clients, as {refusal}."]
    return rp2.to_uf2(rp2.freeze(program, firmware.frozen_modules("armv6m", record))), notes


def _pools(board: Board, settings: NodeSettings) -> pools.Pools | None:
    if board.chip == "rp2040" and settings.get("listeners"):
        return pools.Pools.for_clients(settings.get("limits", {}).get("clients"))
    return None
