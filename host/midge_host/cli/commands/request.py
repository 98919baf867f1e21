"""`midge request`: ask, and wait for the answer."""

import math
import os
import time
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

import click

from midge_host.cli.client import payloads
from midge_host.cli.client.display import show_message
from midge_host.cli.client.options import SECONDS, Target, message_options
from midge_host.common.errors import CommandError, Exit
from midge_host.common.payloads import render

if TYPE_CHECKING:
    from midge_host.cli.client.connection import Connection

_NO_SUBSCRIBERS = 0x10


@click.command()
@click.argument("topic")
@payloads.text_argument
@payloads.file_option
@payloads.encode_option
@click.option("--seconds", type=SECONDS, metavar="N", help="Time to wait [5; 1 for a survey].")
@click.option("--resends", type=click.IntRange(0), default=0, metavar="N", help="On silence [0].")
@click.option("--survey", is_flag=True, help="Print every reply that comes in time.")
@message_options
def command(
    topic: str,
    text: str | None,
    file: IO[bytes] | None,
    encoding: str,
    seconds: float | None,
    resends: int,
    survey: bool,
    style: str,
    as_json: bool,
    target: Target,
) -> None:
    """Send a request to TOPIC, and print the reply.

    A responder answers at the MQTT 5 response topic, with the same correlation data. If nobody
    serves the topic or no reply comes, the exit code is 5.

    \b
    Examples:
      midge request clock/time
      midge request '$queue/resize' --file photo.jpg --seconds 30 --resends 2
      midge request fleet/battery --survey --seconds 2
    """
    payload = payloads.read_payload(text, file, encoding)
    seconds = seconds or (1 if survey else 5)
    correlation, answered = os.urandom(8), False
    with target.connect() as connection:
        inbox = f"$inbox/{connection.client_id}"
        connection.subscribe(inbox)
        for _ in range(1 + resends):
            reason = connection.publish(
                topic,
                payload,
                ResponseTopic=inbox,
                CorrelationData=correlation,
                MessageExpiryInterval=math.ceil(seconds),  # Nobody waits for a later reply.
            )
            if reason == _NO_SUBSCRIBERS:
                raise CommandError(f"nobody serves {topic}", Exit.NOTHING)
            for reply in _replies(connection, correlation, seconds):
                answered = True
                if as_json:
                    show_message(topic, reply, style, True)
                else:
                    click.echo(render(reply, style))
                if not survey:
                    break
            if answered:
                return
    tries = f", {1 + resends} times" * (resends > 0)
    raise CommandError(f"no reply from {topic} in {seconds:g} s{tries}", Exit.NOTHING)


def _replies(connection: Connection, correlation: bytes, seconds: float) -> Iterator[bytes]:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0 and (message := connection.receive(left)):
        # The inbox is this request's alone, so a responder may leave the correlation data out.
        if getattr(message.properties, "CorrelationData", correlation) == correlation:
            yield bytes(message.payload)
