"""The arguments of `midge flash`, and the questions that stand in for missing ones."""

import sys
from dataclasses import dataclass
from pathlib import Path

import click

from midge_host.common.errors import CommandError


@dataclass(frozen=True)
class Options:
    config: Path
    device: str | None
    app: Path | None
    no_app: bool
    firmware: Path | None
    freeze: bool
    stock: bool
    psram: bool
    yes: bool
    main: str
    dry_run: bool


def can_ask() -> bool:
    return sys.stdin.isatty()


def agree(question: str, flag: str) -> bool:
    if not can_ask():
        raise CommandError(f"{question} Nothing was changed; answer with {flag}")
    return click.confirm(question)
