"""`midge status`: is it well, and if not, what to do."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from midge_host.cli.client.display import show, show_json
from midge_host.cli.client.options import Target, report_options
from midge_host.common.errors import Exit

if TYPE_CHECKING:
    from midge_host.cli.client.connection import Connection
    from midge_host.health.report import Report

_WATCH_SECONDS = 2


def _keep_asking(connection: Connection) -> Iterator[list[Report]]:
    from midge_host.cli.client.reports import ask

    while True:
        yield ask(connection)
        connection.wait(lambda: False, _WATCH_SECONDS)


def _print(reports: list[Report], as_json: bool) -> bool:
    """Return whether all is well."""
    from midge_host.health.findings import examine, is_well

    findings = examine(reports)
    if as_json:
        listed = [asdict(finding) for finding in findings]
        show_json({"well": is_well(findings), "findings": listed, "nodes": reports})
    else:
        from midge_host.cli.client.health_view import status_view

        show(status_view(reports, {}))
    return is_well(findings)


def _redraw(rounds: Iterator[list[Report]]) -> None:
    from rich.live import Live

    from midge_host.cli.client.health_view import status_view

    earlier: dict[str, Report] = {}
    with Live(auto_refresh=False) as live:
        for reports in rounds:
            live.update(status_view(reports, earlier), refresh=True)
            earlier = {report["name"]: report for report in reports}


@click.command()
@click.option("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@report_options
def command(watch: bool, as_json: bool, target: Target) -> None:
    """Show a node's health; for a bridge, that of the whole mesh.

    The exit code is 7 if there is a problem, and 0 if there are only warnings.

    \b
    Examples:
      midge status
      midge status --device /dev/ttyACM0 --watch
      midge status --host greenhouse.local --user admin --json
    """
    with target.connect() as connection:
        rounds = _keep_asking(connection)
        if not watch:
            sys.exit(0 if _print(next(rounds), as_json) else Exit.UNWELL)
        with suppress(KeyboardInterrupt):
            if sys.stdout.isatty() and not as_json:
                _redraw(rounds)
            for reports in rounds:
                _print(reports, as_json)
