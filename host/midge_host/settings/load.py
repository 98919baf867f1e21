"""Reads a settings file. A mistake is one line that names the key and suggests the fix."""

import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from midge_host.common.errors import CommandError
from midge_host.common.lookalikes import lookalike_in
from midge_host.settings.root import Settings

_LARGEST_BYTES = 1 << 20
# Each pattern is sought in the parser's message, followed by a line break and the line at fault.
_SLIPS = (
    (r"(?i)^Invalid value.*\n.*[=,\[]\s*(true|false)\b", "write true or false in small letters"),
    (r"(?i)^Invalid value.*\n.*=\s*(yes|no|on|off)\s*(#|$)", "write true or false"),
    (r"(?i)^Invalid value.*\n.*=\s*(none|null)?\s*(#|$)", "give a value, or remove the line"),
    (r"^(Invalid value|Expected newline).*\n.*=\s*[^\s\"'\[{][^\"']*$", "put text in quotes"),
    (r"^(Unescaped|Invalid hex).*\n.*\\", "put text with a backslash in single quotes"),
    (r"^Expected '='.*\n\s*\w+\s*:", "write = after a key, in place of the colon"),
    (r"^Invalid statement.*\n\s*(//|;)", "start a comment with #"),
    (r"^(Illegal character '\\[nr]'|Unterminated string)", "a closing quote is missing"),
    (r"^Cannot (overwrite a value|declare)", "this key or table is already given above"),
)
_ADVICE = {
    "missing": "missing; add it",
    "int_type": "write a whole number, without quotes",
    "float_type": "write a number, without quotes",
    "bool_type": "write true or false, without quotes",
    "string_type": "write it in quotes",
    "string_too_short": "must not be empty",
}


def load_settings(path: str | Path | None, has_radio: bool = True) -> Settings:
    """Return the settings in a TOML file, or the defaults if there is no path.

    Without a radio, the Wi-Fi passwords need not be in the environment.
    """
    if path is None:
        return Settings()
    path = Path(path)
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
        if len(content) > _LARGEST_BYTES:
            raise CommandError(f"{path}: larger than 1 MiB, so it is not a settings file")
        text = content.decode("utf-8-sig")
        table = tomllib.loads(text)
    except FileNotFoundError:
        raise CommandError(f"{path}: no such file; `midge init` writes one") from None
    except UnicodeDecodeError:
        raise CommandError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CommandError(f"{path}: not valid TOML: {_explain_syntax(str(error), text)}") from None
    return check_settings(table, str(path), path.resolve().parent, has_radio)


def _explain_syntax(message: str, text: str) -> str:
    """Name the cause where it is a usual one. The line is not repeated, as it may hold a secret."""
    lines, place = text.rstrip().split("\n"), re.search(r"at line (\d+), column (\d+)", message)
    number = min(int(place[1]), len(lines)) if place else len(lines)
    line = lines[number - 1]
    causes = [cause for pattern, cause in _SLIPS if re.search(pattern, f"{message}\n{line}")]
    cause = lookalike_in(line) or next(iter(causes), "")
    return f"line {number}: {cause}" if cause else message


def check_settings(
    table: dict[str, Any], source: str, folder: Path = Path(), has_radio: bool = True
) -> Settings:
    """Validate a table that came from source. Files that it names are relative to folder."""
    try:
        return Settings.model_validate(table, context={"folder": folder, "has_radio": has_radio})
    except ValidationError as error:
        first, *others = error.errors()
        more = f" (and {len(others)} more)" if others else ""
        raise CommandError(f"{source}: {_explain(first)}{more}") from None


def _explain(error: ErrorDetails) -> str:
    kind, place, value = error["type"], list(error["loc"]), error["input"]
    advice = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if kind == "unknown_key":
        unknown = error["ctx"]["key"]
        if (
            place
            and unknown in Settings.known_keys()
            and not isinstance(value[unknown], dict | list)
        ):
            advice = "move it above the first [table]"
        place.append(unknown)
        advice = f"unknown key; {advice}"
    elif kind.startswith("union_tag"):
        place.append("type")
        choices = error["ctx"].get("expected_tags")
        advice = f"should be one of {choices}" if choices else _ADVICE["missing"]
    # Counted from 1, as a reader counts the [[tables]] in a file.
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in place)[1:]
    if kind == "list_type":
        table = isinstance(value, dict)
        advice = f"write [[{key}]], with double brackets" if table else "write a list, in [ ]"
    elif kind in ("model_type", "dict_type"):
        advice = f"write a table, under [{key}]"
    advice = _ADVICE.get(kind, advice)
    return f"{key}: {advice}" if key else advice
