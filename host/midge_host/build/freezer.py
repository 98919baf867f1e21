"""Lays out compiled modules as the read-only structures that MicroPython runs frozen code from.

They are what MicroPython's own build would have compiled in, and also twins of the functions and
classes' tables that it would make in the heap, for firmware/loader.py. The image is only read here:
its port appends the result, and makes three pointers lead to it. See docs/freezing.md.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache

from midge_host.build import bytecode, linker, mpy
from midge_host.build.image import Image, Refused, pack_words
from midge_host.build.interpreter import (
    FALSE,
    NONE,
    SORTED,
    TRUE,
    Interpreter,
    fixed_dict_header,
    int_object,
    long_int_header,
    name_object,
    text_hash,
)

RAM_BYTES = (
    256  # which a port sets aside, as a function in flash has its globals at a fixed address
)

_DICT_BYTES = 16
_MODULES_A_STEP = 6  # that lose their twins together
# Most boards never load these, so they lose their twins first.
_RARE = (
    *("board/calendar", "board/change", "board/contents", "board/crash", "board/files"),
    *("board/interrupts", "board/lookup", "board/ntp", "board/remote", "board/trial"),
    *("core/dead_letters", "features/access/vpn", "features/health/figures", "forward/state"),
    *("io/aio", "mesh/fetch", "mesh/overflow", "mesh/oversize", "mesh/relay"),
    *("store/copying", "store/rescue"),
)
_INTERNED_BYTES = 255  # A string takes nine bytes less as a name, and a name can be this long.
_POOL_GROWTH = 10  # The first pool in the heap gets twice as many entries.
_SMALL_INTS = range(-(1 << 30), 1 << 30)
_RAW_BYTECODE, _RAW_VIPER = 2, 4
# The loader deletes the first two from a class. MicroPython writes to a table that has the last.
_LEFT_OUT = b"__module__", b"__qualname__", b"__new__"


@dataclass(frozen=True)
class Space:
    """The memory that a port has found for the modules."""

    origin: int  # an address in flash
    room: int  # the bytes that are free there
    ram: int  # the address of RAM_BYTES that nothing else uses


@dataclass(frozen=True)
class Frozen:
    data: bytes
    moves: dict[int, int]  # the new address of each table that has been extended, by its old one


@dataclass(frozen=True)
class _Place:
    """Where the linker has left a constant, `(PLACE, table)`, for the freezer to replace."""

    constant: int  # its index
    table: int  # the number of the module's table of globals


@dataclass(frozen=True)
class _Scope:
    """What the functions of one module have in common."""

    context: int  # MicroPython's mp_module_context_t
    names: list[int]
    constants: list[int]

    def definitions(self, code: mpy.Code) -> bytecode.Definitions:
        return bytecode.definitions(code.body, self.names, self.constants)


def freeze(
    image: Image,
    modules: Mapping[str, bytes],
    space: Space,
    spare: Sequence[Set[str]] = (),
    place_native: Callable[[bytes], int] | None = None,
) -> Frozen:
    """Return what to put at the space to add modules, which are .mpy files by their sources' paths.

    Machine code goes there too, unless `place_native` stores it and returns its address.
    `spare` has ever larger sets of modules to leave out if room is short. The result may be too
    long even so.
    """
    interpreter = Interpreter(image)
    old = interpreter.frozen
    read = {path: mpy.read_module(data) for path, data in modules.items()}
    for path, module in read.items():
        _check(path.encode(), module, interpreter)
    places = {path: place for path in read if (place := _place_for_twins(read[path]))}
    if any(place.table >= RAM_BYTES // _DICT_BYTES for place in places.values()):
        raise Refused("the modules have too many tables of globals")

    place_once = place_native and cache(place_native)
    for left_out, in_heap in _economies(spare, places):
        added = {path: module for path, module in read.items() if path not in left_out}
        writer = _Writer(interpreter, space, place_once)
        file_names = writer.texts(*old.modules, *map(str.encode, added), b"")
        pool = writer.pools(name for path in added for name in _names(path.encode(), added[path]))
        addresses = [
            writer.linked(module, places[path], has_twins=path not in in_heap)
            if path in places
            else writer.module(module)
            for path, module in added.items()
        ]
        moves = {
            interpreter.last_pool: pool,
            old.names_address: file_names,
            old.modules_address: writer.words(*old.modules.values(), *addresses),
        }
        if len(writer.data) <= space.room:
            break
    return Frozen(bytes(writer.data), moves)


def _economies(
    spare: Sequence[Set[str]], places: Mapping[str, _Place]
) -> Iterator[tuple[Set[str], Set[str]]]:
    """Yield the modules to leave out and those to give no twins, the least harmful choice first."""
    yield set(), set()
    most = spare[-1] if spare else set()
    for left_out in spare:
        yield left_out, most
    rare = {f"midge/{name}.py" for name in _RARE}
    last_first = sorted(places.keys() - most, key=lambda p: (p not in rare, -places[p].table, p))
    for count in range(0, len(last_first), _MODULES_A_STEP):
        yield most, set(last_first[: count + _MODULES_A_STEP])


def _brief(code: mpy.Code) -> mpy.Code:
    """Code that only defines things can do without its line numbers."""
    return replace(code, body=bytecode.without_lines(code.body))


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


def _place_for_twins(module: mpy.Module) -> _Place | None:
    for index, constant in enumerate(module.constants):
        match constant:
            case (linker.PLACE, int(table)):
                return _Place(index, table)
    return None


class _Writer:
    """Each method appends one structure, and returns the word by which others refer to it."""

    def __init__(
        self, interpreter: Interpreter, space: Space, place_native: Callable[[bytes], int] | None
    ) -> None:
        self.data = bytearray()
        self._interpreter = interpreter
        self._origin, self._ram = space.origin, space.ram
        self._place_native = place_native or (lambda code: self.put(code, align=4))
        # Bytecode finds its names through a context, so modules can share equal pieces of it.
        self._place_bytecode = cache(self.put)
        self._numbers = dict(interpreter.numbers)
        self._names = list(interpreter.names)
        self._endings: dict[bytes, int] = {}
        self._constants: dict[str, int] = {}

    def put(self, data: bytes, align: int = 1) -> int:
        self.data += bytes(-(self._origin + len(self.data)) % align)
        address = self._origin + len(self.data)
        self.data += data
        return address

    def texts(self, *texts: bytes) -> int:
        """Append them one after another, each with a zero byte at its end."""
        addresses = [self.put(text + b"\0") for text in texts]
        for text, address in zip(texts, addresses, strict=True):
            self._endings |= {text[at:]: address + at for at in range(len(text) + 1)}
        return addresses[0]

    def _text(self, text: bytes) -> int:
        """A text that is the end of an earlier one takes no room."""
        return self._endings.get(text) or self.texts(text)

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
                self._names += texts
                total += len(texts)
        return pool

    def _pool(self, texts: list[bytes], previous: int, total_and_order: int) -> int:
        width = self._interpreter.hash_bytes
        hashes = b"".join(text_hash(text, width).to_bytes(width, "little") for text in texts)
        # With a capacity no greater than its length the pool is full, so it is never written to.
        capacity = min(len(texts), _POOL_GROWTH)
        addresses = {text: self._text(text) for text in sorted(texts, key=len, reverse=True)}
        return self.words(
            *(previous, total_and_order, capacity, len(texts)),
            self.put(hashes, align=width),
            self.put(bytes(map(len, texts))),
            *(addresses[text] for text in texts),
        )

    def module(self, module: mpy.Module) -> int:
        constants = self.words(*map(self._constant, module.constants))
        return self.words(self._name_table(module), constants, self._code(module.code))

    def linked(self, module: mpy.Module, place: _Place, has_twins: bool) -> int:
        """Write a linked module, and fill in the place that it has for its context and twins."""
        words = list(map(self._constant, module.constants))
        names, constants = self._name_table(module), self.words(*words)
        context = self.words(0, self._ram + place.table * _DICT_BYTES, names, constants)
        scope = _Scope(context, list(map(name_object, self._numbered(module))), words)
        (define,) = module.code.children
        children, twins = (self._top_level if has_twins else self._without_twins)(define, scope)
        items = self._constant(context), twins, int_object(place.table)
        filled = self.words(self._interpreter.types[tuple], len(items), *items)
        struct.pack_into("<I", self.data, constants + 4 * place.constant - self._origin, filled)
        top = self._code(_brief(module.code), [self._code(_brief(define), children)])
        return self.words(names, constants, top)

    def _numbered(self, module: mpy.Module) -> list[int]:
        return [name if isinstance(name, int) else self._numbers[name] for name in module.names]

    def _name_table(self, module: mpy.Module) -> int:
        return self.put(struct.pack(f"<{len(module.names)}H", *self._numbered(module)), align=2)

    def _top_level(self, define: mpy.Code, scope: _Scope) -> tuple[list[int], int]:
        """Return the children of a module's code, and a dict of their twins by name."""
        functions = {each.child: each for each in scope.definitions(define).functions}
        children, twins = [], {}
        twin: int | None
        for index, code in enumerate(define.children):
            if members := {} if code.is_viper else scope.definitions(code).members:
                child, twin = self._class(code, members, scope)
            else:
                child, twin = self._function(code, functions.get(index), scope)
            children.append(child)
            if twin:
                twins[scope.names[bytecode.name_index(code.body)]] = twin
        return children, self._dict(twins, len(twins))

    def _without_twins(self, define: mpy.Code, scope: _Scope) -> tuple[list[int], int]:
        children = []
        for code in define.children:
            is_class = not code.is_viper and scope.definitions(code).members
            children.append(self._code(_brief(code) if is_class else code))
        return children, self._dict({}, 0)

    def _class(
        self, body: mpy.Code, members: Mapping[int, int | bytecode.Function | None], scope: _Scope
    ) -> tuple[int, int]:
        """Return a class's body, and a dict of those members that are constant."""
        methods = {m.child: m for m in members.values() if isinstance(m, bytecode.Function)}
        made = [self._function(code, methods.get(n), scope) for n, code in enumerate(body.children)]
        words = {
            name: made[member.child][1] if isinstance(member, bytecode.Function) else member
            for name, member in members.items()
            if self._names[name >> 3] not in _LEFT_OUT
        }
        twins = {name: word for name, word in words.items() if word}
        # Empty slots end the search for a member that is inherited.
        twin = self._dict(twins, len(twins) * 5 // 4)
        return self._code(_brief(body), [child for child, _ in made]), twin

    def _function(
        self, code: mpy.Code, function: bytecode.Function | None, scope: _Scope
    ) -> tuple[int, int | None]:
        """Return its code, and its twin if it has one. A twin ends where its bytecode starts."""
        if code.is_viper or not function:
            return self._code(code), None
        types = self._interpreter.function_type, self._interpreter.generator_function_type
        children = self._children(list(map(self._code, code.children)))
        body = self.words() + 4 * (4 + len(function.defaults))
        its_type = types[bytecode.is_generator(code.body)]
        twin = self.words(its_type, scope.context, children, body, *function.defaults)
        return self._raw_code(code, self.put(code.body), children), twin

    def _dict(self, items: Mapping[int, int], size: int) -> int:
        """Lay out a hash table as py/map.c would. Its keys are names."""
        slots = [(0, 0)] * size
        for name, value in items.items():
            at = text_hash(self._names[name >> 3], self._interpreter.hash_bytes)
            while slots[at % size][0]:
                at += 1
            slots[at % size] = name, value
        table = self.words(*(word for slot in slots for word in slot))
        return self.words(self._interpreter.types[dict], fixed_dict_header(len(items)), size, table)

    def _code(self, code: mpy.Code, children: Sequence[int] = ()) -> int:
        """Its children are written too, unless they are given."""
        body = (self._place_native if code.is_viper else self._place_bytecode)(code.body)
        table = self._children(children or list(map(self._code, code.children)))
        return self._raw_code(code, body, table)

    def _children(self, children: Sequence[int]) -> int:
        return self.words(*children) if children else 0

    def _raw_code(self, code: mpy.Code, body: int, children: int) -> int:
        if not (code.is_viper or children):
            return body  # Bytecode never starts with the two zero bytes that mark the long form.
        kind = _RAW_VIPER if code.is_viper else _RAW_BYTECODE
        is_generator = not code.is_viper and bytecode.is_generator(code.body)
        return self.words(kind << 16 | is_generator << 24, body, children)

    def _constant(self, value: mpy.Constant) -> int:
        """Modules share equal constants. Their text tells 1 from True and from 1.0."""
        if repr(value) not in self._constants:
            self._constants[repr(value)] = self._new_constant(value)
        return self._constants[repr(value)]

    def _new_constant(self, value: mpy.Constant) -> int:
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
                return self._string(types[str], value.encode())
            case bytes():
                return self._string(types[bytes], value)
            case tuple():
                return self.words(types[tuple], len(value), *map(self._constant, value))
            case float():
                return self.put(struct.pack("<If", types[float], value), align=4)
            case int() if value in _SMALL_INTS:
                return int_object(value)
            case int():
                count = -(-value.bit_length() // 16)
                digits = self.put(abs(value).to_bytes(2 * count, "little"), align=2)
                return self.words(types[int], *long_int_header(value, count), digits)
        raise Refused(f"a module has the constant {value!r}")

    def _string(self, its_type: int, text: bytes) -> int:
        its_hash = text_hash(text, self._interpreter.hash_bytes)
        return self.words(its_type, its_hash, len(text), self._text(text))
