"""Runs on the board, in its raw REPL, so that one round trip answers each question."""

import binascii
import gc
import hashlib
import json
import os
import sys

_FOLDER = 0x4000
_RP2_FLASH_ADDRESS = 0x10000000


def describe() -> "dict[str, object]":
    """Return the fields of repl.Identity. This must also run on releases too old for Midge."""
    about, heap_bytes = sys.implementation, heap_size()
    frozen = frozen_constants("midge").get("__version__")
    filesystem, flash_bytes = flash_layout()
    return {
        "machine": getattr(about, "_machine", None) or os.uname().machine,
        "build": getattr(about, "_build", ""),
        "banner": sys.version,
        "version": about.version[:3],
        "mpy": getattr(about, "_mpy", 0),
        "heap_bytes": heap_bytes,
        "filesystem": filesystem,
        "flash_bytes": flash_bytes,
        "frozen_midge": frozen,
        "record": frozen_constants("midge_image"),
        "runs_wifi": runs_wifi(bool(frozen)),
    }


def heap_size() -> int:
    return int(gc.mem_free() + gc.mem_alloc())  # type: ignore[attr-defined]


def heap_beside_radio() -> int:
    """Starting a radio that is on already costs nothing, so it is counted exactly once."""
    import network

    network.WLAN().active(True)
    return heap_size()


def flash_layout() -> "tuple[tuple[int, int] | None, int]":
    """Return where the filesystem starts and ends, if that can be told, and the flash's size."""
    if sys.platform == "esp32":
        import esp
        import esp32

        found = esp32.Partition.find(esp32.Partition.TYPE_DATA, label="vfs")
        start, size = found[0].info()[2:4] if found else (0, 0)
        return (start, start + size), esp.flash_size()
    try:
        import rp2
        import uctypes

        start = uctypes.addressof(rp2.Flash()) - _RP2_FLASH_ADDRESS
    except (ImportError, TypeError):
        return None, 0
    end = start + len(memoryview(rp2.Flash()))
    return (start, end), end


def runs_wifi(is_frozen: bool) -> bool:
    try:
        with open("/midge.json") as file:
            return "wifi" in json.load(file) and bool(is_frozen or os.listdir("/lib/midge"))
    except (OSError, ValueError):
        return False


def frozen_constants(name: str) -> "dict[str, object]":
    """Return the numbers and strings of a module that is built into the firmware, if it is."""
    sys.path[:] = [".frozen"]  # This lasts until the next reset.
    sys.modules.pop(name, None)  # The user's boot.py may have imported it from a file.
    try:
        module = __import__(name)
    except ImportError:
        return {}
    return {key: value for key, value in module.__dict__.items() if type(value) in (bool, int, str)}


def free_bytes() -> int:
    figures = os.statvfs("/")
    return figures[0] * figures[4]


def show_digests(*paths: str) -> None:
    """Print the SHA-256 and the name of each file at or below paths, a line each."""
    waiting = list(paths)
    while waiting:
        path = waiting.pop()
        try:
            mode = os.stat(path)[0]
        except OSError:
            continue
        if mode & _FOLDER:
            waiting += [path + "/" + name for name in os.listdir(path)]
            continue
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            while piece := file.read(1024):
                digest.update(piece)
        print(binascii.hexlify(digest.digest()).decode(), path)


def remove_empty_folders(*paths: str) -> None:
    """Each takes whole blocks, and an empty one would also be imported as a package."""
    for path in paths:
        try:
            remove_empty_folders(*[path + "/" + name for name in os.listdir(path)])
            os.rmdir(path)
        except OSError:
            pass  # It is a file, holds one, or is not there.


def make_parents(path: str) -> None:
    folder = ""
    for name in path.split("/")[1:-1]:
        parent, folder = folder or "/", folder + "/" + name
        if name not in os.listdir(parent):
            os.mkdir(folder)
