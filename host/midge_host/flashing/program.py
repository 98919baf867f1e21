"""Decides which MicroPython a board is to run, and whether Midge is frozen into it.

Nothing here changes the board. The rules are listed in docs/freezing.md.
"""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import click

from midge_host.build import edit
from midge_host.build.image import Refused
from midge_host.common.boards import Board
from midge_host.common.errors import CommandError
from midge_host.flashing import images, micropython, releases
from midge_host.flashing.options import Options, agree, can_ask
from midge_host.flashing.releases import Release
from midge_host.flashing.repl import Identity
from midge_host.settings import NodeSettings

_HEAP_TO_SPARE_BYTES = 384 << 10


@dataclass(frozen=True)
class Keep:
    """The board keeps the MicroPython that it has."""

    why_files: str = ""  # Why Midge is not frozen in, on a board that would gain by it.


@dataclass(frozen=True)
class Choice:
    source: Release | Path
    freezes: bool
    is_forced: bool = False
    is_same_micropython: bool = False  # Then there is nothing to ask.
    is_optional: bool = False  # The board's own MicroPython would do, with Midge as files.
    why_files: str = ""

    def describe(self, board: Board) -> str:
        source = self.source.url(board) if isinstance(self.source, Release) else self.source
        return f"{source}{', with Midge frozen in' * self.freezes}"


@dataclass(frozen=True)
class Program:
    plain: bytes
    image: bytes  # This is what is written.
    digest: str | None = None  # It has one if Midge has been frozen into it just now.
    why_files: str = ""


def choose(
    board: Board, settings: NodeSettings, found: Identity | None, options: Options, psram: bool
) -> Choice | Keep:
    """`found` is None if no MicroPython answers. `psram` asks for the build that supports that."""
    if options.firmware:
        return _users_file(options.firmware, board, settings, found, options)
    release = releases.release_for(board, psram)
    freezes = options.freeze or (bool(release.sha256) and not options.stock)
    choice = Choice(release, freezes, options.freeze, why_files="--stock was given" * options.stock)
    if not found or found.version < releases.oldest(board) or (psram and not found.has_psram_build):
        return choice

    if (origin := found.origin) is not None:
        is_forced = options.freeze or origin.is_forced
        wanted = edit.digest(board, settings, replace(origin, is_forced=is_forced))
        if found.digest == wanted and not options.stock:
            return Keep()
        if not origin.is_download:
            raise CommandError(
                "this needs a new image, and the board's was made from a file of yours; "
                f"pass that again, as --firmware FILE {'--stock' if options.stock else '--freeze'}"
            )
        freezes = not options.stock and (freezes or is_forced)
        return replace(choice, freezes=freezes, is_forced=is_forced, is_same_micropython=True)

    is_same = found.build == release.build and found.banner.endswith(release.banner)
    if options.freeze:
        return replace(choice, is_same_micropython=is_same)
    if found.frozen_midge or found.heap_bytes >= _HEAP_TO_SPARE_BYTES or not freezes:
        return Keep(choice.why_files)
    if found.build != release.build:
        return Keep(
            f"the board runs the build {found.build or 'of another maker'}, not {release.build} "
            "(to freeze Midge into that, pass its file as --firmware FILE --freeze)"
        )
    return replace(choice, is_same_micropython=is_same, is_optional=True)


def _users_file(
    file: Path, board: Board, settings: NodeSettings, found: Identity | None, options: Options
) -> Choice | Keep:
    micropython.check_image(board, file)
    sha256 = hashlib.sha256(file.read_bytes()).hexdigest()
    freezes = options.freeze or (releases.has_been_booted(sha256) and not options.stock)
    origin = edit.Origin(sha256, False, options.freeze)
    if freezes and found and found.digest == edit.digest(board, settings, origin):
        return Keep()
    why_files = f"{file.name} has not been tried with Midge frozen in (--freeze tries it)"
    return Choice(
        *(file, freezes, options.freeze),
        is_same_micropython=bool(found and found.origin and found.origin.sha256 == sha256),
        why_files="--stock was given" if options.stock else why_files,
    )


def obtain(
    choice: Choice, question: str, board: Board, settings: NodeSettings, options: Options
) -> Program | Keep:
    """Ask the question if need be, then fetch and edit the image."""
    try:
        if not (options.yes or choice.is_same_micropython):
            if choice.is_optional and not can_ask():
                return Keep("freezing would replace the board's MicroPython (--yes allows that)")
            if not agree(question, "--yes"):
                raise CommandError("you declined to replace the board's program")
        return _build(choice, board, settings)
    except CommandError as error:
        if choice.is_optional:
            return Keep(error.message)
        raise


def _build(choice: Choice, board: Board, settings: NodeSettings) -> Program:
    source = choice.source
    file = micropython.download(board, source) if isinstance(source, Release) else source
    plain = file.read_bytes()
    if not choice.freezes:
        return Program(plain, images.as_written(board, plain), why_files=choice.why_files)

    sha256 = hashlib.sha256(plain).hexdigest()
    # A file that is the official one can be fetched when it is next needed.
    is_download = isinstance(source, Release) or releases.has_been_booted(sha256)
    origin = edit.Origin(sha256, is_download, choice.is_forced)
    try:
        if not (choice.is_forced or releases.has_been_booted(sha256)):
            raise Refused("it differs from the file of that name which has been tried")
        image, notes = edit.edit(plain, board, settings, origin)
    except Refused as refusal:
        why = f"Midge cannot be frozen into {file.name}: {refusal}"
        if choice.is_forced or choice.is_optional:
            raise CommandError(why) from None
        return Program(plain, images.as_written(board, plain), why_files=why)
    for note in notes:
        click.echo(note)
    return Program(plain, image, edit.digest(board, settings, origin))
