"""Finds where a Pico W's linked program states the sizes and addresses of lwIP's memory.

The program has no symbols, so each part is known by its shape. A part that is missing, appears
twice or is compiled in an unfamiliar way is refused. A place is in flash, and an address is in
RAM. Nothing here edits.
"""

import struct
from collections import defaultdict
from dataclasses import dataclass
from itertools import count, takewhile
from typing import NamedTuple

from midge_host.build.image import Image, Refused, Unmapped, only
from midge_host.build.rp2 import RAM, python_heap


class Shape(NamedTuple):
    item_bytes: int
    items: int


# What MicroPython compiles in.
CONNECTIONS = Shape(196, 5)
SEGMENTS = Shape(16, 32)
RECEIVE_BUFFERS = Shape(892, 16)
ARP_TABLE = Shape(24, 10)
SEND_BYTES = 8000
SEND_END_BYTES = 8  # An empty block follows the send memory.

_DESCRIPTOR = struct.Struct("<HHII")  # struct memp_desc: size, num, base and tab

# Thumb's instructions with a constant in the low byte, and a register in the next three bits.
_MOVS, _CMP = 0x2000, 0x2800
_WITHOUT_REGISTER = 0xF8FF

_MEM_INIT_BYTES = 56  # its code, which lies before its constants
_MEM_C_BYTES = 800
_USES_OF_SEND_BYTES = 10
_SEND_SHIFT = 5  # The code makes 8000 as 250 << 5.

_ETHARP_C_BYTES = 2000
_FIND_ENTRY_COMPARISONS = 6
_ARP_FUNCTIONS_WITHOUT_A_LOOP = 5  # of those that name the table; etharp_find_entry counts here


@dataclass(frozen=True)
class Pool:
    """One of lwIP's pools of equal items. Only its descriptor knows where they are."""

    descriptor: int
    shape: Shape
    memory: range


@dataclass(frozen=True)
class SendMemory:
    """lwIP's own heap, which holds all that is sent until it is acknowledged."""

    memory: range
    pointer: int  # holds the address plus 3, which mem_init rounds down
    links: int  # holds the size twice, for the links of the last block
    sizes: list[tuple[int, int]]  # each `movs` and `lsls` that make the size in a register


@dataclass(frozen=True)
class ArpTable:
    memory: range
    pointers: list[int]
    bounds: list[int]  # instructions whose low byte is the number of entries, or one less


class Layout:
    def __init__(self, image: Image) -> None:
        self._image = image
        self.pools = self._find_pools()
        self.connections = self._pool(CONNECTIONS, "lwIP's pool of connections")
        self.segments = self._pool(SEGMENTS, "lwIP's pool of segments")
        self.receive_buffers = self._pool(RECEIVE_BUFFERS, "lwIP's pool of receive buffers")
        self.send_memory = self._find_send_memory()
        self.arp_table = self._find_arp_table()
        self.python_heap = python_heap(image)

        parts: list[Pool | SendMemory | ArpTable] = [*self.pools, self.send_memory, self.arp_table]
        self.memory = sorted((part.memory for part in parts), key=lambda memory: memory.start)
        following = [*self.memory[1:], self.python_heap.memory]
        if any(one.stop > other.start for one, other in zip(self.memory, following, strict=True)):
            raise Refused("what looks like lwIP's memory overlaps")

    def _find_pools(self) -> list[Pool]:
        """Read memp_pools: the run of pointers to descriptors around that of the connections."""
        shaped = self._image.find(struct.pack("<HH", *CONNECTIONS))
        descriptor = only(filter(self._pool_at, shaped), "lwIP's pool of connections")
        entry = only(self._image.find_word(descriptor), "lwIP's list of pools")
        pools: list[Pool] = []
        for places in count(entry, -4), count(entry + 4, 4):
            listed = (self._pool_at(self._image.word(place)) for place in places)
            pools += filter(None, takewhile(bool, listed))
        return pools

    def _pool_at(self, place: int) -> Pool | None:
        try:
            descriptor = self._image.read(place, _DESCRIPTOR.size)
        except Unmapped:
            return None
        size, items, address, free_list = _DESCRIPTOR.unpack(descriptor)
        if place % 4 or size % 4 or not (size and items and address in RAM and free_list in RAM):
            return None
        # lwIP adds three bytes, so that it can align the first item.
        return Pool(place, Shape(size, items), range(address, address + size * items + 3))

    def _pool(self, shape: Shape, what: str) -> Pool:
        return only((pool for pool in self.pools if pool.shape == shape), what)

    def _find_send_memory(self) -> SendMemory:
        """mem_init has five constants: ram_heap + 3, &ram, &ram_end, the links and &lfree."""
        links = only(self._image.find_word(SEND_BYTES << 16 | SEND_BYTES), "lwIP's mem_init")
        heap, ram, ram_end, _, lfree = self._image.words(links - 12, 5)
        if not all(address in RAM for address in (heap, ram, ram_end, lfree)):
            raise Refused("its mem_init is compiled in an unfamiliar way")
        pointer = only(self._image.find_word(heap), "the address of lwIP's send memory")
        # Each function that needs the size also names `ram`, in the constants behind its code.
        code = range(links - _MEM_INIT_BYTES, max(self._image.find_word(ram)), 2)
        if code.stop - code.start > _MEM_C_BYTES:
            raise Refused("its mem.c is compiled in an unfamiliar way")
        loads = self._instructions(code, _MOVS | SEND_BYTES >> _SEND_SHIFT)
        if len(loads) != _USES_OF_SEND_BYTES:
            raise Refused(f"its mem.c loads its size {len(loads)} times, not {_USES_OF_SEND_BYTES}")
        memory = range(heap & ~3, (heap & ~3) + SEND_BYTES + SEND_END_BYTES)
        return SendMemory(memory, pointer, links, [(at, self._shift_after(at)) for at in loads])

    def _shift_after(self, movs: int) -> int:
        register = self._image.half(movs) >> 8 & 7
        lsls = _SEND_SHIFT << 6 | register << 3 | register
        near = range(movs + 2, movs + 16, 2)  # The compiler puts other work between the two.
        return only((place for place in near if self._image.half(place) == lsls), "a size in mem.c")

    def _find_arp_table(self) -> ArpTable:
        naming: dict[int, list[int]] = defaultdict(list)
        for segment in self._image.segments:
            words = self._image.words(segment.address, len(segment.data) // 4)
            for index, word in enumerate(words):
                if word in RAM:
                    naming[word].append(segment.address + 4 * index)
        candidates = (self._arp_table_at(*each) for each in naming.items())
        table = only(filter(None, candidates), "lwIP's ARP table")
        # A pointer to one of its fields would be left behind by the move.
        for address in range(table.memory.start + 1, table.memory.stop):
            if any(table.pointers[0] < place < table.pointers[-1] for place in naming[address]):
                raise Refused("its etharp.c points into the middle of its table")
        return table

    def _arp_table_at(self, address: int, pointers: list[int]) -> ArpTable | None:
        """Only etharp.c names the table, once in each function that uses it.

        etharp_find_entry loads the number of entries once, and then compares with it. Each later
        function that loops over the table compares once more.
        """
        code = range(pointers[0], pointers[-1], 2)
        loops = len(pointers) - _ARP_FUNCTIONS_WITHOUT_A_LOOP
        if loops < 1 or code.stop - code.start > _ETHARP_C_BYTES:
            return None
        entries = ARP_TABLE.items
        loads = self._instructions(code, _MOVS | entries)
        comparisons = self._instructions(code, _CMP | entries, _CMP | entries - 1)
        if len(loads) != 1 or len(comparisons) != _FIND_ENTRY_COMPARISONS + loops:
            return None
        if not loads[0] < comparisons[0] < comparisons[-loops - 1] < pointers[1]:
            return None
        memory = range(address, address + entries * ARP_TABLE.item_bytes)
        return ArpTable(memory, pointers, loads + comparisons)

    def _instructions(self, code: range, *wanted: int) -> list[int]:
        return [place for place in code if self._image.half(place) & _WITHOUT_REGISTER in wanted]
