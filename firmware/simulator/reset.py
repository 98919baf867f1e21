"""A simulated board's reset and watchdog. The process stays, and becomes a fresh interpreter."""

import json
import sys
from array import array

import ffi

from midge.compat import Any

_SIGALRM = 14
_DESCRIPTORS = 1024

_libc = ffi.open(None)


class Reset:
    """Takes all that it needs beforehand, as a signal's handler has no heap."""

    def __init__(self, orders: Any) -> None:
        orders.seek(0)
        process = json.load(orders)["process"]
        duplicate = _libc.func("p", "strdup", "s")
        self._program, self._kept = process["command"][0], process["descriptors"]
        self._arguments = array("L", list(map(duplicate, process["command"])) + [0])
        self._close, self._execute = _libc.func("i", "close", "i"), _libc.func("i", "execv", "sp")
        self._unblock = _libc.func("i", "sigsetmask", "i")

    def now(self) -> None:
        for descriptor in range(3, _DESCRIPTORS):
            if descriptor not in self._kept:
                self._close(descriptor)
        self._unblock(0)
        self._execute(self._program, self._arguments)
        sys.exit(1)


class Watchdog:
    def __init__(self, orders: Any, seconds: int) -> None:
        self._seconds, self._alarm = seconds, _libc.func("i", "alarm", "i")
        reset = Reset(orders)
        self._handler = ffi.callback("v", lambda signal: reset.now(), "i", lock=True)
        _libc.func("v", "signal", "ip")(_SIGALRM, self._handler)

    def arm(self) -> None:
        self._alarm(self._seconds)

    feed = arm

    def release(self) -> None:
        self._alarm(0)
