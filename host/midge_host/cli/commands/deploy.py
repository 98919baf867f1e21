"""`midge deploy`: changes boards over their links."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from midge_host.cli.client.options import FILE, PATH, Target, fleet_options
from midge_host.common.errors import CommandError, Exit, printable

_Names = dict[Path, str | None]  # Each settings file may name its board.
_USUAL = Path("midge.toml")
_DEFAULT_NAMES = ("midge", "sim")


@click.command()
@click.argument("configs", metavar="[CONFIG]...", type=PATH, nargs=-1)
@click.option("--app", type=FILE, help="An application that defines setup(broker).")
@click.option("--no-app", is_flag=True, help="Remove the application that the board has.")
@click.option(
    "--patience",
    type=click.IntRange(5, 3600),
    default=120,
    metavar="SECONDS",
    help="The time that a board has to regain its link [120].",
)
@click.option("--dry-run", is_flag=True, help="Check, show the plan and change nothing.")
@fleet_options
def command(
    configs: tuple[Path, ...], nodes: tuple[str, ...], target: Target, **options: Any
) -> None:
    """Change the application, settings, users and keys of running boards.

    Every board is checked first. Each then restarts with its new files, and goes back to the old
    ones by itself unless it starts and regains its link. Each CONFIG goes to the board that it
    names. Without one, midge.toml goes to its board, and the others keep their settings.

    \b
    Examples:
      midge deploy --node north --app app.py
      midge deploy --node north --node south --app app.py
      midge deploy north.toml south.toml --user admin
      midge deploy shed.toml --host shed.local --user admin
    """
    from midge_host.cli.remote.deploy import Options, deploy
    from midge_host.settings.load import load_settings

    if options["app"] and options["no_app"]:
        raise CommandError("give --app or --no-app, not both", Exit.USAGE)
    paths = configs or [_USUAL] * _USUAL.exists()
    files = {path: load_settings(path, has_radio=False).name for path in paths}
    boards = [
        (replace(target, node=node), _file_for(name, files, bool(configs)))
        for node, name in ({name: name for name in nodes} or _find_boards(target, files)).items()
    ]
    for path in configs:
        if not any(chosen == path for _, chosen in boards):
            text = f"{path} is for {files[path]}, which is not among those to deploy to"
            raise CommandError(f"{text}; only `midge flash` renames a board", Exit.USAGE)
    if not (options["app"] or options["no_app"] or all(file for _, file in boards)):
        raise CommandError("give each board a settings file, or give --app", Exit.USAGE)
    deploy(boards, Options(**options))


def _find_boards(target: Target, files: _Names) -> dict[str | None, str]:
    """Without --node it is the node itself, or on a bridge the boards that the files name."""
    from midge_host.cli.remote.board import RemoteBoard

    try:
        with RemoteBoard(target) as board:
            return {None: board.name}
    except CommandError as error:
        named: dict[str | None, str] = {name: name for name in files.values() if name}
        if named and error.message.endswith("name one with --node"):
            return named
        raise


def _file_for(name: str, files: _Names, is_given: bool) -> Path | None:
    """A file without a name suits any board, but is not sent to one unasked."""
    takes_any = is_given or name in _DEFAULT_NAMES
    fitting = [path for path in files if files[path] == name or (takes_any and not files[path])]
    if len(fitting) > 1:
        listed = " and ".join(map(str, fitting))
        raise CommandError(f"{listed} would both go to {name}; give one", Exit.USAGE)
    if fitting and not is_given:
        click.echo(printable(f"Using {fitting[0]} for {name}."))
    return fitting[0] if fitting else None
