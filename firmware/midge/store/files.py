"""Segments as ordinary files: the medium for a PC, an SD card or an unknown filesystem.

Files are created at full size, so a later write cannot run out of disk.
"""

import os

from midge.compat import TYPE_CHECKING, Buffer, const
from midge.store.folder import (
    create_segment,
    free_bytes,
    segment_path,
    sync_file,
    sync_folder,
    write_erased,
    write_whole,
)

if TYPE_CHECKING:
    from io import FileIO
    from typing import BinaryIO, Literal

_READERS_MAX = const(3)


class FileMedium:
    """A Medium that keeps one file open for writing and a few for reading."""

    wears = False
    mode: "Literal['rb', 'r+b']" = "r+b"

    def __init__(
        self,
        folder: str,
        segment_bytes: int,
        count: int,
        extent: int,
        absent: "list[int]",
        lock: "BinaryIO | None",
    ) -> None:
        self.segment_bytes = segment_bytes
        self.count = count
        self.extent = extent
        self.absent = absent
        self._folder = folder
        self._lock = lock
        self._files: dict[int, FileIO] = {}
        self._unsynced = -1  # The one segment that may hold writes which are not yet durable.

    def provide(self, extent: int) -> None:
        wanted = [index for index in self.absent if index < extent]
        wanted.extend(range(self.extent, extent))
        for index in wanted:
            create_segment(self._folder, index, self.segment_bytes)
            sync_folder(self._folder)
            if index < self.extent:
                self.absent.remove(index)
            else:
                self.extent = index + 1
        while self.extent > extent:
            self.extent -= 1
            if self.extent in self._files:
                self._files.pop(self.extent).close()
            os.remove(segment_path(self._folder, self.extent))

    def free_bytes(self) -> int:
        return free_bytes(self._folder)

    def read(self, index: int, offset: int, view: memoryview) -> None:
        if index in self.absent:
            view[:] = b"\xff" * len(view)
        elif self._seek(index, offset).readinto(view) != len(view):
            raise OSError(5, "segment %d was cut short" % index)

    def write(self, index: int, offset: int, data: Buffer) -> None:
        write_whole(self._seek_to_write(index, offset), memoryview(data))

    def erase(self, index: int) -> None:
        write_erased(self._seek_to_write(index, 0), self.segment_bytes)

    def sync(self) -> None:
        index = self._unsynced
        if index >= 0:
            self._unsynced = -1
            sync_file(self._files[index])

    def close(self) -> None:
        self._unsynced = -1
        while self._files:
            self._files.popitem()[1].close()
        if self._lock:
            self._lock.close()

    def _seek_to_write(self, index: int, offset: int) -> "FileIO":
        if index != self._unsynced:
            self.sync()
        file = self._seek(index, offset)
        self._unsynced = index
        return file

    def _seek(self, index: int, offset: int) -> "FileIO":
        files = self._files
        file = files.get(index)
        if file is None:
            if len(files) > _READERS_MAX:
                files.pop(min(other for other in files if other != self._unsynced)).close()
            path = segment_path(self._folder, index)
            file = files[index] = open(path, self.mode, buffering=0)
        file.seek(offset)
        return file
