"""`midge sub`: watch messages go by."""

import itertools
import time
from contextlib import suppress

import click

from midge_host.cli.client.display import show_message
from midge_host.cli.client.options import SECONDS, Target, message_options, wire_filter
from midge_host.common.errors import CommandError, Exit

_NO_RETAINED = 2  # MQTT 5's Retain Handling


@click.command()
@click.argument("filters", nargs=-1)
@click.option("--new", is_flag=True, help="Leave out the retained messages.")
@click.option("--count", type=click.IntRange(1), metavar="N", help="Stop after so many messages.")
@click.option("--seconds", type=SECONDS, metavar="N", help="Stop after so long.")
@click.option("--qos", type=click.IntRange(0, 2), default=1, metavar="0|1|2", help="[1]")
@message_options
def command(
    filters: tuple[str, ...],
    new: bool,
    count: int | None,
    seconds: float | None,
    qos: int,
    style: str,
    as_json: bool,
    target: Target,
) -> None:
    """Print the messages that match FILTERS, one a line, until Ctrl-C.

    Filters may use + and #, or *, > and !. The default is #. If the time is up before --count
    messages have come, or before any has, the exit code is 5.

    \b
    Examples:
      midge sub
      midge sub 'shed/>' '!shed/debug/>' --device /dev/ttyACM0
      midge sub tank/level --count 1 --seconds 5 --json
      midge sub '$SYS/event/#'
    """
    # Exceptions first, so that nothing slips through before they apply.
    ordered = sorted(filters or ["#"], key=lambda text: not text.startswith("!"))
    wire_filters = [wire_filter(text) for text in ordered]
    with suppress(KeyboardInterrupt), target.connect(manual_ack=True) as connection:
        connection.subscribe(*wire_filters, qos=qos, retainHandling=_NO_RETAINED * new)
        started = time.monotonic()
        for shown in itertools.islice(itertools.count(), count):
            left = seconds and seconds - (time.monotonic() - started)
            message = connection.receive(left) if left is None or left > 0 else None
            if not message:
                if count or not shown:
                    raise CommandError(
                        f"got {shown} of {count or 1} in {seconds:g} s", Exit.NOTHING
                    )
                return
            more = {"qos": message.qos, "retained": bool(message.retain)}
            show_message(message.topic, bytes(message.payload), style, as_json, **more)
            # Only now, so that a queue keeps whatever was not printed.
            connection.mqtt.ack(message.mid, message.qos)
