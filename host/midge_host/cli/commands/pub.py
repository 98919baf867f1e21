"""`midge pub`: publish from a shell."""

import queue
import sys
import threading
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

import click

from midge_host.cli.client import payloads
from midge_host.cli.client.display import show_json
from midge_host.cli.client.options import Target, report_options
from midge_host.common.errors import CommandError, Exit, printable

if TYPE_CHECKING:
    from midge_host.cli.client.connection import Connection

_NO_SUBSCRIBERS = 0x10


def _each_line(connection: Connection, source: IO[bytes]) -> Iterator[bytes]:
    """Yield the lines that are not empty, and keep the connection alive between them."""
    lines: queue.Queue[bytes] = queue.Queue(64)
    # A file of its own, as Python cannot exit while a thread is blocked in sys.stdin.
    file = open(source.fileno(), "rb", closefd=False)  # noqa: SIM115

    def read() -> None:
        try:
            for line in file:
                lines.put(line)
        finally:
            lines.put(b"")

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            if not (line := lines.get(timeout=1)):
                return
        except queue.Empty:
            connection.wait(lambda: False, 0)
        else:
            if line := line.rstrip(b"\r\n"):
                yield line


@click.command()
@click.argument("topic")
@payloads.text_argument
@payloads.file_option
@click.option("--lines", is_flag=True, help="Send each line of stdin or the file as a message.")
@payloads.encode_option
@click.option("--qos", type=click.IntRange(0, 2), default=1, metavar="0|1|2", help="[1]")
@click.option("--retain", is_flag=True, help="Keep it as the topic's value; empty clears that.")
@click.option("--ttl", type=click.IntRange(1, 2**32 - 1), metavar="SECONDS", help="Let it expire.")
@report_options
def command(
    topic: str,
    text: str | None,
    file: IO[bytes] | None,
    lines: bool,
    encoding: str,
    qos: int,
    retain: bool,
    ttl: int | None,
    as_json: bool,
    target: Target,
) -> None:
    """Publish a message, and wait until the node has taken it.

    \b
    Examples:
      midge pub valve/1/set open
      midge pub tank/level 73 --retain --device /dev/ttyACM0
      midge pub config '{"period": 60}' --encode cbor
      tail -f readings.log | midge pub shed/reading --lines
    """
    if lines and text is not None:
        raise CommandError("give a payload or --lines, not both", Exit.USAGE)
    single = [] if lines else [payloads.read_payload(text, file, encoding)]
    properties = {"MessageExpiryInterval": ttl} if ttl else {}
    with target.connect() as connection:
        source = _each_line(connection, file or sys.stdin.buffer)
        encoded = single or (payloads.encode(line, encoding) for line in source)
        was_full = False
        for number, payload in enumerate(encoded, 1):
            try:
                reason = connection.publish(topic, payload, qos, retain, **properties)
            except CommandError as error:
                # One full backlog must not cut the other subscribers off from the stream.
                if single or error.exit_code != Exit.FULL or topic.startswith("$queue/"):
                    raise
                click.echo(printable(f"midge: message {number}: {error.message}"), err=True)
                was_full = True
                continue
            if as_json:
                wanted = reason != _NO_SUBSCRIBERS if qos == 1 else None
                show_json({"topic": topic, "bytes": len(payload), "qos": qos, "wanted": wanted})
    sys.exit(Exit.FULL if was_full else 0)
