"""Keeps the last crash in a file, for whoever comes to the board later."""

import gc
import io
import os
import sys
import time

FILE = "/midge-crash.txt"
_UNREPORTED = "/midge-crash.new"  # launch.py looks for this name.


def report(error: Exception) -> None:
    """Print and record a crash, then leave a pause in which Ctrl-C reaches the REPL."""
    gc.collect()
    traceback = io.StringIO()
    sys.print_exception(error, traceback)  # type: ignore[attr-defined]
    text = traceback.getvalue()
    print("%smidge: stopped by %s: %s" % (text, type(error).__name__, error))
    # A crash that repeats must not wear the flash with a fast round of restarts.
    is_repeat = text in (_read(FILE), _read(_UNREPORTED))
    record(text)
    time.sleep(30 if is_repeat else 3)


def record(text: str) -> None:
    with open(_UNREPORTED, "w") as file:
        file.write(text)


def take_last_line() -> str:
    """Return what ended the previous run. It then counts as reported."""
    os.rename(_UNREPORTED, FILE)
    return _read(FILE).strip().split("\n")[-1]


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
