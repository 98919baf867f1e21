"""A store of format 1, often a full one, opened by today's broker with more room than it had."""

from binascii import crc32
from struct import pack

from midge.store.log import HEADER_BYTES, MAGIC
from tools.flash.nor import BLOCK_BYTES, ERASED_BLOCK, Noise
from tools.flash.workloads.mqtt import Readings
from tools.kit.rig import UNDER_LITTLEFS, Rig

_OLD_SEGMENTS = 16


class Upgrade(Readings):
    mix = Readings.mix + ("publish",) * 6 + ("resubscribe",)
    backlog_percent = 100
    segments = 20
    cuts_max = 150

    def first_image(self, storage: str, noise: Noise) -> bytes:
        if storage in UNDER_LITTLEFS:
            rig = Rig(self.segments, storage, **self.settings())
            rig.power_cycle(store={"size": _OLD_SEGMENTS * BLOCK_BYTES})
        else:
            rig = Rig(_OLD_SEGMENTS, storage, **self.settings())
        rig.node.store.log.repeats.note_written = int  # type: ignore[assignment]
        for _ in range(10 + noise.below(120)):
            self.step(rig, noise)
        rig.run_until_idle()
        self.publisher.wire = None
        for consumer in self.consumers:
            consumer.wire = None
        image = as_format_1(bytes(rig.disk.memory if storage == "disk" else rig.flash.memory))
        return image + ERASED_BLOCK * (self.segments - _OLD_SEGMENTS) * (storage == "nor")


def as_format_1(image: bytes) -> bytes:
    """Take away the counts, marks and summaries of an idle store that has no repeats."""
    blocks = []
    for start in range(0, len(image), BLOCK_BYTES):
        block = image[start : start + BLOCK_BYTES]
        if block.startswith(MAGIC):
            end = HEADER_BYTES
            while end + 2 < BLOCK_BYTES and block[end : end + 2] != b"\xff\xff":
                end += block[end] | block[end + 1] << 8
            source = bytes(4) if any(block[14:16]) else block[24:28]
            fields = b"\1" + block[9:12] + b"ours" + block[16:24] + source + block[28:HEADER_BYTES]
            header = MAGIC + pack("<I", crc32(fields)) + fields
            block = header + block[HEADER_BYTES:end] + ERASED_BLOCK[end:]
        blocks.append(block)
    return b"".join(blocks)


WORKLOADS = {"upgrade": Upgrade}
