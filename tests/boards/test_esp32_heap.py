"""heap.claim(), against a model of the way that MicroPython's heap grows on an ESP32."""

import runpy
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from midge.board import heap

INTERNAL, PSRAM = 1 << 11, 1 << 10
# The first heap and the free blocks, with the radio on. The first two were seen in an emulator.
CHIPS = {
    "esp32": (56_000, [2_300, 98_304]),
    "c3": (64_000, [5_800, 110_592]),
    "s3": (64_000, [7_000, 30_000, 180_000]),
    "radio off": (56_000, [14_336, 11_264, 110_592]),
    "nothing to spare": (56_000, [50_000]),
}


class Memory:
    """Stands in for the modules gc, esp32 and _thread at once."""

    def __init__(self, size, blocks, psram=0, withheld=0):
        self.size, self.blocks, self.psram, self.withheld = size, list(blocks), psram, withheld
        self.used = self.live = 4_000
        self.stack, self.stacks = 0, []

    def offer(self):
        return max([*self.blocks, self.psram]) - self.withheld

    def allocate(self, count):
        self.used += count + 16
        if self.used > self.size:
            growth = min(self.offer(), self.size)
            assert growth >= 2048, "MemoryError"
            self.blocks[self.blocks.index(max(self.blocks))] -= growth
            self.size += growth

    def collect(self):
        self.used = self.live

    def mem_alloc(self):
        return self.used

    def mem_free(self):
        return self.size - self.used + self.offer()

    def idf_heap_info(self, kind):
        free = self.blocks * (not kind & PSRAM)
        free += [self.psram] * bool(self.psram and not kind & INTERNAL)
        return [(each, each, each, 0) for each in free]

    def allocate_lock(self):
        return nullcontext()

    def stack_size(self, size=0):
        self.stack, before = size, self.stack
        return before

    def start_new_thread(self, function, arguments):
        place = next(place for place, free in enumerate(self.blocks) if free >= self.stack)
        self.blocks[place] -= self.stack
        self.stacks.append((place, self.stack))

    def sleep(self, seconds):
        while self.stacks:
            place, size = self.stacks.pop()
            self.blocks[place] += size


@pytest.fixture
def on_board(monkeypatch):
    def load(memory):
        monkeypatch.setitem(sys.modules, "esp32", memory)
        monkeypatch.setitem(sys.modules, "midge_image", memory if memory.withheld else None)
        names = runpy.run_path(heap.__file__)["claim"].__globals__
        names.update(_gc=memory, gc=memory, time=memory, bytearray=memory.allocate)
        names.update(sys=SimpleNamespace(platform="esp32"))
        for name in "allocate_lock", "stack_size", "start_new_thread":
            monkeypatch.setattr(f"_thread.{name}", getattr(memory, name))
        return SimpleNamespace(**names)

    return load


@pytest.mark.parametrize("more", [0, 20_000])
@pytest.mark.parametrize("withheld", [0, heap.NETWORK_BYTES], ids=["plain", "frozen"])
@pytest.mark.parametrize("chip", CHIPS)
def test_the_network_keeps_its_share_and_python_gets_the_rest(on_board, chip, withheld, more):
    memory = Memory(*CHIPS[chip], withheld=withheld)
    before, share = sum(memory.blocks), heap.NETWORK_BYTES + more
    board = on_board(memory)
    for _ in range(2):
        board.claim(more)
        left = board.system()["free"]
        assert left >= min(before, share)
        # A frozen image counts the network's share in the largest block alone.
        assert (board.system()["largest"] if withheld else left) < share + (8 << 10)
        assert (board.size(), board.free()) == (memory.size, memory.size - memory.live)
    assert (memory.stacks, memory.stack) == ([], 0)


def test_with_psram_the_heap_is_left_to_grow_into_most_of_that(on_board):
    memory = Memory(*CHIPS["esp32"], psram=4 << 20)
    board = on_board(memory)
    board.claim()
    assert 3 << 20 < board.free() < 4 << 20
    assert (memory.size, board.system()["free"]) == (56_000, 100_604)


def test_the_lowest_system_heap_is_remembered(on_board):
    memory = Memory(*CHIPS["esp32"])
    board = on_board(memory)
    for free in 40_000, 9_000, 30_000:
        memory.blocks = [1_000, free]
        figures = board.system()
    assert figures == {"free": 31_000, "largest": 30_000, "lowest": 10_000}
