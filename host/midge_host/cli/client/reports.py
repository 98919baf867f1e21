"""Asks a node for its health report."""

from typing import TYPE_CHECKING, Any, cast

from midge import cbor
from midge_host.common.errors import CommandError, Exit
from midge_host.health.report import MORE, Report, add_page

if TYPE_CHECKING:
    from midge_host.cli.client.connection import Connection


def ask(connection: Connection) -> list[Report]:
    """Return the node's report, followed by all the others that it has if it is a bridge."""
    while connection.receive(0):
        pass  # Discard the older reports.
    connection.subscribe("$SYS/status/#", qos=0)
    try:
        reports = _gather(connection)
        if reports and all(Report.__required_keys__ <= set(report) for report in reports):
            return cast(list[Report], reports)
    except ValueError, TypeError, LookupError, AttributeError:
        pass
    finally:
        connection.mqtt.unsubscribe("$SYS/status/#")
    raise CommandError(f"cannot read the report of {connection.name}; is its version the same?")


def _gather(connection: Connection) -> Any:
    reports: Any = None
    while reports is None or reports[0].get("more"):
        if not (message := connection.receive(connection.timeout)):
            break
        if not message.topic.endswith(MORE):
            reports = cbor.loads(message.payload)
        elif reports:
            add_page(reports[0], cbor.loads(message.payload))
    if reports is None:
        causes = "it is not Midge, it has health = false, or this user may not read $SYS/status"
        raise CommandError(f"{connection.name} sends no report: {causes}", Exit.NOTHING)
    reports[0].pop("more", None)
    return reports
