"""Text for a CSV cell: readable, exact, and never something that a spreadsheet would run."""

import re
from urllib.parse import quote

_NUMBER = r"[+-]?([0-9]+([.,][0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?"
_UNIT = r"(?:[%‰°]|[%°]?[^\W\d_]{1,12})"
# A unit has no digit and no bracket, so a reading such as -3.5 m/s names no cell and no function.
# Dashes alone stand for a missing reading.
_READING = re.compile(rf"{_NUMBER}(\s?{_UNIT}([/·]{_UNIT}){{0,2}})?|-{{1,3}}")
# Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
_FORMULA = re.compile(r"((?:^|;)[\s\"']*+)([=+\-@\uff1d\uff0b\uff0d\uff20])")
# These break a line, drive a terminal or reorder text. The last range stands for invalid UTF-8.
_UNSAFE = "\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\udc80-\udcff"
_IS_UNSAFE = re.compile(f"[{_UNSAFE}]")
_TO_ESCAPE = re.compile(f"[%{_UNSAFE}]")


def is_plain(text: str) -> bool:
    return not _IS_UNSAFE.search(text) and not _could_run(text)


def escaped(text: str) -> str:
    """Percent-encode only the characters that are unsafe, and the percent sign itself."""
    text = _TO_ESCAPE.sub(lambda found: _percent(found[0]), text)
    if _could_run(text):
        text = _FORMULA.sub(lambda found: found[1] + _percent(found[2]), text)
    return text


def _could_run(text: str) -> bool:
    return bool(_FORMULA.search(text)) and not _READING.fullmatch(text)


def _percent(sign: str) -> str:
    return "%2D" if sign == "-" else quote(sign, errors="surrogateescape")
