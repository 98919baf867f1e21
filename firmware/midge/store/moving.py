"""Moves a segment as it is, offsets and all. Loaded only for a lowered size or a bad block."""

from array import array

from midge.compat import TYPE_CHECKING, const
from midge.errors import StoreError
from midge.store.log import HEADER_BYTES
from midge.store.records import KEPT, MESSAGE, topic_of
from midge.store.rows import discard

if TYPE_CHECKING:
    from midge.store.room import Room

_PIECE_BYTES = const(256)


def move(store: "Room", place: int, end: int) -> None:
    """Copy the segment at a place in the order, up to end. The next sync() retires the source."""
    log, retained = store.log, store.retained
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


def shrink(store: "Room") -> None:
    """Fit the store into its size and delete the surplus files, or raise and lose nothing."""
    log, medium = store.log, store.log.medium
    if len(log.order) + store.reserve() > medium.count:
        store.compact()
        least = len(log.order) + store.reserve()
        if least > medium.count:
            raise StoreError(
                "what the store holds needs a size of %d bytes; raise store.size, or drain it first"
                % (least * log.segment_bytes)
            )
    log.free[:] = array("H", (index for index in log.free if index < medium.count))
    log.close_head()
    log.reserve(0)  # Its header tells the next start that the surplus files are not missing.
    for place, index in enumerate(log.order):
        if index >= medium.count:
            store.progress()
            move(store, place, log.segment_bytes)
            log.sync()
            discard(log.free, index)
    medium.provide(medium.count)
