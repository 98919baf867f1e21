"""How a command fails: one line on stderr that names the cause, and an exit code."""

import re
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


# Python calls these unprintable, but they are part of ordinary text.
_ORDINARY = re.compile(
    r"""(
      [\xa0\u2000-\u200a\u202f\u205f\u3000]  # spaces of other widths, or that do not break
    | (?<=[^\0-\xff\u200c\u200d]) [\u200c\u200d]  # a joiner, in an emoji or in Persian or Hindi
    | \U0001f3f4 [\U000e0061-\U000e007a]{5} \U000e007f  # the flag of a region, such as Wales
    | [\U0001f300-\U0001faff]  # an emoji that is newer than this Python
    )""",
    re.VERBOSE,
)


def printable(text: str) -> str:
    """Spell out control and direction characters, so that text from outside drives no display."""
    if text.isprintable():
        return text
    pieces = _ORDINARY.split(text)
    pieces[::2] = (
        "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in piece)
        for piece in pieces[::2]
    )
    return "".join(pieces)


class CommandError(click.ClickException):
    """Something that the user can put right. Exit code 2 means a mistake in what they typed."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # type: ignore[misc]

    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(f"midge: {printable(self.message)}", file, err=True)
