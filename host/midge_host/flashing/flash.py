"""Takes a board through every step, from finding it to hearing its broker answer.

Running it again after an interruption carries on, and no step touches the store.
"""

import itertools
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

import midge
from midge_host.board_settings import addresses, for_board, messages_held
from midge_host.boards import Board, identify, load_board
from midge_host.build import firmware
from midge_host.errors import CommandError, printable
from midge_host.flashing import micropython, plan
from midge_host.flashing.confirm import Console
from midge_host.flashing.ports import only_device, usb_ports
from midge_host.flashing.repl import Identity, Repl
from midge_host.processes import wait_until
from midge_host.settings.load import load_settings

_RETURN_SECONDS = 30  # for a port or a drive to appear after a restart
LOADED_HEAP_BYTES = 160 << 10  # for code and data together
_ESP32_WIFI_BYTES = 40 << 10  # which the radio takes from what the heap would grow into
_OUR_MAIN = b"# Written by `midge flash`"


@dataclass
class Options:
    """The arguments of `midge flash`."""

    config: Path
    device: str | None
    app: Path | None
    no_app: bool
    firmware: Path | None
    erase: bool
    main: str
    dry_run: bool


def flash(options: Options) -> None:
    file = load_settings(options.config)
    if file.upstreams:
        raise CommandError(f"{options.config} has [[upstreams]], so it is for `midge bridge`")
    named = load_board(file.board) if file.board else None
    if named:  # Every mistake that can be found without the board is found before touching it.
        for_board(file.for_broker(), named)
        plan.application_files(options.app, named.architecture)

    device = options.device or only_device([*usb_ports(), *map(str, micropython.boot_drives())])
    found = None
    if not micropython.is_boot_drive(Path(device)):
        with Repl(device) as repl:
            found = repl.identity() if repl.enter() else None
            if found and found.version >= micropython.OLDEST and not options.firmware:
                return _install_midge(repl, found, named, file.for_broker(), options)
            if found:
                repl.restart()
                named = _profile(found, named)
    if not named:
        raise CommandError(
            f"no MicroPython answers on {device}; to install it, say which board this is, "
            f'as in board = "pico-w" at the top of {options.config}'
        )
    if port := _install_micropython(named, device, found, options):
        with Repl(port) as repl:
            if not repl.enter():
                raise CommandError("MicroPython is installed but silent; replug the board, rerun")
            _install_midge(repl, repl.identity(), named, file.for_broker(), options)


def _profile(found: Identity, named: Board | None) -> Board:
    board = identify(found.machine)
    if named and board and named != board:
        raise CommandError(
            f"the settings are for {named.a_title}, but this board runs MicroPython for "
            f'{board.a_title}; write board = "{board.name}"'
        )
    if chosen := named or board:
        return chosen
    raise CommandError(f"no profile for {found.machine!r}; name the nearest, as board = ...")


def check_fits(board: Board, found: Identity, settings: dict[str, Any]) -> None:
    if found.frozen_midge and found.frozen_midge != midge.__version__:
        raise CommandError(
            f"the board's firmware has Midge {found.frozen_midge} frozen in; "
            f"build it again with {midge.__version__}"
        )
    # A radio that has been started keeps its memory through a soft reset.
    without_wifi = found.heap_bytes + _ESP32_WIFI_BYTES * found.runs_wifi
    heap_bytes = without_wifi - _ESP32_WIFI_BYTES * ("wifi" in settings)
    if board.frozen and not found.frozen_midge and heap_bytes < LOADED_HEAP_BYTES:
        would_fit_without_wifi = without_wifi >= LOADED_HEAP_BYTES
        raise CommandError(
            f"this {board.title} would have {heap_bytes >> 10} KiB of heap, and Midge needs "
            f"{LOADED_HEAP_BYTES >> 10} KiB to load from files; "
            + "remove [wifi] and [[listeners]] and use the cable, " * would_fit_without_wifi
            + "use a module with PSRAM, or freeze it into the firmware (see docs/esp32.md)"
        )


def _agree(question: str, flag: str) -> bool:
    if not sys.stdin.isatty():
        raise CommandError(f"{question} Nothing was changed; answer with {flag}")
    return click.confirm(question)


def _install_micropython(
    board: Board, device: str, found: Identity | None, options: Options
) -> str | None:
    """Return the board's serial port afterwards, or None on a dry run."""
    is_drive = micropython.is_boot_drive(Path(device))
    if board.port == "rp2" and not (found or is_drive):
        raise CommandError(f"no MicroPython answers on {device}; plug it in again holding BOOTSEL")
    if board.port == "esp32" and is_drive:
        raise CommandError(f"{device} is a Pico, but the settings are for {board.a_title}")
    if options.firmware:
        micropython.check_image(board, options.firmware)
    may_erase = board.port == "esp32" and not found
    source = options.firmware or micropython.official_url(board)
    step = f"replace the program on {device} with"
    if may_erase:
        step = f"ERASE all of {device}, unless it holds MicroPython's files, and install"
    if options.dry_run:
        click.echo(f"Would {step} {source}, and then install Midge.")
        return None
    if not (options.erase or _agree(f"{step[0].upper()}{step[1:]} {source}?", "--erase")):
        raise CommandError("nothing was changed")
    image = options.firmware or micropython.download(board)

    others = set(usb_ports()) - {device}
    if board.port == "esp32":
        micropython.write_esp(board, image, device, may_erase)
    else:
        micropython.copy_uf2(board, image, Path(device) if is_drive else _to_bootloader(device))
    click.echo("Installed MicroPython. Waiting for the board to return.")
    time.sleep(2)
    if board.port == "esp32" and "://" in device:
        return device

    def returned() -> set[str]:
        # The name may be a link, or a UART's. Otherwise native USB can return under another.
        return {device} if Path(device).is_char_device() else set(usb_ports()) - others

    return _appearing(returned, "the board's serial port")


def _to_bootloader(device: str) -> Path:
    others = set(micropython.boot_drives())
    with Repl(device) as repl:
        repl.enter()
        repl.enter_bootloader()
    return Path(_appearing(lambda: set(micropython.boot_drives()) - others, "the Pico's drive"))


def _appearing(look: Callable[[], set[str] | set[Path]], what: str) -> str:
    try:
        return str(min(wait_until(look, what, _RETURN_SECONDS)))
    except TimeoutError as error:
        raise CommandError(f"{error}; once it is there, run `midge flash` again") from None


def _install_midge(
    repl: Repl, found: Identity, named: Board | None, settings: dict[str, Any], options: Options
) -> None:
    try:
        board = _profile(found, named)
        version = ".".join(map(str, found.version))
        click.echo(f"Found {board.a_title} with MicroPython {version} on {printable(repl.device)}.")
        settings = for_board(settings, board)
        check_fits(board, found, settings)
        changes, runs_ours = _prepare(repl, found, settings, options)
    except (CommandError, click.Abort):
        repl.restart()  # Nothing has changed, so whatever ran before can go on.
        raise
    if options.dry_run:
        _show(changes)
    else:
        _apply(repl, changes)
    repl.restart()
    if options.dry_run:
        return
    if runs_ours:
        _confirm(repl, settings)
    else:
        click.echo(
            "Your main.py was kept. It can start Midge: from midge.launch import boot; boot()"
        )
    if "wifi" in settings or found.runs_wifi:
        # After a soft reset the radio is still on its old networks, under its old name.
        click.echo("Resetting the board, so that its radio takes these settings.")
        repl.reset()


def _confirm(repl: Repl, settings: dict[str, Any]) -> None:
    click.echo("Starting the broker. A first start prepares the store, which can take a minute.")
    console = Console(repl.serial)
    ready = console.wait_until_ready()
    if any(carrier["type"] == "console" for carrier in settings["uplink"]["via"]):
        console.check_broker_answers()
        click.echo("The broker answers over the cable.")
    for network, address in addresses(settings):
        click.echo(f"On the network {network!r} it will be {address}.")
    kibibytes = int(re.findall(r"(\d+) KiB", ready)[-1])
    click.echo(
        f"The broker is ready. Its store of {kibibytes} KiB holds about "
        f"{messages_held(kibibytes << 10):,} messages of 64 bytes, shared among its backlogs."
    )


def _prepare(
    repl: Repl, found: Identity, settings: dict[str, Any], options: Options
) -> tuple[plan.Plan, bool]:
    """Return what has to change, and whether main.py will then be ours."""
    present = repl.digests(*plan.MANAGED)
    start, rename = plan.start_files(settings), None
    if plan.MAIN in present and not repl.read(plan.MAIN).startswith(_OUR_MAIN):
        question = "The board has a main.py of your own. Rename it, so that Midge starts at boot?"
        asks = options.main == "ask" and not options.dry_run
        if _agree(question, "--main replace or --main keep") if asks else options.main != "keep":
            names = (f"/main-{number}.py.old" for number in itertools.count(1))
            rename = next(name for name in names if not repl.digests(name))
        else:
            del start[plan.MAIN]
    architecture = firmware.architecture_of(found.mpy)
    application = plan.application_files(options.app, architecture)
    keep_app = not (options.app or options.no_app)
    kept = [repl.read(path) for path in present if keep_app and path.startswith(plan.APPLICATION)]
    if found.frozen_midge:
        package = {}
    elif plan.MAIN in start:
        package = plan.package_files(architecture, settings, [*application.values(), *kept])
    else:  # The user's main.py may make a broker with any settings.
        package = plan.package_files(architecture)
    changes = plan.compare(package | application | start, present, keep_app, rename)
    needed, free = changes.growth_bytes(present), repl.free_bytes()
    if needed > free:
        raise CommandError(
            f"Midge needs {needed >> 10} KiB more of the board's flash, and {free >> 10} KiB "
            "are free; delete some files with mpremote"
        )
    return changes, plan.MAIN in start


def _show(changes: plan.Plan) -> None:
    if changes.main_becomes:
        click.echo(f"Would, if you agree, rename your {plan.MAIN} to {changes.main_becomes}")
    for path in changes.remove:
        if path not in changes.copy:
            click.echo(f"Would remove {printable(path)}")
    for path, content in changes.copy.items():
        click.echo(f"Would copy {path} ({len(content):,} bytes)")
    click.echo(f"{changes.unchanged} files are up to date. The store is kept.")


def _apply(repl: Repl, changes: plan.Plan) -> None:
    if changes.main_becomes:
        repl.rename(plan.MAIN, changes.main_becomes)
        click.echo(f"Your main.py is now {changes.main_becomes}.")
    for path in changes.remove:
        repl.remove(path)
    repl.remove_empty_folders(*plan.FOLDERS)
    columns = TextColumn("Copying"), BarColumn(), DownloadColumn()
    with Progress(*columns, transient=True, disable=not sys.stdout.isatty()) as progress:
        task = progress.add_task("", total=sum(map(len, changes.copy.values())))
        for path, content in changes.copy.items():
            repl.write(path, content)
            progress.advance(task, len(content))
    click.echo(f"Copied {len(changes.copy)} files; {changes.unchanged} were up to date.")
