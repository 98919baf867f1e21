"""Brings the files on a board up to date: Midge unless it is frozen, the application, settings."""

import itertools
import sys
from dataclasses import replace

import click
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

from midge_host.common.errors import CommandError
from midge_host.flashing import plan
from midge_host.flashing.options import Options, agree
from midge_host.flashing.repl import Repl
from midge_host.settings import NodeSettings

_OUR_MAIN = b"# Written by `midge flash`"


def ask_about_main(repl: Repl, options: Options) -> Options:
    """Return the options with the answer to --main, if the board has a main.py of the user's."""
    if options.main != "ask" or options.dry_run or not _has_users_main(repl):
        return options
    question = "The board has a main.py of your own. Rename it, so that Midge starts at boot?"
    is_replaced = agree(question, "--main replace or --main keep")
    return replace(options, main="replace" if is_replaced else "keep")


def _has_users_main(repl: Repl) -> bool:
    return bool(repl.digests(plan.MAIN)) and not repl.read(plan.MAIN).startswith(_OUR_MAIN)


def prepare(
    repl: Repl, settings: NodeSettings, options: Options, architecture: str, is_frozen: bool
) -> tuple[plan.Plan, bool]:
    """Return what has to change, and whether main.py will then be ours."""
    present = repl.digests(*plan.MANAGED)
    start, rename = plan.start_files(settings), None
    if _has_users_main(repl):
        if options.main == "keep":
            del start[plan.MAIN]
        else:
            names = (f"/main-{number}.py.old" for number in itertools.count(1))
            rename = next(name for name in names if not repl.digests(name))
    application = plan.application_files(options.app, architecture)
    keep_app = not (options.app or options.no_app)
    if is_frozen:
        package = {}
    elif plan.MAIN in start:
        kept = [repl.read(p) for p in present if keep_app and p.startswith(plan.APPLICATION)]
        package = plan.package_files(architecture, settings, [*application.values(), *kept])
    else:  # The user's main.py may make a broker with any settings.
        package = plan.package_files(architecture)
    changes = plan.compare(package | application | start, present, keep_app, rename)
    needed, free = changes.growth_bytes(present), repl.call("free_bytes")
    if needed > free:
        advice = "delete some of your own files with mpremote, and none of the store's"
        if options.stock:
            advice += ", or leave out --stock, with the Midge that last worked if need be"
        raise CommandError(
            f"Midge needs {needed >> 10} KiB more of the board's flash, and {free >> 10} KiB "
            f"are free; {advice}"
        )
    return changes, plan.MAIN in start


def show(changes: plan.Plan) -> None:
    if changes.main_becomes:
        click.echo(f"Would, if you agree, rename your {plan.MAIN} to {changes.main_becomes}")
    gone = [path for path in changes.remove if path not in changes.copy]
    for folder in plan.FOLDERS:
        if count := sum(path.startswith(f"{folder}/") for path in gone):
            click.echo(f"Would remove {count} files from {folder}")
    for path, content in changes.copy.items():
        click.echo(f"Would copy {path} ({len(content):,} bytes)")
    click.echo(f"{changes.unchanged} files are up to date. The store is kept.")


def apply(repl: Repl, changes: plan.Plan) -> None:
    if changes.main_becomes:
        repl.call("os.rename", plan.MAIN, changes.main_becomes)
        click.echo(f"Your main.py is now {changes.main_becomes}.")
    for path in changes.remove:
        repl.call("os.remove", path)
    repl.call("remove_empty_folders", *plan.FOLDERS)
    columns = TextColumn("Copying"), BarColumn(), DownloadColumn()
    with Progress(*columns, transient=True, disable=not sys.stdout.isatty()) as progress:
        task = progress.add_task("", total=sum(map(len, changes.copy.values())))
        for path, content in changes.copy.items():
            repl.write(path, content)
            progress.advance(task, len(content))
    click.echo(f"Copied {len(changes.copy)} files; {changes.unchanged} were up to date.")
