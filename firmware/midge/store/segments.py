"""Reads the segments' headers, and so finds the log's order and what is lost. Start-up only."""

from binascii import crc32
from struct import unpack_from

from midge.compat import const
from midge.errors import StoreError
from midge.store.log import HEADER_BYTES, MAGIC, MARK_BYTES, VERSION, Log
from midge.store.records import number_at
from midge.store.rows import empty_row, place_in, splice

_ZEROS_MIN = const(32)  # No record starts with so many, even once it has been sealed.


def read_headers(log: Log) -> tuple[set[int], list[str]]:
    """Sort the segments into the log's lists, changing none of them.

    Return those that a checkpoint opened, and a line for each one that is plainly lost.
    """
    medium = log.medium
    checkpointing, losses = set(), []
    wear = empty_row(medium.extent)  # The erases of each free segment. The least worn goes first.
    checksums = bytearray(2 * medium.extent)  # A byte of each header's own, and of its source's.
    newer = newest = witnessed = 0
    for index in range(medium.extent):
        try:
            header = log.peek(index, 0, HEADER_BYTES)
        except OSError:
            if index not in log.unreadable:
                raise
            continue
        magic, checksum, version, flag, extent, _, erases, complement = unpack_from(
            "<4sIBBHIii", header
        )
        erases = erases if ~complement == erases >= 0 else 0
        log.erases += erases
        is_whole = checksum == crc32(header[8:])
        if version > VERSION and (is_whole or magic == MAGIC):
            newer = version
            if is_whole:
                log.forget(0, len(log.order))
                break
        if is_whole:
            base = number_at(header, 28)
            place = len(log.bases) if base > newest else place_in(log.bases, base)
            log.bases.insert(place, base)
            if place == len(log.order):
                log.order.append(index)
            else:
                splice(log.order, place, place, index)
            checksums[2 * index], checksums[2 * index + 1] = header[4], header[24]
            if base > newest:
                newest, witnessed = base, extent
            if flag:
                checkpointing.add(index)
        elif magic == MAGIC:
            log.doomed.append(index)
            losses.append("segment %d has a damaged header" % index)
        else:
            erases = min(erases * medium.wears, 0xFFFF)
            place = place_in(wear, erases)
            splice(wear, place, place, erases)
            splice(log.free, place, place, index)
    if newer and not log.order:  # Among headers of our own, a higher number is a flipped bit.
        raise StoreError(
            "the store has format %d, and this Midge reads up to %d; upgrade Midge"
            % (newer, VERSION)
        )
    if log.unreadable and not log.order:
        raise OSError(5, "no segment that is in use can be read")
    for index in medium.absent + list(range(medium.extent, witnessed)):
        if index < witnessed:
            losses.append("segment %d is missing" % index)
    _drop_twins(log)
    _undo_copy(log, checksums)
    return checkpointing, losses


def count_vanished(log: Log) -> int:
    """Return how many segments the head knows of that are not in the order."""
    try:
        return _read_marks(log, log.order[-1])
    except OSError:
        if log.order[-1] not in log.unreadable:
            raise
    return 0


def _read_marks(log: Log, head: int) -> int:
    version, _, _, count = unpack_from("<BBHH", log.peek(head, 8, 6))
    if version == 1:
        log.close_head()  # It must hold nothing that its own version could not read.
    if not log.has_marks(head):
        return int(version > 1)  # It is a copy, so there was a later segment.
    marks = log.peek(head, log.segment_bytes - MARK_BYTES, MARK_BYTES)
    log.counted = count if version > 1 else 0
    log.removals = sum([bin(byte ^ 0xFF).count("1") for byte in marks[:-1]])
    has_successor = not marks[-1] or (version > 1 and not count)
    return max(0, log.counted - log.removals - len(log.order)) + has_successor


def is_followed(log: Log, index: int) -> bool:
    """Tell whether a former head has been marked as having a successor."""
    try:
        return not log.peek(index, log.segment_bytes - 1, 1)[0]
    except OSError:
        return False


def may_be_torn(log: Log, index: int) -> bool:
    """Tell whether a power cut can have left a bad record in a segment that is not the head.

    Compaction adds to copies, and format 1 does not say which those are. No record ends in zeros.
    """
    end = log.segment_bytes - MARK_BYTES - 4
    return not log.was_head(index) and any(log.peek(index, end, MARK_BYTES + 4))


def is_blanked(log: Log, place: int, end: int) -> bool:
    """Tell whether blank bytes have cut a segment's records short, unless that was reported."""
    index = log.order[place]
    header = bytes(log.peek(index, 0, HEADER_BYTES))
    tail = bytes(log.peek(index, end, min(_ZEROS_MIN, log.segment_bytes - end)))
    if not header[0] or tail == bytes(_ZEROS_MIN):
        return header[0] > 0
    if tail[:2] != b"\xff\xff" or index == log.order[-1] or not log.was_head(index):
        return False
    try:
        filled, _, origin = unpack_from("<H8s4s", log.peek(log.order[place + 1], 14, 14))
    except OSError:
        return False
    return bool(origin == header[28:32] and end >> 2 < filled)


def _drop_twins(log: Log) -> None:
    """Keep the longer of two segments with one header. The other may hide a segment's loss."""
    order = log.order
    for place in range(len(order) - 1, 0, -1):
        if log.bases[place - 1] == log.bases[place]:
            twins = order[place - 1], order[place]
            if len({bytes(log.peek(index, 0, HEADER_BYTES)) for index in twins}) == 1:
                first, second = [sum(1 for _ in log.records(index)) for index in twins]
                spare = place - (first < second)
                log.doomed.append(order[spare])
                log.forget(spare, spare + 1)


def _undo_copy(log: Log, checksums: bytearray) -> None:
    """Drop a copy whose source still stands, which is then next to it in the order."""
    order = log.order
    for place in range(1, len(order)):
        for copy, source in (place, place - 1), (place - 1, place):
            if checksums[2 * order[copy] + 1] == checksums[2 * order[source]]:
                checksum = bytes(log.peek(order[source], 4, 4))
                if bytes(log.peek(order[copy], 24, 4)) == checksum:
                    log.doomed.append(order[copy])
                    log.forget(copy, copy + 1)
                    return
