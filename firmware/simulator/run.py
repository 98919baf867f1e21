"""What `midge sim` starts: the firmware, with a process's signals and exit codes."""

import json
import os
import sys

import ffi

TYPE_CHECKING = False  # Not from midge.compat, which must not read the clock before it is ours.
if TYPE_CHECKING:
    from typing import Any

_handler = None  # libc's pointer to it does not keep it alive


def main(descriptor: int) -> None:
    """Read the orders from an open file, and serve until SIGINT or SIGTERM."""
    signals = _catch_signals()
    file = open(descriptor)  # It stays open, for the start after a reset.
    file.seek(0)
    orders = json.load(file)
    cable = orders["cable"]
    if orders["control"]:
        from simulator import clock

        clock.take_over(orders["control"])
    from midge.errors import MidgeError

    failure, what = SystemExit(1), "this application" if orders["has_app"] else "these settings"
    try:
        from simulator.board import SimulatedBoard

        SimulatedBoard(orders["root"], file).run(orders, signals)
    except MemoryError:
        for text in ("midge: the heap is too small for ", None, "; raise --heap\n"):
            sys.stderr.write(text or what)  # in pieces, as joining them would need heap
        raise failure
    except MidgeError as error:
        print("midge:", error, file=sys.stderr)
        sys.exit(1)
    finally:
        try:
            os.remove(cable or "")
        except OSError:
            pass  # There is no link, or somebody has removed it.


def _catch_signals() -> "Any":
    """Return a stream that a signal makes readable, so that no turn is cut short.

    A second signal ends the process at once.
    """
    global _handler
    libc = ffi.open(None)
    signal, write = libc.func("v", "signal", "ip"), libc.func("v", "write", "iPi")
    ends = bytearray(8)
    libc.func("v", "pipe", "p")(ends)
    read_end, write_end = (int.from_bytes(ends[at : at + 4], "little") for at in (0, 4))

    def on_signal(number: int) -> None:
        signal(number, None)
        write(write_end, b"!", 1)

    _handler = ffi.callback("v", on_signal, "i", lock=True)
    for number in (2, 15):
        signal(number, _handler)
    return open(read_end, "rb")
