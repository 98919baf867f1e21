"""The parts of the firmware that an image can do without, if its flash has no room for all.

firmware/manifest.py uses this too, so it imports only the linker and the standard library.
"""

import ast
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from midge_host.build.linker import pruned

# The modules by which each part is entered. The first part is the first to be left out.
PARTS = {
    "computer": ("midge.io.cpython", "midge.io.terminal", "midge.store.medium"),
    "esp32": ("midge.board.pacing",),
    "rp2": ("midge.board.lwip",),
    "upstreams": ("midge.upstream.upstream", "midge.io.dialer", "midge.io.tls", "midge.mesh.cable"),
    "sockets": ("midge.board.ntp", "midge.io.tcp", "midge.io.udp"),
    "uplink": ("midge.mesh.uplink",),
    "downlinks": ("midge.mesh.downlinks",),
    "relay": ("midge.mesh.relay",),
    "udp": ("midge.io.udp",),
    "messaging": ("midge.features.messaging.messaging",),
}


def unused(port: str, has_wifi: bool, settings: Mapping[str, Any]) -> list[str]:
    """Name the parts that such a board does not load with these settings."""
    carriers = [*(settings.get("uplink") or {}).get("via", ()), *(settings.get("downlinks") or ())]
    is_used = {
        port: True,
        "sockets": has_wifi,
        "upstreams": settings.get("upstreams"),
        "uplink": not settings.get("upstreams"),
        "downlinks": settings.get("downlinks"),
        "relay": settings.get("downlinks") or not settings.get("upstreams"),
        "udp": any(carrier["type"] == "udp" for carrier in carriers),
        "messaging": any(map(settings.get, ("messaging", "queues", "replay"))),
    }
    return [part for part in PARTS if not is_used.get(part)]


def spare_files(sources: Mapping[str, bytes], parts: Iterable[str]) -> list[set[str]]:
    """Return the files that only the first part needs, then only the first two, and so on."""
    files = {name.removesuffix(".__init__"): name.replace(".", "/") + ".py" for name in sources}
    at_once: dict[str, set[str]] = {}
    ever: dict[str, set[str]] = {}
    for name, source in zip(files, sources.values(), strict=True):
        tree = pruned(source)
        at_once[name] = set(_mentions(tree.body)) & files.keys()
        ever[name] = set(_mentions(ast.walk(tree))) & files.keys()

    steps, entries = [], set[str]()
    for part in parts:
        entries |= files.keys() & PARTS[part]
        inside = _reached(entries, ever)
        ways = {name: at_once[name] | ever[name] - entries for name in files}
        steps.append({files[name] for name in inside - _reached(files.keys() - inside, ways)})
    return steps


def _mentions(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield what may be a module's name, in an import or as a whole string, and its packages'."""
    for node in nodes:
        match node:
            case ast.ImportFrom(module=package, names=aliases):
                names = [f"{package}.{alias.name}" for alias in aliases]
            case ast.Import(names=aliases):
                names = [alias.name for alias in aliases]
            case ast.Constant(value=str(text)):
                names = [text]
            case _:
                names = []
        for name in names:
            yield from (name.rsplit(".", count)[0] for count in range(name.count(".") + 1))


def _reached(starts: Collection[str], ways: Mapping[str, set[str]]) -> set[str]:
    reached, new = set[str](), set(starts)
    while new:
        reached |= new
        new = {other for name in new for other in ways[name]} - reached
    return reached
