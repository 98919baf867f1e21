"""Reads a board's log. The board keeps no reader's place, so this asks for what is new."""

import time

import click

from midge_host.cli.remote.board import RemoteBoard
from midge_host.common.errors import CommandError, Exit, printable

_CRASH = "/midge-crash.txt"
_POLL_SECONDS = 0.25
_LINE_BYTES = 16384


class Reader:
    def __init__(self, board: RemoteBoard) -> None:
        self._board = board
        self._crash = b""  # This one has been shown.
        self._boot = board.about["boot"]
        self._place = 0
        self._line = b""

    def show(self) -> None:
        """Print what the board has now."""
        if (crash := self._board.read(_CRASH)) != self._crash:
            self._crash = crash
            _note("the last crash")
            self._print(crash.rstrip() + b"\n")
        if undone := self._board.about["undone"].strip():
            _note(f"the last deploy was rolled back: {undone.splitlines()[-1]}")
        _note(f"{self._board.name}, since its start")
        self._catch_up()
        self._end_line()

    def follow(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                if self._board.about["boot"] != self._boot:
                    self._boot, self._place = self._board.about["boot"], 0
                    self.show()
                self._catch_up()
            except CommandError as error:
                if error.exit_code == Exit.DENIED:
                    raise
                self._end_line()
                _note(f"waiting for {self._board.name}: {error.message}")
                self._board.wait_until_back(float("inf"))

    def _catch_up(self) -> None:
        end = None  # A board that prints without a pause must not keep this from returning.
        while end is None or self._place < end:
            piece = self._board.ask("log", start=self._place)
            if piece["boot"] != self._boot:
                self._board.about = self._board.ask("about")
                return self._end_line()
            end = piece["end"] if end is None else end
            if gone := piece["start"] - self._place:
                self._end_line()
                _note(f"{gone:,} bytes are no longer in the board's log")
            self._place = piece["start"] + len(piece["text"])
            self._print(piece["text"])

    def _print(self, text: bytes) -> None:
        *lines, self._line = (self._line + text).split(b"\n")
        if len(self._line) > _LINE_BYTES:  # An application may never end its line.
            lines, self._line = [*lines, self._line], b""
        for line in lines:
            click.echo(printable(line.decode(errors="replace").rstrip("\r").expandtabs()))

    def _end_line(self) -> None:
        if self._line:
            self._print(b"\n")


def _note(text: str) -> None:
    click.secho(printable(f"-- {text}"), dim=True)
