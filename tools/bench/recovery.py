"""An outage: how many readings a Pico keeps, how fast it starts with them, and how it floods."""

import json
from collections.abc import Iterator
from typing import Any

from tools.bench import DEVICE, Figure
from tools.flash.nor import BLOCK_BYTES
from tools.kit.rig import Rig
from tools.pico.emulator import Pico, flash_image, frozen_program

_PICO_SEGMENTS = 317
_PICO_W_SEGMENTS = 187
_TOPICS = [f"greenhouse/bed{number}/moisture" for number in range(4)]
_UPLINK: dict[str, Any] = {"via": [], "export": ["#"]}
_ON_PICO = "emulated Pico"


def _fill(segments: int, payload_bytes: int, qos: int = 1, retain: bool = False) -> Rig:
    """Publish a reading a minute, each with a commit of its own, until the spool is full."""
    rig = Rig(segments, uplink=_UPLINK)
    (spool,) = rig.node.backlogs(b"U")
    count = 0
    while spool.count == count:
        rig.turn(60_000)
        topic, payload = _TOPICS[count % len(_TOPICS)], b"%*d" % (payload_bytes, count % 99_999)
        rig.broker.publish(topic, payload, qos=qos, retain=retain)
        count += 1
    rig.broker.close()
    return rig


def _count(rig: Rig) -> int:
    return rig.node.backlogs(b"U")[0].count


def _pico_with(rig: Rig) -> Pico:
    memory = rig.flash.snapshot()
    files = {
        f"store/{at // BLOCK_BYTES:05d}.seg": memory[at : at + BLOCK_BYTES]
        for at in range(0, len(memory), BLOCK_BYTES)
    }
    settings = {"store": {"path": "store", "size": len(memory)}, "uplink": _UPLINK}
    files["midge.json"] = json.dumps(settings).encode()
    return Pico(flash_image(files, program=frozen_program()))


def _recovery(pico: Pico, name: str, count: int) -> Figure:
    milliseconds, found = map(int, pico.run((DEVICE / "recovery.py").read_text()).split())
    if found != count:
        raise RuntimeError(f"{found} messages were recovered, out of {count}")
    return Figure(f"recovery of {count:,} {name}", milliseconds / 1000, "s", _ON_PICO, at_most=2)


def _flood(pico: Pico, name: str, *arguments: object) -> Figure:
    script = (DEVICE / "flood.py").read_text() + f"\nmain(*{arguments!r})"
    longest = float(pico.run(script))
    return Figure(f"longest turn, {name}", longest, "s", _ON_PICO, at_most=0.3)


def measure() -> Iterator[Figure]:
    rig = _fill(_PICO_W_SEGMENTS, 100)
    yield Figure("100-byte readings kept on a Pico W", _count(rig), "", "model", at_least=5500)
    for name, retain in ("5-byte readings", False), ("retained 5-byte readings", True):
        rig = _fill(_PICO_SEGMENTS, 5, retain=retain)
        yield Figure(f"{name} kept on a Pico", _count(rig), "", "model", at_least=60_000)
        with _pico_with(rig) as pico:
            yield _recovery(pico, name, _count(rig))
            yield _flood(pico, f"retained values flooding a store full of {name}", 1, True)
    with _pico_with(_fill(_PICO_SEGMENTS, 64, qos=0)) as pico:
        yield _flood(pico, "Direct messages flooding a store full of Direct ones", 0, False)
        yield _flood(pico, "Guaranteed messages flooding that store", 1, False)
