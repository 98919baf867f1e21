"""Runs the firmware's code from outside the heap, as a board does once Midge is frozen into it."""

import os
import sys

import ffi
import uctypes
import vfs


def mount(image: str) -> None:
    """Import from a ROMFS image, in place. Frozen code takes much less heap even than this."""
    size = os.stat(image)[6]
    memory = uctypes.bytearray_at(ffi.open(None).func("p", "malloc", "i")(size), size)
    with open(image, "rb") as file:
        file.readinto(memory)
    vfs.mount(getattr(vfs, "VfsRom")(memory), "/rom")  # noqa: B009 (boards have no such class)
    sys.path.insert(-2, "/rom")  # just ahead of the folder that holds the same code
    # The table of names doubles as it fills. With all of them in it, it costs the same every time.
    __import__("midge_names")
    del sys.modules["midge_names"]
