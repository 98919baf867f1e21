"""`midge seen`: take note of lost messages, so that they are no longer a finding."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from midge_host.cli.client.display import show_json
from midge_host.cli.client.options import Target, report_options
from midge_host.common.errors import CommandError, printable

if TYPE_CHECKING:
    from midge_host.cli.client.connection import Connection
    from midge_host.health.report import Loss, Report


def _naming(loss: Loss) -> dict[str, Any]:
    return {"kind": loss["kind"], "name": loss["name"], "count": loss["count"]}


def _tell_board(bridge: Connection, target: Target, report: Report) -> None:
    """Tell the bridge, which may not be able to reach the board; and the board too, if it can."""
    from midge_host.cli.client.reports import ask
    from midge_host.health.report import is_silent

    for loss in report["losses"]:
        bridge.admin("loss/seen_below", node=report["name"], **_naming(loss))
    if is_silent(report):
        return
    # A board of the released version may have users of its own, or not pass the tunnel on.
    with suppress(CommandError), replace(target, node=report["name"]).connect() as board:
        shown = {(loss["kind"], loss["name"]): loss["until"] for loss in report["losses"]}
        for loss in ask(board)[0].get("losses", []):
            if shown.get((loss["kind"], loss["name"])) == loss["until"]:  # Nothing was lost since.
                board.admin("loss/seen", **_naming(loss))


@click.command()
@report_options
def command(as_json: bool, target: Target) -> None:
    """Print each loss once more, and mark it as seen. For a bridge, those of its boards too.

    A loss is a problem for `midge status` and `midge doctor` until then, also after a restart.
    This discards no message. It needs the serial cable or an admin user.

    \b
    Examples:
      midge seen
      midge seen --device /dev/ttyACM0
    """
    from midge_host.cli.client.reports import ask
    from midge_host.health.losses import describe_loss

    seen = []
    with target.connect() as connection:
        reports = ask(connection)
        for report in reports:
            losses = report.get("losses", [])
            if report is reports[0]:
                for loss in losses:
                    connection.admin("loss/seen", **_naming(loss))
            elif losses:
                _tell_board(connection, target, report)
            seen += [{"node": report["name"], **loss} for loss in losses]
            for loss in [] if as_json else losses:
                click.echo(printable(f"{report['name']}: {describe_loss(loss, report)}"))
    if as_json:
        show_json(seen)
    elif not seen:
        click.echo("There is no loss to see.")
