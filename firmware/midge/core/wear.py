"""The wear budget: how much flash Direct messages may erase, so that it lasts ten years.

What they cause to be erased is a debt, which running time pays off. A larger debt stops more
kinds of write. The debt is stored, in the marks of a backlog with no messages, so that a restart
does not clear it. Files on a disk have no budget.
"""

from midge.compat import const
from midge.core.kinds import declare
from midge.core.registry import Registry
from midge.errors import StoreError
from midge.message import Message
from midge.store.backlog import Backlog

KIND = declare(b"E", "wear", has_destinations=False)

# A kind of write stops when the debt is so many times the store's size.
REPLACING = const(2)  # A retained value, or a message that pushes an older one out.
NO_RAM = const(3)  # A large message, or retained values for which the RAM has no room.
FILLING = const(5)  # A message for a backlog that has room.

# Each block may be erased once in this time. 100,000 erases then take 13.7 years, which leaves
# some for Guaranteed messages, and for wear that is not quite even.
SECONDS_AN_ERASE = const(4320)
_BLOCK_BYTES = const(4096)
_RECORD_BYTES = const(16)
_UNSAVED_BYTES = const(32 << 10)  # A restart may get the debt wrong by this much.
_OVER = "QoS 0 messages have used up the flash's wear budget, so fewer of them are kept"


class Wear:
    debt = 0  # In bytes.
    is_over = False  # Health reports this. Unlike allows(), it does not flicker.
    direct_erases = 0  # Direct messages have caused so many since the start.
    _entry: Backlog | None = None

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._erases = self.erases_at_start = self._saved_at = 0
        self._paid_at = -1  # Starting takes a second too.
        # These bytes are the recent ones: each fades away over one round of the store.
        self._direct = self._guaranteed = self._erased = 0

    def recover(self, entries: list[Backlog]) -> None:
        """Take the erases since the debt was last stored to have been Direct messages' too."""
        store = self._registry.store
        self._erases = self.erases_at_start = store.erases()
        for entry in entries:
            self._entry = entry
            if entry.marks and store.mean_erases() is not None:
                # The sum jumps by a block's whole count when one that was lost has been replaced.
                erased = max(0, self._erases - entry.marks[1]) * _BLOCK_BYTES
                self.debt = entry.marks[0] + min(erased, store.size)

    def allows(self, kind: int, seconds: int = 0) -> bool:
        """Tell whether a kind of write is allowed, with so many seconds' budget to spare."""
        size = self._registry.store.size
        return self.debt + seconds * (size // SECONDS_AN_ERASE) < kind * size

    def note(self, message: Message) -> None:
        """Count a message that is being written."""
        size = _RECORD_BYTES + len(message.topic) + message.size
        if message.qos:
            self._guaranteed += size
        else:
            self._direct += size

    def each_second(self) -> None:
        store, uptime = self._registry.store, self._registry.clock.uptime
        if store.mean_erases() is None:
            self._direct = self._guaranteed = 0
            return
        payment = (uptime - self._paid_at) * (store.size // SECONDS_AN_ERASE)
        self.debt, self._paid_at = max(0, self.debt - payment), uptime
        if store.erases() != self._erases:
            self._charge(store.erases() - self._erases)
        if self.is_over:
            self.is_over = self.debt > REPLACING * store.size - store.size // 8
        elif not self.allows(REPLACING):
            self._registry.monitor.event("store/over_budget", _OVER, True)
            self.is_over = True
        if self.debt or self._entry:
            self._save()

    def _charge(self, erases: int) -> None:
        """Compaction erases for all messages at once, so Direct ones pay a share, by bytes."""
        size, erased = self._registry.store.size, erases * _BLOCK_BYTES
        self._erases += erases
        self._erased += erased
        # If messages explain less than an eighth of the erases, sessions or wills have caused them.
        whole = max(self._direct + self._guaranteed, self._erased // 8)
        cost = erased * self._direct // whole
        self.debt += cost
        self.direct_erases += (cost + _BLOCK_BYTES // 2) // _BLOCK_BYTES
        left = max(0, size - erased)
        self._direct = self._direct * left // size
        self._guaranteed = self._guaranteed * left // size
        self._erased = self._erased * left // size

    def _save(self) -> None:
        """Have a later commit store the debt, if a restart would otherwise get it much wrong."""
        registry, entry = self._registry, self._entry
        try:
            if entry is None:
                entry = self._entry = registry.store.catalog.create(registry.new_id())
            marks = entry.marks or (0, 0)
            assumed = marks[0] + (self._erases - marks[1]) * _BLOCK_BYTES
            # A board that runs only for seconds or minutes must be credited with them.
            is_time = self._paid_at < 16 or self._paid_at >= self._saved_at + 60
            is_time &= self.debt > registry.store.size
            if is_time or not entry.kind or abs(assumed - self.debt) > _UNSAVED_BYTES:
                entry.marks = self.debt, self._erases
                registry.store.define(entry, KIND, b"wear", b"", True)
                entry.touch(False)
                self._saved_at = self._paid_at
        except StoreError:
            pass  # There may be room in a second.
