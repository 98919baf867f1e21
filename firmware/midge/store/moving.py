"""Moves a segment as it is, offsets and all: to level wear, or off a bad or surplus block."""

from midge.compat import const
from midge.store.log import HEADER_BYTES, Log
from midge.store.retained import RetainedIndex

_PIECE_BYTES = const(256)


def move(log: Log, retained: RetainedIndex, place: int, end: int) -> None:
    """Copy the segment at a place in the order, up to end. The next sync() retires the source."""
    source = log.order[place]
    target, erases = log.erase_free()
    log.doomed.append(target)
    moves = [retained.plan_move(entry, target) for entry in retained.within(source)]
    for at in range(HEADER_BYTES, end, _PIECE_BYTES):
        log.write(target, at, log.peek(source, at, min(_PIECE_BYTES, end - at)))
    log.medium.sync()
    count = len(log.order) * (place + 1 == len(log.order))
    log.write_header(log.doomed.pop(), erases, log.bases[place], count, False, source)
    log.order[place] = target
    log.doomed.append(source)
    retained.apply_moves(moves)
