"""Refuses what a board is too small for, before anything on it has changed."""

from typing import Any

import midge
from midge_host.boards import Board
from midge_host.errors import CommandError
from midge_host.flashing import images, releases
from midge_host.flashing.micropython import Chip
from midge_host.flashing.program import Program
from midge_host.flashing.repl import Identity

LOADED_HEAP_BYTES = 160 << 10  # for code and data together
_ESP32_WIFI_BYTES = 40 << 10  # which the radio takes from what the heap would grow into
_LEAST_FILESYSTEM_BYTES = 512 << 10


def check_version(found: Identity) -> None:
    if found.frozen_midge not in (None, midge.__version__):
        raise CommandError(
            f"the board's firmware has Midge {found.frozen_midge} compiled in; "
            f"build it again with {midge.__version__}, or replace it with --freeze"
        )


def check_heap(board: Board, heap_bytes: int, has_wifi: bool, why_files: str) -> None:
    """For Midge as files on an ESP32. With Wi-Fi, heap_bytes was measured with the radio on."""
    # A radio keeps its memory through a soft reset, and nothing shows whether it was started.
    if heap_bytes + _ESP32_WIFI_BYTES * (not has_wifi) < LOADED_HEAP_BYTES:
        raise _too_small(board, heap_bytes, has_wifi, why_files)


def check_program(
    board: Board, settings: dict[str, Any], program: Program, found: Identity | Chip | None
) -> None:
    """`found` is None for a Pico that waits as a drive, which tells nothing about itself."""
    contents = images.contents(board, program.plain)
    if contents and contents.version < releases.oldest(board):
        least = ".".join(map(str, releases.oldest(board)))
        raise CommandError(f"{board.a_title} needs MicroPython {least} or later")
    is_frozen = program.digest or (contents and contents.has_midge)
    has_psram = contents and contents.has_psram
    if (
        board.port == "esp32"
        and board.frozen
        and "wifi" in settings
        and not (is_frozen or has_psram)
    ):
        raise _too_small(board, board.heap_bytes, True, program.why_files)

    files = found and images.filesystem(board, program.plain, found.flash_bytes)
    if found and files is not None and len(files) < _LEAST_FILESYSTEM_BYTES:
        raise CommandError(
            f"this {board.title} has {found.flash_bytes >> 20} MiB of flash, which would leave "
            f"{len(files) >> 10} KiB for files; Midge needs a module with 4 MiB or more"
        )
    if isinstance(found, Identity) and files is not None and found.filesystem not in (None, files):
        raise CommandError(
            "the new MicroPython keeps its files in another part of the flash, so the board's "
            "would be lost; leave it as it is with --stock, or pass its own build as --firmware"
        )


def _too_small(board: Board, heap_bytes: int, has_wifi: bool, why_files: str) -> CommandError:
    remedies = [
        *["remove [wifi] and [[listeners]] and use the cable"] * has_wifi,
        *["pass --psram if the module has PSRAM"] * releases.has_psram_build(board),
        "freeze Midge into the image" + " with --freeze" * (not board.frozen),
    ]
    return CommandError(
        f"this {board.title} has about {heap_bytes >> 10} KiB of heap{' beside Wi-Fi' * has_wifi}, "
        f"and Midge needs {LOADED_HEAP_BYTES >> 10} KiB as files; {', or '.join(remedies)}"
        + f". It is not frozen because {why_files}"
        * bool(why_files)
    )
