"""Loads the modules of the linked build, in which many modules share one table of globals.

The linker wraps a module's code in a function, and ends its file with a call of join(). Each
module remains a file of its own, so a traceback names the real file and line.
The linker installs this file as midge.loader, and appends the values of its four tables.

The freezer puts twins of a module's functions, and of its classes' tables, in flash. Each takes
the place of the one in the heap as that is defined, but only if the two are the same.
"""

import gc
import sys
from array import array
from struct import calcsize, pack, unpack

from uctypes import addressof, bytearray_at

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Table = dict[str, Any]

_modules: "tuple[str, ...]" = ()  # their names, by number
_is_defined = bytearray()  # for each module
_tables: "list[Table]" = []
_sizes: "tuple[int, ...]" = ()  # of the tables, once all their modules are defined
_slots: "list[object]" = []  # of tables that have left the heap, where the collector cannot look
_needed = ""  # the module that is being loaded only because another needs it
_LEFT_OUT = "the image had no room for %s; ask for that part in the settings, and run `midge flash`"
_GARBAGE_BYTES = 8192
_WORD = calcsize("P")


def join(
    own: "Table", define: "Callable[..., None]", place: "Any", needs: bytes, exports: str
) -> None:
    """Run a module's code once, after that of the modules it needs.

    `needs` has the module's own number, and then a bit for each other module.
    Then give the module's `own` globals the names that it exports: each is a name, `name=number`
    for a constant, or `name:other` if the shared table knows it by another name.
    `place` ends with the number of that table. Before that, the freezer may have put the address
    of a context for the module's functions, and its twins by name.
    """
    global _needed
    del own["__define__"], own["__join__"]
    is_imported = own["__name__"] != _needed
    collector: Any = gc  # CPython's has no threshold().
    threshold = collector.threshold()
    try:
        if threshold < 0:  # What lasts would otherwise be strewn over the whole heap.
            collector.threshold(_GARBAGE_BYTES)
        for number in range(8 * len(needs) - 8):  # A board has no stack for nested imports.
            if needs[1 + number // 8] >> number % 8 & 1 and not _is_defined[number]:
                _needed = _modules[number]
                import_briefly(_needed)
    finally:
        _needed = ""
        collector.threshold(threshold)
    if not _is_defined[needs[0]]:
        context, twins = place[:2] if len(place) > 2 else (0, {})
        _share_globals(define, own, place[-1], context)
        define(_tables, lambda made: _shrink(made, twins))
        _is_defined[needs[0]] = True
    shared = _tables[place[-1]]
    for export in exports.split() if is_imported else ():
        name, _, number_text = export.partition("=")
        names = name.split(":")
        if number_text or names[-1] in shared:
            own[names[0]] = int(number_text) if number_text else shared[names[-1]]


def import_briefly(name: str, *details: "Any") -> object:
    """Stands for __import__. The module's code stays, but its object and its packages' do not."""
    known = list(sys.modules)
    try:
        module = __import__(name, *details)
    except ImportError as error:
        if name in _modules and name in str(error):
            raise ImportError(_LEFT_OUT % name) from None
        raise
    while name in _modules and name not in known:
        if any(other.startswith(name + ".") for other in sys.modules):
            break
        del sys.modules[name]
        name, last = name.rsplit(".", 1)
        delattr(sys.modules[name], last)
    return module


def _share_globals(function: object, own: "Table", table: int, address: int) -> None:
    """Make a function, and all that it defines, use other globals. Python has no way to say so.

    A function's second word points at its module's context (py/objfun.h), whose four words are
    a type, the globals, the names and the constants (py/bc.h). The function gets another context.
    """
    words = unpack("4P", _four_words(_address(function)))
    context: Any = array("O", _four_words(words[1]))
    if context[1] is not own:
        raise ImportError("this MicroPython cannot run Midge's linked build; install it with mip")
    if address:
        _move_table(table, unpack("4P", _four_words(address))[1])
    else:
        context[1] = _tables[table]
        address = addressof(context)
    _four_words(_address(function))[_WORD : 2 * _WORD] = pack("P", address)


def _move_table(table: int, address: int) -> None:
    """Rebuild a table where functions in flash expect it, so large that it never has to grow.

    A dict's four words are a type, flags and a count, a size, and the slots (py/obj.h).
    """
    if _address(_tables[table]) != address:
        slots = array("O", bytes(2 * _WORD * _sizes[table]))
        _slots.append(slots)
        has_only_names = 1
        _four_words(address)[:] = pack(
            "O3P", dict, has_only_names, len(slots) // 2, addressof(slots)
        )
        (moved,) = unpack("O", pack("P", address))
        moved.update(_tables[table])
        _tables[table] = moved


def _shrink(made: "Any", twins: "Table") -> object:
    """Return the twin of a new function, or make the members of a new class take less heap."""
    if not isinstance(made, dict):
        twin = twins.get(getattr(made, "__name__", ""), made)
        return twin if _are_same(made, twin) else made
    del made["__module__"]
    twins, count = twins.get(made.pop("__qualname__"), {}), 0
    for name in made:
        if name in twins and _are_same(made[name], twins[name]):
            made[name] = twins[name]
            count += 1
    if not count == len(made) == len(twins):
        # This has a slot for each key that it is given. The empty ones end a vain search early.
        twins = dict.fromkeys(list(made) + list(made)[: len(made) // 4])
        twins.update(made)
    _four_words(_address(made))[:] = _four_words(_address(twins))
    return None


def _are_same(made: object, twin: object) -> bool:
    """A function's twin ends where its bytecode starts, at which its fourth word points."""
    if made is twin or not (type(made) is type(twin) and callable(made)):
        return made is twin
    size = unpack("4P", _four_words(_address(twin)))[3] - _address(twin)
    return bool(bytearray_at(_address(made), size) == bytearray_at(_address(twin), size))


def _address(value: object) -> int:
    """On 32 bits, id() overflows for the addresses from 0x40000000 to 0x7FFFFFFF."""
    return id(value) + 0x80000000 if id(value) < 0 else id(value)


def _four_words(address: int) -> "Any":
    return bytearray_at(address, 4 * _WORD)
