"""Spares a wildcard scan most of its reads, where machine words have bits to spare.

Each entry of the retained index then also holds a sketch of its topic: a few bits of hash for each
of the first levels. A board's words are full, and it has few topics, so it does not load this.
"""

from binascii import crc32

from midge.compat import const
from midge.store.retained import TAG_BITS, RetainedIndex

_LEVELS = const(4)
_LEVEL_BITS = const(6)
_LEVEL_MASK = const(0x3F)


def _sketch(text: bytes) -> "tuple[int, int]":
    """Return the bits that a topic's or a compiled filter's levels fix, and their values."""
    mask = value = 0
    shift = TAG_BITS
    for level in text.split(b"/", _LEVELS)[:_LEVELS]:
        if level[-1:] < b"\xfc":  # no wildcard
            mask |= _LEVEL_MASK << shift
            value |= (crc32(level) & _LEVEL_MASK) << shift
        shift += _LEVEL_BITS
    return mask, value


class Sieve:
    """Passes every entry whose topic matches one of its filters, and few others."""

    def __init__(self) -> None:
        self._values: dict[int, dict[int, None]] = {}  # by mask

    def add(self, compiled: bytes) -> None:
        mask, value = _sketch(compiled)
        self._values.setdefault(mask, {})[value] = None

    def slots(self, entries: "list[int]") -> "list[int]":
        found: set[int] = set()
        for mask, values in self._values.items():
            found.update([slot for slot, entry in enumerate(entries) if entry & mask in values])
        return sorted(found)


class SketchedIndex(RetainedIndex):
    tag_bits = TAG_BITS + _LEVELS * _LEVEL_BITS

    def sieve(self) -> Sieve:
        return Sieve()

    def hash(self, topic: bytes) -> tuple[int, int]:
        bucket, tag = super().hash(topic)
        return bucket, tag | _sketch(topic)[1]
