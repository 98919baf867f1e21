"""The backlogs of a store, and the records that define the durable ones.

Compaction never copies these records. It has the catalog write itself out
afresh, twice and in different segments, and then drops all earlier ones. A
change made between two such checkpoints is written again once the head has
moved on. So no single segment ever holds the only definition of a backlog
that has messages elsewhere.

A store may hold more than this heap does. A backlog that recovery has left on
flash, in whole or in part, is unloaded: compaction then copies its records.
"""

from binascii import crc32
from struct import pack

from midge.compat import Iterator, const
from midge.store.backlog import Backlog
from midge.store.log import HEADER_BYTES, Log
from midge.store.records import (
    CHECKPOINT,
    DEFINE,
    STATE,
    SUBSCRIBE,
    TARGETS_AT,
    pack_number,
    record_size,
    topic_at,
)
from midge.topics.trie import Trie

DEFINE_BYTES = const(92)  # A DEFINE with a typical state, less its name and settings.


def pack_definition(
    backlog: Backlog, kind: bytes, name: bytes, settings: bytes
) -> tuple[bytes, ...]:
    return backlog.pack_state(backlog.marks, True), kind, pack("<H", len(name)), name, settings


def pack_filter(backlog: Backlog, compiled: bytes, options: int, tag: int) -> tuple[bytes, ...]:
    return pack("<HBI", backlog.id, options, tag), compiled


def key_of(kind: bytes, name: bytes) -> int:
    return crc32(kind + name) >> 2 | 1


class Catalog:
    def __init__(self, log: Log, trie: Trie) -> None:
        self.log = log
        self.trie = trie
        self.backlogs: dict[int, Backlog] = {}
        self.changed: dict[Backlog, None] = {}  # Those whose state is newer than the log's.
        self.single: dict[Backlog, int] = {}  # The base of the only segment that has a change.
        self.checkpoint_base = 0  # No catalog record in a segment below this matters.
        # By id: key_of() a backlog that is wholly unloaded, or 0 if it only lacks some filters.
        self.unloaded: dict[int, int] = {}
        self.released: dict[int, int] = {}  # By id: a wholly unloaded one's last dead message.
        self.size = 0  # Roughly the bytes that one copy of the catalog takes.

    def create(self, backlog_id: int) -> Backlog:
        """Return a new backlog, temporary until it is given a kind and defined."""
        backlog = self.backlogs[backlog_id] = Backlog(self.log, backlog_id, self.changed)
        return backlog

    def is_unloaded(self, kind: bytes, name: bytes) -> bool:
        """Tell whether a backlog is on flash only. A second one of that name would replace it."""
        return bool(self.unloaded) and key_of(kind, name) in self.unloaded.values()

    def forget(self, backlog: Backlog) -> None:
        if self.backlogs.pop(backlog.id, None) is None:
            return
        self.changed.pop(backlog, None)
        self.single.pop(backlog, 0)
        self.unloaded.pop(backlog.id, 0)
        self.log.garbage += backlog.size

    def is_queued(self, record: memoryview, seq: int) -> bool:
        """Tell whether any backlog needs a message."""
        at = topic_at(record)
        while at > TARGETS_AT:
            at -= 3
            backlog_id = record[at] | record[at + 1] << 8
            backlog = self.backlogs.get(backlog_id)
            if backlog is None:
                if seq > self.released.get(backlog_id, seq):
                    return True
            elif backlog.needs(seq, record[at + 2]):
                return True
        return False

    def note_gap(self, index: int) -> None:
        """Have each durable backlog remember that it may skip a segment that cannot be read."""
        for backlog in self.backlogs.values():
            if backlog.kind and index not in (backlog.gaps or ()):
                backlog.set_gap(
                    index, min([backlog.position] + [seq - 1 for seq in backlog.flight])
                )

    def size_of(self, backlog: Backlog) -> int:
        """Return a backlog's share of size, which must not depend on its state at the time."""
        filters = self.trie.filters(backlog.id)
        size = sum(record_size(pack_filter(backlog, *entry)) for entry in filters)
        return size + DEFINE_BYTES + len(backlog.name) + len(backlog.settings)

    def write(self, kind: int, parts: tuple[bytes, ...], checkpointing: bool = False) -> None:
        size = record_size(parts)
        if not self.log.has_room(size):
            self.log.reserve(size, checkpointing)
        self.log.append(kind, parts)
        self.log.garbage += size

    def write_states(self) -> None:
        for backlog in self.changed.copy():
            self._save(backlog)

    def _save(self, backlog: Backlog) -> None:
        self.write(STATE, (backlog.pack_state(backlog.marks),))
        del self.changed[backlog]
        backlog.unsaved = 0

    def has_copies_due(self) -> bool:
        """Tell whether the head has moved on from a change that only one segment has."""
        return bool(self.single) and min(self.single.values()) != self.log.bases[-1]

    def write_second_copies(self) -> None:
        for backlog, base in list(self.single.items()):
            if base != self.log.bases[-1]:
                for kind, parts in self._records(backlog) if backlog.kind else ():
                    self.write(kind, parts)
                del self.single[backlog]

    def checkpoint(self) -> None:
        """Make every earlier catalog record redundant. The log must be synced."""
        log = self.log
        base = log.bases[-1] if log.fits(1) else log.seq + 1
        before = len(log.order)
        try:
            self._write_all()
            log.close_head()
            self._write_all()
            # If the next start loads everything, it must write a checkpoint before it compacts.
            self.write(CHECKPOINT, (pack_number(0 if self.unloaded else base),), True)
            log.sync()
        except Exception:
            # Give its segments back, as recovery does after a cut. The last is retired first.
            log.close_head()  # This comes first, and is enough if there is no heap for the rest.
            log.offset, log.unsynced = HEADER_BYTES, 0  # No header may vouch for its records.
            doomed = list(log.order[before:]) + log.doomed
            log.forget(before, len(log.order))
            log.doomed = doomed
            log.epoch += 1
            raise
        self.checkpoint_base = base
        self.single.clear()
        for backlog in self.changed:
            backlog.unsaved = 0
        for place in range(max(0, before - 1), len(log.order) - 1):
            log.mark_followed(log.order[place])

    def _write_all(self) -> None:
        for backlog in self.backlogs.values():
            if backlog.kind:
                for kind, parts in self._records(backlog):
                    self.write(kind, parts, True)

    def _records(self, backlog: Backlog) -> Iterator[tuple[int, tuple[bytes, ...]]]:
        if backlog.id in self.unloaded:
            yield STATE, (backlog.pack_state(backlog.marks),)
            return
        yield DEFINE, pack_definition(backlog, backlog.kind, backlog.name, backlog.settings)
        for compiled, options, tag in self.trie.filters(backlog.id):
            yield SUBSCRIBE, pack_filter(backlog, compiled, options, tag)
