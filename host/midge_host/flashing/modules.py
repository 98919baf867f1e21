"""Picks the compiled modules that a board can come to load. The store gets the others' room.

On littlefs a file of over 512 bytes takes whole 4 KiB blocks, and a folder counts as four.
"""

import re
from collections.abc import Iterable, Mapping

from midge.assemble import FEATURES
from midge_host.settings import NodeSettings

_ENTRY_POINTS = ("midge.launch", "midge.broker", "midge.local")
_OFF: tuple[object, ...] = (None, False, [])
_DOTTED_NAME = re.compile(rb"(midge(?:\.\w+)*)\0")


def reachable(
    package: Mapping[str, bytes], settings: NodeSettings, application: Iterable[bytes]
) -> dict[str, bytes]:
    """Return that part of package, which holds .mpy files by their paths below lib/."""
    paths = {_name_of(path): path for path in package}
    modules = [name for name, path in paths.items() if not path.endswith("__init__.mpy")]
    unused = _switched_off(settings)
    waiting = [*_ENTRY_POINTS, *(name for code in application for name in _imports(code, modules))]
    found = set()
    while waiting:
        if (name := waiting.pop()) in paths and name not in found:
            found.add(name)
            waiting += [name.rpartition(".")[0], *_imports(package[paths[name]], modules) - unused]
    return {path: package[path] for name, path in paths.items() if name in found}


def _switched_off(settings: NodeSettings) -> set[str]:
    """Name the modules that the firmware imports only for settings which these do not have."""
    carriers = settings["uplink"]["via"] + settings.get("downlinks", [])
    settings = {"health": True} | settings
    in_use = {
        **{
            name: any(settings.get(key) not in _OFF for key in keys.split())
            for name, keys in FEATURES
        },
        "midge.board.wifi": settings.get("wifi"),
        "midge.io.tcp": settings.get("listeners"),
        "midge.io.udp": any(carrier["type"] == "udp" for carrier in carriers),
        "midge.mesh.downlinks": settings.get("downlinks"),
    }
    return {name for name, is_used in in_use.items() if not is_used}


def _imports(code: bytes, names: Iterable[str]) -> set[str]:
    """Return what code imports, and perhaps a module more whose name it has for something else.

    An .mpy file holds each name that it uses: twice its length, its text, and a zero byte.
    """
    mentioned = {name.decode() for name in _DOTTED_NAME.findall(code)}

    def is_imported(name: str) -> bool:
        parent, _, last = name.rpartition(".")
        word = bytes([2 * len(last)]) + last.encode() + b"\0"  # as in `from parent import last`
        return name in mentioned or (parent in mentioned and word in code)

    return set(filter(is_imported, names))


def _name_of(path: str) -> str:
    return path.removesuffix(".mpy").removesuffix("/__init__").replace("/", ".")
