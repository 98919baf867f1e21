"""What the commands that show stored messages share."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from midge_host.common.errors import CommandError, Exit

if TYPE_CHECKING:
    from paho.mqtt.client import MQTTMessage
    from paho.mqtt.properties import Properties

    from midge_host.cli.client.connection import Connection

END = "$end"


def subscribe(connection: Connection, wire_filter: str, remedy: str) -> None:
    """Subscribe through a prefix, asking for a message on END after the stored ones."""
    try:
        connection.subscribe(END, wire_filter)
    except CommandError as error:
        if error.exit_code != Exit.FAILED:
            raise
        raise CommandError(f"{connection.name} refused {wire_filter}; {remedy}") from None


def until_end(connection: Connection, follow: bool = False) -> Iterator[MQTTMessage]:
    """Yield the stored messages; with follow, later ones too. Each is acknowledged once used."""
    while message := connection.receive(None if follow else connection.timeout):
        if message.topic != END:
            yield message
            connection.mqtt.ack(message.mid, message.qos)
        elif not follow:
            return
    raise CommandError(f"{connection.name} stopped sending; try a longer --timeout", Exit.NOTHING)


def notes_of(properties: Properties | None) -> dict[str, Any]:
    """Return what the broker added to a message, such as its id."""
    pairs = getattr(properties, "UserProperty", ())
    return {
        name.removeprefix("midge-").replace("-", "_"): int(value) if value.isdecimal() else value
        for name, value in pairs
        if name in _NOTES
    }


_NOTES = ("midge-id", "midge-logged", "midge-gap", "midge-dead-cause", "midge-dead-from")
