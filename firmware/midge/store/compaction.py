"""Gives back the room that dead records take, in steps of about 50 ms on a Pico.

A full pass runs from the oldest segment to the last checkpoint. It packs the live
records of sparse segments into fresh ones, which take their place in the
order, so a message keeps its number and its neighbours. A source stays the
owner of its records until it is retired, so a cut can come anywhere.

Going oldest first is what makes it safe to drop a deletion: whatever it
deleted has gone already. So a segment with old catalog records is never left
alone, and once one with old retained values has been, deletions of values stay.

Leaving a segment alone wastes the unused end of the copy before it. When the
store is short of room and much is wasted, the next pass packs every segment.

A spool that turns over leaves whole segments dead. So a quick pass comes first:
it writes no checkpoint and copies nothing, and only drops those. A full pass drops
them too as they die behind it, or a flood would have to wait for its end.
"""

from midge.compat import TYPE_CHECKING, Iterator, const
from midge.kernels import copy
from midge.store.backlog import ALL, NONE, SOME
from midge.store.catalog import Catalog
from midge.store.liveness import DEAD, QUEUED, Liveness
from midge.store.log import HEADER_BYTES
from midge.store.moving import move
from midge.store.records import (
    DEFINE,
    DELETE,
    KEPT,
    MESSAGE,
    RECEIPT,
    STATE,
    TEMPLATE,
    length_of,
    seal,
    seq_of,
    shared_end,
    topic_of,
)
from midge.store.repeats import REPEAT, redirect, template_of, write_template
from midge.store.retained import RetainedIndex
from midge.store.summary import HAS_CHUNKS, HAS_KEPT, Summary

if TYPE_CHECKING:
    from collections.abc import Generator

_WEAR_LAG = const(4)  # Records that stay put move on once their block is so far behind the mean.

# What becomes of a segment.
_UNKNOWN = const(0)
_LEAVE = const(1)
_DROP = const(2)
_REWRITE = const(3)

# A pass yields the work that it has done, in units of reading one record.
_COPY_WORK = const(2)
_SUMMARY_WORK = const(2)
_RETIRE_WORK = const(6)
_WHOLE_STEP = const(0x10000)


class Compactor:
    def __init__(self, catalog: Catalog, retained: RetainedIndex) -> None:
        self._log = catalog.log
        self._catalog = catalog
        self._retained = retained
        self.pinned: list[int] = []  # The first chunks of payloads on their way in or out.
        self.is_running = False
        self.may_be_quick = False  # The last pass gives hope that a quick one will do.
        self._is_resuming = True  # A cut or a failure may have left a full pass unfinished.
        self._is_packing = False
        self._pass: Pass | None = None

    def step(self) -> None:
        """Start a pass, or take it a little further. The catalog must be committed."""
        log, current = self._log, self._pass
        log.retire()
        if current is None:
            self._start()
            return
        work, unreadable = 32 + log.segment_bytes // 128, len(log.unreadable)
        try:
            for done in current.work:
                work -= done
                if work <= 0:
                    break
            log.medium.sync()
        except Exception as error:
            self._pass = None  # It starts again, as half-made copies must go before their source.
            if current.fresh >= 0:
                log.doomed.append(current.fresh)
            if isinstance(error, OSError) and len(log.unreadable) > unreadable:
                return
            raise
        if work > 0:
            self._finish(current)

    def _start(self) -> None:
        log, catalog = self._log, self._catalog
        garbage, is_quick = log.garbage, self.may_be_quick and not self._is_resuming
        if not (is_quick or self._is_resuming):
            catalog.checkpoint()
            log.garbage, self._is_resuming, self.is_running = 0, True, True
        self._pass = Pass(catalog, self._retained, self.pinned, garbage, is_quick, self._is_packing)
        self.is_running = True

    def _finish(self, done: "Pass") -> None:
        log, count = self._log, self._log.medium.count
        self._pass, self._is_resuming, self.is_running = None, False, False
        if done.is_quick:
            self.may_be_quick = 2 * log.garbage < done.garbage
        else:
            unused = max(count - len(log.order), count // 8) * log.segment_bytes
            self._is_packing = 2 * done.wasted >= unused
            self.may_be_quick = not self._is_packing
            log.garbage += self._is_packing * done.wasted


class Pass:
    """Between two of its steps messages come and go, but only the head is written to."""

    def __init__(
        self,
        catalog: Catalog,
        retained: RetainedIndex,
        pinned: list[int],
        garbage: int,
        is_quick: bool,
        is_packing: bool,
    ) -> None:
        self.garbage = garbage  # As it was at the start.
        self.is_quick = is_quick
        self.wasted = 0  # The bytes that a pass which packs every segment would win.
        self.fresh = -1  # A segment that is being filled, and has no header yet.
        self._log = log = catalog.log
        self._catalog = catalog
        self._retained = retained
        self._liveness = Liveness(catalog, retained, pinned)
        self._liveness.keeps_deletions = bool(log.unreadable) and not is_packing
        self._summary = Summary(log)
        self._is_packing = is_packing
        self._moves = 2 + garbage // log.segment_bytes // 2  # So many may move to level the wear.
        self._place = 0
        self._fill = 0  # Where the segment before _place takes more copies, or 0.
        self._has_catalog = False  # The segment at _place has a live catalog record.
        self._templates: dict[int, int] = {}  # Those that it needs, and where their copies are.
        self.work = self._drop_dead(catalog.checkpoint_base) if is_quick else self._run()

    def _run(self) -> Iterator[int]:
        log, due = self._log, self._log.segment_bytes
        while log.bases[self._place] < self._catalog.checkpoint_base:
            fate = self._fate_by_summary()
            yield _SUMMARY_WORK + len(self._summary.values)
            if fate == _UNKNOWN:
                if self._place and log.garbage >= due:
                    yield from self._drop_dead(log.bases[self._place - 1])
                    due = 2 * log.garbage + log.segment_bytes  # What is left is in live segments.
                fate = yield from self._read_fate()
            yield from self._leave() if fate == _LEAVE else self._rewrite(self._place, fate)
        yield from self._finish_fill()
        self.wasted += self._liveness.kept_deletions

    def _drop_dead(self, end: int) -> Iterator[int]:
        """Drop the segments below a base that their summaries show to be dead."""
        log, place = self._log, 0
        while log.bases[place] < end:
            is_dead = self._share(place) == NONE
            yield _SUMMARY_WORK + len(self._summary.values)
            if is_dead:
                log.garbage -= min(log.garbage, self._summary.queued)
                yield from self._rewrite(place, _DROP)
                self._place -= 1
            elif log.garbage < log.segment_bytes:
                break
            else:
                place += 1

    def _fate_by_summary(self) -> int:
        if self._log.order[self._place] in self._log.unreadable:
            self._liveness.keeps_deletions |= not self._is_packing
            return _LEAVE
        share = self._share(self._place)
        if self._may_stay(share):
            self._liveness.keeps_deletions |= self._summary.flags & HAS_KEPT > 0
            return _LEAVE
        return _DROP if share == NONE else _UNKNOWN

    def _may_stay(self, share: int) -> bool:
        """Tell whether the summary that gave this share is that of a dense, live segment."""
        is_live = share == ALL and not (self._summary.catalog or self._is_packing)
        return is_live and self._summary.queued * 8 >= self._log.segment_bytes * 7

    def _share(self, place: int) -> int:
        """Return how much of a segment is live, or SOME unless its summary says otherwise."""
        log, summary, index = self._log, self._summary, self._log.order[place]
        if self._catalog.unloaded or index in log.unreadable or not summary.read(place):
            return SOME
        if summary.flags & HAS_CHUNKS or not log.owns(place, summary.last):
            return SOME
        share = summary.share(place, self._catalog, self._retained)
        return SOME if index in log.unreadable else share

    def _read_fate(self) -> "Generator[int, None, int]":
        """Decide by a segment's records, if its summary cannot."""
        log, index, offset = self._log, self._log.order[self._place], HEADER_BYTES
        live = bare = added = longest = 0
        must_rewrite = has_old_values = self._has_catalog = False
        self._templates.clear()
        while record := log.read(index, offset):
            kind, length, seq = record[2], length_of(record), seq_of(record)
            shared = shared_end(record) if len(record) != length else 0
            is_owned = log.owns(self._place, seq)
            verdict = self._liveness.judge_for(record)(record, index, offset) if is_owned else DEAD
            if verdict:
                live, longest = live + length, max(longest, length)
                self._has_catalog |= not seq
            else:
                bare += length * (kind == TEMPLATE)
                must_rewrite |= not is_owned or DEFINE <= kind <= DELETE
            has_old_values |= verdict <= QUEUED and kind & (MESSAGE | KEPT) == MESSAGE | KEPT
            if shared and (verdict or kind & KEPT):  # A dead deletion may yet be needed again.
                template = template_of(log.peek(index, offset, 5), offset)
                added += (shared + 5) * (template not in self._templates)
                self._templates[template] = 0
            offset += length
            yield 1
        room = log.segment_bytes - log.tail_bytes
        # Long records leave a gap at the end, and would do so in any copy.
        is_clean = offset == HEADER_BYTES + live + bare
        is_full = is_clean and offset + longest > room
        is_dense = live and (is_full or (live + bare) * 8 >= log.segment_bytes * 7)
        must_rewrite |= self._is_packing and (has_old_values or self._fill > 0)
        if index in log.unreadable or (is_dense and not must_rewrite):
            self._liveness.keeps_deletions |= has_old_values or index in log.unreadable
            return _LEAVE
        is_final = live and is_clean and not (self._fill or has_old_values)
        if is_final and self._may_stay(self._share(self._place + 1)):  # A copy would be the same.
            self.wasted += log.segment_bytes - offset
            return _LEAVE
        if self._has_catalog and self._fill + live + added > room:
            yield from self._finish_fill()  # A catalog record has no number to split at.
        return _REWRITE

    def _leave(self) -> Iterator[int]:
        log, place = self._log, self._place
        self.wasted += self._fill and log.segment_bytes - self._fill
        yield from self._finish_fill()
        if log.order[place] not in log.unreadable:
            yield from self._summarise(place)
            least = log.erases // log.medium.extent - _WEAR_LAG
            if log.medium.wears and self._moves and log.erases_of(log.order[place], least) < least:
                self._moves -= 1
                move(log, self._retained, place, log.segment_bytes)
                log.retire()
                yield _WHOLE_STEP
        self._place += 1

    def _finish_fill(self) -> Iterator[int]:
        """Put no more copies in the segment before _place."""
        fill, self._fill = self._fill, 0
        return self._summarise(self._place - 1) if fill else iter(())

    def _summarise(self, place: int) -> Iterator[int]:
        if self._summary.is_missing(place):
            yield _WHOLE_STEP
            self._summary.write(place, self._retained)
            yield _WHOLE_STEP

    def _rewrite(self, place: int, fate: int) -> Iterator[int]:
        """Copy the live records, to the segment before and then to a fresh one, and retire it."""
        log, templates = self._log, self._templates
        source, target = log.order[place], log.order[place - 1]
        fill, room = self._fill, self._fill and log.segment_bytes - log.tail_bytes
        offset, base, erases = HEADER_BYTES, 0, 0
        moves = []
        while fate != _DROP and (record := log.read(source, offset)):
            length, seq = length_of(record), seq_of(record)
            is_repeat, bare = len(record) != length, 0
            topic = topic_of(record) if record[2] & (MESSAGE | KEPT) == MESSAGE | KEPT else b""
            if is_repeat:
                bare = shared_end(record) + 5
            judge = self._liveness.judge_for(record)
            verdict = log.owns(place, seq) and judge(record, source, offset)
            if verdict:
                template = is_repeat and template_of(log.peek(source, offset, 5), offset)
                bare *= not templates.get(template)
                if fill + bare + length > room:
                    assert not base, "a copy is never longer than its source"
                    target, erases = log.erase_free()
                    self.fresh, base = target, log.bases[place] if self._has_catalog else seq
                    fill, room = HEADER_BYTES, log.segment_bytes
                    for template in templates:
                        templates[template] = 0
                    yield _WHOLE_STEP
                    continue
                if bare:
                    templates[template] = fill
                    fill += self._copy_template(source, template, target, fill)
                if offset in templates:
                    templates[offset] = fill
                if topic and (entry := self._retained.locate(topic, source, offset)):
                    moves.append(self._retained.plan_move(entry, target, fill))
                distance = is_repeat and fill - templates[template]
                log.write(target, fill, self._adapt(offset, length, distance, verdict))
                fill += length
            offset += length
            yield _COPY_WORK
        if source in log.unreadable:
            raise OSError(5, "segment %d cannot be read" % source)
        log.medium.sync()
        if base:
            self.fresh = -1
            log.write_header(target, erases, base, 0, False, source)
            log.order[place], log.bases[place] = target, base
        else:
            log.count_removal()
            log.forget(place, place + 1)
        log.epoch += 1  # From here to retire(), nothing needs heap.
        log.doomed.append(source)
        self._retained.apply_moves(moves)
        log.retire()
        yield _RETIRE_WORK
        if base:
            yield from self._finish_fill()
            self._place += 1
        self._fill = fill

    def _copy_template(self, source: int, offset: int, target: int, fill: int) -> int:
        log = self._log
        record = log.read(source, offset)
        if not record:
            raise OSError(5, "segment %d cannot be read" % source)
        length = write_template(log.pending, record)  # This buffer is idle after a commit.
        log.write(target, fill, log.pending[:length])
        return length

    def _adapt(self, offset: int, length: int, distance: int, verdict: int) -> memoryview:
        """Return a copy of the record at an offset, as it has to be in its new place."""
        log = self._log
        record = log.pending[:length]
        copy(record, 0, log.peek(log.order[self._place], offset, length), 0, length)
        kind = record[2]
        if kind & 0xC0 == REPEAT:
            redirect(record, distance, verdict != QUEUED)
        elif kind == RECEIPT:  # The message that made it count may not follow it.
            record[2] = STATE
        elif kind & MESSAGE and kind & KEPT and verdict == QUEUED:
            record[2] &= ~KEPT
        else:
            return record
        seal(record, 0, length - 4)
        return record
