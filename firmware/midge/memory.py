"""Counts the RAM whose size a peer chooses. sizing.py decides how much there is."""

from midge.compat import TYPE_CHECKING, Callable

if TYPE_CHECKING:
    from collections.abc import Sized


class Memory:
    # Given its last result, returns the heap's figures for a health report. CPython has none.
    measure: Callable[[dict[str, int] | None], dict[str, int]] | None = None

    def __init__(self) -> None:
        self.room = 0  # bytes that were shared out at the start
        self.is_short = False  # More is owed than was lendable. The node clears this.
        self.free = 1 << 28  # bytes for what lasts, such as long client ids and topic aliases
        self.lendable = 1 << 28  # and for what passes, while no table has an entry
        self.tables: list[tuple[Sized, int]] = []  # each with the bytes of one entry

    def take(self, count: int) -> bool:
        """Count so many bytes as taken, if there is room for them."""
        if count > self.free:
            return False
        self.free -= count
        return True

    def give(self, count: int) -> None:
        self.free += count

    def spare(self) -> int:
        """Return what input and output on their way may borrow: the room that tables leave."""
        spare = self.lendable
        for table, entry_bytes in self.tables:
            spare -= len(table) * entry_bytes
        return spare

    def lend(self, count: int) -> bool:
        """As take(), but for what is soon repaid."""
        if count > self.spare():
            return False
        self.lendable -= count
        return True

    def owe(self, count: int) -> None:
        """Count what is in use already, whether or not there was room."""
        self.lendable -= count
        self.is_short |= self.spare() < 0

    def repay(self, count: int) -> None:
        self.lendable += count
