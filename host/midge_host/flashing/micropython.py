"""Installs MicroPython itself: a UF2 copy for a Pico, esptool for an ESP32."""

import os
import re
import sys
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from subprocess import DEVNULL, PIPE, run
from tempfile import TemporaryDirectory

import psutil

from midge_host.common.boards import Board
from midge_host.common.cache import cached
from midge_host.common.errors import CommandError
from midge_host.flashing import images
from midge_host.flashing.releases import SUFFIXES, Release, release_for

_UF2_BOARD_IDS = {"rp2040": "RPI-RP2", "rp2350": "RP2350"}
_MOST_FLASH_MIB = 16  # A flash chip that esptool does not know is taken to have this much.
# How esptool describes a chip with PSRAM in its package that the standard build does not use.
_NEEDS_PSRAM_BUILD = {"esp32": "Embedded PSRAM|D0WDR2", "esp32s3": "Embedded PSRAM (8|16)MB"}


@dataclass(frozen=True)
class Chip:
    """What an ESP32's boot ROM can tell."""

    flash_bytes: int
    has_psram: bool
    needs_psram_build: bool


def download(board: Board, release: Release) -> Path:
    url = release.url(board)
    name = url.rpartition("/")[2]

    def fetch(folder: Path) -> None:
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                image = response.read()
            if not images.is_whole(board, image):
                raise OSError("what came is not a whole firmware image")
        except (OSError, HTTPException) as error:
            cause = "it was cut short" if isinstance(error, IncompleteRead) else error
            advice = "try again, or fetch it yourself and pass --firmware"
            raise CommandError(f"cannot download {url}: {cause}; {advice}") from None
        (folder / name).write_bytes(image)

    return cached(f"downloads/{name}", fetch) / name


def check_image(board: Board, image: Path) -> None:
    if not images.is_whole(board, image.read_bytes()):
        raise CommandError(
            f"{image.name} is not a whole firmware image for the {board.title}; it needs a file "
            f"like {release_for(board).url(board)}, or your build's firmware.{SUFFIXES[board.port]}"
        )


def is_boot_drive(path: Path) -> bool:
    """Tell whether path is the drive that a Pico offers while it waits for firmware."""
    try:
        about = (path / "INFO_UF2.TXT").read_text(errors="replace")
    except OSError:
        return False
    return any(name in about for name in _UF2_BOARD_IDS.values())


def boot_drives() -> list[Path]:
    # Without `all`, psutil leaves out a drive whose device has no path, as macOS mounts them.
    mounts = [each for each in psutil.disk_partitions(all=True) if _is_fat(each.fstype)]
    return [Path(each.mountpoint) for each in mounts if is_boot_drive(Path(each.mountpoint))]


def _is_fat(filesystem: str) -> bool:
    """Looking into other mounts could wake an automounter, or hang on a server that is away."""
    return bool(re.search("fat|dos|lifs|fskit|fuseblk", filesystem, re.IGNORECASE))


def copy_uf2(board: Board, image: bytes, drive: Path) -> None:
    """The Pico restarts by itself once it has the whole image. Its filesystem is kept."""
    if _UF2_BOARD_IDS[board.chip] not in (drive / "INFO_UF2.TXT").read_text(errors="replace"):
        raise CommandError(f"{drive} is not {board.a_title}; correct `board` in the settings")
    try:
        with open(drive / "micropython.uf2", "wb") as file:
            file.write(image)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if is_boot_drive(drive):  # Otherwise it has left before the computer was done with it.
            raise CommandError(f"cannot write to {drive}: {error.strerror}") from None


def examine_esp(board: Board, device: str) -> Chip:
    report = _esptool(board, device, "--after", "no-reset", "flash-id", output=PIPE)
    size = re.search(r"flash size: (\d+)([KM])B", report)
    flash_bytes = int(size[1]) << {"K": 10, "M": 20}[size[2]] if size else _MOST_FLASH_MIB << 20
    pattern = _NEEDS_PSRAM_BUILD.get(board.chip)
    needs_psram_build = bool(pattern and re.search(pattern, report))
    return Chip(flash_bytes, needs_psram_build or "Embedded PSRAM" in report, needs_psram_build)


def write_esp(board: Board, image: bytes, device: str, may_erase: bool) -> None:
    """MicroPython makes a filesystem only in erased flash. One that is there already is kept."""
    erase = may_erase and not _has_filesystem(board, image, device)
    with TemporaryDirectory() as folder:
        file = Path(folder, "micropython.bin")
        file.write_bytes(image)
        write = ["write-flash", *["--erase-all"] * erase, hex(board.firmware.offset), str(file)]
        _esptool(board, device, "--baud", "460800", *write)


def _has_filesystem(board: Board, image: bytes, device: str) -> bool:
    """A board can be silent and still hold a store: BOOT is held, or an upgrade was cut short."""
    address = images.filesystem_address(image)
    with TemporaryDirectory() as folder:
        copy = Path(folder, "blocks")
        read = ["read-flash", hex(address), hex(2 * board.flash.block_bytes), str(copy)]
        _esptool(board, device, "--after", "no-reset", *read, output=DEVNULL)
        blocks = copy.read_bytes()
    return any(blocks.startswith(b"littlefs", at + 8) for at in (0, board.flash.block_bytes))


def _esptool(board: Board, device: str, *arguments: str, output: int | None = None) -> str:
    """It refuses a chip of another kind before it writes anything."""
    command = [sys.executable, "-m", "esptool", "--chip", board.chip, "--port", device]
    result = run([*command, *arguments], stdout=output, stderr=PIPE, text=True)
    if result.returncode:
        cause = " ".join(result.stderr.split())
        if "Wrong chip" in cause:
            raise CommandError(f"correct `board` in the settings; esptool says: {cause}")
        raise CommandError(f"esptool failed; try holding BOOT while plugging in: {cause}")
    return result.stdout or ""
