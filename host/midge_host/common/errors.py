"""How a command fails: one line on stderr that names the cause, and an exit code."""

from enum import IntEnum
from typing import IO, Any

import click


class Exit(IntEnum):
    """Exit codes, which scripts may rely on."""

    FAILED = 1
    USAGE = 2
    UNREACHABLE = 3
    DENIED = 4
    NOTHING = 5  # No message or answer came in time.
    FULL = 6
    UNWELL = 7  # `midge status` or `midge doctor` found a problem.


def printable(text: str) -> str:
    """Spell out control characters, so that text from outside cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class CommandError(click.ClickException):
    """Something that the user can put right. Exit code 2 means a mistake in what they typed."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # type: ignore[misc]

    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(f"midge: {printable(self.message)}", file, err=True)
