"""Finds which erase block holds each segment file. Start-up only.

directory.py reads the blocks from the folder, and littlefs confirms a sample of
them and finds any that it missed. For that the flash is mounted a second time,
read-only, through a tracer. While a file's contents are read, the tracer answers
with a random token in place of the data. If the token comes out of the file, the
block that littlefs asked for is that file's data, and cannot be metadata. The map
is never saved: rewriting a file moves it.
"""

import os
from array import array

import vfs

from midge.compat import TYPE_CHECKING, Any, Callable, const
from midge.errors import StoreError
from midge.store.directory import one_block_files
from midge.store.folder import remove, segment_path, write_erased

if TYPE_CHECKING:
    from midge.store.medium import Flash

_BLOCK_BYTES = const(4096)
_BLOCK_COUNT = const(4)
_BLOCK_SIZE = const(5)
_ERASE = const(6)
_READ_ONLY = const(-30)  # EROFS, as littlefs takes it.
_FIRST_DATA_BLOCK = const(2)
_UNTRACED = const(1)  # This stands for a file's block until that is known.
_TOKEN_BYTES = const(8)
_SEGMENTS_MAX = const(4096)  # No board has more flash than this.
_SAMPLE = const(100)  # littlefs confirms the block of one segment in so many.


class _Bits:
    """A set of numbers below a limit, at one bit each."""

    def __init__(self, limit: int) -> None:
        self._bytes = bytearray(limit // 8 + 1)

    def add(self, number: int) -> None:
        self._bytes[number >> 3] |= 1 << (number & 7)

    def __contains__(self, number: int) -> bool:
        return bool(self._bytes[number >> 3] & 1 << (number & 7))


class _Tracer:
    """A block device that refuses writes, and can answer reads with a token."""

    def __init__(self, flash: "Flash") -> None:
        self._flash = flash
        self.token = b""
        self.reads: list[tuple[int, int]] = []

    def readblocks(self, block: int, buffer: bytearray, offset: int) -> None:
        if self.token:
            self.reads.append((block, offset))
            buffer[:_TOKEN_BYTES] = self.token
        else:
            self._flash.readblocks(block, buffer, offset)

    def writeblocks(self, block: int, buffer: bytearray, offset: int) -> int:
        return _READ_ONLY

    def ioctl(self, operation: int, argument: int) -> int | None:
        if operation in (_BLOCK_COUNT, _BLOCK_SIZE):
            return self._flash.ioctl(operation, argument)
        return _READ_ONLY if operation == _ERASE else 0


class BlockMapper:
    free_blocks = 0  # Known after holds_folder().

    def __init__(self, flash: "Flash", folder: str, progress: Callable[[], None]) -> None:
        self._flash = flash
        self._tracer = _Tracer(flash)
        self._folder = folder
        self._progress = progress
        self._listed: array[int] | None = None  # From count_files(), until map() has used it.

    def holds_folder(self) -> bool:
        """Tell whether the folder is on a littlefs on this flash, with blocks that we can use."""
        if self._flash.ioctl(_BLOCK_SIZE, 0) != _BLOCK_BYTES:
            return False
        try:
            self._mount().stat(self._folder)
            figures = os.statvfs(self._folder)
            self._progress()
        except OSError:
            return False
        # littlefs counts some blocks twice, so on a full flash the figure wraps around.
        self.free_blocks = figures[4] if 0 <= figures[4] <= figures[2] else 0
        mounts: Any = vfs.mount()
        for _, point in mounts:
            if point != "/" and (self._folder + "/").startswith(point + "/"):
                return False  # A card is mounted over the folder.
        return figures[2] == self._flash.ioctl(_BLOCK_COUNT, 0)

    def count_files(self) -> int:
        """Return how many segments there are if they are all whole, and otherwise 0."""
        listed = self._listed = self._list()
        try:
            os.stat(segment_path(self._folder, len(listed)))
        except OSError:
            return len(listed) * all(listed)
        return 0

    def _list(self) -> "array[int]":
        """Return each segment's block as the directory has it, or 0."""
        listed = array("H")
        for name, block in one_block_files(self._flash, self._folder):
            if name[5:] == b".seg" and name[:5].isdigit() and int(name[:5]) < _SEGMENTS_MAX:
                index = int(name[:5])
                while len(listed) <= index:
                    self._progress()
                    listed.append(0)
                listed[index] = min(block, 0xFFFF)
        return listed

    def map(self, extent: int, absent: list[int]) -> "array[int]":
        """Return the block of each segment, with 0 for the absent ones."""
        blocks = array("H", range(extent))  # A range gives the length without a list of it.
        for index in range(extent):
            blocks[index] = _UNTRACED
        for index in absent:
            blocks[index] = 0
        listed, self._listed = self._listed, None
        self._trace(blocks, listed or self._list())
        return blocks

    def resize(self, blocks: "array[int]", extent: int) -> None:
        """Create the segments below extent that have no block, and delete those above."""
        while len(blocks) > extent:
            self._progress()
            blocks[len(blocks) - 1 :] = array("H")
            os.remove(segment_path(self._folder, len(blocks)))
        try:
            for index in range(extent):
                if index >= len(blocks) or not blocks[index]:
                    self._progress()
                    self._create(index)
                    blocks[index : index + 1] = array("H", [_UNTRACED])
        finally:
            if any(block == _UNTRACED for block in blocks):
                self._trace(blocks, self._list())

    def _create(self, index: int) -> None:
        # No draft: littlefs commits the contents at once, so a cut leaves at worst an empty
        # file, which counts as absent. Each further name would be searched for in the folder.
        path = segment_path(self._folder, index)
        try:
            with open(path, "wb") as file:
                write_erased(file, _BLOCK_BYTES)
        except OSError:
            remove(path)
            raise

    def _mount(self) -> vfs.VfsLfs2:
        # Large reads, because each one is a call into Python.
        device: Any = self._tracer
        return vfs.VfsLfs2(device, readsize=256, progsize=256)

    def _trace(self, blocks: "array[int]", listed: "array[int]") -> None:
        """Find the block of each untraced segment. One that is not proved is left absent."""
        untraced = _Bits(len(blocks))
        block_count = self._flash.ioctl(_BLOCK_COUNT, 0) or 0
        taken = _Bits(block_count)
        for index, block in enumerate(blocks):
            taken.add(block)
            if block == _UNTRACED:
                untraced.add(index)
                blocks[index] = 0
        view = None
        for index in range(len(blocks)):
            if index in untraced:
                block = listed[index] if index < len(listed) else 0
                if not block or index % _SAMPLE == 0:
                    self._progress()
                    view = view or self._mount()
                    proved = self._block_of(view, segment_path(self._folder, index))
                    block = proved if block in (0, proved) else 0
                if not _FIRST_DATA_BLOCK <= block < block_count or block in taken:
                    text = "cannot prove which flash block holds %s; delete that file"
                    raise StoreError(text % segment_path(self._folder, index))
                taken.add(block)
                blocks[index] = block

    def _block_of(self, view: vfs.VfsLfs2, path: str) -> int:
        """Return the one block that is all of the file's data, or 0."""
        tracer = self._tracer
        with view.open(path, "rb") as file:
            if file.seek(0, 2) != _BLOCK_BYTES:
                return 0
            file.seek(0)
            tracer.reads = []
            tracer.token = token = os.urandom(_TOKEN_BYTES)
            try:
                found = file.read(_TOKEN_BYTES)
            finally:
                tracer.token = b""
        if found != token or len(tracer.reads) != 1:
            return 0
        block, offset = tracer.reads[0]
        return 0 if offset else block
