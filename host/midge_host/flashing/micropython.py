"""Installs MicroPython itself: a UF2 copy for a Pico, esptool for an ESP32."""

import os
import sys
import urllib.request
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from subprocess import DEVNULL, PIPE, run
from tempfile import TemporaryDirectory

import psutil

from midge_host.boards import Board
from midge_host.cache import cached
from midge_host.errors import CommandError
from midge_host.flashing import images

OLDEST = (1, 25)
_RELEASE = "20260824-v1.29.0"
_DOWNLOADS = "https://micropython.org/resources/firmware"
_UF2_BOARD_IDS = {"rp2040": "RPI-RP2", "rp2350": "RP2350"}
_SUFFIXES = {"rp2": "uf2", "esp32": "bin"}


def official_url(board: Board) -> str:
    return f"{_DOWNLOADS}/{board.firmware.build}-{_RELEASE}.{_SUFFIXES[board.port]}"


def download(board: Board) -> Path:
    url = official_url(board)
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
            f"like {official_url(board)}, or your build's firmware.{_SUFFIXES[board.port]}"
        )


def is_boot_drive(path: Path) -> bool:
    """Tell whether path is the drive that a Pico offers while it waits for firmware."""
    try:
        about = (path / "INFO_UF2.TXT").read_text(errors="replace")
    except OSError:
        return False
    return any(name in about for name in _UF2_BOARD_IDS.values())


def boot_drives() -> list[Path]:
    mounts = (Path(partition.mountpoint) for partition in psutil.disk_partitions())
    return [mount for mount in mounts if is_boot_drive(mount)]


def copy_uf2(board: Board, image: Path, drive: Path) -> None:
    """The Pico restarts by itself once it has the whole image. Its filesystem is kept."""
    if _UF2_BOARD_IDS[board.chip] not in (drive / "INFO_UF2.TXT").read_text(errors="replace"):
        raise CommandError(f"{drive} is not {board.a_title}; correct `board` in the settings")
    try:
        with open(drive / "micropython.uf2", "wb") as file:
            file.write(image.read_bytes())
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        if is_boot_drive(drive):  # Otherwise it has left before the computer was done with it.
            raise


def write_esp(board: Board, image: Path, device: str, may_erase: bool) -> None:
    """MicroPython makes a filesystem only in erased flash. One that is there already is kept."""
    erase = may_erase and not _has_filesystem(board, image, device)
    write = ["write-flash", *["--erase-all"] * erase, hex(board.firmware.offset), str(image)]
    _esptool(board, device, "--baud", "460800", *write)


def _has_filesystem(board: Board, image: Path, device: str) -> bool:
    """A board can be silent and still hold a store: BOOT is held, or an upgrade was cut short."""
    address = images.filesystem_address(board, image.read_bytes())
    with TemporaryDirectory() as folder:
        copy = Path(folder, "blocks")
        read = ["read-flash", hex(address), hex(2 * board.flash.block_bytes), str(copy)]
        _esptool(board, device, "--after", "no-reset", *read, output=DEVNULL)
        blocks = copy.read_bytes()
    return any(blocks.startswith(b"littlefs", at + 8) for at in (0, board.flash.block_bytes))


def _esptool(board: Board, device: str, *arguments: str, output: int | None = None) -> None:
    """It refuses a chip of another kind before it writes anything."""
    command = [sys.executable, "-m", "esptool", "--chip", board.chip, "--port", device]
    result = run([*command, *arguments], stdout=output, stderr=PIPE, text=True)
    if result.returncode:
        cause = " ".join(result.stderr.split())
        if "Wrong chip" in cause:
            raise CommandError(f"correct `board` in the settings; esptool says: {cause}")
        raise CommandError(f"esptool failed; try holding BOOT while plugging in: {cause}")
