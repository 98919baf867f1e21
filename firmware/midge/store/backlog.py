"""The one backlog mechanism: a consumer's view of the log.

Messages stay in the log and name their backlogs, so a backlog holds no more in
RAM than a position and its table of messages in flight. It holds a message
that names it if the message is in flight, or lies after the position. Direct
messages give way first, so they have a second position of their own.
"""

from struct import pack

from midge.compat import Sequence, const
from midge.message import Message
from midge.store.cursor import Cursor
from midge.store.log import Log
from midge.store.records import options_for, pack_number, weight_of

# What a full backlog does with a new message, in the words of the settings.
SKIP = const("skip")
REFUSE = const("refuse")
DROP_OLDEST = const("drop_oldest")

SHORT_BYTES = const(2048)  # A backlog below this is keeping up, and may use the store's headroom.

# How many of a segment's messages for a backlog it still holds.
NONE = const(0)
SOME = const(1)
ALL = const(2)

SENT_AHEAD = const(0x40)  # In a delivery's options: it travels under the number in its stamp.
GAP_SHIFT = const(47)  # In a state, a number with this bit is a segment that could not be read.


class Backlog:
    # These defaults are all literals, or the class's table would stay in the heap.
    # The backlog's owner sets these, and the quota, at every start.
    count_max = 0  # The most messages that DROP_OLDEST keeps, or 0 for no limit.
    when_full = "skip"  # This is SKIP.
    expendable = False  # With DROP_OLDEST, it is emptied before any other backlog gives way.

    shed_to = 0  # Direct messages up to this number have been dropped.
    _shedder: Cursor | None = None
    # By segment that could not be read: the number after which its messages were still owed.
    gaps: dict[int, int] | None = None

    def __init__(self, log: Log, backlog_id: int, changed: "dict[Backlog, None]") -> None:
        # An attribute's first value may need heap, so those that change mid-record start here.
        self.id = backlog_id
        self.kind = b""  # A durable backlog has one, which says who claims it at start-up.
        self.name = b""
        self.settings = b""  # Only the owner knows what these mean.
        self.marks: Sequence[int] = ()  # The owner's own state, as numbers of 48 bits.
        self.quota = 0  # In bytes, like the sizes.
        self.count = 0
        self.size = 0
        self.direct_size = 0  # The part of the size that Direct messages take.
        self.position = log.seq  # The highest number released.
        self.newest = log.seq
        self.unsaved = 0  # The lowest number released since the state was last written, or 0.
        self.options = 0  # The delivery options of the message that next() has just returned.
        self.flight: dict[int, int] = {}  # Each number's bytes of store, negative for Direct.
        self.cursor = Cursor(log, log.seq)
        self._log = log
        self._changed = changed

    def holds(self, seq: int, options: int) -> bool:
        if seq in self.flight:
            return True
        return seq > self.position and (seq > self.shed_to or options & 3 > 0)

    def needs(self, seq: int, options: int) -> bool:
        """Tell whether compaction must keep a message that names this backlog."""
        # After failed writes compaction can run ahead of the states. A QoS 2 message then has
        # to stay until the mark that takes its place is durable.
        return self.holds(seq, options) or (options & 2 > 0 and 0 < self.unsaved <= seq)

    def options_in(self, record: memoryview, seq: int) -> int:
        """Return the delivery options of a message that this backlog holds, or else -1."""
        options = options_for(record, self.id)
        return options if options >= 0 and self.holds(seq, options) else -1

    def share(self, qos: int, first: int, last: int) -> int:
        """Return NONE, SOME or ALL, for its messages of one QoS between two numbers."""
        released = self.position if qos else max(self.position, self.shed_to)
        if released < first:
            return ALL
        if released < last or (qos & 2 and 0 < self.unsaved <= last):
            return SOME
        for seq in self.flight:
            if first <= seq <= last:
                return SOME
        return NONE

    def set_gap(self, index: int, after: int | None) -> None:
        """Remember that a segment may have messages after a number that were never read."""
        gaps = dict(self.gaps or {})
        gaps.pop(index, 0)
        if after is not None:
            gaps[index] = after
        self.touch(True)
        self.gaps = gaps

    def add(self, seq: int, weight: int, options: int, head_offset: int = 0) -> None:
        """Account for a message that names this backlog."""
        if head_offset and self.cursor.seq >= self.newest:
            self.cursor.jump(seq - 1, head_offset)
        self.newest = seq
        self.count += 1
        self.size += weight
        if not options & 3:
            self.direct_size += weight
        elif self.kind:
            self._log.urgent = True

    def unread(self) -> bool:
        return self.cursor.seq < self.newest

    def window_is_full(self, window: int) -> bool:
        """Tell whether next() would have to put more than window messages in flight."""
        return len(self.flight) >= window and self.cursor.seq >= max(self.flight)

    def next(self, budget: int, last: int = 0, shown: bool = True) -> memoryview | None:
        """Put the next message in flight and return its record.

        Returns None when there is none up to number last, or none among budget records.
        """
        if not 0 < last < self.newest:
            last = self.newest
        if shown and self.kind and self._log.urgent:  # Nobody may see what a cut could undo.
            if self.gaps and self in self._changed:
                return None
            last = min(last, self._log.synced_seq)
        while budget > 0:
            budget -= 1
            before = self.cursor.seq
            record = self.cursor.read(last)
            if self._log.unreadable and self._pass_over(before, bool(record)) and record:
                if shown:
                    break
            elif not record:
                if not (self.unread() or self.flight):  # Damage can leave the totals too high.
                    self.count = self.size = self.direct_size = 0
                break
            elif self._take(record):
                return record
        return None

    def is_next(self, message: Message) -> bool:
        """Tell whether a message that was just added is the one that next() would return."""
        return self.cursor.seq + 1 == self.newest == message.seq and message.weight > 0

    def put_in_flight(self, seq: int, weight: int, options: int) -> None:
        """Do as next() would for the next message, without reading it."""
        self.flight[seq] = weight if options & 3 else -weight
        self.cursor.seq, self.options = seq, options

    def _pass_over(self, before: int, has_record: bool) -> bool:
        """Release the numbers that the cursor has skipped, if any, and go on from the last.

        A segment that reads again is then rescued, for a neighbour's mark would cover it in place.
        """
        last = self.cursor.seq - has_record
        if last <= before:
            return False
        self.cursor.jump(before)  # What follows may need heap.
        self.touch(True)
        for seq in [seq for seq in self.flight if before < seq <= last]:
            self.release(seq)
        self.position = max(self.position, last)
        self.cursor.jump(last)
        return True

    def _take(self, record: memoryview) -> bool:
        """Put the cursor's record in flight, if the backlog holds it."""
        self.options = self.options_in(record, self.cursor.seq)
        if self.options >= 0:
            try:
                self.put_in_flight(self.cursor.seq, weight_of(record), self.options)
            except MemoryError:
                self.cursor.rewind()
                raise
        return self.options >= 0

    def release(self, seq: int, may_wait: bool = False) -> None:
        """Let go of a message in flight. If that may wait, it asks for no commit of its own."""
        weight = self.flight.get(seq, 0)
        if weight:
            self.touch(weight > 0 and not may_wait)
            del self.flight[seq]
            if seq > self.position:
                self.position = seq
            if not 0 < self.unsaved < seq:
                self.unsaved = seq
            self._forget(weight)

    def clear(self) -> None:
        """Let go of every message."""
        self.touch(True)
        if self.gaps:
            self.gaps = None
        self._log.garbage += self.size
        self.count = self.size = self.direct_size = 0
        self.position = self.newest = self._log.seq
        self.flight.clear()
        self.cursor.jump(self.position)

    def rewind(self) -> None:
        """Have next() start again with the oldest message in flight."""
        if self.flight:
            self.cursor.jump(min(self.flight) - 1)

    def set_marks(self, marks: Sequence[int]) -> None:
        self.touch(True)
        self.marks = marks

    def touch(self, urgent: bool) -> None:
        """Have the next commit record this backlog's state."""
        if self.kind:
            self._changed[self] = None
            self._log.urgent |= urgent

    def shed(self) -> bool:
        """Drop the oldest message that may be dropped. Return False if there is none."""
        if self.when_full == DROP_OLDEST:
            if not (self.flight or self.next(self._log.seq, 0, False)):
                return False
            self.release(min(self.flight))
            return True
        cursor = self._shedder = self._shedder or Cursor(self._log, self.shed_to)
        if self.direct_size:  # These may need heap, and so come before the cursor moves.
            self.shed_to = self.shed_to
            self.touch(False)
        if cursor.seq < self.position:
            cursor.jump(self.position)
        while self.direct_size and (record := cursor.read(self.newest)):
            options = self.options_in(record, cursor.seq)
            if options >= 0 and not options & 3:
                self._shedder = None  # Weighing may need heap, and must then be tried again.
                self._forget(-weight_of(record))
                self.shed_to, self._shedder = cursor.seq, cursor
                self.flight.pop(cursor.seq, 0)
                return True
        return False

    def _forget(self, weight: int) -> None:
        if weight < 0:
            weight = -weight
            self.direct_size -= weight
        self.count -= 1
        self.size -= weight
        self._log.garbage += weight

    def pack_state(self, marks: Sequence[int], in_full: bool = False) -> bytes:
        """Return the body of a STATE record: eight bytes, unless there is more to say."""
        state = pack("<HHI", self.id, self.position & 0xFFFF, self.position >> 16)
        has_skipped = self.gaps or (self.flight and min(self.flight) < self.position)
        if in_full or has_skipped or marks or self.shed_to > self.position:
            state += self._pack(marks)
        return state

    def _pack(self, marks: Sequence[int]) -> bytes:
        """Return what follows the first eight bytes of a state."""
        skipped = [seq for seq in self.flight if seq < self.position]
        for index, after in sorted(self.gaps.items()) if self.gaps else ():
            skipped += [1 << GAP_SHIFT | index, after]
        numbers = [self.shed_to] + skipped + list(marks)
        return pack("<HH", len(skipped), len(marks)) + b"".join(map(pack_number, numbers))
