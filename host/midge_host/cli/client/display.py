"""Prints messages, tables and JSON. Nothing from a node ever reaches the terminal as an escape."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from midge_host.common.errors import printable
from midge_host.common.payloads import decode, render

if TYPE_CHECKING:
    from rich.table import Table
    from rich.text import Text


def show_json(value: object) -> None:
    click.echo(json.dumps(value))


def show_message(topic: str, payload: bytes, style: str, as_json: bool, **more: object) -> None:
    """Print one line. Further fields appear only in JSON."""
    if as_json:
        found, value = decode(payload, style)
        show_json({"topic": topic, "payload": value, "format": found, **more})
    else:
        click.echo(f"{printable(topic)} {render(payload, style)}")


def plain(value: object, style: str = "") -> Text:
    """Return text that rich will not read as markup."""
    from rich.text import Text

    return value if isinstance(value, Text) else Text(printable(str(value)), style)


def make_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    from rich.table import Table

    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    return table


def show(*parts: object) -> None:
    """Print what rich can. In a pipe, nothing is wrapped."""
    from rich.console import Console

    console = Console()
    if not console.is_terminal:
        console.width = 1000
    with console.capture() as capture:
        for part in parts:
            console.print(part)
    click.echo("\n".join(map(str.rstrip, capture.get().splitlines())), color=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    show(make_table(headings, rows))
