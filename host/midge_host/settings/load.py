"""Reads a settings file. A mistake is one line that names the key and suggests the fix."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from midge_host.common.errors import CommandError
from midge_host.settings.root import Settings

_LARGEST_BYTES = 1 << 20
_ADVICE = {
    "missing": "missing; add it",
    "int_type": "write a whole number, without quotes",
    "float_type": "write a number, without quotes",
    "bool_type": "write true or false, without quotes",
    "string_type": "write it in quotes",
    "string_too_short": "must not be empty",
}


def load_settings(path: str | Path | None) -> Settings:
    """Return the settings in a TOML file, or the defaults if there is no path."""
    if path is None:
        return Settings()
    path = Path(path)
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
        if len(content) > _LARGEST_BYTES:
            raise CommandError(f"{path}: larger than 1 MiB, so it is not a settings file")
        table = tomllib.loads(content.decode("utf-8-sig"))
    except FileNotFoundError:
        raise CommandError(f"{path}: no such file; `midge init` writes one") from None
    except UnicodeDecodeError:
        raise CommandError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CommandError(f"{path}: not valid TOML: {error}") from None
    return check_settings(table, str(path), path.resolve().parent)


def check_settings(table: dict[str, Any], source: str, folder: Path = Path()) -> Settings:
    """Validate a table that came from source. Files that it names are relative to folder."""
    try:
        return Settings.model_validate(table, context={"folder": folder})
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
