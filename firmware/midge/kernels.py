"""The per-byte loops: machine code under MicroPython's viper, plain Python elsewhere.

Nothing here allocates. Viper pointers are unchecked, so each kernel that takes a
caller's range checks it first, and no content of a buffer can lead one astray.
Viper's ints are machine words, so anything that could pass 30 bits is masked.
"""

# ruff: noqa: RUF046 (in viper, int() is the cast from a Python value to a machine word)

from midge.compat import ON_MICROPYTHON, TYPE_CHECKING, const, micropython, ptr8, ptr32

if TYPE_CHECKING:
    # Viper's only annotation for a Python value is `object`.
    from typing import Any as object

_SLASH = const(0x2F)
_DOLLAR = const(0x24)

# Marks in a compiled filter. UTF-8 has no such bytes, so no text needs escaping.
_REST_OF_LEVEL = const(0xFC)
_REST_OF_TOPIC = const(0xFD)
_END = const(0xFF)

# The words of a node in topics/tree.py. A node is named by the index of its first word.
CHAIN = const(0)  # The next node in the same hash bucket.
PARENT = const(1)
LABEL = const(2)  # An offset in the tree's text.
VALUE = const(3)  # The first subscription.
ROOT = const(5)

# The words of a subscription in topics/trie.py.
NEXT = const(0)  # The next subscription to the same filter.
HIT = const(1)  # EXCEPTION | subscriber << 8 | options
EXCEPTION = const(1 << 24)

_FNV_PRIME = const(16777619)
_HASH_MASK = const(0x3FFFFFFF)

if ON_MICROPYTHON:

    @micropython.viper
    def copy(target: object, at: int, source: object, start: int, end: int) -> int:
        """Copy source[start:end] to target[at:], and return the offset after it.

        Within one buffer, bytes may only move down. Prefer it to assigning to a slice, which on
        a Pico also moves the rest of the target onto itself, a byte at a time.
        """
        if (at | start) < 0 or end > int(len(source)) or at + end - start > int(len(target)):
            raise IndexError
        to = ptr8(target)
        data = ptr8(source)
        while start < end:
            to[at] = data[start]
            at += 1
            start += 1
        return at

    @micropython.viper
    def check_text(buffer: object, start: int, end: int) -> int:
        """Return -1 unless the range is UTF-8 as MQTT has it, else slashes << 1 | has + or #."""
        if start < 0 or end > int(len(buffer)):
            raise IndexError
        data = ptr8(buffer)
        found = 0
        while start < end:
            code: int = data[start]
            start += 1
            if code >= 0x80:
                if code < 0xC2 or code > 0xF4:
                    return -1
                more = 1 + int(code >= 0xE0) + int(code >= 0xF0)
                if start + more > end:
                    return -1
                shortest = 1 << (5 * more + 1)
                code &= 0x3F >> more
                while more:
                    if data[start] >> 6 != 2:
                        return -1
                    code = code << 6 | data[start] & 0x3F
                    start += 1
                    more -= 1
                if code < shortest or code > 0x10FFFF or code >> 11 == 0xD800 >> 11:
                    return -1
            elif code <= _SLASH:
                if code == _SLASH:
                    found += 2
                elif code == 0x2B or code == 0x23:
                    found |= 1
                elif code == 0:
                    return -1
        return found

else:  # Here a built-in does the work of each of those loops, many times faster.

    def copy(target: object, at: int, source: object, start: int, end: int) -> int:
        if (at | start) < 0 or end > len(source) or at + end - start > len(target):
            raise IndexError
        if start >= end:
            return at
        target[at : at + end - start] = source[start:end]
        return at + end - start

    def check_text(buffer: object, start: int, end: int) -> int:
        if start < 0 or end > len(buffer):
            raise IndexError
        try:
            text = str(buffer[start:end], "utf-8")
        except UnicodeDecodeError:  # Unlike MicroPython's, this decoder is as strict as MQTT.
            return -1
        return -1 if "\0" in text else text.count("/") << 1 | ("+" in text or "#" in text)


@micropython.viper
def stem_hash(parent: int, text: ptr8, label: int) -> int:
    """Hash a node's key: its parent, and its label up to the first slash or mark."""
    code = parent * _FNV_PRIME & _HASH_MASK
    while text[label] != _SLASH and text[label] < _REST_OF_LEVEL:
        code = (code ^ text[label]) * _FNV_PRIME & _HASH_MASK
        label += 1
    return code ^ code >> 15


@micropython.viper
def follow(text: ptr8, label: int, topic: ptr8, at: int, end: int) -> int:
    """Match a label's levels against topic[at:end]; return where the next level starts, or -1.

    The end of the topic counts as a slash, so end + 1 means that all of it is matched.
    The label must finish with _END, and the caller vouches for the range.
    """
    while True:
        byte = text[label]
        label += 1
        if byte == _REST_OF_TOPIC:
            return end + 1
        if byte == _REST_OF_LEVEL:
            while at < end and topic[at] != _SLASH:
                at += 1
            continue
        found = _SLASH
        if at < end:
            found = topic[at]
        elif at > end:
            return -1
        at += 1
        if byte == _END:
            return at if found == _SLASH else -1
        if byte != found:
            return -1


@micropython.viper
def walk(tree: object, buffer: object, start: int, end: int) -> int:
    """Find the nodes that a topic reaches, breadth first.

    Fills tree.trail with pairs: a node, and how much of the topic is left after it, which
    is 0 if its filter matches. Returns the words used, or -1 if the trail is too short.
    """
    if start < 0 or start > end or end > int(len(buffer)):
        raise IndexError
    topic = ptr8(buffer)
    labels = tree.text
    text = ptr8(labels)
    nodes = ptr32(tree.nodes.words)
    buckets = ptr32(tree.buckets)
    trail = ptr32(tree.trail)
    mask = int(tree.mask)
    stems = int(tree.stems)
    room = int(tree.trail_words)
    trail[0] = ROOT
    trail[1] = end + 1 - start
    visited = 0
    used = 2
    while visited < used:
        node = trail[visited]
        level = end + 1 - trail[visited + 1]
        visited += 2
        # A child is filed under its stem, which is the whole level or, before a wildcard,
        # the start of it. So hash the level once, and look up each length that may be a stem.
        code = node * _FNV_PRIME & _HASH_MASK
        at = level
        while True:
            whole = at >= end or topic[at] == _SLASH
            # A leading wildcard does not match a topic that starts with $.
            if whole or (stems >> (at - level & 15) & 1 and (at > start or topic[at] != _DOLLAR)):
                child = buckets[(code ^ code >> 15) & mask]
                while child:
                    if nodes[child + PARENT] == node:
                        label = nodes[child + LABEL]
                        stem = label
                        while text[stem] != _SLASH and text[stem] < _REST_OF_LEVEL:
                            stem += 1
                        if stem - label == at - level:
                            after = int(follow(labels, label, buffer, level, end))
                            if after >= 0:
                                if used == room:
                                    return -1
                                trail[used] = child
                                trail[used + 1] = end + 1 - after
                                used += 2
                    child = nodes[child + CHAIN]
            if whole:
                break
            code = (code ^ topic[at]) * _FNV_PRIME & _HASH_MASK
            at += 1
    return used


@micropython.viper
def gather(trie: object, trail: ptr32, used: int) -> int:
    """Merge the subscriptions of a trail's matching nodes into trie.hits; return how many."""
    nodes = ptr32(trie.tree.nodes.words)
    cells = ptr32(trie.cells.words)
    hits = ptr32(trie.hits)
    # Where each subscriber is in hits. A stale place is seen to be wrong, so none is cleared.
    places = ptr32(trie.places)
    count = 0
    while used:
        used -= 2
        cell = nodes[trail[used] + VALUE] if trail[used + 1] == 0 else 0
        while cell:
            hit = cells[cell + HIT]
            subscriber = hit >> 8 & 0xFFFF
            place = places[subscriber]
            if place < count and hits[place] >> 8 & 0xFFFF == subscriber:
                hits[place] = hits[place] | hit
            else:
                places[subscriber] = count
                hits[count] = hit
                count += 1
            cell = cells[cell + NEXT]
    kept = 0
    for place in range(count):
        if hits[place] < EXCEPTION:
            hits[kept] = hits[place]
            kept += 1
    return kept
