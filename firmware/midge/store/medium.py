"""What the log needs from storage: a row of equal segments that behave like NOR flash.

Only type checkers import this module. A failing call raises OSError, after
which anything written since the last sync() may or may not be there.
"""

from typing import Protocol

from midge.compat import Buffer


class Medium(Protocol):
    segment_bytes: int
    count: int  # Segments that the configured size allows.
    extent: int  # Highest existing segment + 1. Above count after the size was lowered.
    absent: list[int]  # Segments below extent that are missing or short. They read as 0xFF.
    wears: bool  # Raw flash: the log levels wear, and provides every segment at start.

    def provide(self, extent: int) -> None:
        """Make exactly the segments 0 to extent - 1 exist, absent ones too. New ones are erased."""

    def free_bytes(self) -> int:
        """Return the room that is left for more segments."""

    def read(self, index: int, offset: int, view: memoryview) -> None:
        """Fill the view, with everything written so far, synced or not."""

    def write(self, index: int, offset: int, data: Buffer) -> None:
        """Write over erased bytes, write the same bytes again, or clear any bits."""

    def erase(self, index: int) -> None:
        """Set the whole segment to 0xFF."""

    def sync(self) -> None:
        """Make every earlier write and erase durable. Nothing else orders them."""

    def close(self) -> None:
        """Let go of the storage, without syncing."""


class Flash(Protocol):
    """MicroPython's extended block device, in which writeblocks() does not erase."""

    def readblocks(self, __block: int, __into: "bytearray | memoryview", __at: int) -> object: ...

    def writeblocks(self, __block: int, __data: bytearray, __at: int) -> object: ...

    def ioctl(self, __operation: int, __argument: int) -> "int | None": ...
