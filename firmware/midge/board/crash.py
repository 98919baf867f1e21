"""Keeps the last crash in a file, for whoever comes to the board later."""

import gc
import io
import os
import sys
import time

from midge.board.files import read_text, write_text

FILE = "/midge-crash.txt"
_UNREPORTED = "/midge-crash.new"  # launch.py and change.py look for this name.


def report(error: Exception) -> None:
    """Print and record a crash, then leave a pause in which Ctrl-C reaches the REPL."""
    text = describe(error)
    print("%smidge: stopped by %s: %s" % (text, type(error).__name__, error))
    # A crash that repeats must not wear the flash with a fast round of restarts.
    is_repeat = text in (read_text(FILE), read_text(_UNREPORTED))
    record(text)
    time.sleep(30 if is_repeat else 3)


def describe(error: BaseException) -> str:
    gc.collect()
    traceback = io.StringIO()
    sys.print_exception(error, traceback)  # type: ignore[attr-defined]
    return traceback.getvalue()


def record(text: str, root: str = "") -> None:
    write_text(root + _UNREPORTED, text)


def take_last_line(root: str) -> str:
    """Return what ended the previous run. It then counts as reported."""
    os.rename(root + _UNREPORTED, root + FILE)
    return read_text(root + FILE).strip().split("\n")[-1]
