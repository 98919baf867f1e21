"""Enlarged network pools, against the linker's symbols, the compiler and the running stack."""

import random
import re
import socket
import struct
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise

import pytest

from midge_host.build import pools
from midge_host.build.image import Refused
from midge_host.build.lwip_layout import RAM, Layout
from midge_host.build.pools import MOST_CLIENTS, Pools
from midge_host.build.rp2 import FLASH_ADDRESS, as_image
from midge_host.common.waiting import wait_until
from tests.boards.relink import compile_with
from tools.pico import install
from tools.pico.emulator import Pico, flash_image
from tools.pico.network import BOARD, Network

SITE = Pools.for_clients(None)
on_pico_w = pytest.mark.pico_w

ECHO = b"""
import machine, network, select, socket

wifi = network.WLAN(network.STA_IF)
wifi.active(True)
wifi.connect("site", "password")
# If lwIP shared any RAM with Python, this would write over it, or be written over.
ballast = []
try:
    while True:
        ballast.append(b"\\xa5" * 500)
except MemoryError:
    for _ in range(40):
        ballast.pop()
listener, poller = socket.socket(), select.poll()
listener.bind(("0.0.0.0", 7))
listener.listen(64)
poller.register(listener, select.POLLIN)
while True:
    for ready, _ in poller.poll():
        if ready is listener:
            poller.register(listener.accept()[0], select.POLLIN)
        elif (data := ready.recv(800)) == b"?":
            intact = all(each == b"\\xa5" * 500 for each in ballast)
            states = [machine.mem8[ARP_TABLE + 24 * entry + 20] for entry in range(40)]
            ready.send(bytes([intact, 40 - states.count(0)]))
        else:
            ready.sendall(data)
"""


@pytest.fixture(scope="module")
def program():
    return install.firmware("pico-w").read_bytes()


@pytest.fixture(scope="module")
def symbols():
    """Map each name in the ELF file to the addresses that it covers."""
    elf = install.firmware("pico-w").with_suffix(".elf")
    listing = subprocess.check_output(["arm-none-eabi-nm", "--portability", elf], text=True)
    rows = (line.split() for line in listing.splitlines())
    return {
        name: range(int(start, 16), int(start, 16) + sum(int(each, 16) for each in size))
        for name, _, start, *size in (row for row in rows if len(row) > 2)
    }


def words(program):
    return struct.unpack_from(f"<{len(program) // 4}I", program)


def is_moved(name):
    is_pool = name.startswith("memp_memory_") and "MDNS" not in name  # mDNS keeps its own.
    return is_pool or name in ("ram_heap", "arp_table")


def patched(program, place, data):
    offset = place - FLASH_ADDRESS
    return program[:offset] + data + program[offset + len(data) :]


def test_the_default_is_24_clients_and_a_limit_only_lowers_it():
    wanted = None, 1, 12, 1000
    assert [Pools.for_clients(each).clients for each in wanted] == [24, 1, 12, 24]


@pytest.mark.parametrize(
    "program", [b"", bytes(4096), random.Random(1).randbytes(100_001)], ids=len
)
def test_what_is_no_firmware_is_refused(program):
    assert not pools.is_known(program)
    with pytest.raises(Refused, match="no candidates"):
        pools.enlarge(program, SITE)


@on_pico_w
def test_what_is_found_is_what_the_symbols_name(program, symbols):
    image = as_image(program)
    layout = Layout(image)
    listed = symbols["memp_pools"]
    assert {pool.descriptor for pool in layout.pools} == set(map(image.word, listed[::4]))
    assert layout.connections.memory == symbols["memp_memory_TCP_PCB_base"]
    assert layout.segments.memory == symbols["memp_memory_TCP_SEG_base"]
    assert layout.receive_buffers.memory == symbols["memp_memory_PBUF_POOL_base"]
    assert all(pool.memory in symbols.values() for pool in layout.pools)
    assert set(layout.send_memory.memory) <= set(symbols["ram_heap"])
    assert layout.arp_table.memory == symbols["arp_table"]
    heap = layout.python_heap
    assert heap.memory == range(symbols["__GcHeapStart"].start, symbols["__GcHeapEnd"].start)
    assert heap.pointer in symbols["main"]
    assert image.word(heap.cleared_until - 4) == symbols["__bss_start__"].start


@on_pico_w
def test_the_edit_matches_lwip_compiled_with_those_sizes(tmp_path):
    # Above ten entries the compiler gives etharp_tmr another register, and all later code moves.
    sized = replace(SITE, arp_entries=9)
    stock, compiled = compile_with(sized, tmp_path)
    edited = pools.enlarge(stock, sized)
    # The two differ only in where they put things in RAM. The SDK's copy of its boot loader
    # is named by its distance from flash.
    differing = [
        hex(FLASH_ADDRESS + 4 * index)
        for index, (ours, theirs) in enumerate(zip(words(edited), words(compiled), strict=True))
        if ours != theirs
        and not any(ours + base in RAM and theirs + base in RAM for base in (0, FLASH_ADDRESS))
    ]
    assert differing == []


@on_pico_w
@pytest.mark.parametrize("clients", [1, 4, 8, 17, 23, MOST_CLIENTS])
def test_all_that_moves_has_ram_of_its_own(program, symbols, clients):
    sized = Pools.for_clients(clients)
    before, after = as_image(program), as_image(pools.enlarge(program, sized))
    layout = Layout(before)
    placed = [
        (after.word(layout.send_memory.pointer) - 3, sized.send_bytes + 8),
        (after.word(layout.arp_table.pointers[0]), sized.arp_entries * 24),
    ]
    for pool in layout.pools:
        size, items, address = struct.unpack("<HHI", after.read(pool.descriptor, 8))
        placed.append((address, size * items))
    assert all(address % 4 == 0 for address, _ in placed)

    staying = [
        memory
        for name, memory in symbols.items()
        if memory and memory.start in RAM and not is_moved(name)
    ]
    heap = range(after.word(layout.python_heap.pointer), RAM.stop)
    moved = [range(address, address + size) for address, size in placed]
    ordered = sorted({*staying, *moved, heap}, key=lambda memory: memory.start)
    assert all(one.stop <= other.start for one, other in pairwise(ordered))
    assert after.word(layout.python_heap.cleared_until) == heap.start


@on_pico_w
def test_no_code_still_names_what_has_moved(program, symbols):
    elf = install.firmware("pico-w").with_suffix(".elf")
    listing = subprocess.check_output(["arm-none-eabi-objdump", "-dj.text", elf], text=True)
    moved = [symbols[name] for name in symbols if is_moved(name)]
    naming = {
        int(place, 16)
        for place, value in re.findall(r"^(\w+):.*\.word\t0x(200\w{5})$", listing, re.MULTILINE)
        if any(int(value, 16) in memory for memory in moved)
    }
    layout = Layout(as_image(program))
    assert naming == {layout.send_memory.pointer, *layout.arp_table.pointers}


@on_pico_w
def test_a_site_takes_under_30_kb_of_the_heap(program):
    heap = Layout(as_image(program)).python_heap
    assert as_image(pools.enlarge(program, SITE)).word(heap.pointer) - heap.memory.start < 30_000


@on_pico_w
def test_whatever_is_missing_doubled_or_unfamiliar_is_refused(program):
    image = as_image(program)
    layout = Layout(image)
    send, arp, heap = layout.send_memory, layout.arp_table, layout.python_heap
    nop, whole = b"\xc0\x46", program + bytes(-len(program) % 4)
    damaged = {
        "edited before": pools.enlarge(program, SITE),
        "cut short": program[: layout.connections.descriptor - FLASH_ADDRESS],
        "other connections": patched(program, layout.connections.descriptor, b"\xc8"),
        "other buffers": patched(program, layout.receive_buffers.descriptor + 2, b"\x20"),
        "overlapping pools": patched(
            program, layout.segments.descriptor + 4, struct.pack("<I", send.memory.start)
        ),
        "two pools of connections": whole + image.read(layout.connections.descriptor, 12),
        "two lists of pools": whole + struct.pack("<I", layout.connections.descriptor),
        "two mem_inits": whole + image.read(send.links, 4),
        "send memory named elsewhere": whole + image.read(send.pointer, 4),
        "ARP table named elsewhere": whole + image.read(arp.pointers[0], 4),
        "ARP table named in its middle": patched(
            program, arp.pointers[2] + 4, struct.pack("<I", arp.memory.start + 20)
        ),
        "two heaps": whole + image.read(heap.pointer, 8),
        "a heap for C": patched(program, heap.pointer, struct.pack("<I", heap.memory.start + 4096)),
    }
    for place in (*arp.bounds, *(each for pair in send.sizes for each in pair)):
        damaged[f"no instruction at {place:#x}"] = patched(program, place, nop)

    def is_refused(program):
        try:
            pools.enlarge(program, SITE)
        except Refused:
            return True
        return False

    assert [name for name, each in damaged.items() if not is_refused(each)] == []


@on_pico_w
@pytest.mark.parametrize(
    "sizes",
    [{"send_bytes": 17_924}, {"send_bytes": 65_536}, {"arp_entries": 128}, {"connections": 600}],
    ids=str,
)
def test_sizes_that_the_program_cannot_hold_are_refused(program, sizes):
    with pytest.raises(Refused, match=r"cannot hold|would leave"):
        pools.enlarge(program, replace(SITE, **sizes))


@on_pico_w
def test_every_connection_carries_data_beside_a_full_python_heap(program):
    edited = pools.enlarge(program, SITE)
    arp_table = as_image(edited).word(Layout(as_image(program)).arp_table.pointers[0])
    main = b"ARP_TABLE = %d" % arp_table + ECHO
    image = flash_image({"main.py": main}, board="pico-w", program=edited)
    with Network() as network, Pico(image, network), ExitStack() as stack:
        devices = [network.add_device() for _ in range(SITE.clients)]

        def connect(number):
            source = devices[number % len(devices)], 0
            return stack.enter_context(socket.create_connection((BOARD, 7), 120, source))

        def first():
            try:
                return connect(0)
            except OSError:  # The board has not joined yet.
                return None

        clients = [wait_until(first, "the echo server", 120)]
        clients += map(connect, range(1, SITE.connections))
        for group in clients[: SITE.clients], clients[SITE.clients :]:
            sent = [random.randbytes(400) for _ in group]
            for client, data in zip(group, sent, strict=True):
                client.sendall(data)
            assert [client.makefile("rb").read(400) for client in group] == sent
        clients[0].sendall(b"?")
        intact, addresses_known = clients[0].recv(2)
        assert intact
        assert addresses_known >= len(devices)
