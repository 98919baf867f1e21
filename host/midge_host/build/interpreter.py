"""Finds MicroPython's own tables in an image, and checks that its objects look as we write them.

Each layout that the freezer relies on is compared with an object that the image already has,
so a build with other options is refused here. docs/freezing.md lists them.
"""

import math
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from midge_host.build.image import Image, Refused, Unmapped, only, pack_words

NONE, FALSE, TRUE = 6, 14, 30
SORTED = 1 << 31  # in a pool's second word, beside the number of names before it

_FIRST_POOL = (0, 0, 10)  # no pool and no names before it, and the size that later ones grow from
_POOL_WORDS = 6  # Pointers to the texts follow.
_IS_ORDERED = 4  # in a dict's second word
_BINDS_SELF = 0x20  # the only flag of the types of functions that are written in Python
_CALL_SLOT, _ATTRIBUTE_SLOT = 10, 13  # the offsets in a type of the bytes that number its slots
_STR_IN_FUNCTION_TABLE = 74  # The version of the .mpy format fixes each index.
_BUILTIN_IN_FUNCTION_TABLE = 77  # the type of some built-in functions


def name_object(number: int) -> int:
    return number << 3 | 2


def int_object(value: int) -> int:
    return (value << 1 | 1) & 0xFFFFFFFF


def fixed_dict_header(count: int) -> int:
    """Return the word after the type of a read-only hash table whose keys are all names."""
    has_only_names, is_fixed = 1, 2
    return has_only_names | is_fixed | count << 3


def long_int_header(value: int, digits: int) -> tuple[int, int]:
    """Return the two words between an integer's type and the pointer to its 16-bit digits."""
    is_fixed = 2
    return (value < 0) | is_fixed | digits << 2, digits


def text_hash(text: bytes, width: int) -> int:
    """Bernstein's hash, cut to `width` bytes. Zero is kept for "not yet computed"."""
    value = 5381
    for byte in text:
        value = (value * 33 ^ byte) & 0xFFFF
    return value % 256**width or 1


@dataclass(frozen=True)
class Implementation:
    """The image's sys.implementation."""

    version: tuple[int, ...]
    machine: str
    mpy: int


@dataclass(frozen=True)
class FrozenTables:
    names_address: int  # mp_frozen_names
    modules_address: int  # mp_frozen_mpy_content
    modules: dict[bytes, int]  # the address of each, by its file name and in the tables' order


class Interpreter:
    """What frozen code has to refer to in one image."""

    def __init__(self, image: Image) -> None:
        self._image = image
        first = only(
            _passing(self._is_first_pool, image.find_word(*_FIRST_POOL)), "the first names"
        )
        self.names: list[bytes] = []  # MicroPython's interned strings, or qstrs, by number
        self.last_pool = self._read_pools(first)
        self.numbers = {text: number for number, text in enumerate(self.names) if number}
        self.hash_bytes = only(
            (width for width in (1, 2) if self._has_hashes(first, width)), "the width of a hash"
        )
        kinds = str, bytes, tuple, dict, float, int
        self.types = {kind: self._type(kind.__name__) for kind in kinds}
        self._check_numbers()
        self._check_dicts()
        self.function_table = only(
            _passing(self._is_function_table, image.find_word(NONE, FALSE, TRUE)),
            "the table of functions for machine code",
        )
        self.function_type, self.generator_function_type = self._function_types()
        self.implementation = only(
            _passing(self._implementation, self._mentions("micropython")), "sys.implementation"
        )
        self.frozen = only(self._frozen_tables(), "the tables of frozen modules")

    def _is_first_pool(self, pool: int) -> int | None:
        return pool if self._texts(pool, 3)[1:] == [b"", b"__dir__"] else None

    def _texts(self, pool: int, count: int) -> list[bytes]:
        image = self._image
        lengths = image.read(image.word(pool + 20), count)
        places = image.words(pool + 4 * _POOL_WORDS, count)
        return list(map(image.read, places, lengths, strict=True))

    def _read_pools(self, pool: int) -> int:
        """Read a chain of pools, each of which points at the one before, and return the last."""
        while True:
            self.names += self._texts(pool, self._image.word(pool + 12))
            totals = len(self.names), len(self.names) | SORTED
            following = [at for total in totals for at in self._image.find_word(pool, total)]
            if not following:
                return pool
            pool = only(following, "the next pool of names")

    def _has_hashes(self, pool: int, width: int) -> bool:
        count, hashes = self._image.words(pool + 12, 2)
        expected = b"".join(
            text_hash(text, width).to_bytes(width, "little") for text in self.names[2:count]
        )
        return self._image.read(hashes + 2 * width, len(expected)) == expected

    def _mentions(self, name: str) -> Iterator[int]:
        """Yield the address after each mention of name. In a module's table, its value is there."""
        if name.encode() not in self.numbers:
            raise Refused(f"it was built without {name}")
        return (at + 4 for at in self._image.find_word(name_object(self.numbers[name.encode()])))

    def _global(self, name: str, is_right: Callable[[int], bool], what: str) -> int:
        def value(at: int) -> int | None:
            return self._image.word(at) if is_right(self._image.word(at)) else None

        return only(set(_passing(value, self._mentions(name))), what)

    def _type(self, name: str) -> int:
        def is_named_type(address: int) -> bool:
            image = self._image
            its_type = image.word(address)  # Only `type` is its own type.
            is_type = image.word(its_type) == its_type
            return is_type and image.half(address + 6) == self.numbers[name.encode()]

        return self._global(name, is_named_type, f"the type {name}")

    def _check_numbers(self) -> None:
        image = self._image
        pi = pack_words(self.types[float]) + struct.pack("<f", math.pi)
        self._global("pi", lambda at: image.read(at, len(pi)) == pi, "a single-precision float")
        maxsize = (self.types[int], *long_int_header(2**31 - 1, digits=2))
        self._global("maxsize", lambda at: image.words(at, 3) == maxsize, "a long integer")

    def _check_dicts(self) -> None:
        """A built-in module's table is a dict too, though an ordered one. `gc` has one."""

        def is_module(address: int) -> bool:
            its_type, header, count, table = self._image.words(self._image.word(address + 4), 4)
            expected = self.types[dict], fixed_dict_header(count) | _IS_ORDERED
            first = tuple(name_object(self.numbers[name]) for name in (b"__name__", b"gc"))
            return (its_type, header) == expected and self._image.words(table, 2) == first

        self._global("gc", is_module, "a module's dict")

    def _function_types(self) -> tuple[int, int]:
        """Return the types of a function in bytecode, and of one that makes generators.

        Each has a look-alike for machine code. The loader checks the choice on the board.
        """
        image = self._image
        types = list(image.find_word(image.word(self.types[str])))

        def named(name: bytes) -> dict[int, bytes]:
            flags_and_name = _BINDS_SELF | self.numbers[name] << 16
            heads = {at: image.read(at, 20) for at in types if image.word(at + 4) == flags_and_name}
            return {at: head for at, head in heads.items() if head[_ATTRIBUTE_SLOT]}

        functions, generators = named(b"function"), named(b"generator")
        if not functions:
            raise Refused("it has no candidates for the type of functions")
        builtin = image.word(self.function_table + 4 * _BUILTIN_IN_FUNCTION_TABLE)
        return (
            min(functions, key=lambda at: abs(at - builtin)),  # Its source is next to that.
            only(
                (at for at, head in generators.items() if head[_ATTRIBUTE_SLOT] < head[_CALL_SLOT]),
                "the type of generator functions",
            ),
        )

    def _is_function_table(self, address: int) -> int | None:
        has_str = self._image.word(address + 4 * _STR_IN_FUNCTION_TABLE) == self.types[str]
        return address if has_str else None

    def _implementation(self, address: int) -> Implementation | None:
        image = self._image
        version, machine, mpy = image.words(address, 3)
        version_type, _, *numbers = image.words(version, 5)
        machine_type, _, length, text = image.words(machine, 4)
        if (version_type, machine_type) != (self.types[tuple], self.types[str]):
            return None
        name = image.read(text, length).decode(errors="replace")
        return Implementation(tuple(number >> 1 for number in numbers), name, mpy >> 1)

    def _frozen_tables(self) -> Iterator[FrozenTables]:
        """A run of pointers to modules is the table, if their file names are listed elsewhere."""
        entries = dict(_passing(self._frozen_entry, self._image.pointers()))
        for start in (at for at in entries if at - 4 not in entries):
            modules, at = {}, start
            while at in entries:
                modules[entries[at]] = self._image.word(at)
                at += 4
            if b"_boot.py" in modules and len(modules) > 1:  # Both ports mount their files there.
                for names in self._image.find(b"\0".join([*modules, b"\0"]), align=1):
                    yield FrozenTables(names, start, modules)

    def _frozen_entry(self, pointer: tuple[int, int]) -> tuple[int, bytes] | None:
        """A module starts with a pointer to the numbers of its names. Its file's is the first."""
        address, module = pointer
        number = self._image.half(self._image.word(module))
        is_file = number < len(self.names) and self.names[number].endswith(b".py")
        return (address, self.names[number]) if is_file else None


def _passing[Place, Found](
    read: Callable[[Place], Found | None], places: Iterable[Place]
) -> Iterator[Found]:
    """Yield what `read` makes of each place. A pointer that leads nowhere rules a place out."""
    for place in places:
        with suppress(Unmapped):
            if (found := read(place)) is not None:
                yield found
