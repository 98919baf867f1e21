"""Moves a segment as it is, offsets and all. A lowered size or a bad block calls for it."""

from midge.compat import const
from midge.store.log import HEADER_BYTES, Log
from midge.store.records import KEPT, MESSAGE, topic_of
from midge.store.retained import RetainedIndex

_PIECE_BYTES = const(256)


def move(log: Log, retained: RetainedIndex, place: int, end: int) -> None:
    """Copy the segment at a place in the order, up to end. The next sync() retires the source."""
    source = log.order[place]
    target, erases = log.erase_free()
    log.doomed.append(target)
    for at in range(HEADER_BYTES, end, _PIECE_BYTES):
        log.write(target, at, log.peek(source, at, min(_PIECE_BYTES, end - at)))
    log.medium.sync()
    log.write_header(log.doomed.pop(), erases, log.bases[place], False, source)
    log.order[place] = target
    log.doomed.append(source)
    for offset, record in log.records(target):
        if record[2] & MESSAGE and record[2] & KEPT:
            topic = topic_of(record)
            slot = retained.slot_at(topic, source, offset)
            if slot >= 0:
                retained.replace(retained.plan(topic, slot, target, offset), 1, 1)
