"""Finds the retained messages for new subscriptions, a few at a time."""

from binascii import crc32

from midge.compat import TYPE_CHECKING, Iterator, const
from midge.core.router import Router
from midge.message import Message
from midge.store.records import read_message
from midge.topics.filters import is_exact, matches_at
from midge.topics.outlines import OUTLINE_BYTES, draw

if TYPE_CHECKING:
    from typing import TypeAlias

    Found: TypeAlias = tuple[Message | None, int]

# So many wildcard filters are tried one by one. The router's trie finds the others, which need only
# be recognised, by a checksum: after a power cut every client has a scan under way at once.
_FEW = const(8)
_OUTLINES_MAX = const(96)  # A scan for more filters than this reads every topic.
_FOUND = const(0x100)  # This is set beside a filter's options, which may be 0.


class Scan:
    """One pass over the retained index serves all the filters added before it starts."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._exact: dict[bytes, int] = {}
        self._few = b""  # for each filter: its options, itself, and FF
        self._few_count = 0
        self._outlines = b""  # These are of the wildcard filters.
        self._many: dict[int, int] = {}  # options, by checksum
        self._is_late = False  # The wear budget has kept some values from being written first.
        self.seq = 0  # Any message after this one reaches the subscriber live.
        self.results: Iterator[Found] | None = None

    def add(self, compiled: bytes, options: int) -> None:
        retainer = self._router.retainer
        if compiled in retainer.waiting or not is_exact(compiled):
            retainer.flush()  # A value that was written later would pass for a live one.
            self._is_late |= bool(retainer.waiting)
        if is_exact(compiled):
            self._exact[compiled] = options
        else:
            self._add_wildcard(compiled, options)
        self.seq = self._router.store.last_seq()

    def _add_wildcard(self, compiled: bytes, options: int) -> None:
        outline = bytearray(OUTLINE_BYTES)
        if len(self._outlines) < _OUTLINES_MAX * OUTLINE_BYTES and self._outlines != outline:
            draw(outline, 0, compiled)
            self._outlines += outline
        else:
            self._outlines = bytes(outline)
        has_room = len(self._few) + len(compiled) < self._router.limits.send_bytes // 4
        if not self._few or (has_room and self._few_count < _FEW):
            self._few += bytes((options,)) + compiled + b"\xff"
            self._few_count += 1
        else:
            self._many[crc32(compiled) >> 2] = _FOUND | options

    def size(self) -> int:
        """Return how many filters wait, counting those that have been unsubscribed since."""
        return len(self._exact) + self._few_count + len(self._many)

    def run(self) -> "Iterator[Found]":
        """Yield (message, options) for each record read; the message is None if it is no match."""
        router = self._router
        while self._exact:
            topic = next(iter(self._exact))
            yield self._value(topic), self._exact[topic]
            del self._exact[topic]  # This comes last, as sending may fail for want of heap.
        if self._few:
            for topic, record in router.store.retained.search(self._outlines):
                if record is None:
                    yield None, 0
                    continue
                options = self._match(topic)
                if options and self._is_late:
                    yield self._value(topic), options & 0xFF
                else:
                    yield read_message(record, router.clock) if options else None, options & 0xFF

    def _value(self, topic: bytes) -> Message | None:
        message = self._router.retainer.get(topic)
        if message and self._is_late and not (message.qos or message.first_chunk):
            message.seq = 0  # It may be older than the scan, whenever it was written.
        return message

    def _match(self, topic: bytes) -> int:
        """Return 0, or _FOUND with the options of the wildcard filters that match."""
        found, at = self._look_up(topic) if self._many else 0, 0
        while at < len(self._few):
            if matches_at(self._few, at + 1, topic):
                found |= _FOUND | self._few[at]
            at = self._few.find(b"\xff", at + 1) + 1
        return found

    def _look_up(self, topic: bytes) -> int:
        found = 0
        for compiled in self._router.trie.tree.matching(topic):
            found |= self._many.get(crc32(compiled) >> 2, 0)
        return found
