"""Turns a plain MicroPython image into one that holds Midge and suits a board's settings."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from midge_host.build import esp32, firmware, parts, pools, rp2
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
    """Name the image that `edit` would make. Only settings that choose pools or parts count."""
    modules = firmware.frozen_modules(board.architecture)
    tools = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    choices = _pools(board, settings), _unused(board, settings)
    inputs = origin.sha256, origin.is_forced, choices, modules, tools
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def edit(
    plain: bytes, board: Board, settings: NodeSettings, origin: Origin
) -> tuple[bytes, list[str]]:
    """Return the file to install, and sentences for the user on how it has turned out."""
    record = origin.record() | {"DIGEST": digest(board, settings, origin)}
    spare, notes = firmware.spare_modules(_unused(board, settings)), []
    if board.port == "esp32":
        modules = firmware.frozen_modules(board.architecture, record)
        image, slow = freeze_esp32(plain, modules, spare)
        if slow:
            notes = [f"The loops of {' and '.join(slow)} run slower, as machine code does not fit."]
        return image, notes + _absences(board, spare[-1], image)
    if board.chip != "rp2040":
        raise Refused(f"Midge does not edit images for the {board.chip.upper()}")

    program = rp2.from_uf2(plain)
    try:
        if sizes := _pools(board, settings):
            if not (origin.is_forced or pools.is_known(program)):
                raise Refused("no traffic has run on this image with larger ones")
            program = pools.enlarge(program, sizes)
            record |= sizes.constants()
            notes = [f"The network's pools are sized for {sizes.clients} clients."]
    except Refused as refusal:
        notes = [f"The network keeps its pools, which admit only 4 clients, as {refusal}."]
    program = rp2.freeze(program, firmware.frozen_modules("armv6m", record), spare)
    return rp2.to_uf2(program), notes + _absences(board, spare[-1], program)


def freeze_esp32(
    plain: bytes, modules: dict[str, bytes], spare: Sequence[set[str]] = ()
) -> tuple[bytes, list[str]]:
    """Return the image, and the files whose machine code had to give way to bytecode."""
    fast, slow = list(firmware.KERNELS), list[str]()
    while fast:
        try:
            return esp32.freeze(plain, modules, spare), slow
        except NoRoomForMachineCode:
            slow.insert(0, fast.pop())
            modules = firmware.with_bytecode(modules, slow)
    return esp32.freeze(plain, modules, spare), slow


def _unused(board: Board, settings: NodeSettings) -> list[str]:
    return parts.unused(board.port, board.has_wifi, settings)


def _absences(board: Board, spare: set[str], program: bytes) -> list[str]:
    """Name the settings that would need another image. A program lists its modules' files."""
    keys = ("upstreams", "udp") * board.has_wifi + ("uplink", "downlinks", "messaging")
    files = {key: parts.PARTS[key][0].replace(".", "/") + ".py" for key in keys}
    absent = [key for key, file in files.items() if file in spare and file.encode() not in program]
    note = f"The image has no room for {' or '.join(absent)}, which the settings do not use."
    return [f"{note} To use that later, run `midge flash` again."] if absent else []


def _pools(board: Board, settings: NodeSettings) -> pools.Pools | None:
    if board.chip == "rp2040" and settings.get("listeners"):
        return pools.Pools.for_clients(settings.get("limits", {}).get("clients"))
    return None
