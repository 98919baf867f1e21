"""The base of every section, and the kinds of value that sections share.

A validator's ValueError is shown after the key's name, so it says what to write instead and
never repeats a value that might be secret.
"""

import os
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SecretStr,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError

from midge.settings import is_name
from midge.topics.filters import EITHER, compile_filter
from midge_host.common.sizes import parse_size


class Section(BaseModel):
    """A TOML table. It refuses keys that it does not know, and converts nothing silently."""

    model_config = ConfigDict(strict=True, hide_input_in_errors=True)

    @classmethod
    def known_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        known = cls.known_keys()
        for key in table if isinstance(table, dict) else ():
            if key not in known:
                close = get_close_matches(key.lower().replace("-", "_"), known, 1)
                fix = f"did you mean {close[0]}?" if close else f"use {', '.join(known)}"
                raise PydanticCustomError("unknown_key", "{fix}", {"key": key, "fix": fix})
        return table


def _read_secret(value: object) -> SecretStr:
    match value:
        case SecretStr():
            return value
        case str():
            return SecretStr(value)
        case {"env": str(variable), **rest} if not rest:
            if not os.environ.get(variable):
                raise ValueError(f"the environment variable {variable} is not set; export it")
            return SecretStr(os.environ[variable])
    raise ValueError('write it in quotes, or as { env = "VARIABLE" }')


def must(is_right: Callable[[Any], object], advice: str = "") -> AfterValidator:
    """Refuse a value unless is_right(value), which may also raise a ValueError of its own."""

    def check(value: object) -> object:
        if not is_right(value):
            raise ValueError(advice)
        return value

    return AfterValidator(check)


def _resolve_path(path: str, info: ValidationInfo) -> str:
    folder = (info.context or {}).get("folder", Path())
    return str(folder / Path(path).expanduser())


Size = Annotated[int, BeforeValidator(parse_size)]
WhenFull = Literal["skip", "refuse", "drop_oldest"]
Port = Annotated[int, Field(ge=1, le=65535)]
_NAME_RULE = "use up to 32 letters, digits, '-', '_' or '.', starting with no sign"
Name = Annotated[str, must(is_name, _NAME_RULE)]
Filter = Annotated[str, must(lambda text: compile_filter(text.encode(), EITHER))]
# A file on the host, relative to the settings file.
LocalPath = Annotated[str, Field(min_length=1), AfterValidator(_resolve_path)]
# Hidden when printed; only model_dump() and get_secret_value() reveal it.
Secret = Annotated[
    SecretStr, BeforeValidator(_read_secret), PlainSerializer(SecretStr.get_secret_value)
]
