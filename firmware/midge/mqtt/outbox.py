"""One connection's output: gathered for a single write, and never ahead of the store."""

from midge.compat import ON_MICROPYTHON, TYPE_CHECKING
from midge.errors import StoreError
from midge.kernels import copy
from midge.store.chunks import pieces

if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Protocol

    from midge.compat import Buffer
    from midge.message import Message
    from midge.store.store import Store

    class Stream(Protocol):
        def write(self, buffer: Buffer, count: int) -> int | None:
            """Take bytes from the start of buffer, and return how many; OSError if broken."""

        def close(self) -> None: ...


def need_heap(store: "Store", records: int) -> None:
    """Raise MemoryError now, where that is harmless, unless so many records would still fit.

    Each limit bounds one table, but a small heap cannot hold them all at once. So whatever keeps
    heap for long checks that enough is left for a turn: the longer it keeps it, the more.
    """
    if ON_MICROPYTHON:
        # Cleared, or a stale pointer on the C stack would keep them all.
        [bytearray(store.log.record_bytes) for _ in range(records)].clear()


class Outbox:
    """What leaves, in order: waiting, the large payload's pieces, held, and the buffer."""

    is_expendable = True  # it is given up, rather than left to wait, when the heap runs short
    is_starved = False  # and that has happened
    _owed = 0  # bytes of the large payload that are still to read
    _pieces: "Iterator[memoryview]"

    def __init__(self, stream: "Stream", store: "Store", size: int) -> None:
        self.stream = stream
        self._store = store
        self.waiting = b""  # what the stream would not take
        self.upload = 0  # of a large payload that is going out
        self.held = b""  # what came meanwhile
        self.buffer: Buffer = bytearray(size)
        self.size, self.used = size, 0
        self.promised = False  # the output holds an acknowledgement, so a commit must come first
        self.broken = False

    def is_backed_up(self) -> bool:
        return self.upload > 0 or self.broken or len(self.waiting) >= self.size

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
        self._set_aside(b"")
        self.upload = message.upload
        self._store.compactor.pinned.append(message.upload)
        self._pieces = pieces(self._store.log, message)
        self._owed = message.size

    def flush(self) -> bool:
        """Write what the stream takes. Return True if it would take more of a large payload."""
        if self.broken:
            return False
        try:
            if self.promised and self._store.log.urgent:
                self._store.commit()
            self.promised = False
            if self.upload and not self.waiting:
                self._next_piece()
            if self.waiting:
                self._write(self.waiting, len(self.waiting))
            if self.used and not (self.waiting or self.upload):
                self._write(self.buffer, self.used)
                self.used = 0
            if self.waiting and len(self.waiting) > self.size and self.is_expendable:
                need_heap(self._store, 2)
        except MemoryError:
            self.broken = self.is_starved = True
        except (OSError, StoreError):
            self.broken = True
        if self.broken:
            self.waiting = b""
        return self.upload > 0 and not (self.waiting or self.broken)

    def close(self) -> None:
        self.flush()
        self._end_large()
        self.broken = True
        self.stream.close()

    def _write(self, data: "Buffer", count: int) -> None:
        """Write what is next to leave. Whatever the stream does not take is then waiting."""
        sent = self.stream.write(data, count) or 0
        self.waiting = bytes(memoryview(data)[sent:count]) if sent < count else b""

    def _set_aside(self, data: "Buffer") -> None:
        data = b"" + memoryview(self.buffer)[: self.used] + data
        if self.upload:
            self.held += data
        else:
            self.waiting += data
        self.used = 0  # last, so that a MemoryError loses nothing that was here before

    def _next_piece(self) -> None:
        for piece in self._pieces:
            self.waiting = bytes(piece)
            self._owed -= len(piece)
            if not self._owed:
                self.waiting += self.held
                self._end_large()
            return
        raise StoreError("part of a large message is lost")

    def _end_large(self) -> None:
        if self.upload:
            self._store.compactor.pinned.remove(self.upload)
            self.upload, self.held = 0, b""
