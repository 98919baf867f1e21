"""Keeps the newest of what a board has printed, in a ring, for `midge logs`."""

import builtins
import io
import sys

from midge.compat import Any, const
from midge.core.node import Node

_LEAST_BYTES = const(512)
_MOST_BYTES = const(16384)
_UNSET = const("\0")


class Log:
    """Takes the place of print(), which MicroPython offers no other way to overhear."""

    def __init__(self, node: Node) -> None:
        size = min(max(node.limits.application_bytes // 8, _LEAST_BYTES), _MOST_BYTES)
        self._ring = bytearray(size)
        self.end = 0  # So many bytes have been printed.
        self._print = print
        for _, _, text in node.monitor.recent:
            self._add(("midge: %s\n" % text).encode())
        node.log = builtins.print = self.print  # type: ignore[assignment]

    def print(
        self,
        first: object = _UNSET,
        second: object = _UNSET,
        third: object = _UNSET,
        *more: object,
        sep: str = " ",
        end: str = "\n",
        file: Any = None,
    ) -> None:
        """The first values have names, so that an interrupt handler can call this with no heap."""
        count = (first is not _UNSET) + (second is not _UNSET) + (third is not _UNSET)
        stream = sys.stdout if file is None else file
        try:
            out: Any = io.StringIO() if stream is sys.stdout or stream is sys.stderr else stream
            self._print(*(first, second, third)[:count] + more, sep=sep, end=end, file=out)
            if out is not stream:
                text = out.getvalue()
                self._add(text.encode())
                stream.write(text)
        except MemoryError:  # Then the log misses it.
            self._print(first if count else "", end=sep if count > 1 else "", file=stream)
            self._print(second if count > 1 else "", end=sep if count > 2 else "", file=stream)
            self._print(third if count > 2 else "", end=end, file=stream)

    def read(self, start: int, most: int) -> tuple[int, bytes]:
        """Return the next text from that place on, and where it starts: later, if some is gone."""
        start = min(max(start, self.end - len(self._ring)), self.end)
        at = start % len(self._ring)
        return start, bytes(memoryview(self._ring)[at : at + min(most, self.end - start)])

    def _add(self, text: bytes) -> None:
        ring, rest = self._ring, memoryview(text)
        while rest:
            at = self.end % len(ring)
            count = min(len(rest), len(ring) - at)
            ring[at : at + count] = rest[:count]
            self.end += count
            rest = rest[count:]
