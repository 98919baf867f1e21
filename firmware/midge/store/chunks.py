"""Reads the payloads that are too large for RAM.

Such a payload is stored as chunks while it arrives, each naming the first
one's number. The message record comes last and makes them count. An empty
chunk marks an first_chunk that was given up.
"""

from midge.compat import TYPE_CHECKING, const
from midge.store.log import Cursor
from midge.store.records import CHUNK, MESSAGE, number_at, read_message

if TYPE_CHECKING:
    from collections.abc import Iterator

    from midge.message import Message
    from midge.store.log import Log

CHUNK_OVERHEAD = const(19)
_UPLOAD_AT = const(9)
_DATA_AT = const(15)


def first_chunk_of(chunk: memoryview) -> int:
    return number_at(chunk, _UPLOAD_AT)


def pieces(log: "Log", message: "Message") -> "Iterator[memoryview]":
    """Yield a large message's payload. Each piece is valid until the log is next read."""
    cursor = Cursor(log, message.first_chunk - 1)
    while record := cursor.read(message.seq):
        if record[2] == CHUNK and first_chunk_of(record) == message.first_chunk:
            yield record[_DATA_AT:-4]


def is_intact(log: "Log", message: "Message") -> bool:
    return sum(map(len, pieces(log, message))) == message.size


def find_message(log: "Log", first_chunk: int, after: int) -> "memoryview | None":
    """Return the message record that completed a large payload, if one did and is still there."""
    cursor = Cursor(log, after)
    while record := cursor.read(log.seq):
        if record[2] & MESSAGE:
            if read_message(record).first_chunk == first_chunk:
                return record
        elif len(record) == CHUNK_OVERHEAD and first_chunk_of(record) == first_chunk:
            break
    return None
