"""The errors that Midge raises. Each says what happened in one line."""

import sys


class MidgeError(Exception):
    """Something that the user can put right: a setting, a busy port, a store in use."""


class StoreError(MidgeError):
    """The store cannot be opened or written."""


class StoreFull(StoreError):
    """A message was refused for lack of room. Nothing stored earlier is lost."""


class LimitError(MidgeError):
    """A request goes past one of the configured limits."""


# What a step raises that finds no heap, or on a board no stack. The turn goes on without it.
SHORTAGES = (MemoryError, RuntimeError) if sys.implementation.name == "micropython" else MemoryError


def quoted(name: bytes) -> str:
    """Return a name or a topic as text in quotes, in which nothing can drive a terminal."""
    try:
        text = name.decode()
    except UnicodeError:
        text = "\x80"
    for sign in text:
        if "\x80" <= sign < "\xa0" or "\u2028" <= sign <= "\u202e" or "\u2066" <= sign <= "\u2069":
            return repr(name)[1:]
    return repr(text)


def mend_imports() -> None:
    """Call after a MemoryError. This needs no heap.

    An import that finds no heap can leave a name in sys.modules with no object behind it, and
    MicroPython then crashes at the next import of that name.
    """
    for name in sys.modules if sys.implementation.name == "micropython" else ():
        if sys.modules.get(name) is None:
            sys.modules.pop(name, None)
