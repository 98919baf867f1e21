"""Segments programmed in place, through the flash device under littlefs.

Each segment is a file of exactly one erase block, so writing it touches no
filesystem metadata and costs no erase. Only blocks that blockmap.py has proved
to be ours are ever written. rp2.Flash reports no errors, so every program and
erase is read back.
"""

from midge.compat import TYPE_CHECKING, Buffer, Callable, const
from midge.kernels import copy

if TYPE_CHECKING:
    from array import array

    from midge.store.medium import Flash

_BLOCK_BYTES = const(4096)
_PAGE_BYTES = const(256)  # rp2 programs whole aligned pages only; that suits the ESP32 too.
_ERASE = const(6)
_UNMAPPED = const(0)  # Block 0 is littlefs's superblock, so never a segment.


class InPlaceMedium:
    """A Medium that gathers writes in one page of RAM, so that records share a program."""

    segment_bytes = _BLOCK_BYTES
    wears = True

    def __init__(
        self,
        flash: "Flash",
        blocks: "array[int]",
        count: int,
        resize: "Callable[[array[int], int], None] | None" = None,
    ) -> None:
        """blocks holds each segment's block, or 0; resize(blocks, extent) provides."""
        self.count = count
        self.resize = resize
        self._flash = flash
        self._blocks = blocks
        self._page = bytearray(_PAGE_BYTES)
        self._check = bytearray(_PAGE_BYTES)
        self._page_block = _UNMAPPED  # Where the page belongs, while it waits to be programmed.
        self._page_offset = 0
        self._survey()

    def provide(self, extent: int) -> None:
        if self.resize:
            try:
                self.resize(self._blocks, extent)
            finally:
                self._survey()
            if not self.absent and self.extent == self.count:
                self.resize = None  # This frees the block mapper.

    def free_bytes(self) -> int:
        return 0  # All of its segments are made at the start.

    def read(self, index: int, offset: int, view: memoryview) -> None:
        block = self._blocks[index]
        if block == _UNMAPPED:
            view[:] = b"\xff" * len(view)
            return
        self._flash.readblocks(block, view, offset)
        if block == self._page_block:
            self._merge(offset, view)

    def _merge(self, offset: int, view: memoryview) -> None:
        """Bring what was read at an offset up to date with the page that waits."""
        page = self._page_offset
        start = max(offset, page)
        end = min(offset + len(view), page + _PAGE_BYTES)
        if start < end:
            copy(view, start - offset, self._page, start - page, end - page)

    def write(self, index: int, offset: int, data: Buffer) -> None:
        block, done = self._own_block(index, offset, data), 0
        while done < len(data):
            if block != self._page_block or offset + done & -_PAGE_BYTES != self._page_offset:
                self.sync()
                self._load(block, offset + done)
            done = self._fill(offset, data, done)

    def _load(self, block: int, offset: int) -> None:
        """Start on the page that has an offset."""
        self._page_offset = offset - offset % _PAGE_BYTES
        self._flash.readblocks(block, self._page, self._page_offset)
        self._page_block = block

    def _fill(self, offset: int, data: Buffer, done: int) -> int:
        """Copy the page's share of the data for an offset. Return how much of it is then done."""
        offset -= self._page_offset
        end = min(len(data), _PAGE_BYTES - offset)
        copy(self._page, offset + done, data, done, end)  # With no heap, it cannot stop half way.
        return end

    def erase(self, index: int) -> None:
        block = self._own_block(index, 0, b"")
        self.sync()
        self._flash.ioctl(_ERASE, block)
        erased = b"\xff" * _PAGE_BYTES
        for offset in range(0, _BLOCK_BYTES, _PAGE_BYTES):
            self._verify(block, offset, erased)

    def sync(self) -> None:
        block = self._page_block
        if block != _UNMAPPED:
            self._page_block = _UNMAPPED
            self._flash.writeblocks(block, self._page, self._page_offset)
            self._verify(block, self._page_offset, self._page)

    def close(self) -> None:
        # Once closed, the files may be deleted and their blocks given to others.
        self._page_block = _UNMAPPED
        self.resize = None
        for index in range(len(self._blocks)):
            self._blocks[index] = _UNMAPPED

    def _survey(self) -> None:
        self.extent = len(self._blocks)
        self.absent = [index for index, block in enumerate(self._blocks) if block == _UNMAPPED]

    def _own_block(self, index: int, offset: int, data: Buffer) -> int:
        # rp2.Flash checks no bounds: a wrong offset would land in somebody else's file.
        if index < 0 or offset < 0 or offset + len(data) > _BLOCK_BYTES or not self._blocks[index]:
            raise OSError(5, "write outside the store")
        return self._blocks[index]

    def _verify(self, block: int, offset: int, expected: bytes | bytearray) -> None:
        self._flash.readblocks(block, self._check, offset)
        if self._check != expected:
            raise OSError(5, "flash block %d did not take a write" % block)
