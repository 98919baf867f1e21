"""Payloads as people read them: text, JSON, CBOR or hex."""

import json
import math
from collections.abc import Callable
from typing import Any

from midge import cbor
from midge_host.common.errors import printable


def render(payload: bytes, style: str = "auto") -> str:
    """Return a payload as one safe line."""
    found, value = decode(payload, style)
    text = json.dumps(value, ensure_ascii=False) if found in ("json", "cbor") else str(value)
    is_as_asked = found == style or (found == "text" and style == "auto")
    return printable(text if is_as_asked else f"({found}) {text}")


def _jsonable(value: Any) -> Any:
    match value:
        case dict():
            return {str(_jsonable(key)): _jsonable(item) for key, item in value.items()}
        case list():
            return [_jsonable(item) for item in value]
        case bytes():
            return value.hex()
        case float() if not math.isfinite(value):
            return str(value)
    return value


def _read_cbor(payload: bytes) -> Any:
    # The core's decoder, because it is bounded and gives no meaning to tags.
    return _jsonable(cbor.loads(payload))


def _read_structure(payload: bytes) -> Any:
    """Many short binary values are CBOR by chance, so guess it only for a map or a list."""
    value = _read_cbor(payload)
    if not isinstance(value, dict | list):
        raise ValueError("not a structure")
    return value


_READERS: dict[str, list[tuple[str, Callable[[bytes], Any]]]] = {
    "auto": [("text", bytes.decode), ("cbor", _read_structure)],
    "text": [("text", bytes.decode)],
    "json": [("json", lambda data: _jsonable(json.loads(data))), ("text", bytes.decode)],
    "cbor": [("cbor", _read_cbor)],
    "hex": [],
}


def decode(payload: bytes, style: str = "auto") -> tuple[str, Any]:
    """Return how the payload could be read, and a value that JSON can hold. Hex always works."""
    for found, read in _READERS[style]:
        try:
            return found, read(payload)
        except ValueError, RecursionError:
            continue
    return "hex", payload.hex()
