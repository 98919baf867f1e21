"""Reads the log's messages and chunks in the order of their numbers."""

from midge.store.log import HEADER_BYTES, Log
from midge.store.records import CHUNK, FRAME_BYTES, TEMPLATE, number_at, seq_of
from midge.store.repeats import REPEAT, seq_after
from midge.store.rows import place_in


class Cursor:
    """A place in the log, which it finds again after compaction has moved the records."""

    def __init__(self, log: Log, seq: int) -> None:
        self._log = log
        self.jump(seq)

    def jump(self, seq: int, head_offset: int = 0) -> None:
        """Go on after seq. An offset in the head segment, if known, saves the search."""
        self.seq = seq
        self._place = len(self._log.order) - 1
        self._offset = head_offset
        self._epoch = self._log.epoch if head_offset else -1

    def rewind(self) -> None:
        """Have the record that was read last read again."""
        self.jump(self.seq - 1)

    def read(self, last: int) -> memoryview | None:
        """Return the next record, or None if there is no more up to number last."""
        log = self._log
        if self._epoch != log.epoch and self.seq < last:
            self._place = max(0, place_in(log.bases, self.seq + 1) - 1)
            self._offset = self._hop(log.order[self._place])
            record = log.read(log.order[self._place], self._offset)
            if not record or seq_of(record) > self.seq:  # Damage may have misled the hops.
                self._offset = HEADER_BYTES
            self._epoch = log.epoch
        while self.seq < last:
            record = log.read(log.order[self._place], self._offset)
            if record:
                seq = seq_of(record)
                if seq <= self.seq or not log.owns(self._place, seq):
                    seq = 0
                if seq > last:
                    break
                self._offset += record[0] | record[1] << 8
                if seq:
                    self.seq = seq
                    return record
            elif self._place + 1 < len(log.order):
                self._place += 1
                self._offset = HEADER_BYTES
            else:
                break
        self.seq = max(self.seq, last)
        return None

    def _hop(self, index: int) -> int:
        """Return where the last record up to our number seems to be. For speed, check none."""
        found = offset = HEADER_BYTES
        seq = 0
        while data := self._log.bufferful(index, offset):
            at, end = 0, len(data) - 8
            while at < end:
                length, kind = data[at] | data[at + 1] << 8, data[at + 2]
                if not FRAME_BYTES <= length < 0xFFFF:
                    return found
                if kind & 0xC0 == REPEAT:
                    seq = seq_after(seq, data, at)
                elif kind >= CHUNK or kind == TEMPLATE:
                    seq = max(seq, number_at(data, at + 3))
                if seq > self.seq:
                    return found
                found = offset + at
                at += length
            if not at:
                break
            offset += at
        return found
