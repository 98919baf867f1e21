"""`midge bridge`: carries events between boards and upstream brokers."""

from typing import Any

import click

from midge_host.cli.client.options import PATH, PORT


@click.command()
@click.argument("config", type=PATH, required=False)
@click.option("--device", "devices", multiple=True, metavar="PORT_OR_URL", help="A board's port.")
@click.option("--upstream", "urls", multiple=True, metavar="URL", help="As mqtt://HOST:PORT.")
@click.option("--port", type=PORT, metavar="N", help="The bridge's own MQTT port [1884].")
@click.option("--store", type=PATH, metavar="DIR", help="Its messages [a per-user folder].")
@click.option("--web", type=PORT, metavar="N", help="Serve the status page and metrics here.")
def command(**options: Any) -> None:
    """Carry events from boards to upstream brokers, and commands back.

    Boards and brokers may come and go; what cannot be sent waits on disk. --device and
    --upstream may be repeated. Without a settings file it listens on loopback only.

    \b
    Examples:
      midge bridge --device /dev/ttyACM0 --upstream mqtt://localhost:1883
      midge bridge bridge.toml --web 8080
    """
    from midge_host.bridge.app import log_to_stdout
    from midge_host.bridge.service import serve
    from midge_host.common import serial_port
    from midge_host.settings.for_bridge import bridge_settings

    settings = bridge_settings(**options)
    log_to_stdout()
    serial_port.run(serve(settings))
