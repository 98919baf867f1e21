"""`midge queue`: look after a node's queues and persistent sessions."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from midge.topics.vpn import name_in, outward
from midge_host.cli.client.display import show_json, show_message, show_table
from midge_host.cli.client.options import (
    Target,
    connection_options,
    message_options,
    report_options,
)
from midge_host.cli.commands._stored import notes_of
from midge_host.common.errors import CommandError, printable
from midge_host.common.payloads import render
from midge_host.common.sizes import parse_size

if TYPE_CHECKING:
    from midge_host.cli.client.connection import Connection

_name_argument = click.argument("name")
_vpn_option = click.option("--vpn", default="", metavar="NAME", help="Its Message VPN.")


@click.group()
def command() -> None:
    """List, create, browse, requeue, purge and delete queues; show and remove sessions.

    These need the serial cable or an admin user. To send to a queue, publish to $queue/NAME;
    to consume one, subscribe to that.

    \b
    Examples:
      midge queue create jobs 'orders/>' '!orders/test/>' --shared --max-redeliveries 3
      midge queue list --device /dev/ttyACM0
      midge queue browse dead
      midge queue requeue
      midge queue sessions
    """


def _rows(connection: Connection, request: str, **arguments: Any) -> Iterator[dict[str, Any]]:
    while True:
        page = connection.admin(request, **arguments)
        yield from page["rows"]
        if page["next"] is None:
            return
        arguments["after"] = page["next"]


def _named(row: dict[str, Any]) -> dict[str, Any]:
    """Split the name that the router knows into a VPN, if any, and the name that users type."""
    name = row["name"].encode()
    return row | {"name": outward(name).decode(), "vpn": name_in(name)}


def _show(rows: list[dict[str, Any]], columns: str, what: str) -> None:
    """Print a table of backlogs, whose first column has their names."""
    if not rows:
        return click.echo(f"there are no {what}")
    headings = columns.split()
    for row in rows:
        row[headings[0]] = f"{row['name']} (in {row['vpn']})" if row["vpn"] else row["name"]
        row["bytes/quota"] = f"{row['bytes']}/{row['quota']}"
        row["filters"] = " ".join(row["filters"])
    show_table(headings, [[row[heading] for heading in headings] for row in rows])


@command.command("list")
@report_options
def list_queues(as_json: bool, target: Target) -> None:
    """Show each queue's depth, consumers, filters and options."""
    with target.connect() as connection:
        rows = [_named(row) for row in _rows(connection, "queue/list")]
    for row in rows:
        row["name"] = row["name"].removeprefix("$queue/")
    if as_json:
        return show_json(rows)
    for row in rows:
        row["unacked"] = row["unacknowledged"]
        row["options"] = " ".join(f"{key}={it!r}" for key, it in sorted(row["options"].items()))
    _show(rows, "queue messages unacked bytes/quota consumers filters options", "queues")


@command.command()
@_name_argument
@click.argument("filters", nargs=-1)
@click.option("--shared", is_flag=True, help="Consumers take turns, rather than stand by.")
@click.option("--window", type=click.IntRange(1), metavar="N", help="Unacknowledged, a consumer.")
@click.option("--max-redeliveries", type=click.IntRange(0, 250), metavar="N", help="[no limit]")
@click.option("--ttl", type=click.IntRange(1), metavar="SECONDS", help="A message's life.")
@click.option("--dead", metavar="NAME", help="Where dead messages go; '' for nowhere [dead].")
@click.option("--quota", type=parse_size, metavar="SIZE", help="[half of the store]")
@click.option("--when-full", type=click.Choice(["refuse", "drop_oldest"]), help="[refuse]")
@click.option("--last-value", is_flag=True, help="Keep only the newest message.")
@click.option("--temporary", is_flag=True, help="Delete it after a minute with no consumer.")
@click.option("--replace", is_flag=True, help="Redefine it if it exists, keeping its messages.")
@_vpn_option
@connection_options
def create(
    name: str,
    filters: tuple[str, ...],
    shared: bool,
    replace: bool,
    vpn: str,
    target: Target,
    **given: Any,
) -> None:
    """Create a queue that takes what matches FILTERS, and what is sent to $queue/NAME."""
    options = {
        key: value for key, value in given.items() if value is not None and value is not False
    }
    if shared:
        options["exclusive"] = False
    with target.connect() as connection:
        connection.admin(
            "queue/declare", name=name, filters=filters, options=options, replace=replace, vpn=vpn
        )
    click.echo(f"queue {printable(name)} is ready")


@command.command()
@_name_argument
@click.option("--count", type=click.IntRange(1), metavar="N", help="Stop after so many messages.")
@_vpn_option
@message_options
def browse(
    name: str, count: int | None, vpn: str, style: str, as_json: bool, target: Target
) -> None:
    """Print a queue's messages, oldest first, without taking them. Long ones are cut short."""
    from paho.mqtt.packettypes import PacketTypes
    from paho.mqtt.properties import Properties

    from midge.mqtt.wire import varint

    with target.connect() as connection:
        for row in itertools.islice(_rows(connection, "queue/browse", name=name, vpn=vpn), count):
            properties = Properties(PacketTypes.PUBLISH)
            properties.unpack(varint(len(row["properties"])) + row["properties"])
            notes = notes_of(properties) | {key: row[key] for key in ("id", "size", "date")}
            if as_json:
                show_message(row["topic"], row["payload"], style, True, **notes)
                continue
            line = f"{row['id']} {printable(row['topic'])} {render(row['payload'], style)}"
            if len(row["payload"]) < row["size"]:
                line += f"... ({row['size']} bytes)"
            if "dead_cause" in notes:
                line += printable(f" [{notes['dead_cause']}, from {notes.get('dead_from')}]")
            click.echo(line)


@command.command()
@click.argument("name", default="dead")
@_vpn_option
@connection_options
def requeue(name: str, vpn: str, target: Target) -> None:
    """Send the messages in `dead`, or in NAME, back to their queue, upstream broker or link.

    They go oldest first, behind whatever waits there. One whose source is gone, or no longer
    takes its topic, stays. It is safe to run this again after an interruption.
    """
    page: dict[str, Any] = {"next": True}
    arguments, moved, stayed = {"name": name, "vpn": vpn}, Counter[str](), Counter[str]()
    with target.connect() as connection:
        while page["next"]:
            page = connection.admin("queue/requeue", **arguments)
            arguments["last"] = page["last"]
            moved.update(page["moved"])
            stayed.update(page["stayed"])
    for source, count in moved.items():
        click.echo(f"requeued {count} messages from {printable(source)}")
    problems = [
        f"{count} messages stay, as {printable(source)} is gone or no longer takes their topics"
        if source
        else f"{count} messages stay, as they are not dead messages"
        for source, count in stayed.items()
    ]
    if page["full"]:
        problems.append(f"{printable(page['full'])} has no room for more; run this again later")
    if problems:
        raise CommandError("; ".join(problems))
    if not moved:
        click.echo(f"{printable(name)} is empty")


@command.command()
@_name_argument
@_vpn_option
@connection_options
def purge(name: str, vpn: str, target: Target) -> None:
    """Discard all of a queue's messages."""
    with target.connect() as connection:
        click.echo(f"discarded {connection.admin('queue/purge', name=name, vpn=vpn)} messages")


@command.command()
@_name_argument
@click.option("--force", is_flag=True, help="Even if it holds messages.")
@_vpn_option
@connection_options
def delete(name: str, force: bool, vpn: str, target: Target) -> None:
    """Delete a queue that has no consumers. One in the settings returns at the next start."""
    with target.connect() as connection:
        count = connection.admin("queue/delete", name=name, force=force, vpn=vpn)
    click.echo(f"deleted queue {printable(name)} and {count} messages")


@command.command()
@report_options
def sessions(as_json: bool, target: Target) -> None:
    """Show the persistent sessions, what each holds, and how long it has been away."""
    with target.connect() as connection:
        rows = [_named(row) for row in _rows(connection, "session/list")]
    if as_json:
        return show_json(rows)
    for row in rows:
        row["away"] = "connected" if row["absent_seconds"] is None else f"{row['absent_seconds']} s"
    _show(rows, "client away messages bytes/quota filters", "persistent sessions")


@command.command("remove-session")
@click.argument("client_id")
@_vpn_option
@connection_options
def remove_session(client_id: str, vpn: str, target: Target) -> None:
    """Remove the session of a client that is not connected, with its messages."""
    with target.connect() as connection:
        count = connection.admin("session/remove", name=client_id, vpn=vpn)
    click.echo(f"removed session {printable(client_id)} and {count} messages")
