"""What this program is running as, and the few names that CPython lacks.

MicroPython's compiler recognises const(), @micropython.viper and the pointer
types by name, so on a board these only have to import.
"""

import sys

VERSION = "0.1.0"
TYPE_CHECKING = False
ON_MICROPYTHON = sys.implementation.name == "micropython"

if TYPE_CHECKING or not ON_MICROPYTHON:
    from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
    from typing import Any, TypeAlias, TypeVar

    _T = TypeVar("_T")
    Buffer: TypeAlias = bytes | bytearray | memoryview
else:  # MicroPython has no typing module, and never evaluates an annotation.
    Any = Buffer = Callable = Iterable = Iterator = Mapping = Sequence = None

if TYPE_CHECKING:
    ptr8: TypeAlias = Any
    ptr16: TypeAlias = Any
    ptr32: TypeAlias = Any
    ticks_ms: Callable[[], int]
    ticks_diff: Callable[[int, int], int]


def const(value: _T) -> _T:
    return value


class micropython:
    viper = native = staticmethod(const)


if not TYPE_CHECKING:
    # Outside viper a buffer is its own pointer, so a cast returns it as it is.
    ptr8 = ptr16 = ptr32 = const

    if ON_MICROPYTHON:
        # The linker keeps an imported name for other programs only in this form.
        from time import ticks_diff as ticks_diff
        from time import ticks_ms as ticks_ms
    else:
        from operator import sub as ticks_diff
        from time import monotonic_ns

        def ticks_ms() -> int:
            return monotonic_ns() // 1_000_000
