"""Writes to TCP connections on a Pico W, so that no write blocks and none is lost.

All sockets send from one small heap and one pool of segments, where data stays until the peer
acknowledges it. If either is full, MicroPython's write waits for 10 s, and then reports success
without having sent anything. No API tells what a connection holds, so this reads lwIP's own record.

Half of the memory is divided into shares, one for each connection. The rest is lent to those whose
peer is acknowledging, each taking at most half of what is left. A peer that has vanished or stalled
therefore keeps what it had, and takes nothing from another's share.
"""

import errno
import socket

import uctypes
from machine import disable_irq, enable_irq, mem8, mem16, mem32

from midge.compat import TYPE_CHECKING, const, ticks_diff, ticks_ms

if TYPE_CHECKING:
    from typing import Any

    from midge.compat import Buffer

# These are offsets in MicroPython's socket object, and in lwIP's struct tcp_pcb.
_PCB = const(4)
_CALLBACK_ARG = const(56)
_PRIO = const(61)
_FLAGS = const(66)
_RCV_WND = const(80)
_RCV_ANN_WND = const(82)
_RTIME = const(88)
_MSS = const(90)
_LASTACK = const(108)
_SSTHRESH = const(114)
_SND_LBB = const(132)
_SND_WND_MAX = const(138)
_SND_BUF = const(140)
_SND_QUEUELEN = const(142)

_ACK_DELAY = const(1)
_ACK_NOW = const(2)
_NODELAY = const(0x40)

_HEADER_BYTES = const(108)  # A segment takes so much of lwIP's heap besides its data.
_DATAGRAM_BYTES = const(1200)  # These are left for the UDP link.
_SEGMENTS_MAX = const(12)  # One connection's segments stay well short of lwIP's limit.
_LEAST_WRITE_BYTES = const(128)  # Less is not worth a segment while more room is on its way.
_STALLED_MS = const(300)  # No peer delays an acknowledgement for so long.
_CLOSING_MS = const(11_000)  # lwIP may keep the data of a closed socket for so long.
_BLOCKED_MS = const(1000)
_FLASH = const(0x10000000)


def guard(sock: "Any") -> "Share | Timed":
    """Return what to write to and close in place of a connected socket that has Nagle off."""
    return Share(sock, pools) if pools else Timed(sock)


class Pools:
    """lwIP's send memory. A segment counts as at least segment_bytes, so that both pools last."""

    def __init__(self) -> None:
        try:
            image: Any = __import__("midge_image")
        except ImportError:
            image = None
        connections = getattr(image, "CONNECTIONS", 5)
        shares = min(connections, getattr(image, "CLIENTS", connections) + 2)
        # The other connections are opening or closing, for which each needs an empty segment.
        changing = connections - shares
        size = getattr(image, "SEND_BYTES", 8000) - _DATAGRAM_BYTES - changing * _HEADER_BYTES
        # What arrives out of order takes segments too.
        segments = getattr(image, "SEGMENTS", 32) - getattr(image, "RECEIVE_BUFFERS", 16) // 2
        self.segment_bytes: int = size // (segments - changing)
        self.share_bytes: int = size // 2 // shares
        self.unlent_bytes: int = size // 2
        self.borrowers: list[Share] = []
        self._filler = uctypes.bytearray_at(_FLASH, size)  # These bytes take no RAM.
        self._probe: Any = socket.socket(socket.AF_INET, socket.SOCK_RAW, 255)
        self._probe.connect(("::1", 0))

    def has_gap(self, size: int) -> bool:
        """Tell whether the heap has room in one piece, whoever holds the rest, and where."""
        try:
            # lwIP allocates a packet, and only then finds that IPv4 cannot reach this address.
            self._probe.write(self._filler, size)
        except OSError as error:
            return error.errno == errno.EINVAL
        return False


class Share:
    """A connection on firmware whose layout is known.

    A write may come at the end of a long chain of calls, so no private method calls another.
    """

    _borrowed = _unacknowledged = _segments = 0
    _closed_at: "int | None" = None

    def __init__(self, sock: "Any", pools: Pools) -> None:
        self._socket, self._pools = sock, pools
        self._share_bytes = pools.share_bytes
        self._pointer = id(sock) + _PCB  # lwIP clears the pointer when the connection breaks.
        self._moved_at = ticks_ms()  # The peer last acknowledged data then, or owed nothing.

    def write(self, buffer: "Buffer", count: int) -> int:
        pcb = mem32[self._pointer]
        if not pcb:
            raise OSError(errno.ECONNRESET)
        # poll() calls a socket writable while snd_buf is not 0, and every acknowledgement adds to
        # that. So snd_buf stays 0 to wait for one, and is cleared first so as to miss none.
        if not mem16[pcb + _SND_BUF]:
            return 0
        mem16[pcb + _SND_BUF] = 0
        now, pools = ticks_ms(), self._pools
        self._borrow_for(self._measure(now))
        mss = min(mem16[pcb + _MSS], mem16[pcb + _SND_WND_MAX] >> 1) or 1
        size = self._room(pools.share_bytes, mss)
        if size < count and ticks_diff(now, self._moved_at) < _STALLED_MS:
            if pools.unlent_bytes < 4 * (count + _HEADER_BYTES):
                for other in pools.borrowers[:]:  # Their data may have been acknowledged since.
                    other._borrow_for(other._measure(now))
            size = self._room(pools.share_bytes + (pools.unlent_bytes + self._borrowed) // 2, mss)
        size = min(size, count)
        while size and not pools.has_gap(size + (size // mss + 2) * _HEADER_BYTES):
            size >>= 1
        if size < min(count, _LEAST_WRITE_BYTES if self._segments else 1):
            if not self._segments:
                mem16[pcb + _SND_BUF] = 1  # No acknowledgement will come, so try in every turn.
            return 0
        mem16[pcb + _SND_BUF], start = size + (size == count), mem16[pcb + _SND_LBB]
        try:
            self._socket.write(buffer, size)
        except OSError:
            if not mem32[self._pointer]:
                raise
        # Only lwIP's count is right: write() also raises for data that waits for Wi-Fi.
        taken: int = (mem16[pcb + _SND_LBB] - start) & 0xFFFF
        self._borrow_for(self._measure(now))
        return taken

    def acknowledge(self) -> None:
        """Acknowledge input that gets no answer. lwIP would wait for up to 250 ms.

        Most clients leave Nagle on, and would hold their next packet back for that long.
        """
        state = disable_irq()
        pcb = mem32[self._pointer]
        is_due = pcb and mem8[pcb + _FLAGS] & _ACK_DELAY and mem16[pcb + _SND_BUF]
        if is_due:
            mem8[pcb + _FLAGS] |= _ACK_NOW
        enable_irq(state)
        if is_due:
            try:
                self._socket.send(b"")
            except OSError:
                pass  # lwIP's timer tries again.

    def close(self) -> None:
        now, pools = ticks_ms(), self._pools
        for other in pools.borrowers[:]:
            other._borrow_for(other._measure(now))
        cost = self._measure(now)
        is_stalled = ticks_diff(now, self._moved_at) >= _STALLED_MS
        must_reset = is_stalled or cost > (pools.unlent_bytes + self._borrowed) // 2
        self._closed_at, self._share_bytes = now, 0  # The share passes to the next connection.
        self._borrow_for(0 if must_reset else cost)
        state = disable_irq()
        pcb = mem32[self._pointer]
        if pcb:
            mem8[pcb + _PRIO] = 0  # lwIP may now give its slot to a new connection.
            if must_reset:
                mem16[pcb + _RCV_WND] = 0  # With input unread, lwIP resets and frees everything.
        enable_irq(state)
        self._socket.close()

    def _measure(self, now: int) -> int:
        """Find out how much lwIP still holds, and return what that costs."""
        if self._closed_at is not None:
            return self._borrowed if 0 <= ticks_diff(now, self._closed_at) < _CLOSING_MS else 0
        pcb = mem32[self._pointer]
        count: int = pcb and mem16[pcb + _SND_QUEUELEN]
        owed: int = count and (mem16[pcb + _SND_LBB] - mem16[pcb + _LASTACK]) & 0xFFFF
        if owed < self._unacknowledged or not owed:
            self._moved_at = now
        self._segments, self._unacknowledged = count, owed
        return max(owed + count * _HEADER_BYTES, count * self._pools.segment_bytes)

    def _room(self, allowance: int, mss: int) -> int:
        """Return how much more data would keep the cost within an allowance."""
        segments = min(allowance // self._pools.segment_bytes, _SEGMENTS_MAX) - self._segments
        room = allowance - self._unacknowledged - self._segments * _HEADER_BYTES
        room -= (room // (mss + _HEADER_BYTES) + 1) * _HEADER_BYTES
        return max(0, min(room, segments * mss))

    def _borrow_for(self, cost: int) -> None:
        """Borrow what the cost exceeds the share by, and give back the rest."""
        pools, borrowed = self._pools, cost - self._share_bytes
        if borrowed <= 0:
            borrowed = 0
            if self._borrowed:
                pools.borrowers.remove(self)
        elif not self._borrowed:
            pools.borrowers.append(self)
        pools.unlent_bytes += self._borrowed - borrowed
        self._borrowed = borrowed


class Timed:
    """A connection on any other firmware. A write may block there, and then counts as lost."""

    def __init__(self, sock: "Any") -> None:
        self._socket = sock

    def write(self, buffer: "Buffer", count: int) -> "int | None":
        began = ticks_ms()
        sent: int | None = self._socket.write(buffer, count)
        if ticks_diff(ticks_ms(), began) >= _BLOCKED_MS:
            raise OSError(errno.ETIMEDOUT)
        return sent

    def close(self) -> None:
        self._socket.close()


def _is_layout_known() -> bool:
    """Look for what lwIP puts in a new connection, on both sides of every field that is used."""
    sock = socket.socket()
    try:
        sock.setsockopt(socket.IPPROTO_TCP, _NODELAY, 1)
        pcb = mem32[id(sock) + _PCB]
        return (
            pcb & ~0xFFFFC == 0x20000000  # It is the address of a word in RAM.
            and mem32[pcb + _CALLBACK_ARG] == id(sock)
            and (mem8[pcb + _PRIO], mem16[pcb + _FLAGS]) == (64, _NODELAY)
            and (mem16[pcb + _RTIME], mem16[pcb + _MSS]) == (0xFFFF, 536)
            and mem16[pcb + _RCV_WND] == mem16[pcb + _RCV_ANN_WND] > 0
            and mem16[pcb + _SSTHRESH] == mem16[pcb + _SND_BUF] > 0
        )
    finally:
        sock.close()


def _find_pools() -> "Pools | None":
    try:
        found = Pools() if _is_layout_known() else None
    except (AttributeError, OSError, ValueError):  # The firmware lacks raw IPv6 sockets.
        return None
    return found if found and found.has_gap(1) else None


pools = _find_pools()
