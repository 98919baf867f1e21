"""`midge sim`: a board without the hardware."""

import sys
from typing import Any

import click

from midge_host.cli.client.options import FILE, FOLDER, PATH, PORT
from midge_host.common.errors import CommandError
from midge_host.common.sizes import parse_size


@click.command()
@click.argument("config", type=PATH, required=False)
@click.option("--port", type=PORT, metavar="N", help="MQTT port [1883].")
@click.option("--store", type=PATH, metavar="DIR", help="The board's flash [a per-user folder].")
@click.option("--store-size", type=parse_size, metavar="SIZE", help="Such as 512k.")
@click.option("--serial", type=PATH, help="Give it a cable here, for `midge bridge --device`.")
@click.option("--heap", type=parse_size, metavar="SIZE", help="The interpreter's heap, unscaled.")
@click.option("--frozen", is_flag=True, help="Run the code from outside the heap, as if frozen.")
@click.option("--micropython", type=FILE, help="Another unix port, 1.25 or later.")
@click.option("--board", metavar="NAME", help="Apply this board's limits and heap.")
@click.option("--app", type=FILE, help="An application that defines setup(broker).")
@click.option("--fakes", type=FOLDER, help="Modules in place of hardware [fakes/ beside the app].")
@click.option("--control", type=FILE, hidden=True)  # The pytest fixture sets the clock through it.
def command(**options: Any) -> None:
    """Run the real firmware on this computer, as a simulated board.

    Without a settings file it listens on loopback only, and asks for no password.

    \b
    Examples:
      midge sim
      midge sim --serial /tmp/board    # then: midge bridge --device /tmp/board --port 1884
      midge sim --board pico-w --app app.py
    """
    if sys.platform == "win32":
        raise CommandError("MicroPython's unix port does not run on Windows; use WSL")
    from midge_host.sim.simulator import Options, simulate

    simulate(Options(**options))
