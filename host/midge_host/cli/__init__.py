"""The `midge` command. It imports only the subcommand that was asked for, to start quickly."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import click

from midge.errors import MidgeError
from midge_host.common.errors import CommandError

_COMMANDS = Path(__file__).with_name("commands")


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        raise CommandError(" ".join(error.format_message().split()), error.exit_code) from None
    except MidgeError as error:
        raise CommandError(str(error)) from None
    except BrokenPipeError:
        raise  # As in `midge sub | head`; click ends quietly.
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise CommandError(f"{place}{error.strerror or error}") from None


class _LazyCommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        names = (module.name for module in pkgutil.iter_modules([str(_COMMANDS)]))
        return sorted(name for name in names if not name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"{__name__}.commands.{cmd_name}").command
        command.name = cmd_name
        return command

    parse_args = _one_line_errors()(click.Group.parse_args)
    invoke = _one_line_errors()(click.Group.invoke)


@click.group(cls=_LazyCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="midge-broker")
def main() -> None:
    """Midge, an MQTT broker for ESP32 and Pico boards that survives power cuts.

    New here? `midge demo` shows what it does, and needs no board.
    """
