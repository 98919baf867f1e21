"""Sizes lwIP's memory for a site, and links it again in a Pico W's program.

MicroPython compiles in room for five TCP connections. Here all of lwIP's pools, its send memory
and its ARP table get new sizes and addresses: in the RAM that they had, as far as that goes, and
then at the start of Python's heap. Only constants change. The program keeps its length, and
nothing in flash moves.
"""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from midge_host.build import lwip_layout as stock
from midge_host.build.image import Refused
from midge_host.build.lwip_layout import ArpTable, Layout, SendMemory
from midge_host.build.rp2 import FLASH_ADDRESS, as_image

MOST_CLIENTS = 24  # Larger pools take the heap that more clients would need.

# The SHA-256 of each official program that has carried 24 clients' traffic after this edit.
_KNOWN = {
    "47ab1e2627b59dbcecb77710f1a6d4ebda15d3e9e6be1382322d605de76391e2",  # RPI_PICO_W 1.28.0
    "ec0e043a3f1e197ce7893c3813d83b5e108f676584ece4ce25dc2229123e6894",  # RPI_PICO_W 1.25.0
}

_MOST_SEND_BYTES = 64000  # Beyond this, lwIP is compiled with wider links between blocks.
_MOST_ARP_ENTRIES = 127  # Beyond this, it is compiled with a wider index.
_LEAST_PYTHON_HEAP_BYTES = 96 * 1024


@dataclass(frozen=True)
class Pools:
    clients: int
    connections: int
    segments: int
    send_bytes: int
    receive_buffers: int
    arp_entries: int

    @classmethod
    def for_clients(cls, clients: int | None) -> Self:
        """Return pools for `limits.clients`. As everywhere, that is a limit and not a demand."""
        clients = min(clients or MOST_CLIENTS, MOST_CLIENTS)
        return cls(
            clients=clients,
            # When all devices restart at once, each connects before its old connection has ended.
            # Those that have taken over free their old ones for the rest.
            connections=clients + max(2 * clients // 3, 4),
            segments=max(6 * clients + 16, stock.SEGMENTS.items),
            # At its largest this just fits where the stock pools were, and so costs no heap.
            send_bytes=max((576 * clients + 4096) & ~0xFF, stock.SEND_BYTES),
            # A packet holds a whole buffer until it is read, and all clients may send at once.
            # The others are for a link's datagram, and for an acknowledgement passing through.
            receive_buffers=max(clients + 2, stock.RECEIVE_BUFFERS.items),
            arp_entries=clients + 16,  # also the router, the bridge and other boards
        )

    def constants(self) -> dict[str, int]:
        """Return what the firmware needs to know, as it stands in `midge_image`."""
        return {
            "CLIENTS": self.clients,
            "CONNECTIONS": self.connections,
            "SEGMENTS": self.segments,
            "SEND_BYTES": self.send_bytes,
            "RECEIVE_BUFFERS": self.receive_buffers,
        }


def is_known(program: bytes) -> bool:
    """Tell whether this very program, still unedited, has been tried with larger pools."""
    return hashlib.sha256(program).hexdigest() in _KNOWN


def enlarge(program: bytes, pools: Pools) -> bytes:
    """Return the program, which starts at the first byte of flash, with these pools."""
    layout = Layout(as_image(program))
    items = {pool: pool.shape.items for pool in layout.pools} | {
        layout.connections: pools.connections,
        layout.segments: pools.segments,
        layout.receive_buffers: pools.receive_buffers,
    }
    sizes = [
        pools.send_bytes + stock.SEND_END_BYTES,
        pools.arp_entries * stock.ARP_TABLE.item_bytes,
        *(pool.shape.item_bytes * number for pool, number in items.items()),
    ]
    heap = layout.python_heap
    (send_address, arp_address, *addresses), heap_start = _pack(sizes, layout.memory, heap.memory)

    edited = bytearray(program)
    _move_send_memory(edited, layout.send_memory, send_address, pools.send_bytes)
    _move_arp_table(edited, layout.arp_table, arp_address, pools.arp_entries)
    for (pool, number), address in zip(items.items(), addresses, strict=True):
        _write(edited, pool.descriptor, "<HHI", pool.shape.item_bytes, number, address)
    for place in heap.pointer, heap.cleared_until:
        _write(edited, place, "<I", heap_start)
    return bytes(edited)


def _pack(sizes: list[int], vacated: Iterable[range], heap: range) -> tuple[list[int], int]:
    """Return an address for each size, and where the heap then starts. The largest go first."""
    gaps: list[range] = []
    for memory in vacated:
        start = gaps.pop().start if gaps and gaps[-1].stop == memory.start else memory.start
        gaps.append(range(start, memory.stop))
    gaps.append(heap[:-_LEAST_PYTHON_HEAP_BYTES])
    gaps = [gap[-gap.start % 4 :] for gap in gaps]  # Every size is a whole number of words.

    addresses = [0] * len(sizes)
    for index, size in sorted(enumerate(sizes), key=lambda each: -each[1]):
        fitting = next((number for number, gap in enumerate(gaps) if len(gap) >= size), None)
        if fitting is None:
            raise Refused(f"the pools would leave Python under {_LEAST_PYTHON_HEAP_BYTES} bytes")
        addresses[index] = gaps[fitting].start
        gaps[fitting] = gaps[fitting][size:]
    return addresses, gaps[-1].start


def _move_send_memory(program: bytearray, memory: SendMemory, address: int, size: int) -> None:
    shift = size.bit_length() - 8
    if not stock.SEND_BYTES <= size <= _MOST_SEND_BYTES or size % (1 << shift):
        raise Refused(f"its code cannot hold {size} as the size of lwIP's send memory")
    _write(program, memory.pointer, "<I", address + 3)
    _write(program, memory.links, "<HH", size, size)
    for movs, lsls in memory.sizes:
        _write(program, movs, "B", size >> shift)
        registers = program[lsls - FLASH_ADDRESS] & 0x3F
        _write(program, lsls, "<H", shift << 6 | registers)


def _move_arp_table(program: bytearray, table: ArpTable, address: int, entries: int) -> None:
    if not 0 < entries <= _MOST_ARP_ENTRIES:
        raise Refused(f"its code cannot hold {entries} as the size of lwIP's ARP table")
    for place in table.pointers:
        _write(program, place, "<I", address)
    for place in table.bounds:
        program[place - FLASH_ADDRESS] += entries - stock.ARP_TABLE.items


def _write(program: bytearray, place: int, form: str, *values: int) -> None:
    struct.pack_into(form, program, place - FLASH_ADDRESS, *values)
