"""`midge backup`: saves a board's settings, application and store in one file."""

import time
from pathlib import Path

import click

from midge_host.cli.client.options import Target, connection_options
from midge_host.common.errors import CommandError, Exit, printable


@click.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@connection_options
def command(file: Path | None, target: Target) -> None:
    """Save a board's settings, application and store in FILE, while it goes on running.

    FILE is named after the board and the time, unless it is given. It holds the board's passwords
    and keys, so only you can read it.

    \b
    Examples:
      midge backup --node north
      midge backup north.midge --device /dev/ttyACM0
    """
    from midge_host.cli.backup import archive, reading
    from midge_host.cli.remote.board import RemoteBoard

    if file and not file.absolute().parent.is_dir():
        raise CommandError(f"there is no folder {file.parent}", Exit.USAGE)
    if file and file.exists() and not archive.is_archive(file):
        raise CommandError(f"{file} is there already, and is not a backup", Exit.USAGE)
    with RemoteBoard(target) as board, reading.progress_bar() as report:
        saved = reading.read_board(board, report)
    file = file or Path(Path(f"{saved.name}-{time.strftime('%Y%m%d-%H%M%S')}.midge").name)
    archive.write(file, saved)
    click.echo(printable(f"{saved.name} is saved in {file} ({saved.contents.summary()})."))
