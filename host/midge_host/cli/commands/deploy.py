"""`midge deploy`: changes boards over their links."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from midge_host.cli.client.options import FILE, PATH, Target, fleet_options
from midge_host.common.errors import CommandError, Exit

_Names = dict[Path, str | None]  # Each settings file may name its board.
_USUAL = Path("midge.toml")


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
    names = list(dict.fromkeys(nodes)) or _names(target, files)
    boards = [(replace(target, node=name), _file_for(name, files, bool(configs))) for name in names]
    for path in configs:
        if not any(chosen == path for _, chosen in boards):
            text = f"{path} is for {files[path]}, which is not among those to deploy to"
            raise CommandError(f"{text}; only `midge flash` renames a board", Exit.USAGE)
    if not (options["app"] or options["no_app"] or all(file for _, file in boards)):
        raise CommandError("give each board a settings file, or give --app", Exit.USAGE)
    deploy(boards, Options(**options))


def _names(target: Target, files: _Names) -> list[Any]:
    """Without --node, a bridge leads to the boards that the files name. None is the node itself."""
    if target.device:
        return [None]
    with target.connect() as connection:
        try:
            connection.admin("board/about")
        except CommandError as error:
            names = list(files.values())
            if "--node" in error.message and names and all(names):
                return list(dict.fromkeys(names))
    return [None]


def _file_for(name: str | None, files: _Names, is_given: bool) -> Path | None:
    fitting = [path for path in files if not name or files[path] in (name, None)]
    if len(fitting) > 1:
        listed = " and ".join(map(str, fitting))
        raise CommandError(f"{listed} would go to the same board; give one", Exit.USAGE)
    if fitting and not is_given:
        click.echo(f"Using {fitting[0]}{f' for {name}' * bool(name)}.")
    return fitting[0] if fitting else None
