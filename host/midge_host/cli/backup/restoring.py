"""Restores an archive in steps, each of which can be run again.

The settings go first, so that the board has its name before it sends anything. The application
goes last, so that it starts with its retained values. The board itself keeps the progress.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import cbor2

from midge.core.kinds import RESTORE
from midge_host.build import firmware
from midge_host.cli.backup import merging
from midge_host.cli.backup.archive import Archive, Backlog, Contents, Row
from midge_host.cli.backup.reading import Report, read_contents
from midge_host.cli.remote import wanted
from midge_host.cli.remote.board import RemoteBoard, Unconfirmed
from midge_host.common.errors import CommandError
from midge_host.flashing import plan


def restore(board: RemoteBoard, archive: Archive, report: Report, patience: int) -> Contents | None:
    """Return what was added to the store, or None if the store has had all of it before."""
    contents, present = archive.contents, read_contents(board, report, with_payloads=False)
    progress = Backlog(
        id=0, kind=RESTORE, name=contents.identity(), settings=b"", marks=[0, 0], filters=[]
    )
    had = {(each.kind, each.name): each for each in present.backlogs}
    done = had.get((RESTORE, progress.name), progress).marks[0]
    is_due = contents.identity() != present.identity() and done < merging.end_of(contents)
    backlogs = merging.backlogs_of(contents) if is_due else []
    rows = merging.rows_of(contents, present, done) if is_due else []
    if is_due:
        new = [each for each in backlogs if (each.kind, each.name) not in had]
        merging.check_fit(board, board.ask("store/about"), present, new, rows)
    first, last = _changes(board, archive)
    if first or last:
        board.check_room(first | last)

    if first:
        _check_name(board, archive.name)
        _change(board, first, "Sending the settings", report, patience)
    if is_due:
        report("Restoring sessions and queues", 0, 1)
        board.ask("store/doubt", lineage=contents.lineage, is_complete=False)
        if not done:
            for backlog in backlogs:
                _define(board, backlog, had.get((backlog.kind, backlog.name)))
        board.restart()  # Their owners claim them, before a client could make a second one.
        # A backlog that lacks an owner has gone again, but may have messages to keep.
        ids = {each.id: _define(board, each, each) for each in backlogs if _is_named(each, rows)}
        rows = [row._replace(targets=[(ids[n], how) for n, how in row.targets]) for row in rows]
        number = _define(board, progress, progress)
        _send(board, rows, number, report)
        board.ask("store/doubt", lineage=contents.lineage, is_complete=True)
        if not last:
            board.restart()  # It compares its retained values when it joins.
        board.ask("store/finish", progress=number, last=merging.end_of(contents))
    if last:
        _change(board, last, "Sending the application", report, patience)
    return contents.model_copy(update={"rows": rows}) if is_due else None


def _changes(board: RemoteBoard, archive: Archive) -> tuple[wanted.Files, wanted.Files]:
    """Return the files to change before the store is restored, and those to change after it."""
    before = wanted.present_settings(board)
    settings = merging.settings_for(board, archive, before)
    files = archive.files | {plan.SETTINGS: plan.settings_file(settings)}
    if settings == before:
        del files[plan.SETTINGS]
    architecture = firmware.architecture_of(board.about["mpy"])
    code = [data for path, data in files.items() if path.startswith(plan.APPLICATION)]
    # The third byte of an .mpy file names the processor, if the file has machine code.
    is_native = any(data[2:3] >= b"\x04" for data in code)
    if is_native and architecture != firmware.architecture_of(archive.mpy):
        raise CommandError(f"the application has machine code that {board.name} cannot run")
    files |= wanted.modules_to_add(board, architecture, settings, code)
    changes: wanted.Files = {
        path: data
        for path, data in files.items()
        if board.digest(path) != hashlib.sha256(data).hexdigest()
    }
    for folder in (plan.APPLICATION, plan.CERTIFICATES):
        changes |= {path: None for path, _ in board.sizes(folder) if path not in files}
    last = {path: data for path, data in changes.items() if path.startswith(plan.APPLICATION)}
    return {path: data for path, data in changes.items() if path not in last}, last


def _check_name(board: RemoteBoard, name: str) -> None:
    if board.target.node and name != board.name:
        try:
            with RemoteBoard(replace(board.target, node=name)):
                pass
        except CommandError:
            return
        raise CommandError(f"{name} is still linked; switch it off before {board.name} replaces it")


def _change(board: RemoteBoard, files: wanted.Files, step: str, report: Report, wait: int) -> None:
    sent, total = 0, sum(len(data or b"") for data in files.values())
    name = json.loads(files.get(plan.SETTINGS) or "{}").get("name", board.name)
    if board.target.node and name != board.name:
        board.becomes = name

    def advance(count: int) -> None:
        nonlocal sent
        sent += count
        report(step if sent < total else "Waiting for the board to keep that", sent, total)

    try:
        advance(0)
        board.change(files, advance, wait)
    except Unconfirmed as error:
        raise CommandError(f"{error.message}; run this again with a login of the backup") from None


def _is_named(backlog: Backlog, rows: list[Row]) -> bool:
    return any(number == backlog.id for row in rows for number, _ in row.targets)


def _define(board: RemoteBoard, backlog: Backlog, present: Backlog | None) -> int:
    """Return its id. One that has had other filters since keeps those."""
    has = set(present.filters if present else ())
    filters = [each for each in backlog.filters if each not in has and has < set(backlog.filters)]
    fields = backlog.model_dump(include={"kind", "name", "settings", "marks"})
    number: int = board.ask("store/define", filters=[], **fields)
    for batch in _batches(filters, board.about["piece"]):
        board.ask("store/define", filters=batch, kind=backlog.kind, name=backlog.name)
    return number


def _send(board: RemoteBoard, rows: list[Row], progress: int, report: Report) -> None:
    piece, sent = board.about["piece"], 0
    for batch in _batches(rows, 2 * piece):
        report("Restoring the messages", sent, len(rows))
        row, offset = batch[0], 0
        if len(batch) > 1 or row.size <= piece:
            board.ask("store/add", progress=progress, rows=batch)
            offset = row.size
        while offset < row.size:
            head, data = row._replace(payload=b""), row.payload[offset : offset + piece]
            offset = board.ask(
                "store/add_piece", progress=progress, row=head, offset=offset, data=data
            )
        sent += len(batch)


def _batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """An item that is larger than the size goes alone."""
    batch, room = list[Any](), size
    for item in items:
        length = len(cbor2.dumps(item))
        if batch and length > room:
            yield batch
            batch, room = [], size
        batch.append(item)
        room -= length
    if batch:
        yield batch
