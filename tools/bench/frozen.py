"""A 32-bit unix port with Midge frozen in, as an ESP32's firmware has it.

It is built from Debian's MicroPython sources, and needs `apt-get install gcc-multilib`.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from midge_host.common.cache import cached
from midge_host.common.paths import FIRMWARE
from tools.debian import Archive
from tools.pico.install import frozen_digest

_OPTIONS = (
    *("MICROPY_FORCE_32BIT=1", "FROZEN_MANIFEST=frozen.py", "MPY_CROSS_FLAGS=-march=x86"),
    "LIBFFI_CFLAGS=-I../../ffi/usr/include/i386-linux-gnu",
    "LIBFFI_LDFLAGS=../../ffi/usr/lib/i386-linux-gnu/libffi.a",
    *(f"MICROPY_{name}=0" for name in ("PY_BTREE", "VFS_FAT", "VFS_LFS1", "VFS_LFS2")),
)
_ASYNCIO = 'include("$(MPY_DIR)/extmod/asyncio")\n'
_LAUNCHER = '#!/bin/sh\nMICROPYPATH=.frozen:$MICROPYPATH exec "${0%/*}/interpreter" "$@"\n'


def frozen32() -> Path:
    """Return the interpreter for the firmware as it is now. The simulator is frozen in too."""
    manifest = (
        f"include({str(FIRMWARE / 'manifest.py')!r})\n"
        f"package('simulator', base_path={str(FIRMWARE)!r}, opt=3)\n"
    )

    def freeze(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(scratch, "micropython")
            objects = cached("micropython-1.25-i386-build", _compile)
            shutil.copytree(objects, source, symlinks=True)
            shutil.copy(_make(source, manifest), folder / "interpreter")
        (folder / "micropython").write_text(_LAUNCHER)
        (folder / "micropython").chmod(0o755)

    return cached(f"frozen/{frozen_digest()}", freeze) / "micropython"


def _compile(source: Path) -> None:
    """Build all that does not depend on Midge, so that a change to it takes only a new link."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = Archive(Path(scratch, "source"), "source")
        archive.unpack_source("micropython", source)
        archive.unpack_source("mbedtls", source / "lib/mbedtls")
        Archive(Path(scratch, "i386"), "i386").unpack_binaries(["libffi-dev"], source / "ffi")
    # The build insists on this submodule, though the manifest takes nothing from it.
    (source / "lib/micropython-lib/README.md").touch()
    _run("make", "-C", source / "mpy-cross", "COPT=-O0")
    _make(source, "")


def _make(source: Path, manifest: str) -> Path:
    port = source / "ports/unix"
    (port / "frozen.py").write_text(_ASYNCIO + manifest)
    _run("make", "-C", port, *_OPTIONS)
    return port / "build-standard/micropython"


def _run(*command: str | Path) -> None:
    parallel = [*command, f"-j{os.cpu_count()}"]
    result = subprocess.run(parallel, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise SystemExit(f"{result.stdout[-4000:]}\nmake failed; is gcc-multilib installed?")
