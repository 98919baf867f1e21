"""Counts erases on the NOR model under real littlefs, and prints the figures as JSON."""

import json

from tools.flash.littlefs import Board
from tools.kit.packets import PUBLISH, Delivery
from tools.kit.rig import Rig, Wire

TOPIC = b"site/greenhouse/temp/001"
PAYLOAD = bytes(64)


def append_to_a_file(port: str, count: int = 2000) -> float:
    with Board(port, 212) as board, open("/log", "ab") as file:
        before = sum(board.flash.erases)
        for _ in range(count):
            file.write(TOPIC + PAYLOAD)
            file.flush()
        return (sum(board.flash.erases) - before) / count


class Trial:
    """A publisher and a persistent subscriber, with one message between them at a time."""

    def __init__(self, port: str, segments: int, retained_bytes: int) -> None:
        self.rig = rig = Rig(segments, port)
        self.before = list(rig.flash.erases)
        self.received = 0
        self.publisher = Wire(rig)
        self.publisher.connect(b"sensor", False, True)
        self.consumer = Wire(rig, self._on_packet)
        self.consumer.connect(b"logger", True)
        self.consumer.subscribe(TOPIC, 1)
        rig.run_until_idle()
        topics = retained_bytes // 256  # Records of 256 bytes.
        for number in range(topics):
            self.publisher.publish(b"site/greenhouse/set/%04d" % number, bytes(201), 1, True)
            rig.run_until_idle()
        assert rig.node.store.retained.count == topics

    def erases_per_message(self, count: int) -> float:
        before, self.received = sum(self.rig.flash.erases), 0
        for _ in range(count):
            self.publisher.publish(TOPIC, PAYLOAD, 1)
            self.rig.run_until_idle()
        assert self.received == count
        return (sum(self.rig.flash.erases) - before) / count

    def most_and_mean(self, segments: int) -> "tuple[int, float]":
        erases = [self.rig.flash.erases[block] - then for block, then in enumerate(self.before)]
        return max(erases), sum(erases) / segments

    def _on_packet(self, kind: int, flags: int, body: bytes) -> None:
        if kind == PUBLISH:
            self.received += 1
            self.consumer.send(Delivery(5, flags, body).answer())


def steady(port: str, retained_bytes: int) -> float:
    trial = Trial(port, 128, retained_bytes)
    trial.erases_per_message(4000)  # Once round the store.
    # Long enough for the retained records to be moved for the sake of even wear.
    return trial.erases_per_message(40_000 if retained_bytes else 12_000)


def evenness() -> "tuple[int, float]":
    trial = Trial("rp2", 32, 65536)
    trial.erases_per_message(80_000)
    return trial.most_and_mean(32)


figures = {port: (steady(port, 0), append_to_a_file(port)) for port in ("rp2", "esp32")}
print(json.dumps({"plain": figures, "half": steady("rp2", 262144), "evenness": evenness()}))
