"""Loads the modules of the linked build, in which many modules share one table of globals.

The linker wraps a module's code in a function, and ends its file with a call of join(). Each
module remains a file of its own, so a traceback names the real file and line.
The linker installs this file as midge.loader, and appends the values of its three tables.
"""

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
_tables: "tuple[Table, ...]" = ()
_needed = ""  # the module that is being loaded only because another needs it


def join(
    own: "Table", define: "Callable[..., None]", table: int, needs: bytes, exports: str
) -> None:
    """Run a module's code once, after that of the modules it needs. The last need is itself.

    Then give the module's `own` globals the names that it exports: each is a name, `name=number`
    for a constant, or `name:other` if the shared table knows it by another name.
    """
    global _needed
    del own["__define__"], own["__join__"]
    shared, is_imported = _tables[table], own["__name__"] != _needed
    for number in needs[:-1]:  # This is a loop, as a board has no stack for nested imports.
        if not _is_defined[number]:
            _needed = _modules[number]
            try:
                import_briefly(_needed)
            finally:
                _needed = ""
    if not _is_defined[needs[-1]]:
        _share_globals(define, own, shared)
        define(_tables, _trim)
        _is_defined[needs[-1]] = True
    for export in exports.split() if is_imported else ():
        name, _, number_text = export.partition("=")
        names = name.split(":")
        if number_text or names[-1] in shared:
            own[names[0]] = int(number_text) if number_text else shared[names[-1]]


def import_briefly(name: str, *details: "Any") -> object:
    """Stands for __import__. The module's code stays, but its object and its packages' do not."""
    known = list(sys.modules)
    module = __import__(name, *details)
    while name in _modules and name not in known:
        if any(other.startswith(name + ".") for other in sys.modules):
            break
        del sys.modules[name]
        name, last = name.rsplit(".", 1)
        delattr(sys.modules[name], last)
    return module


def _share_globals(function: object, own: "Table", shared: "Table") -> None:
    """Make a function, and all that it defines, use other globals. Python has no way to say so.

    A function's second word points at its module's context (py/objfun.h), whose four words are
    a type, the globals, the names and the constants (py/bc.h). The function gets a copy of that.
    """
    word = calcsize("P")
    pointer = memoryview(_four_words(pack("O", function)))[word : 2 * word]
    context: Any = array("O", _four_words(pointer))
    if context[1] is not own:
        raise ImportError("this MicroPython cannot run Midge's linked build; install it with mip")
    context[1] = shared
    pointer[:] = pack("P", addressof(context))


def _trim(members: "Table") -> None:
    """Give a class a table with no empty slots. A dict cannot shrink, so it becomes another."""
    del members["__module__"], members["__qualname__"]
    exact = dict.fromkeys(members)
    exact.update(members)
    _four_words(pack("O", members))[:] = _four_words(pack("O", exact))


def _four_words(pointer: "bytes | memoryview") -> "Any":
    return bytearray_at(unpack("P", pointer)[0], 4 * calcsize("P"))
