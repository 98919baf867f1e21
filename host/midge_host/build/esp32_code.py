"""Finds where an ESP32's machine code loads an address, and makes it load another.

The ESP32 and the S3 run Xtensa code, and the C3 RISC-V. A search looks among the given places, and
refuses the image if the address is there in a form that it cannot change.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from midge_host.build.image import Image, Refused, Segment, pack_words

_INSTRUCTION_BUS = range(0x40000000, 0x50000000)  # on every chip

_L32R = 0x1  # in the low four bits. The second and third bytes count words backwards.
_L32R_REACH = 1 << 18

_LUI, _ADDI = 0x37, 0x13
_PAIR_REACH = 96  # bytes from a `lui` in which its `addi` is looked for


class Reference(Protocol):
    @property
    def place(self) -> int: ...

    def redirect(self, image: Image, address: int) -> None: ...


@dataclass(frozen=True)
class Literal:
    """Xtensa code loads an address from a word that lies before it."""

    place: int

    def redirect(self, image: Image, address: int) -> None:
        image.set_word(self.place, address)


@dataclass(frozen=True)
class Pair:
    """RISC-V code builds an address from 20 bits in a `lui` and 12 signed bits in an `addi`."""

    place: int
    addi: int

    def redirect(self, image: Image, address: int) -> None:
        upper, lower = _halves(address)
        image.set_word(self.place, image.word(self.place) & 0xFFF | upper << 12)
        image.set_word(self.addi, image.word(self.addi) & 0xFFFFF | lower << 20)


def xtensa_references(image: Image, address: int, places: range) -> Iterator[Reference]:
    for place in (at for at in image.find_word(address) if at in places):
        if not any(_is_loaded(segment, place) for segment in _code(image)):
            raise _not_understood(address, place)
        yield Literal(place)


def riscv_references(image: Image, address: int, places: range) -> Iterator[Reference]:
    for place in (at for at in image.find_word(address) if at in places):
        raise _not_understood(address, place)
    upper, lower = _halves(address)
    for segment in _code(image):
        code = Image([segment])
        for lui in (at for at in _upper_loads(segment, upper) if at in places):
            uses = list(_additions(segment, lui))
            if any(code.word(use) >> 20 == lower for use in uses):
                if len(uses) > 1:  # A new upper half would change the other sum too.
                    raise _not_understood(address, lui)
                yield Pair(lui, uses[0])


def _code(image: Image) -> Iterator[Segment]:
    return (segment for segment in image.segments if segment.address in _INSTRUCTION_BUS)


def _not_understood(address: int, place: int) -> Refused:
    return Refused(f"it refers to {address:#x} at {place:#x} in a way that is not understood")


def _is_loaded(segment: Segment, place: int) -> bool:
    """Tell a word that an instruction loads from data that only happens to have its value."""
    if not segment.address <= place < segment.end:
        return False
    following = segment.data[place - segment.address :][:_L32R_REACH]
    opcodes = re.escape(bytes(range(_L32R, 256, 16)))
    for match in re.finditer(b"[%s](?=(..))" % opcodes, following, re.DOTALL):
        words_back = 0x10000 - int.from_bytes(match[1], "little")
        if match.start() + 3 & ~3 == 4 * words_back:
            return True
    return False


def _halves(address: int) -> tuple[int, int]:
    return address + 0x800 >> 12, address & 0xFFF


def _upper_loads(segment: Segment, upper: int) -> Iterator[int]:
    """Yield each `lui` of these 20 bits, into whichever register."""
    for register in range(1, 32):
        yield from Image([segment]).find(pack_words(upper << 12 | register << 7 | _LUI), align=2)


def _additions(segment: Segment, lui: int) -> Iterator[int]:
    """Yield each `addi` that reads a `lui`'s register, until either of the two writes it again.

    Other writes are passed over, since they may belong to a branch that returns early.
    """
    code = Image([segment])
    register = code.word(lui) >> 7 & 31
    at = lui + 4
    while at <= min(lui + _PAIR_REACH, segment.end - 4):
        word = code.word(at)
        is_addi = word & 0x707F == _ADDI
        if is_addi and word >> 15 & 31 == register:
            yield at
        if (is_addi or word & 0x7F == _LUI) and word >> 7 & 31 == register:
            return
        at += 4 if word & 3 == 3 else 2  # Compressed instructions have two bytes.
