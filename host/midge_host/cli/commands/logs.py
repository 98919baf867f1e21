"""`midge logs`: what a board has printed."""

from contextlib import suppress

import click

from midge_host.cli.client.options import Target, connection_options


@click.command()
@click.option("--follow", "-f", is_flag=True, help="Go on, also through restarts, until Ctrl-C.")
@connection_options
def command(follow: bool, target: Target) -> None:
    """Show a board's last crash, and what its application has printed lately, with tracebacks.

    \b
    Examples:
      midge logs --node north
      midge logs --node north --follow
    """
    from midge_host.cli.remote.board import RemoteBoard
    from midge_host.cli.remote.logs import Reader

    with suppress(KeyboardInterrupt), RemoteBoard(target) as board:
        reader = Reader(board)
        reader.show()
        if follow:
            reader.follow()
