"""One piece of a Pico's heap that only mbedTLS gets to use.

mbedTLS allocates from Python's heap there. In a heap that has been in use it would find no gap
for its buffers, and a handshake's many small allocations would each search every gap, which makes
it two or three times slower.

MicroPython gives out the lowest blocks that fit. So the arena is closed by filling its free blocks
with a chain of small lists. It is opened by letting go of those, and filling the gaps below it with
garbage. Whatever is allocated while it is open therefore lies inside, and nothing else does.
"""

import gc

from machine import mem32

from midge.compat import Any, const

_ITEMS = const(12)  # A list points to its items from this offset.

_gc: Any = gc  # CPython's has no threshold().


class Arena:
    """It is open within a `with` statement. Opening and closing each collect the garbage."""

    def __init__(self, size: int) -> None:
        piece = [None] * (size // 4)
        self._start: int = mem32[id(piece) + _ITEMS]
        self._end = self._start + size
        self._chain: list[Any] | None = None
        self._threshold = -1
        piece.clear()  # Unlike the collector, this frees them even if a stale pointer is about.

    def __enter__(self) -> None:
        self._threshold = _gc.threshold()
        _gc.threshold(-1)  # A collection would bring back the gaps.
        while self._chain:
            self._chain = self._chain.pop()  # A stale pointer to one link then keeps no other.
        self._fill_up_to(self._start)

    def __exit__(self, *_: object) -> None:
        try:
            self._fill_up_to(self._end)
        finally:
            _gc.threshold(self._threshold)

    def _fill_up_to(self, end: int) -> None:
        gc.collect()
        address, link = 0, [self._chain]
        while address < id(link) < end:  # It would fall only if the whole heap were full.
            address = id(link)
            if address >= self._start:
                self._chain = link
            link = [self._chain]
