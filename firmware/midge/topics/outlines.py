"""Tells from four bytes whether a topic can match a filter, so that most need not be read.

An outline has a hash of each of the first four levels. In a filter's outline, 0 fits any level.
These kernels follow the rules in kernels.py.
"""

# ruff: noqa: RUF046 (in viper, int() is the cast from a Python value to a machine word)

from midge.compat import TYPE_CHECKING, const, micropython, ptr8

if TYPE_CHECKING:
    from typing import Any as object  # Viper has no other annotation for a Python value.

OUTLINE_BYTES = const(4)
_ABSENT = const(1)  # The text has fewer levels. Every hash is greater than this.
_SLASH = const(0x2F)
_REST_OF_LEVEL = const(0xFC)
_REST_OF_TOPIC = const(0xFD)


@micropython.viper
def draw(outlines: object, place: int, text: object) -> int:
    """Write the outline of a topic, or of a compiled filter, at a place among others."""
    to = place * OUTLINE_BYTES
    stop = to + OUTLINE_BYTES
    if place < 0 or stop > int(len(outlines)):
        raise IndexError
    target = ptr8(outlines)
    data = ptr8(text)
    end = int(len(text))
    at = 0
    rest = _ABSENT
    while to < stop:
        code = rest
        if at <= end:
            code = 2
            while at < end and data[at] != _SLASH:
                if data[at] >= _REST_OF_LEVEL:
                    code = 0
                    if data[at] == _REST_OF_TOPIC:
                        rest = 0
                elif code:
                    code = code * 11 + data[at] & 0xFF  # This keeps 'room10' to 'room99' apart.
                    if code <= _ABSENT:
                        code += 0x80
                at += 1
            at += 1
        target[to] = code
        to += 1
    return place


@micropython.viper
def next_fit(outlines: object, place: int, wanted: object) -> int:
    """Return the first place from this one on whose outline fits a wanted one, or -1."""
    ours = ptr8(outlines)
    theirs = ptr8(wanted)
    wanted_end = int(len(wanted)) - OUTLINE_BYTES
    at = place * OUTLINE_BYTES
    end = int(len(outlines)) - OUTLINE_BYTES
    while at >= 0 and at <= end:
        other = 0
        while other <= wanted_end:
            level = 0
            while theirs[other + level] == 0 or theirs[other + level] == ours[at + level]:
                level += 1
                if level == OUTLINE_BYTES:
                    return at >> 2
            other += OUTLINE_BYTES
        at += OUTLINE_BYTES
    return -1
