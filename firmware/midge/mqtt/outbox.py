"""One connection's output: gathered for a single write, and never ahead of the store."""

from midge.compat import TYPE_CHECKING, Buffer, Iterator, const
from midge.core.node import Node
from midge.errors import SHORTAGES, StoreError
from midge.kernels import copy
from midge.message import Message

if TYPE_CHECKING:
    from typing import Protocol

    class Stream(Protocol):
        def write(self, buffer: Buffer, count: int) -> int | None:
            """Take bytes from the start of buffer, and return how many; OSError if broken."""

        def close(self) -> None: ...


_UNPROVEN_MAX = const(8 << 10)  # A reader may borrow so much before it has taken anything.
_BORROWED_MAX = const(64 << 10)
_PIECE_BYTES = const(384)  # What waits is cut up, as a full heap has no gap for a whole packet.
_PIECE_OVERHEAD = const(48)  # Each piece takes this much more heap.
_LARGE = const(b"")  # This marks the place of a large payload in the queue.


class Outbox:
    """What the stream would not take waits in a queue, and leaves ahead of the buffer."""

    is_expendable = True  # When the heap runs short, the connection is closed rather than kept.
    borrowed = 0  # The queue has borrowed so many bytes of node.memory.
    permitted = 0  # So many bytes of Direct messages may be waiting.
    _drained = 0  # The stream has taken so many bytes since the borrowing began.
    _drained_before = -1
    _owed = 0  # So many bytes of the large payload are still to be read.
    _pieces: Iterator[memoryview]

    def __init__(self, stream: "Stream", node: Node) -> None:
        self.stream = stream
        self._node = node
        self._queue: list[bytes] = []
        self.waiting = 0  # The queue holds so many bytes.
        self.first_chunk = 0  # This is set while a large payload is going out.
        self.buffer: Buffer = bytearray(node.limits.send_bytes)
        self.size, self.used = len(self.buffer), 0
        self.awaits_commit = 0  # An acknowledgement needs a commit in this era of the store.
        self.broken = False

    def await_commit(self) -> None:
        """Hold what is queued until the commit, and drop it if the store gives that up."""
        self.awaits_commit = self.awaits_commit or self._node.store.era

    def is_backed_up(self) -> bool:
        return self.waiting >= self.size or self.first_chunk > 0 or self.broken

    def may_borrow(self, size: int) -> bool:
        """Tell whether RAM is to spare for a Direct message, although the outbox is backed up.

        So a burst reaches a reader that is only slower than its writer. One that has vanished
        takes nothing, and gets too little to matter to the others.
        """
        memory, size = self._node.memory, size + _PIECE_OVERHEAD
        spare = memory.spare() - self._node.limits.buffer_bytes
        most = min(spare // 2, _UNPROVEN_MAX) + 4 * self._drained
        is_within = size <= spare and self.borrowed + size <= min(most, _BORROWED_MAX)
        if not is_within or self.first_chunk or self.broken:
            return False
        self.permitted = self.waiting + size
        return True

    def put(self, data: Buffer, count: int) -> None:
        """Take data[:count]. What is too long for the buffer goes straight to the stream."""
        if self.used + count > self.size:
            self.flush()
        if self.used + count <= self.size:
            self.used = copy(self.buffer, self.used, data, 0, count)
        elif self._queue:
            self._queue_buffer()
            self._keep(data, 0, count, len(self._queue))
            self._update_loan()
        elif not self.broken:
            own, self.buffer, self.used = self.buffer, data, count
            self.flush()
            self.buffer, self.used = own, 0

    def put_large(self, message: Message) -> None:
        """Send a payload from the store, which keeps it until it has gone."""
        store = self._node.store
        self._queue_buffer()
        self._pieces, self._owed = store.chunks(message), message.size
        self._queue.append(_LARGE)
        store.pin(message.first_chunk)
        self.first_chunk = message.first_chunk

    def flush(self) -> bool:
        """Write what the stream takes. Return True if it would take more of a large payload."""
        if self.broken:
            return False
        try:
            if self.awaits_commit and self._node.store.needs_commit():
                self._node.router.losses.save()
                self._node.store.commit()
            if 0 < self.awaits_commit < self._node.store.era:
                raise StoreError
            self.awaits_commit = 0
            if self._queue:
                self._catch_up()
            if self.used and not self._queue:
                self._write(self.buffer, self.used)
                self.used = 0
            if self.waiting or self.borrowed:
                self._update_loan()
        except SHORTAGES:
            self.broken = self._node.monitor.is_heap_short = True
        except (OSError, StoreError):
            self.broken = True
        return self.first_chunk > 0 and not (self.broken or self._queue[0])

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
        queue, has_read = self._queue, False
        while queue:
            if queue[0]:
                piece: Buffer = queue.pop(0)
                self.waiting -= len(piece)
            elif has_read:  # The rest of the large payload is for later turns.
                return
            else:
                piece, has_read = self._read_piece(), True
            sent = self._write(piece, len(piece))
            if self.borrowed:
                self._drained += sent
            if sent < len(piece):
                return

    def _update_loan(self) -> None:
        """Owe the node's memory all that waits, beyond as much as one buffer."""
        needed = self.waiting + _PIECE_OVERHEAD * len(self._queue) - self.size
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

    def _write(self, data: Buffer, count: int) -> int:
        """Write what is next to leave. What the stream does not take is then first in the queue."""
        sent = self.stream.write(data, count) or 0
        if sent < count:
            self._keep(data, sent, count, 0)
        return sent

    def _keep(self, data: Buffer, start: int, end: int, place: int) -> None:
        view, step = memoryview(data)[:end], max(self.size, _PIECE_BYTES)
        self._queue[place:place] = [bytes(view[at : at + step]) for at in range(start, end, step)]
        self.waiting += end - start

    def _queue_buffer(self) -> None:
        self._keep(self.buffer, 0, self.used, len(self._queue))
        self.used = 0

    def _read_piece(self) -> memoryview:
        for piece in self._pieces:
            self._owed -= len(piece)
            if not self._owed:
                self._queue.pop(0)
                self._end_large()
            return piece
        raise StoreError("part of a large message is lost")

    def _end_large(self) -> None:
        if self.first_chunk:
            self._node.store.unpin(self.first_chunk)
            self.first_chunk = 0
