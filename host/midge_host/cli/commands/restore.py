"""`midge restore`: gives a replacement the settings, application and store of a backup."""

from pathlib import Path

import click

from midge_host.cli.client.options import FILE, Target, connection_options
from midge_host.common.errors import printable


@click.command()
@click.argument("file", type=FILE)
@click.option(
    "--patience",
    metavar="SECONDS",
    type=click.IntRange(5, 3600),
    default=120,
    help="The board takes its own settings back if it has no link after so long [120].",
)
@connection_options
def command(file: Path, patience: int, target: Target) -> None:
    """Give a board the settings, application and store that `midge backup` saved in FILE.

    Nothing that is newer is undone, and the parent gets no message twice. If it is interrupted,
    run it again.

    \b
    Examples:
      midge restore north.midge --node north
      midge restore north.midge --device /dev/ttyACM0
    """
    from midge_host.cli.backup import archive, reading, restoring
    from midge_host.cli.remote.board import RemoteBoard

    saved = archive.read(file)
    with RemoteBoard(target) as board, reading.progress_bar() as report:
        added = restoring.restore(board, saved, report, patience)
    outcome = added.summary() if added else "its store has had all of this backup already"
    click.echo(printable(f"{board.name} is restored ({outcome})."))
