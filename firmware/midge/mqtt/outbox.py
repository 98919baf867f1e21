"""One connection's output: gathered for a single write, and never ahead of the store."""

from midge.compat import TYPE_CHECKING, const
from midge.errors import SHORTAGES, StoreError
from midge.kernels import copy
from midge.store.chunks import pieces

if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Protocol

    from midge.compat import Buffer
    from midge.message import Message
    from midge.node import Node

    class Stream(Protocol):
        def write(self, buffer: Buffer, count: int) -> int | None:
            """Take bytes from the start of buffer, and return how many; OSError if broken."""

        def close(self) -> None: ...


_UNPROVEN_MAX = const(8 << 10)  # that a reader may borrow before it has taken anything
_BORROWED_MAX = const(64 << 10)
_PIECE_BYTES = const(48)  # of heap for each piece that waits, beyond its data


class Outbox:
    """What leaves, in order: waiting, the large payload's pieces, those behind, and the buffer."""

    is_expendable = True  # it is given up, rather than left to wait, when the heap runs short
    borrowed = 0  # bytes of the node's memory
    permitted = 0  # bytes of Direct messages that may be waiting
    _drained = 0  # bytes that the stream has taken since it began to borrow
    _drained_before = -1
    _owed = 0  # bytes of the large payload that are still to read
    _pieces: "Iterator[memoryview]"

    def __init__(self, stream: "Stream", node: "Node") -> None:
        self.stream = stream
        self._node = node
        self.waiting = b""  # what the stream would not take
        self.upload = 0  # of a large payload that is going out
        self._behind: list[bytes] = []  # in pieces, as a board's heap has no gap for a long one
        self._behind_bytes = 0
        self.buffer: Buffer = bytearray(node.limits.send_bytes)
        self.size, self.used = len(self.buffer), 0
        self.promised = False  # the output holds an acknowledgement, so a commit must come first
        self.broken = False

    def is_backed_up(self) -> bool:
        if self.waiting:
            return len(self.waiting) >= self.size or self.upload + self._behind_bytes > 0
        return self.upload > 0 or self.broken

    def waiting_bytes(self) -> int:
        return len(self.waiting) + self._behind_bytes

    def may_borrow(self, size: int) -> bool:
        """Tell whether RAM is to spare for a Direct message, although the outbox is backed up.

        So a burst reaches a reader that is only slower than its writer. One that has vanished
        takes nothing, and gets too little to matter to the others.
        """
        memory, size = self._node.memory, size + _PIECE_BYTES
        spare = memory.spare() - self._node.limits.buffer_bytes
        most = min(spare // 2, _UNPROVEN_MAX) + 4 * self._drained
        is_within = size <= spare and self.borrowed + size <= min(most, _BORROWED_MAX)
        if not is_within or self.upload or self.broken:
            return False
        self.permitted = self.waiting_bytes() + size
        return True

    def put(self, data: "Buffer") -> None:
        if self.used + len(data) <= self.size:
            self.used = copy(self.buffer, self.used, data, 0, len(data))
        else:
            self._set_aside(data)
            self.flush()

    def put_from(self, data: "Buffer", count: int) -> None:
        """As put(data[:count]), but what overflows the buffer goes straight to the stream."""
        if self.used + count > self.size:
            self.flush()
        if self.used + count <= self.size:
            self.used = copy(self.buffer, self.used, data, 0, count)
        elif self.waiting or self.upload or self.broken:
            self._set_aside(memoryview(data)[:count])
        else:
            own, self.buffer, self.used = self.buffer, data, count
            self.flush()
            self.buffer, self.used = own, 0

    def put_large(self, message: "Message") -> None:
        """Send a payload from the store, which keeps it until it has gone."""
        store = self._node.store
        self._set_aside(b"")
        self.waiting += b"".join(self._behind)
        self._behind.clear()
        self._behind_bytes = 0
        self._pieces = pieces(store.log, message)
        self._owed = message.size
        store.compactor.pinned.append(message.upload)
        self.upload = message.upload

    def flush(self) -> bool:
        """Write what the stream takes. Return True if it would take more of a large payload."""
        if self.broken:
            return False
        try:
            if self.promised and self._node.store.log.urgent:
                self._node.router.losses.save()
                self._node.store.commit()
            self.promised = False
            if self.waiting or self.upload:
                self._catch_up()
            if self.used and not (self.waiting or self.upload):
                self._write(self.buffer, self.used)
                self.used = 0
            if self.waiting or self.borrowed:
                self._settle_up()
        except SHORTAGES:
            self.broken = self._node.monitor.is_heap_short = True
        except (OSError, StoreError):
            self.broken = True
        if self.broken:
            self.waiting = b""
        return self.upload > 0 and not (self.waiting or self.broken)

    def close(self) -> None:
        self.flush()
        self.broken = True
        self._end_large()
        self._repay(0)
        self.stream.close()

    def is_stuck(self) -> bool:
        """Tell whether it holds borrowed RAM, and its stream took nothing since the last call."""
        was_still, self._drained_before = self._drained == self._drained_before, self._drained
        if not self.borrowed:
            self._drained_before = -1
        return was_still and self.borrowed > 0

    def _catch_up(self) -> None:
        if self.upload and not self.waiting:
            self._next_piece()
        while self.waiting:
            count = len(self.waiting)
            self._write(self.waiting, count)
            if self.borrowed:
                self._drained += count - len(self.waiting)
            if self.waiting or self.upload:
                break
            if self._behind:
                self.waiting = self._behind.pop(0)
                self._behind_bytes -= len(self.waiting)

    def _settle_up(self) -> None:
        """Owe the node's memory all that waits, beyond as much as one buffer."""
        needed = self.waiting_bytes() + _PIECE_BYTES * len(self._behind) - self.size
        if needed > self.borrowed:
            self._node.memory.owe(needed - self.borrowed)
            self.borrowed = needed
        else:
            self._repay(max(0, needed))

    def _repay(self, still_needed: int) -> None:
        if self.borrowed > still_needed:
            self._node.memory.repay(self.borrowed - still_needed)
            self.borrowed = still_needed
            if not still_needed:
                self._drained = self.permitted = 0

    def _write(self, data: "Buffer", count: int) -> None:
        """Write what is next to leave. Whatever the stream does not take is then waiting."""
        sent = self.stream.write(data, count) or 0
        if sent >= count:
            self.waiting = b""
        elif sent or data is not self.waiting:
            self.waiting = bytes(memoryview(data)[sent:count])

    def _set_aside(self, data: "Buffer") -> None:
        data = b"" + memoryview(self.buffer)[: self.used] + data if self.used else bytes(data)
        if not (self.upload or self._behind or len(self.waiting) >= self.size):
            self.waiting += data
        elif data:
            self._behind.append(data)
            self._behind_bytes += len(data)
        self.used = 0  # last, so that a MemoryError loses nothing that was here before

    def _next_piece(self) -> None:
        for piece in self._pieces:
            self.waiting = bytes(piece)
            self._owed -= len(piece)
            if not self._owed:
                self._end_large()
            return
        raise StoreError("part of a large message is lost")

    def _end_large(self) -> None:
        if self.upload:
            self._node.store.compactor.pinned.remove(self.upload)
            self.upload = 0
