"""Replaces a board's program, and makes sure that the new one runs. The files are not touched."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import click

from midge_host.common.boards import Board
from midge_host.common.errors import CommandError
from midge_host.common.waiting import wait_until
from midge_host.flashing import images, micropython
from midge_host.flashing.confirm import Silent
from midge_host.flashing.ports import usb_ports
from midge_host.flashing.program import Program
from midge_host.flashing.repl import Repl

_RETURN_SECONDS = 30  # A port or a drive has this long to appear after a restart.


@dataclass(frozen=True)
class Loader:
    """A board that is ready for a new program."""

    device: str  # a Pico's drive, or the port for esptool
    console: str | None = None  # where MicroPython answered before
    may_erase: bool = False


def to_loader(repl: Repl, board: Board) -> Loader:
    """Close repl, and hand the board to its boot ROM without any button."""
    console = repl.device
    if board.chip in ("esp32", "esp32c3"):  # esptool resets these through the port's control lines.
        repl.resume()
        repl.close()
        return Loader(console, console)
    other_ports, other_drives = set(usb_ports()) - {console}, set(micropython.boot_drives())
    repl.enter_bootloader()
    repl.close()
    if board.port == "esp32":
        return Loader(_port(console, other_ports), console)
    click.echo("The board is restarting as a drive. Waiting for that to be mounted.")
    drive = _appearing(
        lambda: set(map(str, set(micropython.boot_drives()) - other_drives)),
        "the Pico's drive to be mounted",
        "mount it and run `midge flash` again, or replug the board to leave it as it was",
    )
    return Loader(drive, console)


def install(loader: Loader, board: Board, program: Program, other_way: str) -> Repl:
    """Return the new program's REPL. If an edited image fails, the plain one is put back.

    `other_way` tells the user how else to install Midge.
    """
    other_ports = set(usb_ports()) - {loader.device}
    other_drives = set(micropython.boot_drives()) - {Path(loader.device)}
    _write(loader, board, program.image)
    frozen_in = ", with Midge frozen in" * bool(program.digest)
    click.echo(f"Installed MicroPython{frozen_in}. Waiting for the board to return.")
    try:
        repl = _reconnect(loader, other_ports)
    except Silent as error:
        if not program.digest:
            raise
        fault = "the board is silent"
        drives = set(micropython.boot_drives()) - other_drives
        if board.port == "rp2" and not drives:
            raise CommandError(f"{error.message}. {way_back(board, other_way)}") from None
        loader = Loader(str(min(drives)) if board.port == "rp2" else loader.device, loader.console)
    else:
        if not program.digest:
            return repl
        try:
            digest = repl.identity().digest  # This is the first to run any of the frozen code.
        except CommandError as error:
            repl.close()
            raise CommandError(f"{error.message}. {way_back(board, other_way)}") from None
        if digest == program.digest:
            click.echo(f"The board runs build {program.digest[:12]}, as it should.")
            return repl
        fault = "the board reports another build"
        loader = to_loader(repl, board)

    failure = f"with Midge frozen in, {fault}"
    try:
        _write(loader, board, images.as_written(board, program.plain))
    except CommandError as error:
        raise CommandError(
            f"{failure}, and {error.message}. {way_back(board, other_way)}"
        ) from None
    raise CommandError(
        f"{failure}, so the plain MicroPython has been put back. Its files and store are as they "
        f"were. To install Midge, {other_way}"
    )


def way_back(board: Board, other_way: str) -> str:
    button = "BOOTSEL" if board.port == "rp2" else "BOOT"
    return (
        f"To get the board back, with its files and its store, hold {button} while "
        f"you plug the board in, and {other_way}"
    )


def _write(loader: Loader, board: Board, image: bytes) -> None:
    if board.port == "esp32":
        micropython.write_esp(board, image, loader.device, loader.may_erase)
    else:
        micropython.copy_uf2(board, image, Path(loader.device))


def _reconnect(loader: Loader, other_ports: set[str]) -> Repl:
    time.sleep(2)  # The loader's port or drive has to go first.
    port = _port(loader.console or loader.device, other_ports)
    with ExitStack() as stack:
        try:
            repl = stack.enter_context(Repl(port))
            answers = repl.enter()
        except CommandError as error:
            raise Silent(error.message) from None
        if not answers:
            raise Silent("MicroPython is installed but silent; replug the board and run this again")
        stack.pop_all()
    return repl


def _port(before: str, others: set[str]) -> str:
    def present() -> set[str]:
        # The name may be a link, or a UART's. Otherwise native USB can return under another.
        keeps_name = "://" in before or Path(before).is_char_device()
        return {before} if keeps_name else set(usb_ports()) - others

    return _appearing(present, "the board's serial port", "once it is there, run this again")


def _appearing(look: Callable[[], set[str]], what: str, advice: str) -> str:
    try:
        return min(wait_until(look, what, _RETURN_SECONDS))
    except TimeoutError as error:
        raise Silent(f"{error}; {advice}") from None
