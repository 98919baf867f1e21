"""Catches an error without putting the catcher's frame on the heap."""

from midge.compat import Any


class Trap:
    """After `with trap:`, trap.error is what the block raised of these kinds, or None.

    `except ... as` takes 12 words of frame, and so is too slow for the path of every message.
    """

    def __init__(self, kinds: Any) -> None:
        self.kinds = kinds
        self.error: Exception | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: Any, _: object) -> bool:
        self.error = error if error is not None and isinstance(error, self.kinds) else None
        return self.error is not None
