"""`midge ports`: what is plugged in."""

import os

import click

from midge_host.cli.client.display import show_json, show_table
from midge_host.cli.client.options import json_option
from midge_host.common.errors import CommandError, Exit

_VENDORS = {
    0x2E8A: "Pico",
    0x303A: "ESP32",
    0x10C4: "CP210x adapter, as on ESP32 boards",
    0x1A86: "CH34x adapter, as on ESP32 boards",
    0x0403: "FTDI adapter",
}


@click.command()
@click.option("--all", "everything", is_flag=True, help="Include ports that are not on USB.")
@json_option
def command(everything: bool, as_json: bool) -> None:
    """List the USB serial ports, without opening any.

    \b
    Examples:
      midge ports
      midge ports --all --json
    """
    from serial.tools import list_ports

    from midge_host.health.serial_checks import holders

    ports = sorted(port for port in list_ports.comports() if everything or port.vid is not None)
    users = holders([port.device for port in ports])
    rows = [
        {
            "device": port.device,
            "kind": _VENDORS.get(port.vid or 0) or port.product or "",
            "serial": port.serial_number or "",
            "permitted": os.name != "posix" or os.access(port.device, os.R_OK | os.W_OK),
            "used_by": ", ".join(users[port.device]),
        }
        for port in ports
    ]
    if as_json:
        show_json(rows)
    elif rows:
        for row in rows:
            if not row.pop("permitted"):
                row["used_by"] = "(no permission: see `midge doctor`)"
        headings = ["Port", "Looks like", "Serial number", "Used by"]
        show_table(headings, [list(row.values()) for row in rows])
    if not rows:
        text = "no USB serial port; plug a board in, with a cable that carries data"
        raise CommandError(text, Exit.NOTHING)
