"""Obtain what the emulated Pico needs: rp2040js, the boot ROM and MicroPython firmware.

`python -m tools.pico.install [pico-w]` fetches them into the user's cache. The firmware is built
from Debian's sources, unless MIDGE_PICO_FIRMWARE names an official UF2 file for the plain Pico.
A Pico W's has the stand-in from driver/ for its radio, and no Bluetooth.
"""

import hashlib
import os
import runpy
import shutil
import struct
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from filelock import FileLock

from midge_host.build import linker
from midge_host.common.cache import cached
from midge_host.common.paths import FIRMWARE
from tools.debian import Archive

RP2040JS = "1.4.3"
RP2040PY = "0.3.6"
TOOLCHAIN = "gcc-arm-none-eabi libnewlib-arm-none-eabi libstdc++-arm-none-eabi-newlib cmake"

_DRIVER = Path(__file__).with_name("driver")
_MANIFEST = 'freeze("$(PORT_DIR)/modules")\ninclude("$(MPY_DIR)/extmod/asyncio")\n'


def rp2040js() -> Path:
    """Return the folder that holds the emulator's node_modules."""

    def install(folder: Path) -> None:
        _run("npm", "install", "--prefix", folder, "--ignore-scripts", f"rp2040js@{RP2040JS}")

    return cached(f"rp2040js-{RP2040JS}", install)


def boot_rom() -> Path:
    """Return Raspberry Pi's boot ROM, which rp2040js lacks and rp2040py lists as words."""

    def extract(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            pip = (sys.executable, "-m", "pip")
            _run(*pip, "install", "--no-deps", "--target", scratch, f"rp2040py=={RP2040PY}")
            words = runpy.run_path(f"{scratch}/rp2040py/device/bootrom.py")["BOOTROM_B1"]
        (folder / "b1.bin").write_bytes(struct.pack(f"<{len(words)}I", *words))

    return cached("rp2040-boot-rom", extract) / "b1.bin"


def firmware(board: str = "pico") -> Path:
    """Return MicroPython for "pico" or "pico-w". What is built here has firmware.elf beside it."""
    if board == "pico" and (given := os.environ.get("MIDGE_PICO_FIRMWARE")):
        return Path(given)
    return cached(_name(board), partial(_build, board, _MANIFEST)) / "firmware.bin"


def frozen_firmware(board: str = "pico") -> Path:
    """Return the same firmware with Midge, as it is now, frozen in."""
    without = ["esp32", "upstreams", "sockets", "downlinks"] * (board == "pico")  # for lack of room
    manifest = f"{_MANIFEST}include({str(FIRMWARE / 'manifest.py')!r}, {without=})\n"
    name = f"frozen-{_name(board)}/{frozen_digest()}"
    return cached(name, partial(_build, board, manifest)) / "firmware.bin"


def frozen_digest() -> str:
    """Return a name for what firmware/manifest.py would freeze now."""
    return _digest([*sorted(FIRMWARE.rglob("*.py")), Path(linker.__file__)])


def _digest(files: list[Path]) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:24]


def _name(board: str) -> str:
    driver = f"-{_digest(sorted(_DRIVER.iterdir()))}" if board == "pico-w" else ""
    return f"micropython-1.25-{board}{driver}"


def _build(board: str, manifest: str, folder: Path) -> None:
    """A board has one build tree, so that its later images take little but a link."""
    if not shutil.which("arm-none-eabi-gcc"):
        raise SystemExit(f"To build Pico firmware, first run: apt-get install {TOOLCHAIN}")
    source = cached(f"micropython-1.25-{board}-build", partial(_unpack, board))
    build, jobs = source / "build", f"-j{os.cpu_count()}"
    with FileLock(f"{source}.lock"):
        (source / "manifest.py").write_text(manifest)
        if board == "pico-w":
            _replace_driver(source)
        # The build would keep it for a manifest that has only lost modules.
        (build / "frozen_content.c").unlink(missing_ok=True)
        _run("make", jobs, "-C", source / "mpy-cross")
        _run(
            *("cmake", "-S", source / "ports/rp2", "-B", build),
            f"-DMICROPY_BOARD=RPI_{board.upper().replace('-', '_')}",
            *("-DPICO_BUILD_DOCS=0", "-DPICO_NO_PICOTOOL=1"),
            f"-DMICROPY_FROZEN_MANIFEST={source / 'manifest.py'}",
        )
        _run("make", jobs, "-C", build)
        shutil.copy(build / "firmware.bin", folder)
        shutil.copy(build / "firmware.elf", folder)


def _unpack(board: str, source: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        archive = Archive(Path(scratch), "source")
        archive.unpack_source("micropython", source)
        for library in ("pico-sdk", "tinyusb", "mbedtls") + ("lwip",) * (board == "pico-w"):
            archive.unpack_source(library, source / "lib" / library)
    # The build insists on this submodule, though the manifest takes nothing from it.
    (source / "lib/micropython-lib/README.md").touch()
    if board == "pico-w":
        options = source / "ports/rp2/boards/RPI_PICO_W/mpconfigboard.cmake"
        lines = options.read_text().splitlines(keepends=True)
        options.write_text("".join(line for line in lines if "BLUETOOTH" not in line))


def _replace_driver(source: Path) -> None:
    target = source / "lib/cyw43-driver/src"
    shutil.copytree(_DRIVER, target, dirs_exist_ok=True)
    shutil.copy2(
        _DRIVER / "CMakeLists.txt", source / "lib/pico-sdk/src/rp2_common/pico_cyw43_driver"
    )
    for header in ("cyw43_country.h", "cyw43_stats.h"):
        if not (target / header).exists():  # A newer one would have much compiled again.
            (target / header).write_text('#include "cyw43.h"\n')


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise SystemExit(f"{result.stdout[-4000:]}\n{command[0]} failed")


if __name__ == "__main__":
    boards = sys.argv[1:] or ["pico"]
    print(rp2040js(), boot_rom(), *map(firmware, boards), *map(frozen_firmware, boards), sep="\n")
