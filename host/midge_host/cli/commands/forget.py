"""`midge forget`: retire a board, or a backlog that has left the settings."""

import click

from midge_host.cli.client.display import show_json
from midge_host.cli.client.options import Target, report_options


@click.command()
@click.argument("name")
@click.confirmation_option(prompt="Drop the messages that wait for it?")
@report_options
def command(name: str, as_json: bool, target: Target) -> None:
    """Have a bridge forget a board that will not come back.

    The messages that wait for it are dropped, with its subscriptions and its presence. On any
    node, NAME may also be a queue or a spool that `midge status` shows as unclaimed.

    \b
    Examples:
      midge forget greenhouse
      midge forget jobs --device /dev/ttyACM0
    """
    with target.connect() as connection:
        dropped = int(connection.admin("node/forget", name=name))
    if as_json:
        show_json({"name": name, "dropped": dropped})
    else:
        click.echo(f"Forgot {name}. Messages dropped: {dropped}")
