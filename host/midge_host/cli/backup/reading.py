"""Reads a running board, and gives what a power cut at one moment near the end would leave."""

import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from struct import iter_unpack
from typing import Any

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from midge.core.kinds import RESTORE
from midge.store.records import KEPT, TARGETS_AT, length_of, read_message, topic_at
from midge_host.cli.backup.archive import Archive, Backlog, Contents, Row
from midge_host.cli.remote.board import RemoteBoard
from midge_host.common.errors import CommandError
from midge_host.flashing import plan

Report = Callable[[str, int, int], None]  # It is given a step, how much is done, and of how much.


@contextmanager
def progress_bar() -> Iterator[Report]:
    """Without a terminal, each step gets a line."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(*columns, transient=True, disable=not sys.stdout.isatty()) as progress:
        task = progress.add_task("")

        def report(step: str, done: int, total: int) -> None:
            if progress.disable and step != progress.tasks[0].description:
                print(f"{step}...", flush=True)
            progress.update(task, description=step, completed=done, total=total)

        yield report


def read_board(board: RemoteBoard, report: Report) -> Archive:
    identity = secrets.token_hex(8).encode()  # A store that has one already keeps it.
    board.ask("store/define", kind=RESTORE, name=b"", settings=identity, marks=[], filters=[])
    contents = read_contents(board, report)
    before = _own_files(board)
    files: dict[str, bytes] = {}
    for path in before:
        report("Reading the files", len(files), len(before))
        files[path] = board.read(path)
    about = board.ask("about")
    if about["on_trial"] or _own_files(board) != before:
        raise CommandError(f"a deploy to {board.name} is under way; try again when it has ended")
    return Archive(
        name=board.name, machine=about["machine"], mpy=about["mpy"], files=files, contents=contents
    )


def _own_files(board: RemoteBoard) -> dict[str, object]:
    files = board.files(plan.APPLICATION) | board.files(plan.CERTIFICATES)
    return {plan.SETTINGS: board.digest(plan.SETTINGS), **files}


def read_contents(board: RemoteBoard, report: Report, with_payloads: bool = True) -> Contents:
    """Read the messages, then the backlogs' positions, and then the messages that came between."""
    about = board.ask("store/about")
    if not about["is_whole"]:
        raise CommandError(f"the store of {board.name} holds more than its heap can load")
    rows: list[Row] = []

    def read_on(after: int, until: int, to_the_end: bool) -> int:
        while True:
            report("Reading the store", min(after, until), until)
            held_to = until if to_the_end else 1 << 47
            page = board.ask("store/messages", after=after, held_to=held_to)
            for record in page["records"]:
                row = _row(record, about, held_to)
                payload = _payload(board, row) if with_payloads else b""
                if len(payload) == row.size or not with_payloads:  # Otherwise it has gone since.
                    rows.append(row._replace(payload=payload))
            after = int(page["after"])
            if not page["more"] or (after >= until and not to_the_end):
                return after

    after = read_on(0, about["last"], False)
    states = {state["id"]: state for state in _backlogs(board)}
    about = board.ask("store/about")
    # A retained value that is replaced before its turn is found further on.
    last = read_on(after, about["last"], True)
    newest = {row.topic: row.seq for row in rows if row.is_kept}
    rows = [
        row._replace(
            is_kept=newest.get(row.topic) == row.seq,
            targets=[each for each in row.targets if _holds(states.get(each[0]), row.seq, each[1])],
        )
        for row in rows
    ]
    return Contents(
        lineage=about["lineage"],
        last=last,
        backlogs=[Backlog.model_validate(state) for state in states.values()],
        rows=[row for row in rows if row.targets or row.is_kept or (row.retain and not row.size)],
    )


def _row(shortened: bytes, about: dict[str, Any], held_to: int) -> Row:
    """The board has left out the record's checksum, and its payload if that is long."""
    left_out = max(4, length_of(memoryview(shortened)) - len(shortened))
    record = memoryview(shortened + bytes(left_out))
    m = read_message(record)
    if not m.date and m.boot == about["boot"] and about["boot_date"]:
        m.date = about["boot_date"] + m.uptime
    targets = iter_unpack("<HB", record[TARGETS_AT : topic_at(record)]) if m.seq <= held_to else ()
    return Row(
        m.seq, m.sent_as or m.seq, m.boot, m.uptime, m.date, m.topic, m.qos, m.retain,
        record[2] & KEPT > 0, m.properties, m.expiry, m.stamp, list(targets), m.size,
        b"" if left_out > 4 else bytes(m.payload),
    )  # fmt: skip


def _holds(state: dict[str, Any] | None, seq: int, options: int) -> bool:
    if not state:
        return False
    is_later = seq > state["position"] and (seq > state["shed_to"] or options & 3)
    return bool(is_later or seq in state["flight"])


def _payload(board: RemoteBoard, row: Row) -> bytes:
    payload = row.payload
    while len(payload) < row.size:
        if not (piece := board.ask("store/payload", seq=row.seq, offset=len(payload))):
            break
        payload += piece
    return payload


def _backlogs(board: RemoteBoard) -> Iterator[dict[str, Any]]:
    first = 0
    while page := board.ask("store/backlog", first=first, skip=0):
        state = page
        while page["more"]:
            page = board.ask("store/backlog", first=state["id"], skip=len(state["filters"]))
            if not page or page["id"] != state["id"]:
                break
            state["filters"] += page["filters"]
        first = state["id"] + 1
        yield state
