"""Shows where an emulated Pico's cycles go, for each Python function.

    python -m tools.pico.profile QOS PER_WRITE MESSAGES [absent]

profiles one trial of the routing benchmark. Time spent waiting for the flash is not included.
"""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager

from mpremote.transport_serial import SerialTransport

from midge_host.build.firmware import compile_module
from tools.bench import DEVICE
from tools.pico import install
from tools.pico.emulator import Pico, flash_image, frozen_program

_ROWS = 60
_KINDS = {
    "look-ups": ("mp_map_lookup", "mp_obj_class_lookup", "qstr_hash", "find_qstr", "divmod_u32"),
    "heap": ("gc_",),
}


@contextmanager
def profiled(pico: Pico, board: str = "pico", items: int = 1) -> Iterator[None]:
    """Print the cycles that the block takes, for each of so many items."""
    elf = install.firmware(board).with_suffix(".elf")
    listing = subprocess.check_output(["arm-none-eabi-nm", "--numeric-sort", elf], text=True)
    rows = [row for row in map(str.split, listing.splitlines()) if len(row) == 3]
    pico.start_profile([(int(address, 16), name) for address, _, name in rows])
    yield
    functions = sorted(pico.end_profile(), key=lambda each: -sum(each["parts"].values()))
    parts: Counter[str] = Counter()
    print(
        f"{'':50}{'calls':>8}{'cycles':>9}", *[f"{kind:>8}" for kind in _KINDS], "   bytes  longest"
    )
    for place, function in enumerate(functions):
        own = function["parts"]
        parts.update(own)
        kinds = [sum(own[name] for name in own if name.startswith(s)) for s in _KINDS.values()]
        if place < _ROWS:
            figures = [f"{n // items:8}" for n in (sum(own.values()), *kinds, function["bytes"])]
            name, calls = function["name"].removeprefix("midge/"), function["calls"] / items
            print(f"{name:50}{calls:8.2f}", *figures, f"{function['longest']:8}")
    calls, size = (sum(function[key] for function in functions) for key in ("calls", "bytes"))
    print(f"{'All':50}{calls / items:8.2f} {parts.total() // items:8} {size // items:26}")
    print(", ".join(f"{name} {n / parts.total():.0%}" for name, n in parts.most_common(16)))


def main(qos: str, per_write: str, messages: str, absent: str = "") -> None:
    script = compile_module("bench.py", (DEVICE / "pico_routing.py").read_bytes(), "armv6m")
    files = {"bench.mpy": script, "midge.json": json.dumps({"store": {"size": 256 << 10}}).encode()}
    with (
        Pico(flash_image(files, program=frozen_program())) as pico,
        closing(SerialTransport(pico.url)) as console,
    ):
        console.enter_raw_repl(timeout_overall=60)
        opening = "from bench import *; broker = open_broker(load_settings())"
        trial = f"print(trial(broker, {qos}, {per_write}, {messages}, {not absent})[0], 'a second')"
        console.exec_raw(opening, timeout=600)
        with profiled(pico, items=int(messages)):
            print(b"".join(console.exec_raw(trial, timeout=3600)).decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
