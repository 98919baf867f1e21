"""What a node remembers of a neighbour's earlier starts, so that an old store cannot undo them.

A store that was copied or restored still holds messages that have since been delivered, and values
that have since been replaced. Only the other end of the link can know that.

It is kept as the settings of the neighbour's spool: the neighbour's limits, the boot id with which
the child last joined, the state of a restore, and a mark for each of the neighbour's boot ids.
"""

from struct import pack, unpack_from

from midge.compat import Sequence, const
from midge.errors import StoreError
from midge.store.backlog import Backlog
from midge.store.records import number_at, pack_number, read_message
from midge.store.store import Store

# A child's store is in one of these states.
OWN = const(0)
RESTORED = const(1)  # Its retained values have yet to be compared with the parent's.
RESTORING = const(2)  # More of them may come.

# The parent says how old it finds that store.
CURRENT = const(0)
UNKNOWN = const(1)  # It comes from the backup of a board that this parent does not remember.
OUTDATED = const(2)

_JOINED_AT = const(16)
_MARKS_AT = const(21)
_MARK_BYTES = const(10)


def joined(backlog: Backlog) -> Sequence[int]:
    """Return the boot id with which the child last joined, or 0, and the state of its store."""
    settings = backlog.settings
    return unpack_from("<IB", settings, _JOINED_AT) if len(settings) > _JOINED_AT else (0, OWN)


def lineage(store: Store, backlog: Backlog) -> tuple[int, int]:
    """As joined(), but a child that has never joined names the boot of its oldest message."""
    boot, state = joined(backlog)
    cursor = store.cursor(backlog.position)
    while not boot and (record := cursor.read(backlog.newest)):
        if backlog.options_in(record, cursor.seq) >= 0:
            boot = read_message(record).boot
    return boot, state


def judge(backlog: Backlog, boot: int, state: int) -> int:
    """Tell how old a child's store is, from its lineage()."""
    last = joined(backlog)[0] or boot  # The first release noted no joins.
    if boot and taken(backlog, boot) >= 0 and (state or boot != last):
        return OUTDATED
    return UNKNOWN if state else CURRENT


def taken(backlog: Backlog, boot: int) -> int:
    """Return the last number taken from one of the neighbour's boots, or -1 if it is unknown."""
    settings, at = backlog.settings, _find(backlog.settings, boot)
    seq = number_at(memoryview(settings), at + 4) if at < len(settings) else -1
    return max(seq, backlog.marks[1]) if backlog.marks and backlog.marks[0] == boot else seq


def save(
    store: Store,
    backlog: Backlog,
    limits: bytes = b"",
    join: Sequence[int] = (),
    mark: Sequence[int] = (),
) -> None:
    """Change the parts that are given. The oldest mark gives way, or in a full store the new."""
    old = backlog.settings
    head = limits or old[:_JOINED_AT] or bytes(_JOINED_AT)
    head += pack("<IB", *(join or joined(backlog)))
    marks = old[_MARKS_AT:]
    if mark:
        at = _find(old, mark[0])
        seq = max(mark[1], number_at(memoryview(old), at + 4) if at < len(old) else 0)
        marks = old[_MARKS_AT:at] + pack("<I", mark[0]) + pack_number(seq) + old[at + _MARK_BYTES :]
        marks = marks[-(store.record_bytes() // (4 * _MARK_BYTES)) * _MARK_BYTES :]
    try:
        store.define(backlog, backlog.kind, backlog.name, head + marks)
    except StoreError:
        store.define(backlog, backlog.kind, backlog.name, head + old[_MARKS_AT:])


def _find(settings: bytes, boot: int) -> int:
    """Return where a boot's mark is, or else the end."""
    at, key = _MARKS_AT, pack("<I", boot)
    while at < len(settings) and settings[at : at + 4] != key:
        at += _MARK_BYTES
    return at
