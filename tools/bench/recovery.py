"""Recovery on the emulated Pico: a 512 KiB store, full of 64-byte messages."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from midge import Broker
from tools.bench import DEVICE, Figure
from tools.pico.emulator import Pico, flash_image, frozen_program

_SIZE = 512 << 10


def _settings(path: str) -> dict[str, object]:
    return {"store": {"path": path, "size": _SIZE}, "uplink": {"via": [], "quota": _SIZE}}


def _fill(folder: Path) -> int:
    broker = Broker(_settings(str(folder)))
    broker.node.log = len  # It is meant to fill up, so the warning is no news.
    count = 0
    while broker.publish(f"site/shed/sensor/{count:07}", bytes(64)):
        count += 1
    broker.close()
    return count


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        count = _fill(Path(scratch))
        settings = json.dumps(_settings("store")).encode()
        image = flash_image(
            {"store": Path(scratch), "midge.json": settings}, program=frozen_program()
        )
    script = (DEVICE / "recovery.py").read_text()
    with Pico(image) as pico:
        pico.run(script)  # The first start also creates the segments that were never used.
        loading, opening = (int(ms) / 1000 for ms in pico.run(script).split())
    where = "emulated Pico"
    yield Figure(f"recovery of {count} messages", opening, "s", where, at_most=3)
    yield Figure("loading the code, before that", loading, "s", where)
