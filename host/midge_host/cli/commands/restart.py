"""`midge restart`: restarts boards over their links."""

from dataclasses import replace

import click

from midge_host.cli.client.options import Target, fleet_options
from midge_host.common.errors import printable


@click.command()
@fleet_options
def command(nodes: tuple[str, ...], target: Target) -> None:
    """Restart a board, and wait until it answers again.

    It first stores what it has, and says goodbye to its clients. Several restart one by one.

    \b
    Examples:
      midge restart --node north
      midge restart --host shed.local --user admin
    """
    from midge_host.cli.remote.board import RemoteBoard

    for node in dict.fromkeys(nodes) or [None]:
        with RemoteBoard(replace(target, node=node)) as board:
            board.restart()
            click.echo(printable(f"{board.name} has restarted."))
