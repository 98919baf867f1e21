"""Writes a message into the log's buffer, where it counts only once it is finished.

Every stored message comes this way. What is known of it is kept in attributes, and the steps are
small, because a larger function has its frame on the heap: see docs/contributing.md.
"""

from struct import pack_into, unpack_from

from midge.clock import Clock
from midge.compat import TYPE_CHECKING, Sequence
from midge.kernels import copy
from midge.message import Message
from midge.store import records
from midge.store.backlog import Backlog
from midge.store.log import Log
from midge.store.records import KEPT, LARGE, TARGETS_AT, number_at
from midge.store.repeats import FULL_BYTES_MAX, SEQ_MASK, SHARED_AT, TAIL_AT, write_repeat

if TYPE_CHECKING:
    from typing import TypeAlias

    # A backlog and its new marks, to be stored together with a message or not at all.
    Receipt: TypeAlias = tuple[Backlog, Sequence[int]]


class Draft:
    """One serves for message after message: measure(), describe(), write() and finish()."""

    def __init__(self, log: Log, clock: Clock) -> None:
        self._log = log
        self._clock = clock
        self.targets: dict[Backlog, int] = {}
        self.receipt: Receipt | None = None
        self.lead = 0  # The receipt's record takes so many bytes, ahead of the message's.
        self.size = 0  # Both records take so many, unless the message becomes a repeat.
        self.offset = 0  # Where in the head write() has put the message.
        self._state: tuple[bytes, ...] = ()
        self.extras = b""
        self._record = log.pending[:0]
        self.kind = self.boot = self.uptime = self.date = 0
        # Within the message's record: how far it is written, where the part ends that it would
        # share with a template, and its whole length.
        self.at = self.shared_end = self.length = 0

    def measure(
        self, message: Message, targets: dict[Backlog, int], receipt: "Receipt | None"
    ) -> None:
        """Start on a message, and work out its size."""
        self.targets, self.receipt, self.lead = targets, receipt, 0
        if receipt:
            self._state = (receipt[0].pack_state(receipt[1]),)
            self.lead = records.record_size(self._state)
        self.extras = records.pack_extras(message)
        self.size = self.lead + records.message_size(message, len(targets), self.extras)

    def describe(self, message: Message, kept: bool, original: Message | None) -> None:
        """Settle the record's kind and its time, which a copy takes from its original."""
        self.kind = records.kind_of(message, self.extras) | kept * KEPT
        if original is None:
            clock = self._clock
            self.boot, self.uptime, self.date = clock.boot, clock.uptime, clock.date()
        else:
            self.boot, self.uptime, self.date = original.boot, original.uptime, original.date

    def write(self, message: Message) -> int:
        """Write the message, as a repeat if it can be one. Return the bytes of both records."""
        log = self._log
        self.offset = log.offset + self.lead
        self._record = log.pending[log.unsynced + self.lead : log.unsynced + self.size]
        self._record[2] = self.kind
        self._write_targets()
        self._write(self._record, message)
        if not (self._may_repeat() and self._shorten()):
            records.put_number(self._record, 3, log.seq + 1)
            pack_into("<III", self._record, 9, self.boot, self.uptime, self.date)
        self.length = copy(self._record, self.at, message.payload, 0, len(message.payload)) + 4
        pack_into("<H", self._record, 0, self.length)
        return self.lead + self.length

    def _write_targets(self) -> None:
        self.at = TARGETS_AT
        for backlog in self.targets:
            self._address(backlog)

    def _address(self, backlog: Backlog) -> None:
        pack_into("<HB", self._record, self.at, backlog.id, self.targets[backlog])
        self.at += 3

    def _write(self, record: memoryview, message: Message) -> None:
        """Write the rest of what a repeat would share with its template, and the extras."""
        size = len(message.properties)
        pack_into("<HHH", record, SHARED_AT, len(self.targets), len(message.topic), size)
        self.at = copy(record, self.at, message.topic, 0, len(message.topic))
        self.shared_end = self.at + size
        if self.extras:
            self.at = copy(record, self.at, self.extras, 0, len(self.extras))

    def _may_repeat(self) -> bool:
        return len(self._record) <= FULL_BYTES_MAX and not self.kind & LARGE

    def _shorten(self) -> bool:
        """Make a repeat of what has been written, if the head has a template for it."""
        shared = self._record[SHARED_AT : self.shared_end]
        offset = self._log.repeats.find(shared, self.kind & ~KEPT, self.offset)
        seconds = self._match(offset, shared) if offset else -1
        if not 0 <= seconds <= 0xFFFF:
            return False
        write_repeat(self._record, self._log.seq + 1, self.offset - offset, seconds)
        self.at = self._shrink() if self.extras else TAIL_AT
        return True

    def _shrink(self) -> int:
        """Move the extras that a repeat does not share up to its header, and return their end."""
        return copy(self._record, TAIL_AT, self._record, self.shared_end, self.at)

    def _match(self, offset: int, data: memoryview) -> int:
        """Return the age of the head's record at an offset, or -1 if it cannot be the template."""
        template = self._log.read(self._log.order[-1], offset, False)
        if not template or template[SHARED_AT : self.shared_end] != data:
            return -1
        if (template[2] ^ self.kind) & ~KEPT or self._log.seq - number_at(template, 3) >= SEQ_MASK:
            return -1
        return self.age(template)

    def age(self, record: memoryview) -> int:
        """Return the seconds since a record, or -1 if a restart or a new date came between."""
        boot, uptime, date = unpack_from("<III", record, 9)
        seconds = self.uptime - uptime
        return seconds if boot == self.boot and self.date == (date and date + seconds) else -1

    def finish(self, message: Message) -> None:
        """Add what has been written to the log, and the message to its backlogs."""
        log = self._log
        if self.receipt:
            records.write_record(log.pending, log.unsynced, records.RECEIPT, self._state)
        records.seal(self._record, 0, self.length - 4)
        message.weight = self.length + (message.first_chunk and message.size)
        message.seq = log.seq + 1
        # Nothing below needs heap, so RAM cannot fall behind the log.
        log.advance(log.unsynced + self.lead + self.length)
        log.seq = message.seq
        if self.receipt:
            self.receipt[0].marks = self.receipt[1]
            log.garbage += self.lead
            log.urgent = True
        self._enter(message)
        # A message with no payload would grow when it became a bare template.
        if self.shared_end + 4 < self.length == len(self._record) and self._may_repeat():
            log.repeats.note_written(self.offset)

    def _enter(self, message: Message) -> None:
        """Have each of its backlogs account for the message."""
        for backlog in self.targets:
            self._join(backlog, message)

    def _join(self, backlog: Backlog, message: Message) -> None:
        backlog.add(message.seq, message.weight, self.targets[backlog], self.offset)
