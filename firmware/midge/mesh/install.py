"""Opens the carriers that the settings name. Each kind's code is loaded only if it is used."""

from midge.compat import TYPE_CHECKING
from midge.errors import MidgeError

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from midge.broker import Broker
    from midge.link.link import Link


def install(broker: "Broker", settings: "dict[str, Any]") -> None:
    uplink, upward = None, settings.get("uplink")
    has_children = bool(settings.get("downlinks"))
    if upward is not None:
        from midge.mesh.uplink import Uplink

        export = list(upward.get("export", ["#"]))
        export += ["$SYS/mesh/presence/+", "$SYS/mesh/gap/+"] * has_children
        uplink = Uplink(broker, dict(upward, export=export))
        for carrier in upward.get("via", ()):
            _open(broker, carrier, uplink.attach)
    if has_children:
        from midge.mesh.downlinks import Downlinks

        downlinks = Downlinks(broker)
        if uplink:
            uplink.downlinks = downlinks
        for carrier in settings["downlinks"]:
            _open(broker, carrier, downlinks.attach)


def _open(broker: "Broker", carrier: "dict[str, Any]", attach: "Callable[[Link], None]") -> None:
    kind = carrier["type"]
    try:
        if kind == "link":  # made by a simulation, or by an application with a carrier of its own
            attach(carrier["link"])
        elif kind == "udp":
            from midge.io.udp import call, listen

            (listen if "keys" in carrier else call)(broker, carrier, attach)
        else:
            attach(_open_serial(broker, kind, carrier))
    except (OSError, ValueError) as error:
        where = carrier.get("device", carrier.get("port", carrier.get("id", "")))
        raise MidgeError("cannot open the %s link %s: %s" % (kind, where, error)) from None


def _open_serial(broker: "Broker", kind: str, carrier: "dict[str, Any]") -> "Link":
    from midge.io.serial import SerialPort

    baud, ring = carrier.get("baud", 115200), carrier.get("ring", 0)
    source: Any
    if kind == "console":
        import sys

        source, sink = sys.stdin.buffer, sys.stdout.buffer
    elif kind == "uart":
        from machine import UART, Pin

        tx, rx = Pin(carrier["tx"]), Pin(carrier["rx"])
        # Each buffer holds a whole window, so neither end waits for the line.
        source = sink = UART(carrier["id"], baud, tx=tx, rx=rx, txbuf=2048, rxbuf=2048)
    elif kind == "serial":
        from midge.io.terminal import Terminal

        return Terminal(broker, carrier["device"], baud, ring).link
    else:
        raise ValueError("use console, uart, serial or udp")
    return SerialPort(broker, source, sink, baud, ring).link
