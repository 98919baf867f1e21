"""Writes to TCP connections on an ESP32, no faster than its system heap can bear.

lwIP lets each socket hold 5.7 kB until it is acknowledged, and the radio copies every packet.
A few busy clients therefore empty the system heap. The acknowledgements that would free it then
have nowhere to arrive, and the network stands still. So a write waits while that heap is low.
"""

from midge.board import heap
from midge.compat import TYPE_CHECKING, const, ticks_diff, ticks_ms

if TYPE_CHECKING:
    from typing import Any

    from midge.compat import Buffer

_PACKET_BYTES = const(1800)  # The radio may take so much for a write, besides its data.
_RECEIVING_BYTES = const(24 << 10)  # Busy connections leave so much free.
_LAST_BYTES = const(12 << 10)  # Every connection leaves so much free.
_QUIET_MS = const(50)  # A connection is busy for so long after a write.
_STALE_MS = const(10)


class Gauge:
    """The free system heap. Measuring it is slow and allocates, so writes are counted between."""

    def __init__(self) -> None:
        self._free = heap.system_free()
        self._measured_at = ticks_ms()

    def take(self, count: int, to_leave: int, now: int) -> bool:
        age = ticks_diff(now, self._measured_at)
        if not 0 <= age < _STALE_MS or (age and self._free - count < to_leave):
            self._free, self._measured_at = heap.system_free(), now
        if self._free - count < to_leave:
            return False
        self._free -= count
        return True


_gauge = Gauge()


class Paced:
    """Stands for a socket. A quiet connection may use heap that busy ones must leave free."""

    def __init__(self, sock: "Any") -> None:
        self._socket = sock
        self._wrote_at: int | None = None

    def write(self, buffer: "Buffer", count: int) -> "int | None":
        now = ticks_ms()
        is_busy = self._wrote_at is not None and 0 <= ticks_diff(now, self._wrote_at) < _QUIET_MS
        if not _gauge.take(
            count + _PACKET_BYTES, _RECEIVING_BYTES if is_busy else _LAST_BYTES, now
        ):
            return 0  # The socket stays writable, so the next turn tries again.
        self._wrote_at = now
        sent: int | None = self._socket.write(buffer, count)
        return sent

    def close(self) -> None:
        self._socket.close()
