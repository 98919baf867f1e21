"""Compiles the firmware to .mpy files for one architecture, and caches the result.

A lean build is what goes onto a board. Loaded code is the largest item in its heap, so
that build is linked into bundles, and leaves out line numbers and assertions. Frozen code
takes no heap, so it is linked too but keeps its names and line numbers.
"""

import hashlib
import re
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import mpy_cross

from midge_host.build import linker, shortener
from midge_host.build.linker import BUNDLES
from midge_host.common.cache import cached
from midge_host.common.errors import CommandError
from midge_host.common.paths import FIRMWARE

# In the order of the number that sys.implementation._mpy holds.
_ARCHITECTURES = (
    *("", "x86", "x64", "armv6", "armv6m", "armv7m", "armv7em", "armv7emsp", "armv7emdp"),
    *("xtensa", "xtensawin", "rv32imc"),
)
_NATIVE_DECORATOR = re.compile(rb"^ *@micropython\.(viper|native)\b", re.MULTILINE)
_NO_ASSERTIONS, _LEAN = 1, 3  # mpy-cross's levels of optimisation

# What an application may call, perhaps with keywords. See shortener.py.
_PUBLIC = (
    *("midge.broker", "midge.local", "midge.launch", "midge.board"),
    *("midge.features.messaging.messaging", "midge.features.messaging.application"),
)


def architecture_of(mpy: int) -> str:
    """Name the native architecture in a sys.implementation._mpy; "" if it has none we know."""
    number = mpy >> 10 & 0xF
    return _ARCHITECTURES[number] if number < len(_ARCHITECTURES) else ""


def build(architecture: str, lean: bool = True, joined: bool = True) -> Path:
    """Return a folder for the import path that holds midge/ and simulator/, compiled.

    A lean build that is not joined has no bundles, so that each module can be weighed.
    """
    sources = _sources("midge", "simulator")

    def compile_all(folder: Path) -> None:
        for name, source in (_linked(sources, joined) if lean else sources).items():
            path = name.replace(".", "/")
            target = folder / f"{path}.mpy"
            target.parent.mkdir(parents=True, exist_ok=True)
            # A board holds each module's dotted name anyway, so tracebacks can use that for free.
            shown = name.removesuffix(".__init__") if lean else f"{path}.py"
            target.write_bytes(compile_module(shown, source, architecture, _LEAN * lean))

    tools = [Path(str(module.__file__)).read_bytes() for module in (linker, shortener)]
    return cached(f"firmware/{_digest(sources, tools, architecture, lean, joined)}", compile_all)


def frozen_modules(
    architecture: str, constants: Mapping[str, int | str] | None = None
) -> dict[str, bytes]:
    """Return all of Midge for the freezer, and a module `midge_image` that holds constants."""
    sources = _sources("midge")

    def compile_all(folder: Path) -> None:
        for name, text in linker.link(sources, BUNDLES).items():
            path = name.replace(".", "/") + ".py"
            code = compile_module(path, text.encode(), architecture, _NO_ASSERTIONS)
            (folder / name).write_bytes(code)

    tool = Path(linker.__file__).read_bytes()
    folder = cached(f"frozen/{_digest(sources, tool, architecture)}", compile_all)
    modules = {f"{f.name.replace('.', '/')}.py": f.read_bytes() for f in sorted(folder.iterdir())}
    about = "".join(f"{name} = {value!r}\n" for name, value in (constants or {}).items())
    return modules | {"midge_image.py": compile_module("midge_image.py", about.encode(), "")}


def rom_image(architecture: str) -> Path:
    """Return the lean build's midge/ as a ROMFS image, for simulator.rom."""
    from mpremote.romfs import VfsRomWriter  # slow to import

    package = build(architecture) / "midge"

    def add(writer: VfsRomWriter, folder: Path) -> None:
        writer.opendir(folder.name)
        for path in sorted(folder.iterdir()):
            if path.is_dir():
                add(writer, path)
            else:
                writer.mkfile(path.name, path.read_bytes())
        writer.closedir()

    def write(folder: Path) -> None:
        writer = VfsRomWriter()
        add(writer, package)
        (folder / "midge.rom").write_bytes(writer.finalise())

    return cached(f"rom/{package.parent.name}", write) / "midge.rom"


def _sources(*packages: str) -> dict[str, bytes]:
    return {
        ".".join(path.relative_to(FIRMWARE).with_suffix("").parts): path.read_bytes()
        for package in packages
        for path in sorted((FIRMWARE / package).rglob("*.py"))
    }


def _linked(sources: dict[str, bytes], joined: bool) -> dict[str, bytes]:
    linked = linker.link(shortener.shorten(sources, _PUBLIC), BUNDLES if joined else {})
    return {name: text.encode() for name, text in linked.items()}


def compile_module(name: str, source: bytes, architecture: str, level: int = 0) -> bytes:
    """Return the .mpy form of source. Tracebacks will call the file `name`."""

    def compile_one(folder: Path) -> None:
        # Viper functions are valid as plain Python too.
        text = source if architecture else _NATIVE_DECORATOR.sub(b"", source)
        options = [f"-O{level}"] + [f"-march={architecture}"] * bool(architecture)
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "module.py").write_bytes(text)
            command = [mpy_cross.mpy_cross, *options, "-s", name, "-o", folder / "module.mpy"]
            result = subprocess.run([*command, "module.py"], cwd=scratch, capture_output=True)
        if result.returncode:
            report = result.stderr.decode(errors="replace").replace("module.py", name)
            raise CommandError("cannot compile " + " ".join(report.split()[5:]))

    folder = cached(f"modules/{_digest(name, source, architecture, level)}", compile_one)
    return (folder / "module.mpy").read_bytes()


def _digest(*inputs: object) -> str:
    compiler = Path(mpy_cross.mpy_cross).stat().st_size, Path(__file__).read_bytes()
    return hashlib.sha256(repr((inputs, compiler)).encode()).hexdigest()[:24]
