"""Who subscribes to what. One match finds every subscriber of a topic.

A match allocates nothing, and its cost does not depend on the filters that it
misses, so there is no route cache. Subscribers are small numbers: see docs/topics.md.
"""

from midge.compat import Buffer, Iterator, const
from midge.kernels import EXCEPTION, HIT, NEXT, VALUE, gather
from midge.topics.tree import Pool, Tree, unlink, zeros

_TAG = const(2)
_FEW_KEYS = const(64)
_CELL_WORDS = const(3)
_SHORT_BYTES = const(24)


class Trie:
    def __init__(self) -> None:
        self.count = 0
        self._room = 0  # Room has been set aside for so many subscriptions.
        self.tree = Tree()
        self.cells = Pool(_CELL_WORDS)  # Each subscription has one cell.
        self.hits = zeros(0)
        self.places = zeros(0)
        # For each subscriber, its filters as node << 1 | is an exception.
        self.keys: dict[int, list[int]] = {}

    def set_aside(self, count: int) -> None:
        """Grow to hold so many typical subscriptions in all, and never shrink below that."""
        self._room = count
        self.cells.reserve(count - self.count)
        self.tree.set_aside(max(0, count - self.count))

    def heap_bytes(self) -> int:
        tree = self.tree
        words = len(self.cells.words) + len(tree.nodes.words) + len(tree.buckets) + self.count
        return 4 * words + len(tree.text)

    def make_room(self, compiled: bytes, spare: int, most_bytes: int) -> bool:
        """Prepare for a filter and so many short ones, unless that takes more than most_bytes."""
        label_bytes = len(compiled) + 1 + _SHORT_BYTES * spare
        if self.cells.room() > spare and self.tree.has_room(label_bytes, 1 + spare):
            return True
        if self.heap_bytes() + label_bytes > most_bytes:
            return False
        try:
            self.cells.reserve(1 + spare)
            self.tree.reserve(label_bytes, 1 + spare)
        except MemoryError:
            return False
        return True

    def match(self, buffer: Buffer, start: int, end: int) -> int:
        """Match the topic in buffer[start:end], and return n for self.hits[:n].

        A hit is subscriber << 8 | the options of its matching filters, ORed together.
        """
        used = self.tree.walk(buffer, start, end)
        return gather(self, self.tree.trail, used)

    def tags(self, topic: bytes, subscriber: int) -> list[int]:
        """Return the tags, other than 0, of a subscriber's filters that match a topic."""
        trail, tags = self.tree.trail, []
        for step in range(0, self.tree.walk(topic, 0, len(topic)), 2):
            cell = 0 if trail[step + 1] else self._cell(trail[step] << 1, subscriber)
            if tag := self.cells.words[cell + _TAG]:
                tags.append(tag)
        return tags

    def add(self, compiled: bytes, subscriber: int, options: int, tag: int = 0) -> None:
        """Subscribe, or replace the options (8 bits) and tag (28 bits) of a subscription."""
        if subscriber >> 16 or options >> 8 or tag >> 28:
            raise ValueError("subscriber, options or tag out of range")
        for table in (self.hits, self.places):
            if subscriber >= len(table):
                table.extend(zeros(subscriber + 8 - len(table)))
        self.cells.reserve(1)
        key = self._key(compiled, True)
        cell = self._cell_if_any(key, subscriber)
        cells, nodes = self.cells.words, self.tree.nodes.words
        if not cell:
            try:
                if subscriber in self.keys:
                    self.keys[subscriber].append(key)
                else:
                    self.keys[subscriber] = [key]
            except MemoryError:
                self.tree.prune(key >> 1)
                raise
            cell = self.cells.take()
            cells[cell + NEXT] = nodes[(key >> 1) + VALUE]
            nodes[(key >> 1) + VALUE] = cell
            self.count += 1
        cells[cell + HIT] = (key & 1) * EXCEPTION | subscriber << 8 | options
        cells[cell + _TAG] = tag

    def get(self, compiled: bytes, subscriber: int) -> tuple[int, int] | None:
        """Return a subscription's options and tag, if there is one."""
        cell = self._cell_if_any(self._key(compiled), subscriber)
        return (
            (self.cells.words[cell + HIT] & 0xFF, self.cells.words[cell + _TAG]) if cell else None
        )

    def filters(self, subscriber: int) -> Iterator[tuple[bytes, int, int]]:
        """Yield (compiled, options, tag), oldest first. Remove nothing until it has finished."""
        cells = self.cells.words
        for key in self.keys.get(subscriber, ()):
            cell = self._cell(key, subscriber)
            yield self._filter(key), cells[cell + HIT] & 0xFF, cells[cell + _TAG]

    def newest_first(self, subscriber: int) -> Iterator[bytes]:
        """Yield filters while they come and go. One may come twice, and a new one not at all."""
        place = self.count_of(subscriber)
        while place := min(place, self.count_of(subscriber)):
            place -= 1
            yield self._filter(self.keys[subscriber][place])

    def _filter(self, key: int) -> bytes:
        return b"\xfe" * (key & 1) + self.tree.path(key >> 1)[:-1]

    def count_of(self, subscriber: int) -> int:
        return len(self.keys.get(subscriber, ()))

    def remove(self, compiled: bytes, subscriber: int) -> bool:
        """Unsubscribe, and return whether there was such a subscription."""
        key = self._key(compiled)
        if not self._cell(key, subscriber):
            return False
        self.keys[subscriber].remove(key)
        if not self.keys[subscriber]:
            del self.keys[subscriber]
        self._drop(key, subscriber)
        self._shrink()
        return True

    def remove_all(self, subscriber: int) -> None:
        for key in self.keys.pop(subscriber, ()):  # Nothing here can fail for want of heap.
            self._drop(key, subscriber)
        self._shrink()

    def _key(self, compiled: bytes, create: bool = False) -> int:
        exception = int(compiled[0] == 0xFE)
        return self.tree.find(compiled[exception:] + b"/", create) << 1 | exception

    def _cell_if_any(self, key: int, subscriber: int) -> int:
        """A filter may have hundreds of subscribers, so a short list of keys is asked first."""
        keys = self.keys.get(subscriber, ())
        return self._cell(key, subscriber) if len(keys) > _FEW_KEYS or key in keys else 0

    def _cell(self, key: int, subscriber: int) -> int:
        cells = self.cells.words
        wanted = (key & 1) * EXCEPTION >> 8 | subscriber
        cell = self.tree.nodes.words[(key >> 1) + VALUE]
        while cell and cells[cell + HIT] >> 8 != wanted:
            cell = cells[cell + NEXT]
        return cell

    def _drop(self, key: int, subscriber: int) -> None:
        cell = self._cell(key, subscriber)
        unlink(self.tree.nodes.words, (key >> 1) + VALUE, self.cells.words, cell)
        self.cells.give(cell)
        self.count -= 1
        self.tree.prune(key >> 1)

    def _shrink(self) -> None:
        """Once three quarters of the room is unused, move to smaller arrays."""
        if len(self.cells.words) > (4 * self.count + 2 * self._room + 16) * _CELL_WORDS:
            try:
                small = Trie()
                small.set_aside(self._room)
                for subscriber in self.keys:
                    for compiled, options, tag in self.filters(subscriber):
                        small.add(compiled, subscriber, options, tag)
            except MemoryError:
                return
            self.tree, self.cells, self.keys = small.tree, small.cells, small.keys
