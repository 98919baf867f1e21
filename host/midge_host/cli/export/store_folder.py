"""A store folder as a broker would find it: read by the broker's own recovery, never written."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from midge.clock import Clock
from midge.core import losses
from midge.core.kinds import has_destinations
from midge.core.node import Node
from midge.errors import quoted
from midge.features.health.forecast import RATED_ERASES
from midge.limits import Limits
from midge.message import Message
from midge.store.backlog import Backlog
from midge.store.cursor import Cursor
from midge.store.files import FileMedium
from midge.store.mount import noted_size, survey, try_lock
from midge.store.records import KEPT, MESSAGE, read_message, topic_of
from midge.store.recovery import Recovery
from midge.topics.filters import filter_text
from midge_host.common.errors import CommandError
from midge_host.health.report import backlog_kinds

_FLASH_BLOCK_BYTES = 4096
_WILLS = b"W"
_SOURCE_AT = 24  # In a segment's header.


class _ReadOnly(FileMedium):
    mode = "rb"


@contextmanager
def open_folder(path: Path) -> Iterator[StoreFolder]:
    with ExitStack() as stack:
        if (path / "lock").exists():
            lock = stack.enter_context((path / "lock").open("rb"))
            if not try_lock(lock.fileno()):
                raise CommandError(
                    f"the store {path} is in use; stop its broker, or use `midge status`"
                )
        segment_bytes, extent, absent = survey(str(path))
        if not segment_bytes:
            raise CommandError(f"{path} is not a store: it has no segment files")
        medium = _ReadOnly(str(path), segment_bytes, extent, extent, absent, None)
        stack.callback(medium.close)
        yield StoreFolder(path.resolve().name, medium, noted_size(str(path)))


class StoreFolder:
    def __init__(self, name: str, medium: FileMedium, allowed_bytes: int = 0) -> None:
        """The settings allowed the store so many bytes, which may be more than its files have."""
        limits = Limits()
        limits.retained = 1 << 17  # Sizes the index, and limits nothing here.
        self.node = Node(name, medium, Clock(), limits)
        self.problems: list[tuple[str, str]] = []  # "damaged" or "torn", and the story.
        self.node.monitor.event = self._note  # type: ignore[method-assign]
        self._store = self.node.store
        self._log = self._store.log
        more = min(allowed_bytes - self._store.size, medium.free_bytes()) // medium.segment_bytes
        self._size = self._store.size + max(0, more) * medium.segment_bytes
        Recovery(self._store, self.node.monitor).read()
        self.node.router.losses.recover(self.node.backlogs(losses.KIND))
        everything = self._store.catalog.backlogs.values()
        self.backlogs = [backlog for backlog in everything if has_destinations(backlog.kind)]

    def messages(self, backlogs: list[Backlog], retained: bool) -> Iterator[Message]:
        """Yield, oldest first and once each, what backlogs hold and perhaps what is retained."""
        for message in self._live(backlogs, retained):
            if not self._store.is_intact(message):
                self._note("damaged", f"part of a large message on {quoted(message.topic)} is lost")
                continue
            if message.first_chunk:
                message.payload = self._store.payload(message)
            yield message

    def describe(self) -> dict[str, Any]:
        log, wills = self._log, self.node.backlogs(_WILLS)
        erases = [log.erases_of(index, 0) for index in range(log.medium.extent)]
        rate = self._erases_per_second() if log.segment_bytes == _FLASH_BLOCK_BYTES else None
        return {
            "segments": log.medium.extent,
            "segment_bytes": log.segment_bytes,
            "size": self._size,
            "used": self._store.used_bytes(),
            "retained": self._store.retained.count,
            "erases_least": min(erases),
            "erases_most": max(erases),
            "erases_per_day": rate and rate * 86400,
            "life_seconds": rate and max(0, RATED_ERASES - max(erases)) * len(erases) / rate,
            "backlogs": [self._describe_backlog(backlog) for backlog in self.backlogs],
            "wills": sum(backlog.count for backlog in wills),
            "losses": self.node.router.losses.unseen(),
            "problems": [{"kind": kind, "text": text} for kind, text in self.problems],
        }

    def _describe_backlog(self, backlog: Backlog) -> dict[str, Any]:
        kind = backlog.kind.decode(errors="replace")
        filters = self._store.catalog.trie.filters(backlog.id)
        return {
            "name": backlog.name.decode(errors="replace"),
            "kind": backlog_kinds().get(kind, kind),
            "messages": backlog.count,
            "bytes": backlog.size,
            "filters": sorted(filter_text(text).decode(errors="replace") for text, _, _ in filters),
        }

    def _live(self, backlogs: list[Backlog], retained: bool) -> Iterator[Message]:
        cursor = Cursor(self._log, 0)
        while record := cursor.read(self._log.seq):
            if record[2] & MESSAGE:
                record = memoryview(bytes(record))
                is_waiting = any(
                    backlog.options_in(record, cursor.seq) >= 0 for backlog in backlogs
                )
                if is_waiting or (retained and self._is_retained(record)):
                    yield read_message(record)

    def _is_retained(self, record: memoryview) -> bool:
        return bool(record[2] & KEPT) and self._store.retained.find(topic_of(record))[1] == record

    def _erases_per_second(self) -> float | None:
        """Estimate the rate from the running time that the messages written most recently span.

        Every segment in use is taken to have been erased in that time, which errs on the high side.
        """
        log = self._log
        spans: dict[int, tuple[int, int]] = {}
        for index in log.order:
            if any(log.peek(index, _SOURCE_AT, 4)) and not log.was_head(index):
                continue  # It is a copy, so its messages are older than it is.
            for _, record in log.records(index):
                if record[2] & MESSAGE:
                    message = read_message(record)
                    spans[message.boot] = (
                        spans.get(message.boot, (message.uptime,))[0],
                        message.uptime,
                    )
        seconds = sum(last - first for first, last in spans.values())
        return len(log.order) / seconds if seconds else None

    def _note(self, name: str, text: str, serious: bool = False) -> None:
        self.problems.append((name.removeprefix("store/"), text))
