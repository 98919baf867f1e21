"""`midge pull`: a board's backlog, into a file."""

import shlex
from contextlib import closing
from pathlib import Path

import click

from midge_host.cli.client.options import PATH
from midge_host.cli.export.options import chart_option, ended_option
from midge_host.common.errors import CommandError

_FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


@click.command()
@click.argument("config", type=PATH, required=False)
@click.option("--out", type=PATH, required=True, metavar="FILE", help="Appended to.")
@click.option("--format", "form", type=click.Choice(["csv", "jsonl"]), help="[by FILE's ending]")
@click.option("--device", "devices", multiple=True, metavar="PORT_OR_URL", help="[the only one]")
@click.option("--store", type=PATH, metavar="DIR", help="The bridge's store [a per-user folder].")
@click.option("--no-board", is_flag=True, help="Only collect what is waiting on this computer.")
@ended_option
@chart_option
def command(
    config: Path | None,
    out: Path,
    form: str | None,
    devices: tuple[str, ...],
    store: Path | None,
    no_board: bool,
    ended: str | None,
    chart: Path | None,
) -> None:
    """Collect a board's backlog into a CSV or JSON Lines file, with no upstream broker.

    It also takes whatever a bridge without an upstream has kept, and says when the board is
    safe to unplug. CONFIG is a bridge's settings file.

    \b
    Examples:
      midge pull --out readings.csv
      midge pull --out readings.csv --ended now --chart chart.csv
      midge pull --out readings.jsonl --device /dev/ttyACM0
    """
    from midge_host.bridge.app import Bridge, log, log_to_stdout
    from midge_host.cli.export.finishing import Finishing
    from midge_host.cli.export.pull import Collector
    from midge_host.cli.export.table import Table
    from midge_host.common import serial_port
    from midge_host.flashing.ports import only_device, usb_ports
    from midge_host.settings.for_bridge import bridge_settings
    from midge_host.settings.links import UdpChildren

    form = form or _FORMATS.get(out.suffix.lower())
    if not form:
        raise CommandError(f"--out: end {out.name} in .csv or .jsonl, or give --format", 2)
    if no_board and devices:
        raise CommandError("give --device or --no-board, not both", 2)
    finishing = Finishing(out, form == "csv", ended, chart)
    settings = bridge_settings(config, devices, store=store)
    if not (settings.downlinks or no_board):
        settings = bridge_settings(config, [only_device(usb_ports())], store=store)
    settings.listeners, settings.upstreams = [], []
    settings.downlinks = links = [] if no_board else settings.downlinks or []
    boards = sum(len(link.keys) if isinstance(link, UdpChildren) else 1 for link in links)
    log_to_stdout()

    async def collect() -> Collector:
        async with Bridge(settings) as bridge:
            table = bridge.on_stop.enter_context(closing(Table(out, form == "csv")))
            collector = Collector(bridge, table, boards)
            await bridge.serve()
        return collector

    collector = serial_port.run(collect())
    log.info("added %d messages to %s", collector.count, out)
    if not collector.is_complete:
        raise CommandError("stopped early; nothing is lost, and another pull gets the rest")
    remedy = f"midge pull --no-board --out {shlex.quote(str(out))}"
    finishing.run(collector.table.undated, remedy, lambda text: log.info("%s", text))
