"""A store that takes most of 16 MB of flash: `fill IMAGE MESSAGES`, then `open IMAGE FREE`."""

import gc
import sys

import vfs

from midge import Broker
from midge.store.folder import segment_path
from tools.flash.littlefs import Board

BLOCKS, SEGMENTS = 3584, 2688
ERASED = b"\xff" * 4096
SETTINGS = {
    "store": {"path": "store"},
    "queues": [{"name": "all", "filters": ["#"], "quota": SEGMENTS * 4096}],
    "limits": {"buffer_bytes": 1024, "burst_bytes": 0},
}
STORE_MODULES = "store.blockmap", "store.inplace", "store.mount", "store.recovery"
OTHER_MODULES = (
    "broker",
    "assemble",
    "features.health.reporter",
    "features.messaging.messaging",
)


class PartitionInFile:
    """Unlike the NOR model, it takes no heap."""

    TYPE_DATA = 1

    def __init__(self, file):
        self.file = file

    def find(self, kind, label):
        return [self]

    def info(self):
        return (1, 129, 0x200000, BLOCKS * 4096, "vfs", False)

    def readblocks(self, block, buffer, offset):
        self.file.seek(block * 4096 + offset)
        self.file.readinto(buffer)

    def writeblocks(self, block, buffer, offset):
        self.file.seek(block * 4096 + offset)
        self.file.write(buffer)

    def ioctl(self, operation, argument):
        if operation == 6:
            self.writeblocks(argument, ERASED, 0)
        return {4: BLOCKS, 5: 4096}.get(operation, 0)


def board_with(flash):
    board = Board("esp32", 2)
    board.flash = board.Partition = flash
    return board


def fill(flash, messages):
    for block in range(BLOCKS):
        flash.ioctl(6, block)
    vfs.VfsLfs2.mkfs(flash)
    quick = vfs.VfsLfs2(flash, readsize=1024, lookahead=512, mtime=False)
    quick.mkdir("/store")
    for index in reversed(range(SEGMENTS)):  # littlefs then finds each name's place at once.
        with quick.open(segment_path("/store", index), "wb") as file:
            file.write(ERASED)
    with board_with(flash):
        broker = Broker(SETTINGS)
        for _ in range(messages):
            assert broker.publish("reading", bytes(900), qos=1)
        broker.close()


def leave_only(free_bytes):
    """Fill the heap but for one gap, as if the code that is loaded were frozen."""
    gap, ballast = bytearray(free_bytes), None
    for size in 4096, 256, 0:
        try:
            while True:
                ballast = (ballast, bytearray(size)) if size else (ballast,)
        except MemoryError:
            pass
    del gap
    return ballast


def reopen(flash, free_bytes):
    with board_with(flash):
        for name in STORE_MODULES + OTHER_MODULES:
            __import__("midge." + name)
        loaded = list(sys.modules.values())  # so that releasing them frees nothing
        ballast = leave_only(free_bytes)
        gc.collect()
        broker = Broker(SETTINGS)
        for _ in range(200):
            assert broker.publish("reading", bytes(900), qos=1)
        (queue,) = broker.node.backlogs(b"Q")
        print(broker.node.store.size, queue.count)
        assert loaded and ballast


with open(sys.argv[2], "r+b") as image:
    {"fill": fill, "open": reopen}[sys.argv[1]](PartitionInFile(image), int(sys.argv[3]))
