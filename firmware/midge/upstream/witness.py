"""Finds a message to try while the oldest one keeps failing. If it gets through, it is a witness.

It goes ahead of its turn, so it is the first of its topic, and the topic's order is kept.
"""

from midge.compat import Iterator, const
from midge.message import Message
from midge.store.records import read_message
from midge.upstream.spool import Spool

_CHOICES = const(256)  # Once there is a candidate, so many more messages are looked at.
_PATIENCE_STRIKES = const(12)  # about a minute


def seek_witness(spool: Spool, failing: Message) -> Iterator[Message | None]:
    """Yield None for each step, then the witness. With none to be had, yield the failing message.

    After that the search goes on among the messages that arrive.
    """
    backlog, suspects = spool.backlog, spool.topic_suspects
    cursor, unstored = spool.node.store.cursor(backlog.cursor.seq), list(spool.unconfirmed)
    best, best_rank, left = None, (0, 0), _CHOICES
    while left and not (best and best_rank == (0, 0)):
        message = unstored.pop(0) if unstored and unstored[0].follows <= cursor.seq else None
        record = None if message else cursor.read(backlog.newest)
        if record and backlog.options_in(record, cursor.seq) >= 0:
            message = read_message(record, spool.node.clock)
        elif not (message or record):
            if best:
                break
            yield failing
            continue
        if message and _may_testify(spool, message, failing):
            suspect = suspects.find(message.topic, message.size)
            rank = suspect.strikes if suspect else 0, _shared_bytes(message.topic, failing.topic)
            if not best or rank < best_rank:
                best, best_rank = message, rank
        left -= best is not None
        yield None
    yield best


def _may_testify(spool: Spool, message: Message, failing: Message) -> bool:
    suspects = spool.topic_suspects
    if message is failing or 0 < message.seq == failing.seq or message.seq in spool.witnessed:
        return False
    if message.expired() or suspects.is_aside(message.topic, message.size):
        return False
    if message.topic != failing.topic:
        return True
    # A queue that is full refuses a whole topic for a while, so that topic is the last resort.
    may_be_too_large = failing.size > max(message.size, suspects.largest)
    suspect = suspects.find(failing.topic, failing.size)
    return may_be_too_large or (suspect is not None and suspect.strikes >= _PATIENCE_STRIKES)


def _shared_bytes(one: bytes, other: bytes) -> int:
    """Topics that begin alike are likely to be under the same rule."""
    count = 0
    while count < len(one) and one[count : count + 1] == other[count : count + 1]:
        count += 1
    return count
