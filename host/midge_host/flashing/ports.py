"""Finds the board when the user names none."""

from serial.tools import list_ports

from midge_host.common.errors import CommandError


def usb_ports() -> list[str]:
    return sorted(port.device for port in list_ports.comports() if port.vid is not None)


def only_device(devices: list[str]) -> str:
    if len(devices) > 1:
        raise CommandError(f"several devices: {', '.join(devices)}; choose one with --device")
    if not devices:
        raise CommandError(
            "no board found; use a cable that carries data, and hold BOOTSEL while plugging "
            "in a new Pico"
        )
    return devices[0]
