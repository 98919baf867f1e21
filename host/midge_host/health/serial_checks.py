"""Finds out why a serial port does not lead to a broker. It never interrupts a board's program."""

import os
import sys
import time
from contextlib import closing, suppress
from glob import glob
from pathlib import Path

import psutil
import serial

from midge_host.common.serial_port import cause_of
from midge_host.health.findings import Finding

_LISTEN_SECONDS = 1.5


def holders(devices: list[str]) -> dict[str, list[str]]:
    """Name the programs that have each port open, as far as Linux lets this user see."""
    wanted = {os.path.realpath(device): device for device in devices}
    found: dict[str, set[str]] = {device: set() for device in devices}
    for link in glob("/proc/[0-9]*/fd/*") if devices else ():
        with suppress(OSError, psutil.Error):  # The process has ended, or is another user's.
            if device := wanted.get(os.readlink(link)):
                found[device].add(_describe(psutil.Process(int(link.split("/")[2]))))
    return {device: sorted(names) for device, names in found.items()}


def _describe(process: psutil.Process) -> str:
    """Give a program's name and no more, as its arguments may hold a password."""
    words = [Path(word).name for word in process.cmdline()[:5]]
    ours = [n for n, word in enumerate(words[:-1]) if word in ("midge", "midge_host")]
    return f"{f'midge {words[ours[0] + 1]}' if ours else process.name()} (process {process.pid})"


def explain_unopened(device: str, cause: str) -> Finding:
    if "permission denied" in cause:
        return explain_forbidden(device)
    remedy = "Plug the board in, with a cable that carries data. `midge ports` lists the ports."
    return Finding("problem", device, cause, remedy)


def explain_busy(device: str) -> Finding:
    who = ", ".join(holders([device])[device]) or "another program"
    remedy = "Stop it. If it is a bridge, leave it running and add its --port."
    return Finding("problem", device, f"{who} is using this port", remedy)


def explain_forbidden(device: str) -> Finding:
    remedy = "Close the program that has it open."  # On Windows that error means a busy port.
    if sys.platform != "win32":
        group = "dialout"
        with suppress(OSError, KeyError):
            group = Path(device).group()
        remedy = f"Run `sudo usermod -aG {group} $USER`, then log out and in again."
    return Finding("problem", device, "you may not open this port", remedy)


def _press_enter(device: str, baud: int) -> bytes:
    heard = b""
    with closing(serial.serial_for_url(device, baud, exclusive=True)) as port:
        port.timeout = port.write_timeout = 0.1
        with suppress(serial.SerialTimeoutException):  # Nothing reads the port.
            port.write(b"\x15\r\n")  # Ctrl-U comes first, so that a half-typed line is not run.
        deadline = time.monotonic() + _LISTEN_SECONDS
        while time.monotonic() < deadline and b">>> " not in heard:
            heard += port.read(4096)
    return heard


def explain_silence(device: str, baud: int) -> Finding:
    """Press Enter on a port where no link answers, and judge by what comes back."""
    try:
        heard = _press_enter(device, baud)
    except OSError as error:
        return explain_unopened(device, cause_of(error))
    if b">>> " in heard:
        text = "MicroPython is at its prompt, and Midge is not running"
        return Finding("problem", device, text, "Reset the board, or install with `midge flash`.")
    if heard:
        text = "it prints something, but is not Midge at this baud rate"
        return Finding("problem", device, text, "Check --baud, or install with `midge flash`.")
    text = "nothing answers: it has no firmware, runs another program, or has its link on a UART"
    return Finding("problem", device, text, "`midge flash` installs MicroPython and Midge.")
