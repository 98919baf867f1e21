"""`midge store`: look inside a store folder, without changing it."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from midge_host.cli.client.display import show_json, show_table
from midge_host.cli.client.options import FOLDER, json_option
from midge_host.cli.export.options import chart_option, ended_option
from midge_host.common.errors import CommandError, Exit, printable
from midge_host.health import words

if TYPE_CHECKING:
    from midge_host.cli.export.store_folder import StoreFolder

_folder_argument = click.argument("folder", type=FOLDER)


@click.group()
def command() -> None:
    """List, check and export a store folder that no broker is using.

    Copy a board's to the computer first: mpremote cp -r :midge-store .

    \b
    Examples:
      midge store list midge-store
      midge store check midge-store
      midge store export midge-store --out readings.csv
    """


def _wear(facts: dict[str, Any]) -> str:
    text = f"{facts['erases_least']} to {facts['erases_most']} erases a segment"
    if facts["life_seconds"] is None:
        return text
    life = words.duration(facts["life_seconds"])
    return f"{text}; at the recent {facts['erases_per_day']:.0f} a day, flash lasts {life} more"


def _report(store: StoreFolder) -> None:
    for _, text in store.problems:
        click.echo(printable(text), err=True)


def _fail_if_damaged(store: StoreFolder) -> None:
    if count := sum(kind != "torn" for kind, _ in store.problems):
        text = f"the store is damaged in {count} place{'s' * (count > 1)}; a broker opens the rest"
        raise CommandError(text, Exit.UNWELL)


@command.command("list")
@_folder_argument
@json_option
def list_store(folder: Path, as_json: bool) -> None:
    """Show the fill, the wear, the life left, each unseen loss and each backlog."""
    from midge_host.cli.export.store_folder import open_folder
    from midge_host.health.losses import describe_loss

    with open_folder(folder) as store:
        facts = store.describe()
    if as_json:
        return show_json(facts)
    used, size = facts["used"], facts["size"]
    click.echo(f"fill      {words.size(used)} of {words.size(size)} ({used / size:.0%})")
    click.echo(f"segments  {facts['segments']} of {words.size(facts['segment_bytes'])}")
    click.echo(f"wear      {_wear(facts)}")
    click.echo(f"retained  {facts['retained']} topics")
    click.echo(f"wills     {facts['wills']}")
    for loss in facts["losses"]:
        click.echo(f"lost      {printable(describe_loss(loss))}")
    if rows := facts["backlogs"]:
        click.echo()
        headings = ["name", "kind", "messages", "bytes", "filters"]
        show_table(headings, [[*list(row.values())[:-1], " ".join(row["filters"])] for row in rows])
    _report(store)


@command.command()
@_folder_argument
@json_option
def check(folder: Path, as_json: bool) -> None:
    """Verify every record. Exits with 7 on damage; what a power cut leaves is only mentioned."""
    from midge_host.cli.export.store_folder import open_folder

    with open_folder(folder) as store:
        count = sum(1 for _ in store.messages(store.backlogs, True))
    if as_json:
        problems = [{"kind": kind, "text": text} for kind, text in store.problems]
        show_json({"messages": count, "problems": problems})
    else:
        _report(store)
        click.echo(f"{count} messages are intact")
    _fail_if_damaged(store)


@command.command()
@_folder_argument
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A new file: CSV if it ends in .csv, or else JSON Lines.",
)
@click.option("--backlog", "names", multiple=True, metavar="NAME", help="What this one holds.")
@click.option("--retained", is_flag=True, help="The retained messages.")
@ended_option
@chart_option
def export(
    folder: Path,
    out: Path,
    names: tuple[str, ...],
    retained: bool,
    ended: str | None,
    chart: Path | None,
) -> None:
    """Write the messages to a file, oldest first: all of them, unless some are chosen."""
    from midge.forward import stamp
    from midge_host.cli.export.finishing import Finishing
    from midge_host.cli.export.store_folder import open_folder
    from midge_host.cli.export.table import Table

    is_csv = out.suffix.lower() == ".csv"
    finishing = Finishing(out, is_csv, ended, chart)
    if out.exists():
        raise CommandError(f"{out} exists; choose another file", Exit.USAGE)
    with open_folder(folder) as store:
        known = [backlog.name.decode(errors="replace") for backlog in store.backlogs]
        if unknown := set(names) - set(known):
            text = f"there is no backlog {min(unknown)!r}; `midge store list` shows them"
            raise CommandError(text, Exit.USAGE)
        everything = not (names or retained)
        chosen = [
            b for b, name in zip(store.backlogs, known, strict=True) if everything or name in names
        ]
        count = 0
        with closing(Table(out, is_csv)) as table:
            for message in store.messages(chosen, everything or retained):
                table.append(message, dict(stamp.describe(message, store.node)))
                count += 1
            table.sync()
    _report(store)
    click.echo(f"wrote {count} messages to {printable(str(out))}")
    finishing.run(table.undated, "export again with", lambda text: click.echo(printable(text)))
    _fail_if_damaged(store)
