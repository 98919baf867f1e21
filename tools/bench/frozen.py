"""A 32-bit unix port with Midge frozen in, by the freezer that `midge flash` uses for a board.

It is built from Debian's MicroPython sources, and needs `apt-get install gcc-multilib`.
"""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from midge_host.build import firmware, freezer
from midge_host.build.image import Image, Segment, pack_words
from midge_host.common.cache import cached
from tools.debian import Archive

_ADDRESS = 0x08048000  # at which the linker puts the start of an i386 program's file
_PROGRAM = "build-standard/micropython"
_ROM_BYTES = 1 << 20
_ROOM = f"""
    .text
    .balign 4
midge_rom: .skip {_ROM_BYTES}
    .bss
    .balign 16
midge_ram: .skip 4096
    .section .note.GNU-stack
"""
_OPTIONS = (
    *("MICROPY_FORCE_32BIT=1", "FROZEN_MANIFEST=frozen.py", "STRIP=true"),
    "CFLAGS_EXTRA=-fno-pie -DMICROPY_FLOAT_IMPL=MICROPY_FLOAT_IMPL_FLOAT",
    "LDFLAGS_EXTRA=-no-pie room.s -Wl,--no-gc-sections",
    "LIBFFI_CFLAGS=-I../../ffi/usr/include/i386-linux-gnu",
    "LIBFFI_LDFLAGS=../../ffi/usr/lib/i386-linux-gnu/libffi.a",
    *(f"MICROPY_{name}=0" for name in ("PY_BTREE", "VFS_FAT", "VFS_LFS1", "VFS_LFS2")),
)
_MANIFEST = 'include("$(MPY_DIR)/extmod/asyncio")\nmodule("_boot.py")\n'
_LAUNCHER = '#!/bin/sh\nMICROPYPATH=.frozen:$MICROPYPATH exec "${0%/*}/interpreter" "$@"\n'


def frozen32() -> Path:
    """Return the interpreter for the firmware as it is now. The simulator is frozen in too."""
    midge, simulator = (firmware.compiled_modules("x86", name) for name in ("midge", "simulator"))
    return with_modules(midge | simulator)


def with_modules(modules: Mapping[str, bytes]) -> Path:
    """Return an interpreter that has these .mpy files frozen in, by their sources' paths."""
    plain = cached("micropython-1.25-i386-plain", _compile) / "micropython"

    def freeze(folder: Path) -> None:
        rows = map(str.split, subprocess.check_output(["nm", plain], text=True).splitlines())
        symbols = {row[2]: int(row[0], 16) for row in rows if len(row) == 3}
        program, origin = plain.read_bytes(), symbols["midge_rom"]
        image = Image([Segment(_ADDRESS, bytearray(program[: symbols["_edata"] - _ADDRESS]))])
        frozen = freezer.freeze(
            image, modules, freezer.Space(origin, _ROM_BYTES, symbols["midge_ram"])
        )
        for old, new in frozen.moves.items():
            program = program.replace(pack_words(old), pack_words(new))
        start = origin - _ADDRESS
        program = program[:start] + frozen.data.ljust(_ROM_BYTES) + program[start + _ROM_BYTES :]
        for name, content in ("interpreter", program), ("micropython", _LAUNCHER.encode()):
            (folder / name).write_bytes(content)
            (folder / name).chmod(0o755)

    tools = [path.read_bytes() for path in sorted(Path(freezer.__file__).parent.glob("*.py"))]
    digest = hashlib.sha256(repr((modules, tools)).encode()).hexdigest()[:24]
    return cached(f"frozen/{digest}", freeze) / "micropython"


def _compile(folder: Path) -> None:
    """Build it as a board's is: at a fixed address, with short floats and with room to spare."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "micropython")
        archive = Archive(Path(scratch, "source"), "source")
        archive.unpack_source("micropython", source)
        archive.unpack_source("mbedtls", source / "lib/mbedtls")
        Archive(Path(scratch, "i386"), "i386").unpack_binaries(["libffi-dev"], source / "ffi")
        # The build insists on this submodule, though the manifest takes nothing from it.
        (source / "lib/micropython-lib/README.md").touch()
        port = source / "ports/unix"
        for name, text in ("frozen.py", _MANIFEST), ("room.s", _ROOM), ("_boot.py", ""):
            (port / name).write_text(text)
        _run("make", "-C", source / "mpy-cross", "COPT=-O0")
        _run("make", "-C", port, *_OPTIONS)
        _run("strip", "--strip-debug", "-o", folder / "micropython", port / _PROGRAM)


def _run(*command: str | Path) -> None:
    environment = os.environ | {"MAKEFLAGS": f"-j{os.cpu_count()}"}
    result = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if result.returncode:
        raise SystemExit(f"{result.stdout[-4000:]}\nmake failed; is gcc-multilib installed?")
