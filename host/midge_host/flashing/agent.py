"""Runs on the board, in its raw REPL, so that one round trip answers each question."""

import gc
import hashlib
import json
import os
import sys

_FOLDER = 0x4000


def describe() -> "tuple[object, ...]":
    about = sys.implementation
    heap_bytes = gc.mem_free() + gc.mem_alloc()  # type: ignore[attr-defined]
    frozen = frozen_version()
    return about._machine, about.version[:3], about._mpy, heap_bytes, frozen, runs_wifi(frozen)


def runs_wifi(frozen: "str | None") -> bool:
    try:
        with open("/midge.json") as file:
            return "wifi" in json.load(file) and bool(frozen or os.listdir("/lib/midge"))
    except (OSError, ValueError):
        return False


def frozen_version() -> "str | None":
    """Return the version of the Midge that is built into the firmware, if one is."""
    sys.path[:] = [".frozen"]  # until the next reset
    try:
        import midge
    except ImportError:
        return None
    return midge.__version__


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
        print(digest.digest().hex(), path)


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
