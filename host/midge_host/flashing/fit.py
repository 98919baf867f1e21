"""Judges what a board is too small for, before anything on it has changed."""

import midge
from midge.sizing import TLS_BYTES
from midge_host.common.boards import Board
from midge_host.common.errors import CommandError
from midge_host.flashing import images, releases
from midge_host.flashing.micropython import Chip
from midge_host.flashing.program import Program
from midge_host.flashing.repl import Identity
from midge_host.settings import NodeSettings

_LOADED_HEAP_BYTES = 368 << 10  # This holds Midge as files, and a small site.
_MESSAGING_BYTES = 56 << 10  # Its code and its names take so much more.
_UPSTREAM_BYTES = 36 << 10  # Likewise for the upstream client, less the links that it replaces.
_TLS_CONTEXT_BYTES = 8 << 10  # The certificates and mbedTLS's settings take these.
_FROZEN_HEAP_BYTES = 90 << 10  # This holds Midge with its upstream client, and a small site.
_PLAIN_PICO_W_HEAP_BYTES = 200 << 10  # The profile has what larger network pools leave.
_ESP32_WIFI_BYTES = 40 << 10  # The radio takes these from what the heap would grow into.
_ESP32_NETWORK_BYTES = 60 << 10  # midge.board.heap leaves these for packets.
_MOST_OVER_ESTIMATE = 1.125  # A board's heap may be so many times what its profile says.
_LEAST_FILESYSTEM_BYTES = 512 << 10


def check_version(found: Identity) -> None:
    if found.frozen_midge not in (None, midge.__version__):
        raise CommandError(
            f"the board's firmware has Midge {found.frozen_midge} compiled in; "
            f"build it again with {midge.__version__}, or replace it with --freeze"
        )


def heap_for_files(settings: NodeSettings) -> int:
    has_messaging = any(map(settings.get, ("messaging", "queues", "replay")))
    upstream_bytes = _UPSTREAM_BYTES * bool(settings.get("upstreams")) + _tls_bytes(settings)
    return _LOADED_HEAP_BYTES + _MESSAGING_BYTES * has_messaging + upstream_bytes


def check_tls(board: Board, settings: NodeSettings, has_psram: bool) -> None:
    """Refuse TLS where it would not fit even beside frozen code."""
    needed, spare = _tls_bytes(settings), board.heap_bytes - _FROZEN_HEAP_BYTES
    if needed > max(0, spare) and not has_psram:
        remedies = {
            "keep fewer upstreams with mqtts://": spare >= TLS_BYTES + _TLS_CONTEXT_BYTES,
            "pass --psram if the module has PSRAM": releases.has_psram_build(board),
            "reach the broker through `midge bridge`": True,
        }
        raise CommandError(
            f"TLS needs {needed >> 10} KiB of heap, and {board.a_title} can spare about "
            f"{max(0, spare) >> 10} KiB; {_one_of(remedies)}"
        )


def _tls_bytes(settings: NodeSettings) -> int:
    count = sum("ca_file" in upstream for upstream in settings.get("upstreams", ()))
    return count * (TLS_BYTES + _TLS_CONTEXT_BYTES)


def _one_of(remedies: dict[str, bool]) -> str:
    return ", or ".join(remedy for remedy, helps in remedies.items() if helps)


def check_heap(board: Board, settings: NodeSettings, heap_bytes: int, why_files: str) -> None:
    """For Midge as files. An ESP32 that is to use Wi-Fi was measured with its radio on."""
    if board.port == "esp32":
        # A radio keeps its memory through a soft reset, and nothing shows whether it was started.
        heap_bytes += -_ESP32_NETWORK_BYTES if "wifi" in settings else _ESP32_WIFI_BYTES
    _check_files(board, settings, heap_bytes, why_files)


def check_program(
    board: Board, settings: NodeSettings, program: Program, found: Identity | Chip | None
) -> None:
    """`found` is None for a Pico that waits as a drive, which tells nothing about itself."""
    contents = images.contents(board, program.plain)
    if contents and contents.version < releases.oldest(board):
        least = ".".join(map(str, releases.oldest(board)))
        raise CommandError(f"{board.a_title} needs MicroPython {least} or later")
    has_psram = (contents and contents.has_psram) or (found and found.has_psram)
    is_frozen = program.digest or (contents and contents.has_midge)
    estimate = _plain_heap(board, settings)
    # In case of doubt the board is asked, once it has MicroPython and before any file is copied.
    if not (is_frozen or has_psram) and estimate * _MOST_OVER_ESTIMATE < heap_for_files(settings):
        _check_files(board, settings, estimate, program.why_files)
    _check_filesystem(board, program.plain, found)


def has_room_for_files(board: Board, settings: NodeSettings) -> bool:
    return _plain_heap(board, settings) >= heap_for_files(settings)


def _plain_heap(board: Board, settings: NodeSettings) -> int:
    """Return the heap under the plain image, going by the board's profile."""
    if board.name == "pico-w":
        return _PLAIN_PICO_W_HEAP_BYTES
    if board.port == "esp32" and "wifi" not in settings:
        return board.heap_bytes + _ESP32_WIFI_BYTES + _ESP32_NETWORK_BYTES
    return board.heap_bytes


def _check_filesystem(board: Board, image: bytes, found: Identity | Chip | None) -> None:
    files = images.filesystem(board, image, found.flash_bytes if found else 0)
    if files is not None and images.written_end(board, image) > files.start:
        raise CommandError(
            "this image brings a filesystem of its own, which would overwrite the board's files "
            "and its store; use the image that has only MicroPython"
        )
    if found and files is not None and len(files) < _LEAST_FILESYSTEM_BYTES:
        raise CommandError(
            f"this {board.title} has {found.flash_bytes >> 20} MiB of flash, which would leave "
            f"{len(files) >> 10} KiB for files; Midge needs a module with 4 MiB or more"
        )
    if isinstance(found, Identity) and found.filesystem not in (None, files):
        danger = "keeps its files in another part of the flash, so the board's would be lost"
        if files is None:
            danger = "does not say where it keeps its files, so the board's could be lost"
        raise CommandError(
            f"the new MicroPython {danger}; keep its MicroPython with --stock, pass its own build "
            "as --firmware, or copy the files off and erase the board"
        )


def _check_files(board: Board, settings: NodeSettings, heap_bytes: int, why_files: str) -> None:
    needed = heap_for_files(settings)
    if heap_bytes >= needed:
        return
    shares_with_wifi = board.port == "esp32" and "wifi" in settings
    remedies = {
        "do without messaging, queues, replay or upstreams": heap_bytes >= _LOADED_HEAP_BYTES,
        "pass --psram if the module has PSRAM": releases.has_psram_build(board),
        "freeze Midge into the image": board.frozen,
        "freeze Midge into the image with --freeze, which is untried": not board.frozen,
    }
    raise CommandError(
        f"this {board.title} has about {heap_bytes >> 10} KiB of heap"
        f"{' beside Wi-Fi' * shares_with_wifi}, and as files Midge needs {needed >> 10} KiB; "
        + _one_of(remedies)
        + f". It is not frozen because {why_files}" * bool(why_files)
    )
