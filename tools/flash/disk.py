"""A disk with a write cache, as a Medium: until sync(), any sector may or may not have landed."""

from midge.compat import TYPE_CHECKING, Buffer
from tools.flash.nor import BLOCK_BYTES, ERASED_BLOCK, Noise

if TYPE_CHECKING:
    from collections.abc import Callable

_SECTOR_BYTES = 512


class Disk:
    segment_bytes = BLOCK_BYTES
    wears = False

    def __init__(self, count: int, image: bytes = b"") -> None:
        self.count = self.capacity = count  # Past its capacity, the disk is full.
        self.memory = bytearray(image)
        self.extent = len(image) // BLOCK_BYTES
        self.absent: list[int] = []
        self.watcher: Callable[[], None] = lambda: None  # Called before a sync or a new file.
        self._earlier: dict[int, list[bytes]] = {}  # What each unsynced sector has held.

    def provide(self, extent: int) -> None:
        while self.extent < extent:
            if self.extent >= self.capacity:
                raise OSError(28, "no space left on the disk")
            self.watcher()
            self.memory += ERASED_BLOCK
            self.extent += 1
        self.extent = extent
        self.memory[extent * BLOCK_BYTES :] = b""

    def free_bytes(self) -> int:
        return max(0, self.capacity - self.extent) * BLOCK_BYTES

    def read(self, index: int, offset: int, view: memoryview) -> None:
        address = index * BLOCK_BYTES + offset
        view[:] = self.memory[address : address + len(view)]

    def write(self, index: int, offset: int, data: Buffer) -> None:
        if index >= self.extent or offset + len(data) > BLOCK_BYTES:
            raise AssertionError(f"write outside segment {index}")
        address = index * BLOCK_BYTES + offset
        for sector in range(address - address % _SECTOR_BYTES, address + len(data), _SECTOR_BYTES):
            before = bytes(self.memory[sector : sector + _SECTOR_BYTES])
            self._earlier.setdefault(sector, []).append(before)
        self.memory[address : address + len(data)] = data

    def erase(self, index: int) -> None:
        self.write(index, 0, memoryview(ERASED_BLOCK))

    def sync(self) -> None:
        if self._earlier:
            self.watcher()
            self._earlier.clear()

    def close(self) -> None:
        pass

    def torn(self, seed: int) -> bytes:
        """Return an image that losing power now could leave."""
        noise, image = Noise(seed), bytearray(self.memory)
        for sector in sorted(self._earlier):
            if noise.below(2):
                earlier = self._earlier[sector]
                image[sector : sector + _SECTOR_BYTES] = earlier[noise.below(len(earlier))]
        return bytes(image)
