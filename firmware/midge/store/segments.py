"""Reads the segments' headers, and so finds the log's order. Start-up only."""

from binascii import crc32
from struct import unpack_from

from midge.compat import Sequence
from midge.errors import StoreError
from midge.store.log import HEADER_BYTES, MAGIC, VERSION, Log
from midge.store.records import number_at
from midge.store.rows import empty_row, splice


def read_headers(log: Log) -> tuple[set[int], list[str]]:
    """Sort the segments into the log's lists, changing none of them.

    Return those that a checkpoint opened, and a line for each one that is lost.
    """
    medium = log.medium
    checkpointing, losses = set(), []
    wear = empty_row(medium.extent)  # The erases of each free segment. The least worn goes first.
    newer = newest = witnessed = 0
    for index in range(medium.extent):
        header = memoryview(bytes(log.peek(index, 0, HEADER_BYTES)))
        checksum, version, flag, extent, identity = unpack_from("<IBBHI", header, 4)
        has_magic, is_whole = bytes(header[:4]) == MAGIC, checksum == crc32(header[8:])
        if version > VERSION and (is_whole or has_magic):
            newer = version
            if is_whole:
                log.forget(0, len(log.order))
                break
        if is_whole:
            base = number_at(header, 28)
            place = _place_in(log.bases, base)
            log.bases.insert(place, base)
            splice(log.order, place, place, index)
            log.identity = identity
            if base > newest:
                newest, witnessed = base, extent
            if flag:
                checkpointing.add(index)
        elif has_magic:
            log.doomed.append(index)
            losses.append("segment %d has a damaged header" % index)
        erases = log.erases_of(index, 0)
        log.erases += erases
        if not (is_whole or has_magic):
            erases = min(erases * medium.wears, 0xFFFF)
            place = _place_in(wear, erases)
            splice(wear, place, place, erases)
            splice(log.free, place, place, index)
    if newer and not log.order:  # Among headers of our own, a higher number is a flipped bit.
        raise StoreError(
            "the store has format %d, and this Midge reads up to %d; upgrade Midge"
            % (newer, VERSION)
        )
    for index in range(witnessed):
        if index >= medium.extent or index in medium.absent:
            losses.append("segment %d is missing" % index)
    _undo_copy(log)
    return checkpointing, losses


def _place_in(keys: Sequence[int], key: int) -> int:
    """Return where a key belongs among sorted ones. Sorting pairs would take far more heap."""
    low, high = 0, len(keys)
    while low < high:
        middle = (low + high) // 2
        if keys[middle] <= key:
            low = middle + 1
        else:
            high = middle
    return low


def _undo_copy(log: Log) -> None:
    """Drop a copy whose source still stands, which is then next to it in the order."""
    before: tuple[int, int] | None = None
    for place, index in enumerate(log.order):
        checksum, _, source = unpack_from("<I16sI", log.peek(index, 0, HEADER_BYTES), 4)
        if before and (source == before[0] or checksum == before[1]):
            copy = place if source == before[0] else place - 1
            log.doomed.append(log.order[copy])
            log.forget(copy, copy + 1)
            return
        before = checksum, source
