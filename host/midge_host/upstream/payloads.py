"""Turns CBOR payloads into JSON and back. Whatever is not the one or the other stays as it is."""

import base64
import io
import json
import math
from collections.abc import Mapping
from datetime import date

import cbor2


def cbor_to_json(payload: bytes) -> bytes | None:
    """Return the JSON form, as RFC 8949 section 6.1 advises; None unless payload is one item."""
    # Every item takes a byte. More than that means shared references, which can nest without end.
    items_left = len(payload)

    def plain(item: object) -> object:
        nonlocal items_left
        items_left -= len(item) if isinstance(item, str | bytes) and item else 1
        if items_left < 0:
            raise ValueError
        match item:
            case float() if not math.isfinite(item):
                return None
            case None | bool() | int() | float() | str():
                return item
            case bytes():
                return base64.urlsafe_b64encode(item).rstrip(b"=").decode()
            case date():
                return item.isoformat()
            case list() | tuple():
                return [plain(each) for each in item]
            case Mapping():
                return {plain(key): plain(value) for key, value in item.items()}
        raise ValueError

    stream = io.BytesIO(payload)
    try:
        value = plain(cbor2.load(stream))
        text = json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()
    except cbor2.CBORError, ValueError, TypeError, RecursionError:
        return None
    return text if stream.tell() == len(payload) else None


def json_to_cbor(payload: bytes) -> bytes | None:
    """Return the CBOR form; None unless payload is JSON."""
    try:
        return cbor2.dumps(json.loads(payload))
    except cbor2.CBORError, ValueError, RecursionError:
        return None
