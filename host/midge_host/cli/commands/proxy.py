"""`midge proxy`: a board on a cable as a local MQTT port."""

import logging
import signal
from contextlib import suppress

import click

from midge_host.cli.client.options import PORT
from midge_host.common.errors import printable


@click.command()
@click.option("--device", metavar="PORT_OR_URL", help="The board [the only USB serial port].")
@click.option("--port", type=PORT, default=1883, metavar="N", show_default=True)
@click.option("--baud", type=click.IntRange(2400), default=115200, metavar="N", show_default=True)
def command(device: str | None, port: int, baud: int) -> None:
    """Offer a USB-attached board as an MQTT port on this computer.

    Any MQTT client can then use a Pico that has no network. The port is on loopback only,
    and whoever connects has the rights of the cable.

    \b
    Example:
      midge proxy &
      mosquitto_sub -t '#'
    """
    from midge_host.bridge.proxy import Proxy
    from midge_host.common.serial_port import run
    from midge_host.flashing.ports import only_device, usb_ports

    def announce() -> None:
        log.info("ready: the board is at mqtt://127.0.0.1:%d", port)

    log = logging.getLogger("midge")
    log.addHandler(_Printer())
    log.setLevel(logging.INFO)
    # asyncio turns SIGINT into a cancellation, so SIGTERM takes the same way.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with suppress(KeyboardInterrupt):
        run(Proxy(device or only_device(usb_ports()), baud).serve(port, announce))


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(printable(record.getMessage()))
