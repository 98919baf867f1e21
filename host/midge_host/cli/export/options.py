"""The options of the commands that write a table. This module loads quickly."""

import click

from midge_host.cli.client.options import PATH

ended_option = click.option(
    "--ended", metavar="now|TIME", help="When the recording ended, to date rows that have no time."
)
chart_option = click.option(
    "--chart", type=PATH, metavar="FILE", help="Also write a CSV with a column for each topic."
)
