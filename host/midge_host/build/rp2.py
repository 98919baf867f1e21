"""A Pico's program: the UF2 file that carries it, and freezing modules onto its end."""

import struct
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from midge_host.build import freezer
from midge_host.build.image import Image, Refused, Segment, only

FLASH_ADDRESS = 0x10000000
RAM = range(0x20000000, 0x20040000)  # an RP2040's
FAMILIES = {"rp2040": {0xE48BFF56}, "rp2350": {0xE48BFF59, 0xE48BFF5A}}  # Arm and RISC-V

# magic, flags, address, length, block number, number of blocks, family, data, magic
_BLOCK = struct.Struct("<8s6I476s4s")
_FIRST_MAGIC, _LAST_MAGIC = b"UF2\nWQ]\x9e", b"0o\xb1\n"
_HAS_FAMILY = 0x2000
_PAGE_BYTES = 256
_SECTOR_BYTES = 4096
_MOST_FLASH_BYTES = 16 << 20
_BLOCK_DEVICE = b"\x07\x00MP"  # the type and tag of an entry in what picotool calls binary info
_START_UP = range(FLASH_ADDRESS + 0x100, FLASH_ADDRESS + 0x400, 4)  # the vectors and crt0
_LOAD_LITERAL = 0x48  # Thumb's `ldr rN, [pc, #4 * n]`, with N in the low bits and n in a byte


@dataclass(frozen=True)
class PythonHeap:
    memory: range
    pointer: int  # holds its start, for gc_init
    cleared_until: int  # holds the same address, up to which crt0 clears RAM


def from_uf2(uf2: bytes, chip: str = "rp2040") -> bytes:
    """Return the program as it will lie in flash. Blocks for other chips are passed over."""
    if len(uf2) % _BLOCK.size:
        raise Refused("it is not a whole UF2 file")
    pages, numbers, totals = {}, set(), set()
    for first, _, address, size, number, total, family, data, last in _BLOCK.iter_unpack(uf2):
        if (first, last) == (_FIRST_MAGIC, _LAST_MAGIC) and family in FAMILIES[chip]:
            offset = address - FLASH_ADDRESS
            if size != _PAGE_BYTES or offset % _PAGE_BYTES or offset in pages:
                raise Refused("its blocks are not distinct pages of flash")
            pages[offset] = data[:size]
            numbers.add(number)
            totals.add(total)
    if totals != {len(numbers)} or min(pages) != 0 or max(pages) >= _MOST_FLASH_BYTES:
        raise Refused(f"it is not a whole UF2 file for the {chip.upper()}'s flash")
    program = bytearray(b"\xff" * (max(pages) + _PAGE_BYTES))
    for offset, data in pages.items():
        program[offset : offset + _PAGE_BYTES] = data
    return bytes(program)


def to_uf2(program: bytes) -> bytes:
    """Return a file for an RP2040 that is safe to interrupt.

    The boot ROM starts a program only if its first page has the right checksum. That page is
    erased with the first block and written by the last, so a Pico that loses power in between
    offers its drive again by itself.
    """
    (family,) = FAMILIES["rp2040"]
    pages = [program[at : at + _PAGE_BYTES] for at in range(0, len(program), _PAGE_BYTES)]
    return b"".join(
        _BLOCK.pack(
            *(_FIRST_MAGIC, _HAS_FAMILY, FLASH_ADDRESS + number * _PAGE_BYTES, _PAGE_BYTES),
            *(number, len(pages), family, pages[number], _LAST_MAGIC),
        )
        for number in (*range(1, len(pages)), 0)
    )


def as_image(program: bytes) -> Image:
    return Image([Segment(FLASH_ADDRESS, bytearray(program))])


def filesystem(program: bytes) -> range:
    """Return the offsets in flash at which this program keeps its files, as it tells picotool."""
    image = as_image(program)

    def declared() -> Iterator[range]:
        for entry in image.find(_BLOCK_DEVICE, align=1):
            name, address, size = image.words(entry + len(_BLOCK_DEVICE), 3)
            if name in image.find(b"MicroPython\0", align=1):
                yield range(address - FLASH_ADDRESS, address - FLASH_ADDRESS + size)

    return only(declared(), "the place of the filesystem")


def python_heap(image: Image) -> PythonHeap:
    """The heap runs from the end of what crt0 clears to the end of RAM."""
    candidates = (
        PythonHeap(range(start, RAM.stop), pointer, cleared_until)
        for cleared_until in _START_UP
        if (start := image.word(cleared_until)) in RAM
        for pointer in image.find_word(start, RAM.stop)
        if pointer not in _START_UP
    )
    return only(candidates, "the start of Python's heap")


def freeze(program: bytes, modules: Mapping[str, bytes], spare: Sequence[Set[str]] = ()) -> bytes:
    """Return an RP2040's program with modules frozen in. It ends before the filesystem starts."""
    image = as_image(program)
    start = len(program) + -len(program) % _SECTOR_BYTES
    room, heap = filesystem(program).start - start, python_heap(image)
    space = freezer.Space(FLASH_ADDRESS + start, room, heap.memory.start)
    frozen = freezer.freeze(image, modules, space, spare)
    if len(frozen.data) > room:
        raise Refused(
            f"Midge takes {len(frozen.data) >> 10} KiB, and it leaves {room >> 10} KiB "
            "before the filesystem"
        )
    # Thumb code loads each address from a word beside it, so no instruction has to change.
    references = {old: list(image.find_word(old)) for old in frozen.moves}
    for old, places in references.items():
        if not (places and all(_is_loaded_by_code(image, place) for place in places)):
            raise Refused(f"it refers to the table at {old:#x} in a way that is not understood")
        for place in places:
            image.set_word(place, frozen.moves[old])
    for place in heap.pointer, heap.cleared_until:
        image.set_word(place, heap.memory.start + freezer.RAM_BYTES)
    return bytes(image.segments[0].data).ljust(start, b"\xff") + frozen.data


def _is_loaded_by_code(image: Image, place: int) -> bool:
    """Tell a word that an instruction loads from data that only happens to have its value."""
    for at in range(max(FLASH_ADDRESS, place - 1024), place, 2):
        distance, opcode = image.read(at, 2)
        if opcode & ~7 == _LOAD_LITERAL and (at + 4 & ~3) + 4 * distance == place:
            return True
    return False
