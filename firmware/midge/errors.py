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
