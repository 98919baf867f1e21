"""A linked 32-bit little-endian program, as the memory that it occupies when it runs.

Images come without symbols, so what is in them is found by its shape. A search must end with
exactly one candidate. Anything else is refused, and never guessed at.
"""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


class Refused(Exception):
    """The image cannot be edited with certainty. The text says why."""


class NoRoomForMachineCode(Refused):
    """The same modules may still fit as bytecode."""


class Unmapped(Refused):
    """An address lies outside the image."""


def only[Candidate](candidates: Iterable[Candidate], what: str) -> Candidate:
    found = list(candidates)
    if len(found) != 1:
        raise Refused(f"it has {len(found) or 'no'} candidates for {what}")
    return found[0]


def pack_words(*words: int) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


@dataclass
class Segment:
    address: int
    data: bytearray

    @property
    def end(self) -> int:
        return self.address + len(self.data)


class Image:
    def __init__(self, segments: Iterable[Segment]) -> None:
        self.segments = list(segments)

    def read(self, address: int, count: int) -> bytes:
        segment, offset = self._locate(address, count)
        return bytes(segment.data[offset : offset + count])

    def half(self, address: int) -> int:
        return int.from_bytes(self.read(address, 2), "little")

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 4), "little")

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}I", self.read(address, 4 * count))

    def set_word(self, address: int, value: int) -> None:
        segment, offset = self._locate(address, 4)
        segment.data[offset : offset + 4] = pack_words(value)

    def find(self, needle: bytes, align: int = 4) -> Iterator[int]:
        """Yield each address that holds needle and is a multiple of align."""
        for segment in self.segments:
            offset = -1
            while (offset := segment.data.find(needle, offset + 1)) >= 0:
                if (segment.address + offset) % align == 0:
                    yield segment.address + offset

    def find_word(self, *words: int) -> Iterator[int]:
        """Yield each aligned address at which these words follow one another."""
        return self.find(pack_words(*words))

    def pointers(self) -> Iterator[tuple[int, int]]:
        """Yield the address and value of each aligned word that could point into its segment."""
        for segment in self.segments:
            start, end = segment.address + -segment.address % 4, segment.end
            for index, value in enumerate(self.words(start, max(0, end - start) // 4)):
                if start <= value < end and value % 4 == 0:
                    yield start + 4 * index, value

    def _locate(self, address: int, count: int) -> tuple[Segment, int]:
        for segment in self.segments:
            if segment.address <= address <= segment.end - count:
                return segment, address - segment.address
        raise Unmapped(f"it refers to {address:#x}, which lies outside it")
