"""A payload as the page shows it: one short line, and all of it laid out for reading."""

import codecs
import json
import re
from contextlib import suppress
from typing import Any

from midge.message import Message
from midge.store.store import Store
from midge_host.common.errors import printable
from midge_host.common.payloads import decode

_LINE_CHARACTERS = 100
_INDENTS_MAX = 16
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[][{},:]|[^][{},:"\s]+')


def read_start(store: Store, message: Message, most: int) -> bytes:
    """Return at most so many bytes of a payload, wherever it is kept."""
    start = bytearray(message.payload[:most])
    for piece in store.chunks(message):
        start += piece[: most - len(start)]
        if len(start) >= most:
            break
    return bytes(start)


def preview(message: Message, start: bytes) -> dict[str, Any]:
    """Describe a message in a line. If that leaves anything out, "is_long" says so."""
    label, text = _as_text(start, message.size)
    is_cut = len(text) > _LINE_CHARACTERS or len(start) < message.size
    return {
        "topic": printable(message.topic.decode(errors="replace")),
        "payload": label + printable(text[:_LINE_CHARACTERS]) + "…" * is_cut,
        "size": message.size,
        "is_long": is_cut or "\n" in text.strip(),
        "qos": message.qos,
        "retain": message.retain,
    }


def in_full(message: Message, start: bytes) -> str:
    """Return the text with its line breaks and tabs, and indented if it is JSON."""
    text = _as_text(start, message.size)[1]
    with suppress(ValueError, RecursionError):
        json.loads(text, parse_int=str)
        text = _indent(text)
    pieces = re.split(r"(\r?\n|\t)", text)
    pieces[::2] = map(printable, pieces[::2])
    left_out = message.size - len(start)
    return "".join(pieces) + f"\n… and {left_out:,} more bytes" * (left_out > 0)


def _as_text(start: bytes, size: int) -> tuple[str, str]:
    """Return a label for anything but text, and the text."""
    with suppress(ValueError):  # The start of a payload may end inside a character.
        return "", codecs.getincrementaldecoder("utf-8")().decode(start, len(start) == size)
    found, value = decode(start)
    return f"({found}) ", json.dumps(value, ensure_ascii=False) if found == "cbor" else value


def _indent(text: str) -> str:
    """Only the spacing changes. Parsing would round numbers, and hide a repeated key."""
    pieces, depth = [], 0
    for token in _JSON_TOKEN.findall(text):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        new_line = "\n" + "  " * min(depth, _INDENTS_MAX)
        if token in ("{", "[", ","):
            pieces.append(token + new_line)
        elif token in ("}", "]"):
            pieces.append(new_line + token)
        else:
            pieces.append(": " if token == ":" else token)
    return "".join(pieces)
