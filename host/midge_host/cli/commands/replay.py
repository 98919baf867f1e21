"""`midge replay`: read the replay log, or choose what it records."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

import click

from midge_host.cli.client.display import show_json, show_message
from midge_host.cli.client.options import Target, message_options, wire_filter
from midge_host.cli.commands._stored import notes_of, subscribe, until_end
from midge_host.common.errors import CommandError, Exit, printable
from midge_host.common.sizes import parse_size

_REFUSALS = {
    "after": "no longer has that id",
    "since": "does not know the time",
    "last": "the count is over limits.retained",
}


@click.command()
@click.argument("filters", nargs=-1)
@click.option("--after", type=click.IntRange(0), metavar="ID", help="Start after this message.")
@click.option(
    "--since",
    type=datetime.fromisoformat,
    metavar="TIME",
    help="Start at this time, such as 2027-01-02T08:00; local unless it names a zone.",
)
@click.option("--last", type=click.IntRange(0), metavar="N", help="The last N of each topic.")
@click.option("--follow", is_flag=True, help="Then continue live, until Ctrl-C.")
@click.option("--record", is_flag=True, help="Record FILTERS from now on; with none, show the log.")
@click.option("--quota", type=parse_size, metavar="SIZE", help="The log's size, with --record.")
@click.option("--stop", is_flag=True, help="Stop recording, and empty the log.")
@message_options
def command(
    filters: tuple[str, ...],
    after: int | None,
    since: datetime | None,
    last: int | None,
    follow: bool,
    record: bool,
    quota: int | None,
    stop: bool,
    style: str,
    as_json: bool,
    target: Target,
) -> None:
    """Print the logged messages that match a filter, each after its id.

    The exit code is 5 if there are none, and 1 if the log dropped some before they were read.
    --record and --stop need the serial cable or an admin user.

    \b
    Examples:
      midge replay --record 'tank/>' --quota 64k
      midge replay 'tank/>' --after 1041 --follow
      midge replay 'tank/*' --last 3 --json
    """
    unix_time = since and max(0, int(since.timestamp()))
    starts = {"after": after, "since": unix_time, "last": last}
    given = [f"{name}:{value}" for name, value in starts.items() if value is not None]
    if len(given) + record + stop > 1 or (stop and filters):
        raise CommandError("give one of --after, --since, --last, --record, --stop", Exit.USAGE)
    if quota and not (record and filters):
        raise CommandError("--quota goes with --record and filters", Exit.USAGE)
    if record or stop:
        change = {"filters": list(filters), "quota": quota or 0} if filters or stop else {}
        return _administer(target, change, as_json)
    if len(filters) > 1:
        raise CommandError("a replay takes one filter", Exit.USAGE)
    wanted = f"$replay/{given[0] if given else 'all'}/{wire_filter(filters[0] if filters else '#')}"
    remedy = "it records nothing (see --record)"
    if given:
        remedy += ", or " + _REFUSALS[given[0].partition(":")[0]]
    count = gaps = 0
    with suppress(KeyboardInterrupt), target.connect(manual_ack=True) as connection:
        subscribe(connection, wanted, remedy)
        for message in until_end(connection, follow):
            count, notes = count + 1, notes_of(message.properties)
            if notes.pop("gap", None) == notes["id"]:
                notes["gap"] = True
                gaps += 1
                click.echo(f"midge: the log dropped messages before {notes['id']}", err=True)
            if not as_json:
                click.echo(f"{notes['id']} ", nl=False)
            show_message(message.topic, bytes(message.payload), style, as_json, **notes)
    if gaps:
        raise CommandError("the replay is incomplete; give the log a larger quota")
    if not (count or follow):
        raise CommandError("no logged message matches", Exit.NOTHING)


def _administer(target: Target, change: Mapping[str, object], as_json: bool) -> None:
    with target.connect() as connection:
        log = connection.admin("replay/log", **change)
    if as_json:
        show_json({key: log[key] for key in ("filters", "messages", "bytes", "quota")})
    else:
        topics = printable(" ".join(log["filters"])) or "nothing"
        size = f"{log['bytes']} of {log['quota']} bytes"
        click.echo(f"recording {topics}: {log['messages']} messages, {size}")
