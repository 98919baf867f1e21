"""`midge get`: read retained messages, once."""

import click

from midge_host.cli.client.display import show_message
from midge_host.cli.client.options import Target, message_options, wire_filter
from midge_host.cli.commands._stored import subscribe, until_end
from midge_host.common.errors import CommandError, Exit


@click.command()
@click.argument("topic_filter", metavar="[FILTER]", default="#")
@message_options
def command(topic_filter: str, style: str, as_json: bool, target: Target) -> None:
    """Print the retained messages that match FILTER, and end.

    If there are none, it says so and the exit code is 5.

    \b
    Examples:
      midge get tank/level
      midge get 'shed/>' --json
    """
    wanted, count = "$get/" + wire_filter(topic_filter), 0
    with target.connect(manual_ack=True) as connection:
        subscribe(connection, wanted, "with Midge 0.1.0 it needs messaging = true")
        for message in until_end(connection):
            count += 1
            show_message(message.topic, bytes(message.payload), style, as_json)
    if not count:
        raise CommandError(f"nothing is retained on {topic_filter}", Exit.NOTHING)
