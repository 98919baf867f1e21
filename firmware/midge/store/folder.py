"""Segment files in a folder: their names, and how one comes into being.

create_segment() makes one appear whole and erased, or not at all.
"""

import os
import sys

from midge.compat import ON_MICROPYTHON, TYPE_CHECKING

if TYPE_CHECKING:
    from typing import BinaryIO

_DRAFT = "/new.tmp"


def segment_path(folder: str, index: int) -> str:
    return "%s/%05d.seg" % (folder, index)


def write_whole(file: "BinaryIO", data: "bytes | memoryview") -> None:
    if file.write(data) != len(data):
        raise OSError(28, "no space left for the store")


def write_erased(file: "BinaryIO", segment_bytes: int) -> None:
    piece = b"\xff" * max(256, segment_bytes >> 6)  # A full heap may have no longer gap.
    for _ in range(segment_bytes // len(piece)):
        write_whole(file, piece)


def sync_file(file: "BinaryIO") -> None:
    file.flush()  # On MicroPython this is already an fsync.
    if not ON_MICROPYTHON:
        getattr(os, "fdatasync", os.fsync)(file.fileno())


def sync_folder(folder: str) -> None:
    """Make new names durable, on the systems where that is a separate step."""
    if ON_MICROPYTHON:
        try:
            file = open(folder, "rb")
        except OSError:
            return  # littlefs and FAT open no folders, and commit names at once.
        with file:
            file.flush()
    elif sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def create_segment(folder: str, index: int, segment_bytes: int) -> None:
    """Create or replace a segment file. Follow a batch of these with sync_folder()."""
    try:
        with open(folder + _DRAFT, "wb", buffering=0) as file:
            write_erased(file, segment_bytes)
            sync_file(file)
    except OSError:
        remove_draft(folder)  # The disk is full: give back what little there was.
        raise
    getattr(os, "replace", os.rename)(folder + _DRAFT, segment_path(folder, index))


def free_bytes(folder: str) -> int:
    if not ON_MICROPYTHON:
        import shutil

        return shutil.disk_usage(folder).free
    figures = os.statvfs(folder)
    # littlefs counts some blocks twice, so on a full flash the figure wraps around.
    return figures[1] * figures[4] if 0 <= figures[4] <= figures[2] else 0


def remove_draft(folder: str) -> None:
    remove(folder + _DRAFT)


def remove(path: str) -> None:
    """Delete a file if that can be done."""
    try:
        os.remove(path)
    except OSError:
        pass
