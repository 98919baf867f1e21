"""Delivers what backlogs had to skip in a segment that could not be read, once it can.

Their consumers have moved on, so the messages are stored again, after the newest ones.
"""

from struct import pack

from midge.errors import StoreFull
from midge.message import Message
from midge.store.backlog import SENT_AHEAD, Backlog
from midge.store.copying import with_own_chunks
from midge.store.records import (
    KEPT,
    MESSAGE,
    options_for,
    pack_number,
    read_message,
    seq_of,
    topic_of,
)
from midge.store.store import Store

_LINKS = b"U", b"D"  # The kinds of backlog whose consumer is another node.


def rescue(store: Store, index: int, is_in_order: bool) -> bool:
    """Store a segment's skipped messages again. Return False if there is no room for them yet.

    Compaction may have closed the gap where the segment was. None of it is then read in place.
    """
    try:
        for backlog in list(store.catalog.backlogs.values()):
            if backlog.gaps and index in backlog.gaps:
                _rescue_for(store, backlog, index, is_in_order)
        if not is_in_order:
            _rescue_values(store, index)
    except StoreFull:
        return False
    return True


def _rescue_for(store: Store, backlog: Backlog, index: int, is_in_order: bool) -> None:
    position = backlog.position
    for _, record in store.log.records(index):
        seq = seq_of(record)
        options = options_for(record, backlog.id)
        is_passed = not is_in_order or (seq <= position and seq not in backlog.flight)
        is_shed = seq <= backlog.shed_to and not options & 3
        assert backlog.gaps
        if options >= 0 and seq > backlog.gaps[index] and is_passed and not is_shed:
            message = read_message(record, store.clock).own()
            if message.retain:  # Arriving last, it must not undo a newer value or a deletion.
                value = store.retained.find(message.topic)[1]
                is_deleted = is_in_order and message.size > 0
                message.retain = seq_of(value) <= seq if value else not is_deleted
            _store_again(store, message, {backlog: options & ~SENT_AHEAD}, backlog.kind in _LINKS)
            backlog.set_gap(index, seq)
    backlog.set_gap(index, None)


def _rescue_values(store: Store, index: int) -> None:
    """Set or clear each retained value of which the segment has the latest news."""
    latest: dict[bytes, tuple[int, int]] = {}  # By topic: the number and the offset.
    for offset, record in store.log.records(index):
        if record[2] & MESSAGE and record[2] & KEPT:
            latest[topic_of(record)] = seq_of(record), offset
    cursor = store.cursor(min(latest.values())[0] if latest else store.last_seq())
    while later := cursor.read(store.last_seq()):
        topic = topic_of(later) if later[2] & MESSAGE and later[2] & KEPT else b""
        if topic in latest and latest[topic][0] <= cursor.seq:
            del latest[topic]
    for _, offset in sorted(latest.values()):
        if value := store.log.read(index, offset):
            _store_again(store, read_message(value).own(), {})


def _store_again(
    store: Store, message: Message, targets: dict[Backlog, int], is_for_link: bool = False
) -> None:
    """A peer's mark may cover any number of an earlier boot, so a link's copy is of this one."""
    if is_for_link and not message.stamp:
        moment = pack("<III", message.boot, message.uptime, message.date)
        message.stamp = moment + pack_number(message.sent_as or message.seq)

    def add(copy: Message) -> None:
        copy.retain, copy.age = message.retain, message.age * is_for_link
        store.add(copy, targets, not targets, None, None if is_for_link else message)

    if store.is_intact(message):
        with_own_chunks(store, message, add)
