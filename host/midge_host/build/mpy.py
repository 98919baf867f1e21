"""Reads a compiled module, in version 6 of MicroPython's .mpy format."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from types import EllipsisType

from midge_host.build.image import Refused

VERSION = 6

_BYTECODE, _VIPER = 0, 2  # kinds of code
_HAS_ARCHITECTURE_FLAGS = 0x40
_PLAIN_SCOPE_FLAGS = 0x0F  # The others announce data or relocations, as in a module from C.


class Runtime(enum.Enum):
    FUNCTION_TABLE = enum.auto()  # through which machine code calls the interpreter


type Constant = (
    "Runtime | EllipsisType | bool | int | float | str | bytes | tuple[Constant, ...] | None"
)
_SINGLETONS: tuple[Constant, ...] = (Runtime.FUNCTION_TABLE, None, False, True, ...)
_STR, _BYTES, _INT, _FLOAT, _TUPLE = 5, 6, 7, 8, 10


@dataclass(frozen=True)
class Code:
    """The body of a module, class or function, and the bodies that are defined in it."""

    is_viper: bool
    body: bytes
    children: tuple[Code, ...]

    def machine_code(self) -> Iterator[bytes]:
        yield from [self.body] * self.is_viper
        for child in self.children:
            yield from child.machine_code()


@dataclass(frozen=True)
class Module:
    machine_code_abi: int  # 0 for a module that is all bytecode
    names: tuple[int | bytes, ...]  # A number stands for a name that every interpreter has.
    constants: tuple[Constant, ...]
    code: Code


def read_module(data: bytes) -> Module:
    reader = _Reader(data)
    magic, version, features, _small_int_bits = reader.take(4)
    if (magic, version) != (ord("M"), VERSION) or features & _HAS_ARCHITECTURE_FLAGS:
        raise Refused(f"a module is not in version {VERSION} of the .mpy format")
    name_count, constant_count = reader.number(), reader.number()
    names = tuple(reader.name() for _ in range(name_count))
    constants = tuple(reader.constant() for _ in range(constant_count))
    module = Module(features, names, constants, reader.code())
    if reader.offset != len(data):
        raise Refused("a module goes on after its code")
    return module


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.offset = 0

    def take(self, count: int) -> bytes:
        self.offset += count
        if self.offset > len(self._data):
            raise Refused("a module is cut short")
        return self._data[self.offset - count : self.offset]

    def number(self) -> int:
        """Seven bits a byte, the highest first. The last byte has its top bit clear."""
        value = 0
        while True:
            (byte,) = self.take(1)
            value = value << 7 | byte & 0x7F
            if byte < 0x80:
                return value

    def name(self) -> int | bytes:
        value, is_number = divmod(self.number(), 2)
        return value if is_number else self._terminated(value)

    def constant(self) -> Constant:
        (kind,) = self.take(1)
        if kind < len(_SINGLETONS):
            return _SINGLETONS[kind]
        size = self.number()
        if kind == _STR:
            return self._terminated(size).decode()
        if kind == _BYTES:
            return self._terminated(size)
        if kind == _INT:
            return int(self.take(size))
        if kind == _FLOAT:
            return float(self.take(size))
        if kind == _TUPLE:
            return tuple(self.constant() for _ in range(size))
        raise Refused(f"a module has a constant of kind {kind}")

    def code(self) -> Code:
        header = self.number()
        kind, has_children, body = header & 3, header & 4, self.take(header >> 3)
        if kind != _BYTECODE and (kind != _VIPER or self.number() & ~_PLAIN_SCOPE_FLAGS):
            raise Refused("a module has machine code other than viper functions")
        count = self.number() if has_children else 0
        return Code(kind == _VIPER, body, tuple(self.code() for _ in range(count)))

    def _terminated(self, size: int) -> bytes:
        return self.take(size + 1)[:-1]
