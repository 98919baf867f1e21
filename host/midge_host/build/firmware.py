"""Compiles the firmware to .mpy files for one architecture, and caches the result.

A lean build is what goes onto a board, as files or frozen. It is linked, and has no assertions.
"""

import hashlib
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from keyword import iskeyword
from pathlib import Path

import mpy_cross

from midge_host.build import linker, parts
from midge_host.build.mpy import read_module
from midge_host.common.cache import cached
from midge_host.common.errors import CommandError
from midge_host.common.paths import FIRMWARE

# In the order of the number that sys.implementation._mpy holds.
_ARCHITECTURES = (
    *("", "x86", "x64", "armv6", "armv6m", "armv7m", "armv7em", "armv7emsp", "armv7emdp"),
    *("xtensa", "xtensawin", "rv32imc"),
)
_NATIVE_DECORATOR = re.compile(rb"^ *@micropython\.(viper|native)\b", re.MULTILINE)
_ASKED_FOR_BY = {  # the larger packages, and the settings that make a board load them
    "access": ("users", "vpns"),
    "messaging": ("messaging", "queues", "replay"),
    "upstream": ("upstreams",),
    "forward": ("uplink", "downlinks", "upstreams"),
    "link": ("uplink", "downlinks"),
    "mesh": ("uplink", "downlinks"),
}
# The modules that have viper functions. An image that is short of room takes the first ones.
KERNELS = (
    "midge/kernels.py",
    "midge/mqtt/runs.py",
    "midge/link/serial.py",
    "midge/topics/outlines.py",
)
_NO_ASSERTIONS = 1  # mpy-cross's level of optimisation


def architecture_of(mpy: int) -> str:
    """Name the native architecture in a sys.implementation._mpy; "" if it has none we know."""
    number = mpy >> 10 & 0xF
    return _ARCHITECTURES[number] if number < len(_ARCHITECTURES) else ""


def build(architecture: str, lean: bool = True) -> Path:
    """Return a folder for the import path that holds midge/ and simulator/, compiled."""
    midge, simulator = sources("midge"), sources("simulator")
    loader = (FIRMWARE / "loader.py").read_bytes()

    def compile_all(folder: Path) -> None:
        linked = linker.link(midge, loader) if lean else {}
        modules = midge | simulator | {name: text.encode() for name, text in linked.items()}
        for name, source in modules.items():
            path = name.replace(".", "/")
            target = folder / f"{path}.mpy"
            target.parent.mkdir(parents=True, exist_ok=True)
            code = compile_module(f"{path}.py", source, architecture, _NO_ASSERTIONS * lean)
            target.write_bytes(code)

    inputs = midge, simulator, loader, Path(linker.__file__).read_bytes(), architecture, lean
    return cached(f"firmware/{_digest(inputs)}", compile_all)


def compiled_modules(architecture: str, package: str) -> dict[str, bytes]:
    """Return the lean build of midge or of simulator, by the sources' paths."""
    folder = build(architecture)
    return {
        path.relative_to(folder).with_suffix(".py").as_posix(): path.read_bytes()
        for path in sorted(folder.glob(f"{package}/**/*.mpy"))
    }


def frozen_modules(
    architecture: str, constants: Mapping[str, int | str] | None = None
) -> dict[str, bytes]:
    """Return all of Midge for the freezer, and a module `midge_image` that holds constants."""
    modules = compiled_modules(architecture, "midge")
    about = "".join(f"{name} = {value!r}\n" for name, value in (constants or {}).items())
    return modules | {"midge_image.py": compile_module("midge_image.py", about.encode(), "")}


def with_bytecode(modules: Mapping[str, bytes], files: Iterable[str]) -> dict[str, bytes]:
    """Return the modules, with the viper functions of these files compiled as plain Python."""
    plain = compiled_modules("", "midge")
    return {**modules, **{file: plain[file] for file in files}}


def spare_modules(unused_parts: list[str]) -> list[set[str]]:
    """Return ever larger sets of the files that the freezer may leave out."""
    return parts.spare_files(sources("midge"), unused_parts)


def loaded_bytes(architecture: str, keys: Iterable[str]) -> int:
    """Return about how much compiled code a board loads, given the settings that it has."""
    asked = {*keys}
    absent = {package for package, own in _ASKED_FOR_BY.items() if asked.isdisjoint(own)}
    files = build(architecture).glob("midge/**/*.mpy")
    return sum(path.stat().st_size for path in files if path.parent.name not in absent)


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
        writer.mkfile("midge_names.mpy", _all_names(architecture))
        (folder / "midge.rom").write_bytes(writer.finalise())

    return cached(f"rom/{package.parent.name}", write) / "midge.rom"


def _all_names(architecture: str) -> bytes:
    """Return a module that does nothing but mention the names that Midge uses."""
    modules = map(read_module, compiled_modules(architecture, "midge").values())
    names = {name.decode() for each in modules for name in each.names if isinstance(name, bytes)}
    lines = [f" _.{name}" for name in sorted(names) if name.isidentifier() and not iskeyword(name)]
    return compile_module("midge_names.py", "\n".join(["def _():", *lines]).encode(), "")


def sources(package: str) -> dict[str, bytes]:
    """Return the package's modules by dotted name. A package's own is `package.__init__`."""
    return {
        ".".join(path.relative_to(FIRMWARE).with_suffix("").parts): path.read_bytes()
        for path in sorted((FIRMWARE / package).rglob("*.py"))
    }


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
