"""A NOR flash chip as MicroPython's extended block device, for CPython and the unix port.

Programming only clears bits, and erases are counted per block. A watcher sees
each page program and erase before it happens, and can take the image that a
power cut in the middle of it would leave. A seed gives the same tear on either
interpreter.
"""

from array import array
from hashlib import sha256

from midge.compat import TYPE_CHECKING
from midge.store.inplace import InPlaceMedium

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import TypeVar

    from midge.compat import Buffer

    _T = TypeVar("_T")
    Watcher = Callable[[int, bytes | None], None]

BLOCK_BYTES = 4096
PAGE_BYTES = 256
ERASED_BLOCK = b"\xff" * BLOCK_BYTES


class NorFlash:
    def __init__(self, blocks: int, alignment: int = PAGE_BYTES, image: bytes = b"") -> None:
        """alignment is what the port demands of a program: 256 on rp2, 1 on the ESP32."""
        self.memory = bytearray(image or ERASED_BLOCK * blocks)
        self.alignment = alignment
        self.erases = [0] * blocks
        self.programs = 0
        self.bytes_read = 0
        # Called with an address, and the bytes to program there or None for an erase.
        self.watcher: Watcher | None = None

    def readblocks(self, block: int, buffer: "bytearray | memoryview", offset: int = 0) -> None:
        size = len(buffer)
        address = self._address(block, offset, size)
        buffer[:] = memoryview(self.memory)[address : address + size]
        self.bytes_read += size

    def writeblocks(self, block: int, buffer: "Buffer", offset: int) -> None:
        address = self._address(block, offset, len(buffer))
        if offset % self.alignment or len(buffer) % self.alignment:
            raise AssertionError(f"unaligned program of {len(buffer)} bytes at {offset}")
        data = bytes(buffer)
        while data:
            step = PAGE_BYTES - address % PAGE_BYTES
            self.programs += 1
            self._perform(address, data[:step])
            address += step
            data = data[step:]

    def ioctl(self, operation: int, argument: int) -> int:
        if operation == 6:
            address = self._address(argument, 0, BLOCK_BYTES)
            self.erases[argument] += 1
            self._perform(address, None)
        return {4: len(self.erases), 5: BLOCK_BYTES}.get(operation, 0)

    def snapshot(self) -> bytes:
        return bytes(self.memory)

    def torn(self, address: int, data: "bytes | None", seed: int) -> bytes:
        """Return the image left by losing power during this operation."""
        before = self.memory[address : address + len(data or ERASED_BLOCK)]
        old = _number(before)
        noise = Noise(seed)
        # Many chips program the whole block to zero before they erase it.
        zeroing = data is None and noise.below(4) == 0
        new = 0 if zeroing else _number(self._outcome(address, data))
        changed = _some_bits(old ^ new, len(before), noise)
        image = bytearray(self.memory)
        image[address : address + len(before)] = (old ^ changed).to_bytes(len(before), "little")
        return bytes(image)

    def _perform(self, address: int, data: "bytes | None") -> None:
        if self.watcher:
            self.watcher(address, data)
        outcome = self._outcome(address, data)
        self.memory[address : address + len(outcome)] = outcome

    def _outcome(self, address: int, data: "bytes | None") -> bytes:
        if data is None:
            return ERASED_BLOCK
        old = self.memory[address : address + len(data)]
        return (_number(old) & _number(data)).to_bytes(len(data), "little")

    def _address(self, block: int, offset: int, size: int) -> int:
        if not 0 <= block < len(self.erases) or offset < 0 or offset + size > BLOCK_BYTES:
            raise AssertionError(f"access outside block {block}: {size} bytes at {offset}")
        return block * BLOCK_BYTES + offset


class Noise:
    """Seeded random numbers that are the same on CPython and MicroPython."""

    def __init__(self, seed: int) -> None:
        self._state = b"%d" % seed

    def take(self, size: int) -> bytes:
        self._state = sha256(self._state).digest()
        # 31 bytes, so that the pattern does not repeat in step with pages.
        return (self._state[:31] * (size // 31 + 1))[:size]

    def below(self, limit: int) -> int:
        return _number(self.take(4)) % limit

    def choice(self, options: "Sequence[_T]") -> "_T":
        return options[self.below(len(options))]


def nor_medium(flash: NorFlash) -> InPlaceMedium:
    """Return the boards' medium with a segment on every block, and no filesystem around it."""
    count = len(flash.erases)
    return InPlaceMedium(_Shifted(flash), array("H", range(1, count + 1)), count)


class _Shifted:
    """Numbers the blocks from 1, since the medium never touches a block 0."""

    def __init__(self, flash: NorFlash) -> None:
        self._flash = flash

    def readblocks(self, block: int, buffer: "bytearray | memoryview", offset: int) -> None:
        self._flash.readblocks(block - 1, buffer, offset)

    def writeblocks(self, block: int, buffer: bytearray, offset: int) -> None:
        self._flash.writeblocks(block - 1, buffer, offset)

    def ioctl(self, operation: int, argument: int) -> int:
        return self._flash.ioctl(operation, argument - 1)


def _number(data: "Buffer") -> int:
    return int.from_bytes(data, "little")


def _some_bits(wanted: int, size: int, noise: Noise) -> int:
    """Choose which of the bits that an operation would change did change."""
    if not wanted:
        return 0
    spread = wanted.to_bytes(size, "little")
    first = size - len(spread.lstrip(b"\0"))
    split = 8 * (first + noise.below(len(spread.rstrip(b"\0")) - first)) + noise.below(8)
    before_split = (1 << split) - 1
    scatter = _number(noise.take(size))
    sparse = scatter & _number(noise.take(size)) & _number(noise.take(size))
    from_split = wanted >> split << split
    one_bit = from_split ^ (from_split & (from_split - 1))
    masks = (0, one_bit, sparse, scatter, before_split, from_split)
    mask = noise.choice(masks)
    return wanted & mask if noise.below(2) else wanted ^ (wanted & mask)
