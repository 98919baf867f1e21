"""`midge demo`: the main job, shown on a simulated board."""

import signal
import sys

import click

from midge_host.common.errors import CommandError


@click.command()
def command() -> None:
    """Watch readings survive a pulled cable and a power cut.

    Runs a simulated board, a bridge and a real Mosquitto on this computer. It needs no hardware
    and leaves nothing behind.

    \b
    Examples:
      midge demo
    """
    if sys.platform == "win32":
        raise CommandError("MicroPython's unix port does not run on Windows; use WSL")
    from midge_host.sim.demo import tell

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the children end too.
    tell()
