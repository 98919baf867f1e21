"""Picks the compiled modules that a board can come to load. The store gets the others' room.

On littlefs a file of over 512 bytes takes whole 4 KiB blocks, and a folder counts as four.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping

from midge.assemble import CARRIERS, FEATURES
from midge.settings import normalise
from midge_host.build import firmware, linker
from midge_host.settings import NodeSettings

_ENTRY_POINTS = ("midge.launch", "midge.broker", "midge.local", linker.LOADER)
_DOTTED_NAME = re.compile(rb"(midge(?:\.\w+)*)\0")


def reachable(
    package: Mapping[str, bytes], settings: NodeSettings, application: Iterable[bytes]
) -> dict[str, bytes]:
    """Return that part of package, which holds .mpy files by their paths below lib/."""
    paths = {_name_of(path.removesuffix(".mpy").replace("/", ".")): path for path in package}
    sources = {_name_of(name): text for name, text in firmware.sources("midge").items()}
    unused = _switched_off(normalise(settings))
    waiting = [*_ENTRY_POINTS, *(name for code in application for name in _mentions(code, paths))]
    found = set()
    while waiting:
        if (name := waiting.pop()) in paths and name not in found:
            found.add(name)
            waiting += [name.rpartition(".")[0], *_imports(sources.get(name, b""), unused)]
    return {path: package[path] for name, path in paths.items() if name in found}


def _switched_off(settings: NodeSettings) -> set[str]:
    """Name the modules in the wiring's tables that these settings do not ask for."""
    carriers = [*settings.get("uplink", {}).get("via", ()), *settings.get("downlinks", ())]
    unused = set(CARRIERS.values()) - {CARRIERS.get(each["type"]) for each in carriers}
    if not settings.get("upstreams"):
        unused |= {"midge.io.dialer", "midge.io.tls", "midge.mesh.cable"}
    return unused | {
        name
        for name, keys, *_ in FEATURES
        if keys and all(settings.get(key) in (None, False, []) for key in keys.split())
    }


def _imports(source: bytes, unused: set[str]) -> Iterator[str]:
    """Yield what a module of Midge may import. Any text in it may name a module to load."""
    for node in ast.walk(linker.pruned(source)):
        match node:
            case ast.ImportFrom(str(origin), aliases):
                yield from (origin, *(f"{origin}.{alias.name}" for alias in aliases))
            case ast.alias(name) | ast.Constant(str(name)) if name not in unused:
                yield name


def _mentions(code: bytes, names: Iterable[str]) -> Iterator[str]:
    """Yield what compiled code imports, and perhaps a module whose name it has for something else.

    An .mpy file holds each name that it uses: twice its length, its text, and a zero byte.
    """
    mentioned = {name.decode() for name in _DOTTED_NAME.findall(code)}
    for name in names:
        parent, _, last = name.rpartition(".")
        word = bytes([2 * len(last)]) + last.encode() + b"\0"  # as in `from parent import last`
        if name in mentioned or (parent in mentioned and word in code):
            yield name


def _name_of(module: str) -> str:
    return module.removesuffix(".__init__")
