"""Deploys to several boards: checks them all, and then changes them from the bridge downwards.

A parent goes before its children, as its restart would interrupt them, and as it must know their
new keys. Boards at the same depth go at once.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from threading import Thread

import click
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

from midge_host.cli.client.carriers import to_bridge
from midge_host.cli.client.options import Target
from midge_host.cli.remote import wanted
from midge_host.cli.remote.board import RemoteBoard, RolledBack, Unconfirmed
from midge_host.common.errors import CommandError, printable
from midge_host.flashing import plan
from midge_host.settings.load import load_settings
from midge_host.settings.root import Settings

_KEY_ADVICE = "If its key has changed, give its parent the new key first."


@dataclass(frozen=True)
class Options:
    app: Path | None
    no_app: bool
    patience: int
    dry_run: bool


@dataclass
class _Job:
    board: RemoteBoard
    files: wanted.Files
    ancestors: list[str]  # from the bridge down, without it
    file: Settings | None
    is_done = False
    may_roll_back = False  # Its trial could not be watched to the end.

    @property
    def size(self) -> int:
        return sum(len(content or b"") for content in self.files.values())


def deploy(boards: list[tuple[Target, Path | None]], options: Options) -> None:
    with ExitStack() as stack:
        jobs = [_check(stack, target, config, options) for target, config in boards]
        if options.dry_run:
            return _show(jobs)
        jobs.sort(key=lambda job: len(job.ancestors))
        with _progress() as progress:
            for _, level in groupby(jobs, lambda job: len(job.ancestors)):
                failed = {job.board.name for job in jobs if not job.is_done}
                _at_once([job for job in level if _may_go(job, failed)], progress, options.patience)
            _retire_keys([job for job in jobs if job.is_done], progress, options.patience)
    if missed := [job.board.name for job in jobs if not job.is_done]:
        raise CommandError(f"not deployed to {', '.join(missed)}")


def _check(stack: ExitStack, target: Target, config: Path | None, options: Options) -> _Job:
    board, ancestors = stack.enter_context(RemoteBoard(target)), []
    board.wait_for_trial()
    if target.node:
        with to_bridge(target) as bridge:
            ancestors = bridge.admin("tunnel/route", to=target.node)[:-1]
    file = load_settings(config, has_radio=not board.is_simulated) if config else None
    files = wanted.changes(board, file, options.app, options.no_app)
    if files and not options.dry_run:
        board.check_room(files)
    board.disconnect()  # Its turn may be minutes away.
    return _Job(board, files, ancestors, file)


def _show(jobs: list[_Job]) -> None:
    for job in jobs:
        for path, content in job.files.items():
            step = f"remove {path}" if content is None else f"copy {path} ({len(content):,} bytes)"
            _say(f"{job.board.name}: would {step}")
        if not job.files:
            _say(f"{job.board.name} is up to date.")


@contextmanager
def _progress() -> Iterator[Progress]:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn()
    state = TextColumn("{task.fields[state]}")
    with Progress(*columns, state, transient=True, disable=not sys.stdout.isatty()) as progress:
        yield progress


def _say(text: str) -> None:
    click.echo(printable(text), sys.stdout)  # While the bars are shown, rich stands in for that.


def _may_go(job: _Job, failed: set[str]) -> bool:
    if blocked := failed.intersection(job.ancestors):
        _say(f"{job.board.name} is left as it was, because {min(blocked)} has not been changed.")
    return not blocked


def _at_once(jobs: list[_Job], progress: Progress, patience: int) -> None:
    # Ctrl-C need not wait for them: each board keeps its change or rolls it back by itself.
    threads = [Thread(target=_change, args=(job, progress, patience), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _change(job: _Job, progress: Progress, patience: int) -> None:
    board, name, sent = job.board, job.board.name, 0
    if not job.files:
        job.is_done = True
        return _say(f"{name} is up to date.")
    task = progress.add_task(printable(name), total=job.size, state="sending")

    def advance(count: int) -> None:
        nonlocal sent
        sent += count
        progress.update(task, completed=sent, state="sending" if sent < job.size else "on trial")

    try:
        board.wait_until_back()
        _say(f"{name}: sending {job.size:,} bytes, then restarting.")
        board.change(job.files, advance, patience)
    except Unconfirmed as error:
        job.is_done = job.may_roll_back = True
        _say(f"{error.message}, so it runs the change. Check with a new login that it keeps it.")
    except RolledBack as error:
        _say(error.message)
        for line in error.lines[:-1]:
            _say(f"  {line}")
        if "its link" in error.lines[-1] and job.file and board.target.node:
            _say(_KEY_ADVICE)
    except CommandError as error:
        _say(f"{name}: {error.message}")
    else:
        job.is_done = True
        _say(f"{name} has kept the change.")
        with suppress(CommandError):
            if any(path.startswith(plan.APPLICATION) for path in job.files) and board.has_raised():
                _say("But a callback has raised an exception, which `midge logs` shows.")
    finally:
        progress.remove_task(task)
        board.disconnect()


def _retire_keys(jobs: list[_Job], progress: Progress, patience: int) -> None:
    """Have each parent refuse the old keys of the children that now have their new ones."""
    children: dict[Target, dict[str, Settings]] = {}
    for job in jobs:
        parent = replace(job.board.target, node=job.ancestors[-1] if job.ancestors else None)
        if job.file and job.board.target.node and not job.may_roll_back:
            children.setdefault(parent, {})[job.board.name] = job.file
    for parent, names in reversed(children.items()):
        try:
            if parent.node:
                _retire_on_board(parent, names, progress, patience)
            else:
                _retire_on_bridge(parent, list(names))
        except CommandError as error:
            _say(f"The old keys of {', '.join(names)}, if any, still work: {error.message}")


def _retire_on_bridge(target: Target, names: list[str]) -> None:
    with to_bridge(target) as bridge:
        for name in names:
            if bridge.admin("key/retire", name=name):
                _say(f"The bridge no longer accepts the old key of {name}.")


def _retire_on_board(
    target: Target, names: dict[str, Settings], progress: Progress, patience: int
) -> None:
    with RemoteBoard(target) as parent:
        if files := wanted.without_old_keys(parent, names):
            _say(f"{parent.name} is to forget the old keys of its children.")
            _change(_Job(parent, files, [], None), progress, patience)
