"""Makes MicroPython's allocations fail for real, and the parts of a board that need no heap."""

import gc
from array import array

import ffi
import uctypes

from midge.kernels import copy
from midge.store.inplace import InPlaceMedium

BLOCK_BYTES = 4096
_ERASED = b"\xff" * BLOCK_BYTES
_GAP_BLOCKS = 300
_ballast = [None] * 8000


def outside_the_heap(size):
    return uctypes.bytearray_at(ffi.open(None).func("p", "malloc", "i")(size), size)


def with_only(blocks, collects, action):
    """Call action() with so many blocks of heap left. Unless it collects, they are used once."""
    ballast, count = _ballast, 0
    gaps = [
        [None] * (4 * min(blocks - at, _GAP_BLOCKS) + 4) for at in range(0, blocks, _GAP_BLOCKS)
    ]
    if collects:
        gc.collect()
    gc.disable()
    for size in (32768, 2048, 100, 0):
        try:
            while True:
                ballast[count] = bytearray(size) if size else (count,)
                count += 1
        except MemoryError:
            pass
    for gap in gaps:
        gap.clear()  # This frees all but one of its blocks at once.
    if collects:
        gc.enable()
    try:
        action()
    finally:
        while count:
            count -= 1
            ballast[count] = None
        gc.enable()
        gc.collect()


class Flash:
    def __init__(self, blocks):
        self.blocks, self.erases = blocks, 0
        self._memory = outside_the_heap((blocks + 1) * BLOCK_BYTES)
        for block in range(blocks + 1):
            self.writeblocks(block, _ERASED, 0)

    def medium(self):
        return InPlaceMedium(self, array("H", range(1, self.blocks + 1)), self.blocks)

    def readblocks(self, block, buffer, offset):
        at = block * BLOCK_BYTES + offset
        copy(buffer, 0, self._memory, at, at + len(buffer))

    def writeblocks(self, block, buffer, offset):
        copy(self._memory, block * BLOCK_BYTES + offset, buffer, 0, len(buffer))

    def ioctl(self, operation, block):
        self.erases += 1
        self.writeblocks(block, _ERASED, 0)


class Pipe:
    """A stream that gathers what is written to it."""

    def __init__(self):
        self._buffer, self._used = outside_the_heap(16384), 0
        self.is_open, self.room = True, 16384

    def write(self, buffer, count):
        count = min(count, self.room - self._used)
        if count <= 0:
            return 0
        self._used = copy(self._buffer, self._used, buffer, 0, count)
        return count

    def send(self, data):
        self.write(data, len(data))

    def close(self):
        self.is_open = False

    def read(self):
        data, self._used = bytes(memoryview(self._buffer)[: self._used]), 0
        return data
