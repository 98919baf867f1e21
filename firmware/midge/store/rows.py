"""Rows of segment numbers, at two bytes each.

A row gets all its room at the start, because a large one could not grow in a fragmented heap.
MicroPython's arrays have no insert(), pop() or remove(), but keep their room through splice().
"""

from array import array

from midge.compat import Sequence


class _Spans:
    def __getitem__(self, span: slice) -> slice:
        return span


SPANS = _Spans()  # MicroPython has no slice(), and row[start:end] takes heap at each use.


def empty_row(room: int) -> "array[int]":
    row = array("H", range(room))
    splice(row, 0, room)
    return row


def splice(row: "array[int]", start: int, end: int, *numbers: int) -> None:
    """Put numbers in the place of row[start:end]."""
    row[start:end] = array("H", numbers)


def discard(row: "array[int]", number: int) -> bool:
    """Take a number out, and tell whether it was there."""
    for place, each in enumerate(row):
        if each == number:
            splice(row, place, place + 1)
            return True
    return False


def place_in(keys: Sequence[int], key: int) -> int:
    """Return how many of the sorted keys are at most this one."""
    low, high = 0, len(keys)
    while low < high:
        middle = (low + high) // 2
        if keys[middle] <= key:
            low = middle + 1
        else:
            high = middle
    return low
