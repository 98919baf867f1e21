"""What a finished segment holds, written at its end so that nobody need read every record.

A summary is only a cache. If there is no room for it, or a cut tears it, the same
answers come from the records.
"""

from array import array
from binascii import crc32
from struct import pack, unpack_from

from midge.compat import Callable, Sequence, const
from midge.store.backlog import ALL, NONE, SOME
from midge.store.catalog import Catalog
from midge.store.log import HEADER_BYTES, MARK_BYTES, Log
from midge.store.records import (
    CHUNK,
    CRC_RESIDUE,
    DEFINE,
    KEPT,
    LARGE,
    MESSAGE,
    RECEIPT,
    TARGETS_AT,
    TEMPLATE,
    has_payload,
    number_at,
    topic_at,
    topic_of,
    weight_of,
)
from midge.store.repeats import REPEAT, REPEAT_KEPT, seq_after, template_of
from midge.store.retained import RetainedIndex

HAS_CHUNKS = const(1)  # It has chunks, or a message whose payload is in chunks.
HAS_KEPT = const(2)  # It has messages that set a retained value, listed or not.

_FIXED = const("<IIHHHHHBI")
_FIXED_BYTES = const(27)  # With the summary's own checksum.
_TALLY = const("<HBHII")
_TALLY_BYTES = const(13)
_GAP_BYTES = const(3)  # These stay erased after the last record, and so end the records.
_USUAL_BYTES = const(120)
_TEMPLATES_MAX = const(32)


class Summary:
    """One object serves for segment after segment, since on a board allocating takes longest."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self.last = 0  # The highest sequence number in the segment, or its base.
        self.queued = 0  # The bytes of store that the messages in the tallies take, once each.
        self.longest = 0  # The length of the longest record.
        self.flags = 0
        self.segments = 1  # After add(), it covers more.
        self.end = 0  # After survey(), where the whole records end. After read(), where it starts.
        self.checksum = 0  # That of all the bytes between the header and a stored summary.
        # Each is a backlog, a QoS, its messages, their bytes, and the last number less the base.
        self.tallies: list[Sequence[int]] = []
        self.catalog: Sequence[int] = ()  # The offsets of the catalog's records, other than states.
        self.states: Sequence[int] = ()  # Each backlog's id, and then the offset of its last state.
        self.values: Sequence[int] = ()  # The offsets of the messages that may be retained values.
        self._end = log.segment_bytes - MARK_BYTES
        # Offsets are kept in arrays, as a full heap may have no gap for so long a list.
        self._word_bytes, self._word = (4, "I") if log.segment_bytes >> 17 else (2, "H")

    def read(self, place: int) -> bool:
        """Load what is stored in the segment at a place in the order. Tell whether it has any."""
        log = self._log
        data = log.peek(log.order[place], self._end - _USUAL_BYTES, _USUAL_BYTES)
        fixed = unpack_from(_FIXED, data, _USUAL_BYTES - _FIXED_BYTES)
        size = self._size(fixed[3], fixed[4] + 2 * fixed[5] + fixed[6])
        if size > log.segment_bytes // 16:
            return False
        self.end = self._end - size
        data = data[-size:] if size <= _USUAL_BYTES else log.peek(log.order[place], self.end, size)
        if crc32(data) != CRC_RESIDUE:
            return False
        self.last, self.queued = log.bases[place] + fixed[0], fixed[1]
        self.longest, self.flags, self.checksum = fixed[2], fixed[7], fixed[8]
        self._unpack(data, fixed)
        return True

    def add(self, later: "Summary", distance: int) -> None:
        """Take in the messages of the next segment, whose base is so far beyond our own."""
        self.segments += 1
        self.last, self.queued = later.last, self.queued + later.queued
        for backlog_id, qos, count, size, last in later.tallies:
            for place, ours in enumerate(self.tallies):
                if ours[0] == backlog_id and ours[1] == qos:
                    count, size = count + ours[2], size + ours[3]
                    del self.tallies[place]
                    break
            self.tallies.append((backlog_id, qos, count, size, last + distance))

    def share(self, place: int, catalog: Catalog, retained: RetainedIndex) -> int:
        """After read(), return ALL if every tallied message is queued, or NONE if none is live."""
        log, has_live, has_dead = self._log, False, False
        base = log.bases[place]
        for backlog_id, qos, _, _, last in self.tallies:
            backlog = catalog.backlogs.get(backlog_id)
            share = backlog.share(qos, base, base + last) if backlog else NONE
            has_live |= share != NONE
            has_dead |= share != ALL
        if has_live:
            return SOME if has_dead else ALL
        for offset in self.values:
            if _is_news(log, retained, log.order[place], offset):
                return SOME
        return NONE

    def is_true(self, place: int) -> bool:
        """Tell whether the segment is as it was when the summary that read() found was written."""
        return self.checksum == self._log.checksum(self._log.order[place], HEADER_BYTES, self.end)

    def cancel(self, index: int) -> None:
        """Spoil a segment's summary and magic, so that its damage is counted and reported once."""
        self._log.write(index, 0, b"\0")
        self._log.write(index, self._end - 4, bytes(4))
        self._log.medium.sync()

    def _unpack(self, data: memoryview, fixed: Sequence[int]) -> None:
        self.tallies.clear()
        at = 0
        while at < fixed[3] * _TALLY_BYTES:
            self.tallies.append(unpack_from(_TALLY, data, at))
            at += _TALLY_BYTES
        self.catalog = self.states = self.values = ()
        if count := fixed[4] + 2 * fixed[5] + fixed[6]:
            words = array(self._word, bytes(data[at : at + count * self._word_bytes]))
            self.catalog, self.values = words[: fixed[4]], words[count - fixed[6] :]
            self.states = words[fixed[4] : count - fixed[6]]

    def survey(
        self, place: int, counts: Callable[[int, int, int, int], bool] | None = None
    ) -> None:
        """Read the records. counts(place, id << 2 | QoS, seq, weight) picks what to tally."""
        log = self._log
        index, base, offset = log.order[place], log.bases[place], HEADER_BYTES
        tallies: dict[int, list[int]] = {}
        templates: dict[int, list[int]] = {}  # By offset: the tallies that its repeats belong to.
        states: dict[int, int] = {}
        latest: dict[int, int] = {}  # By template: its last repeat that sets the retained value.
        catalog, values = array(self._word), array(self._word)
        self.catalog = self.states = self.values = ()
        seq = queued = longest = self.flags = 0
        last = base
        while record := log.read(index, offset, False):
            weight = length = len(record)
            kind, keys = record[2], None
            if kind & 0xC0 == REPEAT:
                template, seq = template_of(record, offset), seq_after(seq, record, 0)
                if kind & REPEAT_KEPT:
                    latest[template] = offset
                keys = templates.get(template)
                if keys is None:
                    if not (record := log.read(index, offset)):
                        break
                    if len(templates) == _TEMPLATES_MAX:
                        templates.clear()
                    keys = templates[template] = _keys_of(record)
            elif kind & MESSAGE:
                seq, keys = number_at(record, 3), _keys_of(record)
                if kind & KEPT:
                    values.append(offset)
                if kind & LARGE:
                    weight, self.flags = weight_of(record), HAS_CHUNKS
            elif kind == CHUNK:
                seq, self.flags = number_at(record, 3), HAS_CHUNKS
            elif kind == TEMPLATE:
                seq = max(seq, number_at(record, 3))
            elif kind <= RECEIPT:
                backlog_id = record[3] | record[4] << 8
                if kind == RECEIPT and not log.read(index, offset + length):
                    break
                states[backlog_id] = offset
            else:
                if kind == DEFINE:
                    states.pop(record[3] | record[4] << 8, 0)
                catalog.append(offset)
            if kind >= CHUNK:
                last = seq
            tallied = 0
            for key in keys or ():
                if counts is None or counts(place, key, seq, weight):
                    if key not in tallies:
                        tallies[key] = [key >> 2, key & 3, 0, 0, 0]
                    tally = tallies[key]
                    tally[2] += 1
                    tally[3] += weight
                    tally[4], tallied = seq - base, weight
            queued += tallied
            if length > longest:
                longest = length
            offset += length
        self.last, self.queued, self.longest, self.end = last, queued, longest, offset
        self.tallies, self.catalog = [tallies[key] for key in sorted(tallies)], catalog
        self.states = [word for key in sorted(states) for word in (key, states[key])]
        if latest:
            offsets = [at for at in values if at not in latest]
            offsets.extend(latest.values())
            offsets.sort()
            values = array(self._word, offsets)
        self.values = values
        self.flags |= HAS_KEPT if values else 0

    def is_missing(self, place: int) -> bool:
        """Tell whether a segment has no summary, but may have room for one."""
        index = self._log.order[place]
        return index not in self._log.unreadable and self._log.is_erased(index, self._end - 4, 4)

    def write(self, place: int, retained: RetainedIndex) -> None:
        """Summarise a segment that takes no more records, if that fits.

        The log must be synced, since a value is left out once a later record has replaced it.
        """
        log, index = self._log, self._log.order[place]
        self.survey(place)
        values = array(self._word)
        for at in self.values:  # A generator would take one more call of the stack.
            if _is_news(log, retained, index, at):
                values.append(at)
        self.values = values
        size, last = self.make_room(), self.last - log.bases[place]
        start = self._end - size
        if (
            size
            and self.end + _GAP_BYTES <= start
            and (last | self.queued) >> 30 == 0
            and bytes(log.peek(index, self.end, 2)) in (b"\xff\xff", b"\0\0")  # Or it is damaged.
            and log.is_erased(index, start, size)
        ):
            data = b"".join([pack(_TALLY, *tally) for tally in self.tallies])
            for words in self.catalog, self.states, self.values:
                data += bytes(array(self._word, words))
            data += pack(
                _FIXED,
                last, self.queued, self.longest, len(self.tallies), len(self.catalog),
                len(self.states) // 2, len(self.values), self.flags,
                log.checksum(index, HEADER_BYTES, start),
            )  # fmt: skip
            log.write(index, start, data + pack("<I", crc32(data)))
            log.medium.sync()

    def make_room(self) -> int:
        """Have new segments leave room for such a summary. Return its size, or 0 if too large."""
        log = self._log
        size = self._size(
            len(self.tallies), len(self.catalog) + len(self.states) + len(self.values)
        )
        if size > min(log.segment_bytes // 16, log.record_bytes):
            return 0
        wanted = _GAP_BYTES + size + _TALLY_BYTES + MARK_BYTES  # One more backlog may turn up.
        log.tail_bytes = max(wanted, log.tail_bytes * 3 // 4)
        return size

    def _size(self, tallies: int, words: int) -> int:
        return tallies * _TALLY_BYTES + words * self._word_bytes + _FIXED_BYTES


def _keys_of(record: memoryview) -> list[int]:
    places = range(TARGETS_AT, topic_at(record), 3)
    return [(record[at] | record[at + 1] << 8) << 2 | record[at + 2] & 3 for at in places]


def _is_news(log: Log, retained: RetainedIndex, index: int, offset: int) -> bool:
    """Tell whether a record may be its topic's value, or is a deletion that an older one needs."""
    record = log.read(index, offset)
    if not (record and retained.is_whole and has_payload(record)):
        return bool(record)
    return bool(retained.locate(topic_of(record), index, offset))
