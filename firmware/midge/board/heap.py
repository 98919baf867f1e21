"""How much heap Python may use. On an ESP32, shares the memory between Python and the network.

An ESP32's Python heap starts small and grows out of the system heap, from which Wi-Fi and the
sockets also allocate. Left alone it doubles, or takes the largest free block, whatever that
leaves them, and gc.mem_free() counts that block as free. So claim() grows the heap once, to a
size that the network can live with, and free() counts no further. In the image that `midge flash`
freezes, it cannot grow again. In any other, an allocation that finds no gap still makes it grow.
"""

import gc
import sys
import time

from midge.compat import TYPE_CHECKING, const

if TYPE_CHECKING:
    from typing import Any

# The system heap keeps so much for joining a network and for packets. The frozen image
# needs a multiple of 512 that is less than the heap's first size, 56 KiB.
NETWORK_BYTES = const(54 << 10)
_LEAST_GROWTH = const(8 << 10)
_LEAST_STACK = const(4 << 10)  # A thread is given at least so much.
_FILLER_BYTES = const(256)
_BLOCK_BYTES = const(16)  # The Python heap allocates in these units.

# These are ESP-IDF's MALLOC_CAP_ flags, and the columns of esp32.idf_heap_info().
_ANY = const(1 << 12)
_INTERNAL = const(_ANY | 1 << 11)
_PSRAM = const(_ANY | 1 << 10)
_FREE = const(1)
_LARGEST = const(2)

_gc: "Any" = gc  # CPython's stubs lack mem_free() and mem_alloc().
_anchors: "list[object]" = []  # Each added area holds one, as an empty area is given back.
_claimed = _lowest = 0

try:
    __import__("midge_image")
    _withheld = NETWORK_BYTES
except ImportError:
    _withheld = 0


def claim(more_for_system: int = 0) -> None:
    """Take what the network can spare. Call it with the radio on, before the heap is half full.

    `more_for_system` is for whatever else lives on the system heap, such as a TLS connection.
    On other boards the heap has a fixed size, and this does nothing.
    """
    global _claimed
    if sys.platform != "esp32":
        return
    psram = sum(_column(_PSRAM, _FREE))
    if psram:
        # The heap grows into PSRAM, and the network uses internal RAM. Growing now would only
        # make every count of the heap slower.
        _claimed = _size() + psram * 7 // 8
        return
    while True:
        spare = sum(_column(_INTERNAL, _FREE)) - NETWORK_BYTES - more_for_system
        growth = min(_on_offer(), _size())  # MicroPython would take so much.
        if min(spare, growth) < _LEAST_GROWTH:
            break
        if growth > spare:
            _grow_by_at_most(spare)
            break
        _grow()
    _claimed = _size()


def size() -> int:
    """Return the bytes that Python may use in all."""
    if sys.platform == "esp32":
        return _claimed or _size()
    total: int = _gc.mem_alloc() + _gc.mem_free()
    return total


def free(known_size: int = 0) -> int:
    """Return the bytes that Python may still use. Garbage counts as used, so collect first."""
    left: int = (known_size or size()) - _gc.mem_alloc()
    return max(left, 0)


def as_on_a_board(count: int) -> int:
    """Return what so many bytes of this heap would be on a board, whose words have 32 bits."""
    return count // 7 * 4 if sys.maxsize >> 32 else count


def system() -> "dict[str, int] | None":
    """Return the bytes of an ESP32's internal system heap, or None on other boards.

    "largest" is its largest free block, and "lowest" the least that system_free() has seen.
    ESP-IDF's own low mark is of no use, because claim() holds nearly everything for a moment.
    """
    if sys.platform != "esp32":
        return None
    now = system_free()
    return {"free": now, "largest": max(_column(_INTERNAL, _LARGEST)), "lowest": _lowest}


def system_free() -> int:
    global _lowest
    now = sum(_column(_INTERNAL, _FREE))
    _lowest = min(_lowest or now, now)
    return now


def _column(kind: int, column: int) -> "list[int]":
    import esp32

    return [region[column] for region in esp32.idf_heap_info(kind)]


def _on_offer() -> int:
    """Return what MicroPython may take next, which gc.mem_free() counts even if it is negative."""
    return max(_column(_ANY, _LARGEST)) - _withheld


def _size() -> int:
    """Return the size of the Python heap as it is now."""
    while True:
        block = _on_offer()
        total: int = _gc.mem_alloc() + _gc.mem_free()
        if block == _on_offer():  # Otherwise the network allocated in between.
            return total - block


def _grow() -> None:
    """Overfill the heap, so that MicroPython adds an area to it, and keep that area."""
    gc.collect()
    filler: list[object] = [None] * ((_size() - _gc.mem_alloc()) // _FILLER_BYTES + 2)
    _anchors.append(None)
    for index in range(len(filler)):
        filler[index] = bytearray(_FILLER_BYTES - _BLOCK_BYTES)  # The object takes a block too.
    _anchors[-1] = filler[-1]
    for index in range(len(filler)):
        filler[index] = None  # A stale pointer to the list would otherwise keep all of it.
    gc.collect()


def _grow_by_at_most(limit: int) -> None:
    """Hide the rest of the system heap while growing. Only the stack of a thread can hold it."""
    import _thread

    def wait() -> None:
        with lock:
            pass

    lock = _thread.allocate_lock()
    usual_stack = _thread.stack_size()
    try:
        with lock:
            while (excess := _on_offer() - limit) > 0:
                _thread.stack_size(max(excess, _LEAST_STACK))
                _thread.start_new_thread(wait, ())
            _grow()
    finally:
        _thread.stack_size(usual_stack)
    time.sleep(0.05)  # The idle task frees the stacks.
