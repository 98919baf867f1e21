"""A path-compressed tree of filters, branching on whole levels, in flat arrays.

A node's label is a run of levels, wildcards included. Every node but the root holds a
value or has two children, so n filters take fewer than 2n nodes. A child is found through
one hash table, keyed by its parent and the stem of its label (the text before the first
slash or wildcard), so a step costs the same however many siblings there are.

Paths and labels here have a slash after every level. In the text, 0xFF replaces the last,
and unused bytes are zero.
"""

from array import array

from midge.compat import const
from midge.kernels import CHAIN, LABEL, PARENT, ROOT, VALUE, stem_hash, walk

_CHILD_SUM = const(4)  # The sum of a node's children: 0 for none, or else an only child's name.
_NODE_WORDS = const(5)
_OVERFLOW = const(0x3FFFFFFF)  # The sum has overflowed. Such a node is never pruned.
_LABEL_BYTES = const(18)  # A typical filter has so many bytes that no other shares.


def zeros(count: int) -> "array[int]":
    # From a range, as a bytes object of zeros would need the same room again.
    words = array("i", range(count))
    for index in range(count):
        words[index] = 0
    return words


class Pool:
    """Equal records in one array, each named by the index of its first word. 0 names none."""

    def __init__(self, width: int) -> None:
        self.words = zeros(4 * width)
        self.used = 0
        self._width = width
        self._free = 0  # Records given back are all zeros, but for a link in their first word.

    def room(self) -> int:
        return len(self.words) // self._width - 1 - self.used

    def reserve(self, count: int) -> None:
        """Make sure that `count` records can be taken without allocating."""
        if count > self.room():
            # Small steps: a board's heap may have no room for twice the array.
            more = max(count - self.room(), self.used // 8 + 4)
            self.words.extend(zeros(more * self._width))

    def take(self) -> int:
        self.used += 1
        record = self._free or self.used * self._width
        self._free = self.words[record]
        self.words[record] = 0
        return record

    def give(self, record: int) -> None:
        for word in range(record, record + self._width):
            self.words[word] = 0
        self.words[record] = self._free
        self._free = record
        self.used -= 1


class Tree:
    def __init__(self) -> None:
        self.nodes = Pool(_NODE_WORDS)
        self.nodes.take()  # This is the root.
        self.mask = 7
        self.buckets = zeros(self.mask + 1)
        self.stems = 1  # Bit n is set if a wildcard follows a stem of n bytes, modulo 16.
        self.text = bytearray(16)
        self._text_at = 1  # The search for room goes on here. No label is at 0.
        self.trail = zeros(16)
        self.trail_words = 16

    def set_aside(self, count: int) -> None:
        """Grow to hold so many more typical filters."""
        self.nodes.reserve(count + count // 4 + 2)
        self.text.extend(bytes(count * _LABEL_BYTES))
        self._spread(self.nodes.used + count + count // 4)

    def has_room(self, label_bytes: int, filters: int) -> bool:
        """Tell whether so many more filters fit without growing, with so much text among them."""
        return self.nodes.room() >= 2 * filters and self._find_gap(label_bytes) >= 0

    def reserve(self, label_bytes: int, filters: int) -> None:
        """Grow before a change and not during it, so that a MemoryError breaks no link."""
        self.nodes.reserve(2 * filters)
        self._spread(self.nodes.used)
        if self._find_gap(label_bytes) < 0:
            self.text.extend(bytes(label_bytes + 1 + len(self.text) // 8))

    def walk(self, buffer: "bytes | bytearray | memoryview", start: int, end: int) -> int:
        """Fill the trail for a topic, and return the words used: see kernels.walk."""
        while True:
            used = walk(self, buffer, start, end)
            if used >= 0:
                return used
            self.trail.extend(zeros(self.trail_words))
            self.trail_words *= 2

    def matching(self, topic: bytes) -> "list[bytes]":
        """Return the filters that a topic matches, and perhaps the starts of others."""
        steps = range(0, self.walk(topic, 0, len(topic)), 2)
        return [self.path(self.trail[step])[:-1] for step in steps if not self.trail[step + 1]]

    def find(self, path: bytes, create: bool = False) -> int:
        """Return the node for a path, or 0. The caller gives a created node its value."""
        if create:
            self.reserve(0, 1)
        node = ROOT
        while path:
            child = self._child(node, path)
            label = self._label(child) if child else path
            if not (child and path.startswith(label)):
                if not create:
                    return 0
                if child:
                    child = self._split(child, label, path)
                    label = self._label(child)
                else:
                    start = self._store(path)
                    child = self.nodes.take()
                    self._attach(child, node, start)
            node, path = child, path[len(label) :]
        return node

    def path(self, node: int) -> bytes:
        path = b""
        while node != ROOT:
            path = self._label(node) + path
            node = self.nodes.words[node + PARENT]
        return path

    def prune(self, node: int) -> None:
        """Drop a node that has lost its value, unless the tree still branches there."""
        words = self.nodes.words
        while node != ROOT and not words[node + VALUE]:
            parent, child = words[node + PARENT], words[node + _CHILD_SUM]
            if child:
                if child >= len(words) or words[child + PARENT] != node:
                    return  # The node has several children.
                try:
                    start = self._store(self._label(node) + self._label(child))
                except MemoryError:
                    return  # Two nodes remain where one would do, but the tree is sound.
                self._detach(child)
                self._erase_label(child)
                self._attach(child, parent, start)
            self._detach(node)
            self._erase_label(node)
            self.nodes.give(node)
            node = parent

    def _label(self, node: int) -> bytes:
        start = self.nodes.words[node + LABEL]
        return bytes(self.text[start : self.text.find(b"\xff", start)]) + b"/"

    def _child(self, parent: int, path: bytes) -> int:
        words = self.nodes.words
        level = path[: path.find(b"/") + 1]
        child = self.buckets[stem_hash(parent, path, 0) & self.mask]
        while child and not (
            words[child + PARENT] == parent and self._label(child).startswith(level)
        ):
            child = words[child + CHAIN]
        return child

    def _split(self, node: int, label: bytes, path: bytes) -> int:
        """Put a new node above this one, for the levels that its label shares with a path."""
        shared = 0
        while path.startswith(label[: label.find(b"/", shared) + 1]):
            shared = label.find(b"/", shared) + 1
        parent, start = self.nodes.words[node + PARENT], self.nodes.words[node + LABEL]
        upper = self.nodes.take()
        self._detach(node)
        self.text[start + shared - 1] = 0xFF
        self._attach(upper, parent, start)
        self._attach(node, upper, start + shared)
        return upper

    def _bucket(self, node: int) -> int:
        words = self.nodes.words
        return stem_hash(words[node + PARENT], self.text, words[node + LABEL]) & self.mask

    def _file(self, node: int) -> None:
        bucket = self._bucket(node)
        self.nodes.words[node + CHAIN] = self.buckets[bucket]
        self.buckets[bucket] = node

    def _attach(self, node: int, parent: int, label: int) -> None:
        words = self.nodes.words
        words[node + PARENT] = parent
        words[node + LABEL] = label
        words[parent + _CHILD_SUM] = min(words[parent + _CHILD_SUM] + node, _OVERFLOW)
        self._file(node)

    def _detach(self, node: int) -> None:
        words = self.nodes.words
        parent = words[node + PARENT]
        if words[parent + _CHILD_SUM] < _OVERFLOW:
            words[parent + _CHILD_SUM] -= node
        unlink(self.buckets, self._bucket(node), words, node)

    def _store(self, label: bytes) -> int:
        """Put a label in the next gap in the text that will hold it, and return where."""
        for level in label.split(b"/"):
            if level.endswith(b"\xfc"):
                self.stems |= 1 << (len(level) - 1 & 15)
        text, start = self.text, self._find_gap(len(label))
        if start < 0:
            start = len(text)
            text.extend(bytes(len(label) + 1 + start // 8))
        text[start : start + len(label)] = label[:-1] + b"\xff"
        self._text_at = start + len(label)
        return start

    def _find_gap(self, size: int) -> int:
        gap = bytes(size + 1)  # One more, as a label may start with a zero of its own.
        start = self.text.find(gap, self._text_at)
        return start if start >= 0 else self.text.find(gap, 1)

    def _erase_label(self, node: int) -> None:
        start = self.nodes.words[node + LABEL]
        for at in range(start, self.text.find(b"\xff", start) + 1):  # A slice would need heap.
            self.text[at] = 0

    def _spread(self, nodes: int) -> None:
        """Have buckets enough for so many nodes. A small table may be twice over-full."""
        size = len(self.buckets)
        while nodes > size + min(size, 512):
            size *= 2
        if size > len(self.buckets):
            self.buckets, self.mask = zeros(size), size - 1
            for node in range(ROOT + _NODE_WORDS, len(self.nodes.words), _NODE_WORDS):
                if self.nodes.words[node + LABEL]:
                    self._file(node)


def unlink(heads: "array[int]", head: int, words: "array[int]", record: int) -> None:
    """Take a record out of the list that starts at heads[head] and runs through first words."""
    while heads[head] != record:
        heads, head = words, heads[head]
    heads[head] = words[record]
