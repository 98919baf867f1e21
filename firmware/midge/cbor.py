"""The part of CBOR (RFC 8949) that nodes use among themselves.

It holds integers up to 64 bits, floats, bytes, text, lists, dicts, booleans
and None, all of definite length. Nothing recurses, and loads() allocates in
proportion to its input, whatever lengths that input claims.
"""

import struct

from midge.compat import Any, Buffer, const

_UNSIGNED = const(0x00)
_NEGATIVE = const(0x20)
_BYTES = const(0x40)
_TEXT = const(0x60)
_LIST = const(0x80)
_DICT = const(0xA0)
_FALSE = const(0xF4)
_TRUE = const(0xF5)
_NULL = const(0xF6)
_SINGLE = const(0xFA)
_DOUBLE = const(0xFB)
_FOLLOWS = const(24)  # 24 to 27: the number follows the first byte, in 1, 2, 4 or 8 bytes
_DEPTH = const(16)


def _add_head(out: bytearray, kind: int, number: int) -> None:
    if number < _FOLLOWS:
        return out.append(kind | number)
    scale = 0
    while number >> (8 << scale):
        scale += 1
    if scale > 3:
        raise ValueError("CBOR integers have at most 64 bits")
    out.append(kind | _FOLLOWS + scale)
    out += number.to_bytes(1 << scale, "big")


def dumps(value: object) -> bytes:
    out, unfinished = bytearray(), [iter((value,))]
    while unfinished:
        for value in unfinished[-1]:
            if value is None or value is True or value is False:
                out.append(_NULL if value is None else _TRUE if value else _FALSE)
            elif isinstance(value, int):
                _add_head(out, _NEGATIVE * (value < 0), ~value if value < 0 else value)
            elif isinstance(value, str):
                text = value.encode()
                _add_head(out, _TEXT, len(text))
                out += text
            elif isinstance(value, (bytes, bytearray, memoryview)):
                _add_head(out, _BYTES, len(value))
                out += value
            elif isinstance(value, float):
                out += struct.pack(">Bd", _DOUBLE, value)
            elif isinstance(value, (list, tuple, dict)) and len(unfinished) <= _DEPTH:
                _add_head(out, _DICT if isinstance(value, dict) else _LIST, len(value))
                if isinstance(value, dict):
                    value = [item for pair in value.items() for item in pair]
                unfinished.append(iter(value))
                break
            else:
                raise ValueError("CBOR cannot hold this %s" % type(value).__name__)
        else:
            unfinished.pop()
    return bytes(out)


def loads(data: Buffer) -> Any:
    """Decode exactly one value, or raise ValueError."""
    at = 0
    unfinished: list[tuple[int, int, list[Any]]] = []  # kind, items expected, items so far
    while at < len(data):
        first = data[at]
        kind, number = first & 0xE0, first & 0x1F
        start = at = at + 1
        if number >= _FOLLOWS:
            at += 1 << number - _FOLLOWS
            if number > _FOLLOWS + 3 or at > len(data):
                break
            number = int.from_bytes(data[start:at], "big")

        value: Any
        if kind <= _NEGATIVE:
            value = -1 - number if kind else number
        elif kind <= _TEXT and at + number <= len(data):
            value = bytes(data[at : at + number])
            value = value.decode() if kind == _TEXT else value
            at += number
        elif _LIST <= kind <= _DICT and len(unfinished) < _DEPTH:
            if number:
                unfinished.append((kind, number * 2 if kind == _DICT else number, []))
                continue
            value = {} if kind == _DICT else []
        elif _FALSE <= first <= _NULL:
            value = (False, True, None)[first - _FALSE]
        elif _SINGLE <= first <= _DOUBLE:
            value = struct.unpack_from(">f" if first == _SINGLE else ">d", data, start)[0]
        else:
            break

        while unfinished:
            kind, expected, items = unfinished[-1]
            if kind == _DICT and not len(items) & 1 and isinstance(value, (list, dict)):
                raise ValueError("a CBOR key must not be a list or a dict")
            items.append(value)
            if len(items) < expected:
                break
            unfinished.pop()
            value = (
                {items[i]: items[i + 1] for i in range(0, expected, 2)} if kind == _DICT else items
            )
        if not unfinished:
            if at == len(data):
                return value
            break
    raise ValueError("CBOR is malformed or unsupported near byte %d" % at)
