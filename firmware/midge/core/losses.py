"""The record of what each backlog has missed, kept until its owner has seen it.

An entry is itself a durable backlog, with no messages, whose marks hold the figures. So it is
committed before the publisher's acknowledgement, and outlives the backlog that it is about.
"""

import json

from midge.clock import EPOCH
from midge.compat import Any, Sequence, const
from midge.core.destination import Destination
from midge.core.kinds import SESSION, declare
from midge.core.registry import Registry
from midge.errors import StoreError
from midge.message import Message
from midge.store.backlog import SHORT_BYTES, Backlog
from midge.store.catalog import DEFINE_BYTES

KIND = declare(b"G", "losses", has_destinations=False)
RETAINED = const(b"T")  # This stands for the table of retained values, in place of a kind.
_OTHERS = const(b"*")  # This stands for the clients for which the record has no entry left.
_TEMPORARY = const(b"-")  # This stands for a backlog that has no kind.

# An entry's marks. A moment takes two: 0 and a date, or else a boot id and its uptime.
_UNSEEN = const(0)  # messages missed since the owner last looked
_GUARANTEED = const(1)  # how many of those were
_SINCE = const(2)
_UNTIL = const(4)
_UNTOLD = const(6)  # messages in the gap that the consumer has not been told of
_GAP_SINCE = const(7)
_MARKS = const(9)


def _key(kind: bytes, name: bytes) -> bytes:
    return (kind or _TEMPORARY) + name


class Losses:
    def __init__(self, registry: Registry, node_name: str) -> None:
        self._registry = registry
        self._node_name = node_name
        self._entries: dict[bytes, Backlog] = {}
        self._dropped: dict[bytes, int] = {}  # in this second
        self._unsaved: dict[Backlog, None] = {}  # entries that are still to be made durable

    def recover(self, entries: list[Backlog]) -> None:
        self._entries = {entry.name: entry for entry in entries}

    def note(self, kind: bytes, name: bytes, count: int, is_guaranteed: bool) -> None:
        """Record that a backlog has missed so many messages. This touches only RAM."""
        clock = self._registry.clock
        entry = self._entry(_key(kind, name))
        marks = list(entry.marks) or [0] * _MARKS
        now = [0, clock.date()] if clock.boot_date else [clock.boot, clock.uptime]
        if not marks[_UNSEEN]:
            marks[_SINCE : _SINCE + 2] = now
            whose = "the retained table" if kind == RETAINED else repr(name.decode())
            self._registry.monitor.event("backlog/gap", whose + " is missing messages", True)
        if not marks[_UNTOLD]:
            marks[_GAP_SINCE : _GAP_SINCE + 2] = now
        marks[_UNTIL : _UNTIL + 2] = now
        marks[_UNSEEN] += count
        marks[_UNTOLD] += count
        marks[_GUARANTEED] += count * is_guaranteed
        # What a slow reader misses of a Direct stream is not worth the flash.
        if (kind or is_guaranteed) and not (entry.kind or entry in self._unsaved):
            self._registry.agenda.later(self.save)  # The agenda runs before the commit.
            if is_guaranteed:
                self._registry.store.request_commit()
            self._unsaved[entry] = None
        entry.touch(is_guaranteed)
        entry.marks = marks

    def note_dropped(self, name: bytes) -> None:
        """As note(), for a Direct message that a slow reader has missed. There may be many."""
        self._dropped[name] = self._dropped.get(name, 0) + 1

    def save(self) -> None:
        """Have the next commit hold the entries that note() has started."""
        for entry in list(self._unsaved) if self._unsaved else ():
            try:
                self._registry.store.define(entry, KIND, entry.name, b"", True)
            except StoreError:
                return  # The chores try again.
            del self._unsaved[entry]

    def unseen(self) -> list[dict[str, Any]]:
        self._date_entries()
        return [
            {
                "kind": key[:1].replace(_TEMPORARY, b"").decode(),
                "name": key[1:].decode(),
                "count": entry.marks[_UNSEEN],
                "guaranteed": entry.marks[_GUARANTEED],
                "since": self._moment(entry.marks, _SINCE),
                "until": self._moment(entry.marks, _UNTIL),
            }
            for key, entry in self._entries.items()
            if entry.marks and entry.marks[_UNSEEN]
        ]

    def mark_seen(self, kind: bytes, name: bytes, count: int) -> None:
        """Forget so many losses. Any that came after the owner looked stay."""
        entry = self._entries.get(_key(kind, name))
        if entry is not None and entry.marks:
            marks = list(entry.marks)
            marks[_UNSEEN] = max(0, marks[_UNSEEN] - count)
            marks[_GUARANTEED] = min(marks[_GUARANTEED], marks[_UNSEEN])
            marks[_SINCE : _SINCE + 2] = marks[_UNTIL : _UNTIL + 2]
            entry.set_marks(marks)

    def each_second(self) -> None:
        """Tell the consumers that have room again, and drop the entries that have served."""
        while self._dropped:
            name, count = self._dropped.popitem()
            self.note(b"", name, count, False)
        if not self._entries:
            return
        self._date_entries()
        self.save()
        awaited = []
        try:
            for destination in self._registry.destinations.values():
                backlog = destination.backlog
                entry = self._entries.get(_key(backlog.kind, backlog.name))
                if entry and entry.marks and entry.marks[_UNTOLD] and destination.id == backlog.id:
                    awaited.append(entry)
                    # In a full store the gap goes on, and a notice a second would use the headroom.
                    is_stuck = self._registry.store.is_short and backlog.size > SHORT_BYTES
                    if destination.online and not is_stuck and backlog.size * 4 < backlog.quota * 3:
                        self._tell(destination, entry)
            for entry in list(self._entries.values()):
                if entry not in awaited and not (entry.marks and entry.marks[_UNSEEN]):
                    self._remove(entry)
        except StoreError:
            pass  # There may be room in a second.

    def _entry(self, key: bytes) -> Backlog:
        registry = self._registry
        # Clients come and go under any name. There are only so many queues and spools.
        if key not in self._entries and key[:1] in (_TEMPORARY, SESSION) and self._is_crowded(key):
            key = _OTHERS + b"other clients"
        if key not in self._entries:
            entry = registry.store.catalog.create(registry.new_id())
            entry.name = key
            self._entries[key] = entry
        return self._entries[key]

    def _is_crowded(self, key: bytes) -> bool:
        store, most = self._registry.store, 4 + min(self._registry.limits.sessions // 2, 256)
        # The entry for other clients needs room too.
        growth = (len(self._unsaved) + 2) * (DEFINE_BYTES + len(key))
        is_full = len(self._entries) >= most or store.would_lose_headroom(growth)
        return is_full or store.catalog.is_unloaded(KIND, key)

    def _tell(self, destination: Destination, entry: Backlog) -> None:
        marks, topic = list(entry.marks), destination.gap_topic()
        marks[_UNTOLD] = 0
        if topic:
            gap = {
                "node": self._node_name,
                "backlog": entry.name[1:].decode(),
                "count": entry.marks[_UNTOLD],
                "since": self._moment(marks, _GAP_SINCE),
                "until": self._moment(marks, _UNTIL),
            }
            notice = Message(topic, json.dumps(gap).encode(), 1)
            receipt = (entry, marks) if entry.kind else None
            self._registry.finish_handover()
            self._registry.store.add(
                notice, {destination.backlog: destination.gap_options}, False, receipt
            )
            destination.wake()
        entry.set_marks(marks)

    def _remove(self, entry: Backlog) -> None:
        self._registry.store.delete(entry)
        self._unsaved.pop(entry, None)
        del self._entries[entry.name]
        self._registry.spare_ids.append(entry.id)

    def _date_entries(self) -> None:
        """Turn uptimes into dates once the time is known, as the next start could not."""
        clock = self._registry.clock
        for entry in self._entries.values() if clock.boot_date else ():
            for at in (_SINCE, _UNTIL, _GAP_SINCE):
                if entry.marks and entry.marks[at] == clock.boot:
                    marks = list(entry.marks)
                    marks[at : at + 2] = 0, clock.boot_date + marks[at + 1]
                    entry.set_marks(marks)

    def _moment(self, marks: Sequence[int], at: int) -> dict[str, int]:
        boot, seconds = marks[at], marks[at + 1]
        return {"boot": boot, "uptime": seconds} if boot else {"date": EPOCH + seconds}
