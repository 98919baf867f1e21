"""Refuses what a board is too small for, before anything on it has changed."""

from typing import Any

import midge
from midge_host.boards import Board
from midge_host.errors import CommandError
from midge_host.flashing import images, releases
from midge_host.flashing.micropython import Chip
from midge_host.flashing.program import Program
from midge_host.flashing.repl import Identity

LOADED_HEAP_BYTES = 176 << 10  # for Midge as files and a small site
_ESP32_WIFI_BYTES = 40 << 10  # which the radio takes from what the heap would grow into
_ESP32_NETWORK_BYTES = 60 << 10  # which midge.board.heap leaves for packets
_LEAST_FILESYSTEM_BYTES = 512 << 10


def check_version(found: Identity) -> None:
    if found.frozen_midge not in (None, midge.__version__):
        raise CommandError(
            f"the board's firmware has Midge {found.frozen_midge} compiled in; "
            f"build it again with {midge.__version__}, or replace it with --freeze"
        )


def check_heap(board: Board, heap_bytes: int, has_wifi: bool, why_files: str) -> None:
    """For Midge as files on an ESP32. With Wi-Fi, heap_bytes was measured with the radio on."""
    if has_wifi:
        heap_bytes -= _ESP32_NETWORK_BYTES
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
    has_psram = (contents and contents.has_psram) or (found and found.has_psram)
    is_small = board.port == "esp32" and board.heap_bytes < LOADED_HEAP_BYTES and not has_psram
    if is_small and "wifi" in settings and not is_frozen:
        raise _too_small(board, board.heap_bytes, True, program.why_files)

    if not found or (files := images.filesystem(board, program.plain, found.flash_bytes)) is None:
        return
    if len(files) < _LEAST_FILESYSTEM_BYTES:
        raise CommandError(
            f"this {board.title} has {found.flash_bytes >> 20} MiB of flash, which would leave "
            f"{len(files) >> 10} KiB for files; Midge needs a module with 4 MiB or more"
        )
    if isinstance(found, Identity) and found.filesystem not in (None, files):
        raise CommandError(
            "the new MicroPython keeps its files in another part of the flash, so the board's "
            "would be lost; keep its MicroPython with --stock, pass its own build as --firmware, "
            "or copy the files off and erase the board"
        )


def _too_small(board: Board, heap_bytes: int, has_wifi: bool, why_files: str) -> CommandError:
    remedies = [
        *["remove [wifi] and [[listeners]] and use the cable"] * has_wifi,
        *["pass --psram if the module has PSRAM"] * releases.has_psram_build(board),
        "freeze Midge into the image" + " with --freeze, which is untried" * (not board.frozen),
    ]
    return CommandError(
        f"this {board.title} has about {heap_bytes >> 10} KiB of heap{' beside Wi-Fi' * has_wifi}, "
        f"and Midge needs {LOADED_HEAP_BYTES >> 10} KiB as files; {', or '.join(remedies)}"
        + f". It is not frozen because {why_files}"
        * bool(why_files)
    )
