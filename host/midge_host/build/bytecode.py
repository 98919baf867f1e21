"""Reads from bytecode which functions and classes a module will define when it runs.

Only what is plainly constant is understood. The loader checks each answer against the object
that MicroPython really makes, so a mistake here would cost heap and nothing else.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from midge_host.build.interpreter import FALSE, NONE, TRUE, int_object

# These are the numbers in py/bc0.h. The version of the .mpy format fixes them.
_LOAD_STRING, _LOAD_NAME, _STORE_NAME = 0x10, 0x11, 0x16
_LOAD_INT, _LOAD_CONSTANT, _BUILD_TUPLE = 0x22, 0x23, 0x2A
_MAKE_FUNCTION, _MAKE_WITH_DEFAULTS, _DUPLICATE = 0x32, 0x33, 0x57
_NULL = 0
_PLAIN_LOADS = {0x50: FALSE, 0x51: NONE, 0x52: TRUE, 0x53: _NULL} | {
    0x80 + value: int_object(value) for value in range(-16, 48)
}
_WITH_NUMBER, _JUMPS = range(0x10, 0x40), range(0x40, 0x50)
_WITH_EXTRA_BYTE = 0x20, 0x21, 0x40


@dataclass(frozen=True)
class Function:
    child: int  # the index of its code, among the children of the code that defines it
    defaults: tuple[int, ...] = ()


@dataclass(frozen=True)
class Definitions:
    """A constant or a name is given as the word that stands for it in memory."""

    functions: list[Function]
    members: dict[int, int | Function | None]  # of a class's body; None if it is not constant


def is_generator(bytecode: bytes) -> bool:
    """The flag is bit 6 of the signature's second byte, which exists if the first has bit 7."""
    return bool(bytecode[0] & 0x80 and bytecode[1] & 0x40)


def name_index(bytecode: bytes) -> int:
    """Return where the function's own name stands among its module's names."""
    stream = iter(bytecode)
    _group(stream), _group(stream)
    return _number(_group(stream))


def without_lines(bytecode: bytes) -> bytes:
    """Return code with under four arguments and no closure, less its table of line numbers."""
    stream = iter(bytecode)
    signature, lengths = _group(stream), _group(stream)
    if any(byte & 1 for byte in lengths):
        return bytecode
    names = [byte for _ in range(1 + (signature[0] & 3)) for byte in _group(stream)]
    info_bytes = sum((byte >> 1 & 0x3F) << 6 * at for at, byte in enumerate(lengths))
    return bytes([*signature, len(names) << 1, *names]) + bytes(stream)[info_bytes - len(names) :]


def definitions(bytecode: bytes, names: Sequence[int], constants: Sequence[int]) -> Definitions:
    """Follow the code's stack for as long as it holds only constants."""
    found = Definitions([], {})
    stack: list[int | tuple[int, ...] | Function] = []
    for opcode, argument in _instructions(bytecode):
        if opcode in _PLAIN_LOADS:
            stack.append(_PLAIN_LOADS[opcode])
        elif opcode == _LOAD_INT:
            stack.append(int_object(argument))
        elif opcode in (_LOAD_STRING, _LOAD_CONSTANT):
            stack.append((names if opcode == _LOAD_STRING else constants)[argument])
        elif opcode == _BUILD_TUPLE:
            words = tuple(item for item in stack[-argument:] if isinstance(item, int))
            stack = [words] if len(words) == argument else []
        elif opcode in (_MAKE_FUNCTION, _MAKE_WITH_DEFAULTS):
            match stack[-2:] if opcode == _MAKE_WITH_DEFAULTS else [(), _NULL]:
                case [tuple(defaults), keyword_defaults] if keyword_defaults == _NULL:
                    found.functions.append(Function(argument, defaults))
                    stack = [found.functions[-1]]
                case _:
                    stack = []
        elif opcode == _DUPLICATE:
            stack += stack[-1:]
        elif opcode == _STORE_NAME:
            value = stack.pop() if stack else None
            found.members[names[argument]] = None if isinstance(value, tuple) else value
        else:
            if opcode == _LOAD_NAME and names[argument] in found.members:
                found.members[names[argument]] = None  # Something else may now refer to it.
            stack = []
    return found


def _instructions(bytecode: bytes) -> Iterator[tuple[int, int]]:
    stream = iter(bytecode)
    _group(stream)  # the signature
    # The bits of the lengths of two tables, of lines and of cells, are interleaved.
    for at, byte in enumerate(_group(stream)):
        for _ in range(((byte >> 1 & 0x3F) << 6 * at) + ((byte & 1) << at)):
            next(stream)
    for opcode in stream:
        argument = 0
        if opcode in _WITH_NUMBER:
            argument = _number(_group(stream), is_signed=opcode == _LOAD_INT)
        elif opcode in _JUMPS and next(stream) & 0x80:
            next(stream)
        if opcode in _WITH_EXTRA_BYTE:
            next(stream)
        yield opcode, argument


def _group(stream: Iterator[int]) -> list[int]:
    """Take bytes up to one whose top bit is clear."""
    group = [next(stream)]
    while group[-1] & 0x80:
        group.append(next(stream))
    return group


def _number(group: list[int], is_signed: bool = False) -> int:
    value = -1 if is_signed and group[0] & 0x40 else 0
    for byte in group:
        value = value << 7 | byte & 0x7F
    return value
