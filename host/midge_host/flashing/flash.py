"""Takes a board through every step, from finding it to hearing its broker answer.

Running it again after an interruption carries on, and no step touches the store.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from midge_host.build import firmware
from midge_host.common.boards import Board, identify, load_board
from midge_host.common.errors import CommandError, printable
from midge_host.flashing import copying, fit, images, installing, micropython, plan, releases
from midge_host.flashing.confirm import Console, Silent
from midge_host.flashing.options import Options
from midge_host.flashing.ports import only_device, usb_ports
from midge_host.flashing.program import Choice, Keep, Program, choose, obtain
from midge_host.flashing.repl import Identity, Repl
from midge_host.health.outlook import describe_store
from midge_host.settings import NodeSettings
from midge_host.settings.for_board import addresses, for_board
from midge_host.settings.load import load_settings
from midge_host.settings.root import Settings


def flash(options: Options) -> None:
    file = load_settings(options.config)
    named = load_board(file.board) if file.board else None
    if named:  # Every mistake that can be found without the board is found before touching it.
        plan.start_files(for_board(file.for_broker(), named))
        plan.application_files(options.app, named.architecture)

    device = options.device or only_device([*usb_ports(), *map(str, micropython.boot_drives())])
    if not micropython.is_boot_drive(Path(device)):
        with Repl(device) as repl:
            if repl.enter():
                return _flash_running(repl, named, file, options)
    if not named:
        raise CommandError(
            f"no MicroPython answers on {device}; to install it, say which board this is, "
            f'as in board = "pico-w" at the top of {options.config}'
        )
    _flash_blank(device, named, for_board(file.for_broker(), named), options)


def _flash_running(repl: Repl, named: Board | None, file: Settings, options: Options) -> None:
    with _resuming_on_failure(repl):
        found = repl.identity()
        board = _profile(found, named)
        version = ".".join(map(str, found.version))
        click.echo(f"Found {board.a_title} with MicroPython {version} on {printable(repl.device)}.")
        settings = for_board(file.for_broker(), board)
        options = copying.ask_about_main(repl, options)
        psram = _wants_psram(board, options) or found.has_psram_build
        fit.check_tls(board, settings, psram)
        choice = choose(board, settings, found, options, psram)
        if isinstance(choice, Keep):
            program: Program | Keep = choice
        else:
            step = f"replace the program on {repl.device} with {choice.describe(board)}"
            if options.dry_run:
                return _show_replacement(repl, step, choice, board, settings, options)
            question = f"R{step[1:]}? The board's files are kept."
            program = obtain(choice, question, board, settings, options)
        if isinstance(program, Program):
            fit.check_program(board, settings, program, found)
            is_frozen = bool(program.digest) or images.has_midge(board, program.plain)
            # This refuses a board that would have no room for the files afterwards.
            copying.prepare(repl, settings, options, board.architecture, is_frozen)
    if isinstance(program, Keep):
        return _install_midge(repl, board, settings, options, program.why_files)
    _install_both(installing.to_loader(repl, board), board, settings, options, program)


def _show_replacement(
    repl: Repl, step: str, choice: Choice, board: Board, settings: NodeSettings, options: Options
) -> None:
    click.echo(f"Would{'' if choice.is_same_micropython else ', if you agree,'} {step}")
    is_frozen = choice.freezes or (
        isinstance(choice.source, Path) and images.has_midge(board, choice.source.read_bytes())
    )
    copying.show(copying.prepare(repl, settings, options, board.architecture, is_frozen)[0])
    repl.resume()


def _flash_blank(device: str, board: Board, settings: NodeSettings, options: Options) -> None:
    is_drive = micropython.is_boot_drive(Path(device))
    if board.port == "rp2" and not is_drive:
        raise CommandError(f"no MicroPython answers on {device}; plug it in again holding BOOTSEL")
    if board.port == "esp32" and is_drive:
        raise CommandError(f"{device} is a Pico, but the settings are for {board.a_title}")
    if options.firmware:
        micropython.check_image(board, options.firmware)
    chip = None if is_drive else micropython.examine_esp(board, device)
    psram = _wants_psram(board, options) or bool(chip and chip.needs_psram_build)
    fit.check_tls(board, settings, psram)
    choice = choose(board, settings, None, options, psram)
    assert isinstance(choice, Choice)

    step = f"replace the program on {device} with {choice.describe(board)}"
    if chip:
        step = (
            f"ERASE all of {device}, unless it holds MicroPython's files, "
            f"and install {choice.describe(board)}"
        )
    if options.dry_run:
        return click.echo(f"Would {step}, and then copy the files.")
    question = f"{step[0].upper()}{step[1:]}?"
    if is_drive:  # MicroPython formats the flash unless it finds its files where it keeps them.
        question += (
            f" The drive does not tell which Pico this is. If it last ran anything but "
            f"MicroPython for {board.a_title}, its files may be lost."
        )
    program = obtain(choice, question, board, settings, options)
    assert isinstance(program, Program)
    fit.check_program(board, settings, program, chip)
    _install_both(installing.Loader(device, may_erase=True), board, settings, options, program)


def _wants_psram(board: Board, options: Options) -> bool:
    if options.psram and not releases.has_psram_build(board):
        raise CommandError(f"--psram: there is no such build for {board.a_title}", 2)
    return options.psram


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


@contextmanager
def _resuming_on_failure(repl: Repl) -> Iterator[None]:
    """For steps that change nothing, so that whatever ran before can go on."""
    try:
        yield
    except CommandError, click.Abort:
        repl.resume()
        raise


def _install_both(
    loader: installing.Loader,
    board: Board,
    settings: NodeSettings,
    options: Options,
    program: Program,
) -> None:
    other_way = _other_way(board, settings, options)
    with installing.install(loader, board, program, other_way) as repl:
        with _resuming_on_failure(repl):
            _profile(repl.identity(), board)
            options = copying.ask_about_main(repl, options)
        try:
            _install_midge(repl, board, settings, options, program.why_files)
        except Silent as error:
            if not program.digest:
                raise
            raise CommandError(
                f"{error.message}. {installing.way_back(board, other_way)}"
            ) from None


def _other_way(board: Board, settings: NodeSettings, options: Options) -> str:
    """Say how to install Midge if this frozen image fails."""
    if not (options.psram or fit.has_room_for_files(board, settings)):
        return "run `midge flash` from an earlier version of Midge"
    flags = " --firmware FILE" * bool(options.firmware) + " --psram" * options.psram
    return f"run `midge flash --stock{flags}`"


def _install_midge(
    repl: Repl, board: Board, settings: NodeSettings, options: Options, why_files: str
) -> None:
    with _resuming_on_failure(repl):
        found, has_wifi = repl.identity(), "wifi" in settings
        fit.check_version(found)
        is_frozen = bool(found.frozen_midge)
        if not is_frozen:
            shares_heap = board.port == "esp32" and has_wifi
            heap_bytes = repl.heap_beside_radio() if shares_heap else found.heap_bytes
            fit.check_heap(board, settings, heap_bytes, why_files)
        architecture = firmware.architecture_of(found.mpy)
        changes, runs_ours = copying.prepare(repl, settings, options, architecture, is_frozen)
    if board.frozen and why_files and not is_frozen:
        click.echo(f"Midge goes on as files, because {printable(why_files)}.")
    if options.dry_run:
        copying.show(changes)
        return repl.resume()
    copying.apply(repl, changes)
    repl.restart()
    if runs_ours:
        _confirm(repl, settings)
    else:
        click.echo(
            "Your main.py was kept. It can start Midge: from midge.launch import boot; boot()"
        )
    if has_wifi or found.runs_wifi:
        # After a soft reset the radio is still on its old networks, under its old name.
        click.echo("Resetting the board, so that its radio takes these settings.")
        repl.reset()


def _confirm(repl: Repl, settings: NodeSettings) -> None:
    click.echo("Starting the broker. A first start prepares the store, which can take a minute.")
    console = Console(repl.serial)
    ready = console.wait_until_ready()
    if any(carrier["type"] == "console" for carrier in settings["uplink"]["via"]):
        console.check_broker_answers()
        click.echo("The broker answers over the cable.")
    for network, address in addresses(settings):
        click.echo(f"On the network {network!r} it will be {address}.")
    size, worn = int(re.findall(r"(\d+) KiB", ready)[-1]) << 10, re.search(r"(\d+) erases", ready)
    quota = (settings.get("upstreams") or [settings["uplink"]])[0].get("quota")
    lines = describe_store(size, int(worn[1]) if worn else None, quota)
    click.echo("The broker is ready. " + "\n".join(lines))
