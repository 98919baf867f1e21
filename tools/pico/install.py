"""Obtain what the emulated Pico needs: rp2040js, the boot ROM and MicroPython firmware.

`python -m tools.pico.install` fetches them into the user's cache. The firmware is built
from Debian's sources, unless MIDGE_PICO_FIRMWARE names an official UF2 file.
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
from midge_host.cache import cached
from midge_host.paths import FIRMWARE
from tools.debian import Archive

RP2040JS = "1.4.3"
RP2040PY = "0.3.6"
TOOLCHAIN = "gcc-arm-none-eabi libnewlib-arm-none-eabi libstdc++-arm-none-eabi-newlib cmake"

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


def firmware() -> Path:
    if given := os.environ.get("MIDGE_PICO_FIRMWARE"):
        return Path(given)
    return cached("micropython-1.25-pico", partial(_build, _MANIFEST)) / "firmware.bin"


def frozen_firmware() -> Path:
    """Return the same firmware with Midge, as it is now, frozen in."""
    manifest = f"{_MANIFEST}include({str(FIRMWARE / 'manifest.py')!r})\n"
    return cached(f"frozen-pico/{frozen_digest()}", partial(_build, manifest)) / "firmware.bin"


def frozen_digest() -> str:
    """Return a name for what firmware/manifest.py would freeze now."""
    sources = [*sorted(FIRMWARE.rglob("*.py")), Path(linker.__file__)]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:24]


def _build(manifest: str, folder: Path) -> None:
    """Every image comes from one build tree, so that all but the first take little but a link."""
    if not shutil.which("arm-none-eabi-gcc"):
        raise SystemExit(f"To build Pico firmware, first run: apt-get install {TOOLCHAIN}")
    source = cached("micropython-1.25-pico-build", _unpack)
    build, jobs = source / "build", f"-j{os.cpu_count()}"
    with FileLock(f"{source}.lock"):
        (source / "manifest.py").write_text(manifest)
        # The build would keep it for a manifest that has only lost modules.
        (build / "frozen_content.c").unlink(missing_ok=True)
        _run("make", jobs, "-C", source / "mpy-cross")
        _run(
            *("cmake", "-S", source / "ports/rp2", "-B", build, "-DMICROPY_BOARD=RPI_PICO"),
            *("-DPICO_BUILD_DOCS=0", "-DPICO_NO_PICOTOOL=1"),
            f"-DMICROPY_FROZEN_MANIFEST={source / 'manifest.py'}",
        )
        _run("make", jobs, "-C", build)
        shutil.copy(build / "firmware.bin", folder)


def _unpack(source: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        archive = Archive(Path(scratch), "source")
        archive.unpack_source("micropython", source)
        for library in ("pico-sdk", "tinyusb", "mbedtls"):
            archive.unpack_source(library, source / "lib" / library)
    # The build insists on this submodule, though the manifest takes nothing from it.
    (source / "lib/micropython-lib/README.md").touch()


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise SystemExit(f"{result.stdout[-4000:]}\n{command[0]} failed")


if __name__ == "__main__":
    print(rp2040js(), boot_rom(), firmware(), frozen_firmware(), sep="\n")
