"""Lays out compiled modules as the read-only structures that MicroPython runs frozen code from.

They are what MicroPython's own build would have compiled in. The image is only read here: its
port appends the result, and makes three pointers lead to it. See docs/freezing.md.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from midge_host.build import mpy
from midge_host.build.image import Image, Refused, pack_words
from midge_host.build.interpreter import (
    FALSE,
    NONE,
    SORTED,
    TRUE,
    Interpreter,
    long_int_header,
    name_object,
    text_hash,
)

_INTERNED_BYTES = 25  # A longer string is not worth a number.
_POOL_GROWTH = 10  # The first pool in the heap gets twice as many entries.
_SMALL_INTS = range(-(1 << 30), 1 << 30)
_RAW_BYTECODE, _RAW_VIPER = 2, 4


@dataclass(frozen=True)
class Frozen:
    data: bytes
    moves: dict[int, int]  # the new address of each table that has been extended, by its old one


def freeze(
    image: Image,
    modules: Mapping[str, bytes],
    origin: int,
    place_native: Callable[[bytes], int] | None = None,
) -> Frozen:
    """Return what to put at origin to add modules, which are .mpy files by their sources' paths.

    Machine code goes there too, unless `place_native` stores it and returns its address.
    """
    interpreter = Interpreter(image)
    old = interpreter.frozen
    added = {path.encode(): mpy.read_module(data) for path, data in modules.items()}
    for path, module in added.items():
        _check(path, module, interpreter)

    writer = _Writer(interpreter, origin, place_native)
    pool = writer.pools(name for path, module in added.items() for name in _names(path, module))
    addresses = old.modules | {path: writer.module(module) for path, module in added.items()}
    moves = {
        interpreter.last_pool: pool,
        old.names_address: writer.put(b"\0".join([*addresses, b"\0"])),
        old.modules_address: writer.words(*addresses.values()),
    }
    return Frozen(bytes(writer.data), moves)


def _check(path: bytes, module: mpy.Module, interpreter: Interpreter) -> None:
    accepted = interpreter.implementation.mpy
    if path in interpreter.frozen.modules:
        raise Refused(f"it has {path.decode()} frozen in already")
    if accepted & 0xFF != mpy.VERSION:
        raise Refused(f"it runs version {accepted & 0xFF} of the .mpy format, not {mpy.VERSION}")
    if module.machine_code_abi not in (0, accepted >> 8 & 0xFF):
        raise Refused(f"it does not run the machine code of {path.decode()}")


def _names(path: bytes, module: mpy.Module) -> Iterator[bytes]:
    """Yield what the module needs interned, and what importing it would intern in the heap."""
    dotted = path.removesuffix(b".py").removesuffix(b"/__init__").replace(b"/", b".")
    yield from (path, dotted, *dotted.split(b"."))
    yield from (name for name in module.names if isinstance(name, bytes))
    yield from (text for text in _strings(module.constants) if len(text) <= _INTERNED_BYTES)


def _strings(constant: mpy.Constant) -> Iterator[bytes]:
    if isinstance(constant, str):
        yield constant.encode()
    elif isinstance(constant, tuple):
        for item in constant:
            yield from _strings(item)


def _is_generator(bytecode: bytes) -> bool:
    """The flag is bit 6 of the signature's second byte, which exists if the first has bit 7."""
    return bool(bytecode[0] & 0x80 and bytecode[1] & 0x40)


class _Writer:
    """Each method appends one structure, and returns the word by which others refer to it."""

    def __init__(
        self, interpreter: Interpreter, origin: int, place_native: Callable[[bytes], int] | None
    ) -> None:
        self.data = bytearray()
        self._interpreter = interpreter
        self._origin = origin
        self._place_native = place_native or (lambda code: self.put(code, align=4))
        self._numbers = dict(interpreter.numbers)

    def put(self, data: bytes, align: int = 1) -> int:
        self.data += bytes(-(self._origin + len(self.data)) % align)
        address = self._origin + len(self.data)
        self.data += data
        return address

    def words(self, *words: int) -> int:
        return self.put(pack_words(*words), align=4)

    def pools(self, names: Iterable[bytes]) -> int:
        """Number those names that the image lacks. Must come before any module."""
        new = sorted(set(names) - self._numbers.keys())
        pool, total = self._interpreter.last_pool, len(self._interpreter.names)
        if total + len(new) > 0xFFFF or any(len(name) > 0xFF for name in new):
            raise Refused("the modules have too many names, or too long a one")
        # A sorted pool is searched with strncmp(), which cannot see past a zero byte.
        with_zero = [name for name in new if 0 in name]
        for texts, order in (with_zero, 0), ([name for name in new if 0 not in name], SORTED):
            if texts:
                pool = self._pool(texts, pool, total | order)
                self._numbers |= {text: total + index for index, text in enumerate(texts)}
                total += len(texts)
        return pool

    def _pool(self, texts: list[bytes], previous: int, total_and_order: int) -> int:
        width = self._interpreter.hash_bytes
        hashes = b"".join(text_hash(text, width).to_bytes(width, "little") for text in texts)
        # With a capacity no greater than its length the pool is full, so it is never written to.
        capacity = min(len(texts), _POOL_GROWTH)
        return self.words(
            *(previous, total_and_order, capacity, len(texts)),
            self.put(hashes, align=width),
            self.put(bytes(map(len, texts))),
            *(self.put(text + b"\0") for text in texts),
        )

    def module(self, module: mpy.Module) -> int:
        numbers = [name if isinstance(name, int) else self._numbers[name] for name in module.names]
        return self.words(
            self.put(struct.pack(f"<{len(numbers)}H", *numbers), align=2),
            self.words(*map(self._constant, module.constants)),
            self._code(module.code),
        )

    def _code(self, code: mpy.Code) -> int:
        body = self._place_native(code.body) if code.is_viper else self.put(code.body)
        if not (code.is_viper or code.children):
            return body  # Bytecode never starts with the two zero bytes that mark the long form.
        children = self.words(*map(self._code, code.children)) if code.children else 0
        kind = _RAW_VIPER if code.is_viper else _RAW_BYTECODE
        is_generator = not code.is_viper and _is_generator(code.body)
        return self.words(kind << 16 | is_generator << 24, body, children)

    def _constant(self, value: mpy.Constant) -> int:
        types = self._interpreter.types
        match value:
            case None:
                return NONE
            case bool():
                return TRUE if value else FALSE
            case mpy.Runtime.FUNCTION_TABLE:
                return self._interpreter.function_table
            case str() if value.encode() in self._numbers:
                return name_object(self._numbers[value.encode()])
            case str():
                return self._text(types[str], value.encode())
            case bytes():
                return self._text(types[bytes], value)
            case tuple():
                return self.words(types[tuple], len(value), *map(self._constant, value))
            case float():
                return self.put(struct.pack("<If", types[float], value), align=4)
            case int() if value in _SMALL_INTS:
                return (value << 1 | 1) & 0xFFFFFFFF
            case int():
                count = -(-value.bit_length() // 16)
                digits = self.put(abs(value).to_bytes(2 * count, "little"), align=2)
                return self.words(types[int], *long_int_header(value, count), digits)
        raise Refused(f"a module has the constant {value!r}")

    def _text(self, its_type: int, text: bytes) -> int:
        its_hash = text_hash(text, self._interpreter.hash_bytes)
        return self.words(its_type, its_hash, len(text), self.put(text + b"\0"))
