"""`midge flash`: puts the broker on a board."""

from typing import Any

import click

from midge_host.cli.client.options import FILE, PATH
from midge_host.common.errors import CommandError


@click.command()
@click.argument("config", type=PATH, default="midge.toml")
@click.option("--device", metavar="PORT", help="Serial port, URL or Pico drive [the only one].")
@click.option("--app", type=FILE, help="An application that defines setup(broker).")
@click.option("--no-app", is_flag=True, help="Remove the application that the board has.")
@click.option("--firmware", type=FILE, help="Install this MicroPython image (.uf2 or .bin) first.")
@click.option("--freeze", is_flag=True, help="Edit even an image that Midge has not been tried in.")
@click.option("--stock", is_flag=True, help="Edit no image: install Midge as files.")
@click.option(
    "--psram", is_flag=True, help="Install the build for an ESP32 with PSRAM (S3: octal)."
)
@click.option(
    "--yes", "--erase", "yes", is_flag=True, help="Do not ask to install MicroPython, or to erase."
)
@click.option(
    "--main",
    type=click.Choice(["ask", "replace", "keep"]),
    default="ask",
    help="What to do with a main.py of your own.",
)
@click.option("--dry-run", is_flag=True, help="Show the plan and change nothing.")
def command(**options: Any) -> None:
    """Put Midge and its settings on a board, and check that the broker answers.

    Midge is frozen into the official MicroPython image, where its code takes no heap. A board
    with heap to spare gets it as files. The store and your own files are kept.

    \b
    Examples:
      midge init --board pico-w && midge flash
      midge flash greenhouse.toml --device /dev/ttyACM0 --app app.py
      midge flash --firmware my-build.uf2 --freeze
    """
    for one, other in (("app", "no_app"), ("freeze", "stock"), ("psram", "firmware")):
        if options[one] and options[other]:
            raise CommandError(f"give --{one} or --{other.replace('_', '-')}, not both", 2)
    from midge_host.flashing.flash import flash
    from midge_host.flashing.options import Options

    flash(Options(**options))
