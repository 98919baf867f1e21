"""Lets a neighbour's commit stand in for ours, which spares the flash while a link is up.

A client's QoS 1 message that only one spool wants is sent ahead and kept in RAM. The client is
acknowledged once the neighbour has stored it. If that takes more than a moment, or anything else
is about to join that spool, the message is stored here after all.

It travels under a sequence number that no record has. A stored copy remembers that number in its
stamp, so the neighbour's mark still tells whether it has the message, even after a power cut.
"""

from struct import pack

from midge.compat import TYPE_CHECKING, Any, const, ticks_diff
from midge.core.retainer import ram_bytes
from midge.core.router import FULL, Router
from midge.errors import StoreError
from midge.forward import stamp
from midge.message import Message
from midge.store.backlog import SENT_AHEAD

if TYPE_CHECKING:
    from midge.core.router import Keepers

_MOMENT_MS = const(500)
_REST_SECONDS = const(5)  # A neighbour that has been slow holds no client up for so long.
_BUFFERS_MAX = const(4)  # The messages may take as much RAM as this many input buffers.

# An entry is a list with these indexes.
_MESSAGE = const(0)
_SPOOL = const(1)  # This is None once the message is safe, here or there.
_OPTIONS = const(2)
_SENT_AT = const(3)


class Handover:
    """One serves all of a node's spools, because a client is answered in order."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._entries: list[list[Any]] = []
        self.is_due = False  # The messages are to be stored at the next tick.
        self._borrowed = self._rests_until = 0
        router.hooks.services.append(self)

    def take(self, message: Message, stored: "Keepers") -> bool:
        """Send a message ahead if that can be done. Otherwise make way for it in the store."""
        router, size = self._router, ram_bytes(message)
        for backlog in stored:
            spool: Any = router.destinations[backlog.id]
            if (
                message.asker
                and len(stored) == 1
                and spool.leads_up
                and stored[backlog] & 3
                and not self.is_due
                and router.clock.uptime >= self._rests_until
                and self._borrowed + size <= _BUFFERS_MAX * router.limits.buffer_bytes
                and size <= router.memory.spare()
                and spool.may_send_ahead(message)
            ):
                self._enter(message.own(), spool, stored[backlog])
                spool.connection.forward(message, True)
                return True
            if any(entry[_SPOOL] is spool for entry in self._entries):
                self.finish()
        return False

    def _enter(self, message: Message, spool: Any, options: int) -> None:
        router, clock = self._router, self._router.clock
        message.boot, message.uptime, message.date = clock.boot, clock.uptime, clock.date()
        message.seq = router.store.take_seq()
        client: Any = message.asker
        # A MemoryError here ends the client's connection, so the count then no longer matters.
        client.answers_owed += 1
        self._entries.append([message, spool, options, clock.now])
        self._borrowed += ram_bytes(message)
        router.memory.owe(ram_bytes(message))
        self.is_due = True  # If the next line fails, no later message may overtake this one.
        spool.ahead.append(message.seq)
        self.is_due = False

    def on_stored(self, seq: int) -> bool:
        """Take a neighbour's word for a message. Return False if it has been stored here too."""
        entries = self._entries
        for entry in entries:
            if entry[_MESSAGE].seq == seq:
                entry[_SPOOL] = None
                while entries and entries[0][_SPOOL] is None:
                    self._answer()
                return True
        return False

    def finish(self) -> None:
        """Store what is still in doubt, and acknowledge it after the commit."""
        router = self._router
        while self._entries:
            entry = self._entries[0]
            message, spool, options, _ = entry
            if spool is not None:
                # Behind a later number the neighbour's mark would cover it, and so lose it.
                is_in_order = spool.backlog.newest == spool.newest_known
                if is_in_order and not message.stamp:
                    message.stamp = stamp.make(*stamp.read(message, router.clock))
                try:
                    router.store.add(message, {spool.backlog: options | SENT_AHEAD * is_in_order})
                except StoreError:
                    message.asker.refuse(FULL, "store_full")  # It keeps the message.
                entry[_SPOOL] = None
                if is_in_order:
                    spool.newest_known = spool.backlog.newest
                spool.wake()
            self._answer()
        self.is_due = False

    def tick(self, now: int) -> int:
        if not self._entries:
            self.is_due = False
            return _MOMENT_MS
        left_ms = _MOMENT_MS - ticks_diff(now, self._entries[0][_SENT_AT])
        if left_ms <= 0:
            self._rests_until = self._router.clock.uptime + _REST_SECONDS
        elif not self.is_due:
            return left_ms
        self.finish()
        return 0

    def _answer(self) -> None:
        message = self._entries[0][_MESSAGE]
        client, size = message.asker, ram_bytes(message)
        if client.is_open:
            client.send(pack(">BBH", 0x40, 2, message.packet_id), True)
        client.answers_owed -= 1
        self._entries.pop(0)
        self._borrowed -= size
        self._router.memory.repay(size)
