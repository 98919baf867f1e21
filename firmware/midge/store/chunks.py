"""The payloads that are too large for RAM.

Such a payload is stored as chunks while it arrives, each naming the first
one's number. The message record comes last and makes them count. An empty
chunk marks a payload that was given up.
"""

from midge.compat import const
from midge.store.cursor import Cursor
from midge.store.log import Log
from midge.store.records import MESSAGE, number_at, read_message

CHUNK_OVERHEAD = const(19)
_FIRST_CHUNK_AT = const(9)
DATA_AT = const(15)


def first_chunk_of(chunk: memoryview) -> int:
    return number_at(chunk, _FIRST_CHUNK_AT)


def find_message(log: Log, first_chunk: int, after: int) -> memoryview | None:
    """Return the message record that completed a large payload, if one did and is still there."""
    cursor = Cursor(log, after)
    while record := cursor.read(log.seq):
        if record[2] & MESSAGE:
            if read_message(record).first_chunk == first_chunk:
                return record
        elif len(record) == CHUNK_OVERHEAD and first_chunk_of(record) == first_chunk:
            break
    return None
