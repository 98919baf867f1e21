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
from midge.errors import SHORTAGES, StoreError
from midge.forward import stamp
from midge.message import Message
from midge.store.backlog import SENT_AHEAD

if TYPE_CHECKING:
    from midge.core.router import Keepers
    from midge.mqtt.fast_path import FastPath

_MOMENT_MS = const(500)
_REST_SECONDS = const(5)  # A neighbour that has been slow holds no client up for so long.
_BUFFERS_MAX = const(4)  # The messages may take as much RAM as this many input buffers.
_RUN_BYTES = const(192)  # A run takes so much RAM beyond its packets and their answers.

# An entry is one client's messages in a row: a list with these indexes.
_MESSAGES = const(0)  # This is a tuple of one message, or the fast path's KeptRun.
_CLIENT = const(1)
_ANSWERS = const(2)  # Each message has four bytes here, its PUBACK.
_SPOOL = const(3)
_OPTIONS = const(4)
_BYTES = const(5)  # The entry has borrowed so much RAM.
_FIRST = const(6)  # The messages are numbered from here.
_SENT_AT = const(7)  # This is in ticks, for the timeout.
_UPTIME = const(8)  # This is in seconds, for the stamps.
_SAFE = const(9)  # So many are stored, here or there.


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
        for backlog in stored:
            spool: Any = self._router.destinations[backlog.id]
            is_only_for_uplink = len(stored) == 1 and spool.leads_up and stored[backlog] & 3
            if is_only_for_uplink and self._may_send(message, spool):
                self._enter_message(message, spool, stored[backlog])
                try:
                    spool.connection.forward(message, True)
                except SHORTAGES:  # No answer would come, and the spool would wait for it.
                    spool.connection.starve()
                return True
            if spool.leads_up and self._entries:
                self._make_way(spool)
        return False

    def take_run(self, run: "FastPath", client: Any) -> bool:
        """Send the fast path's run ahead, or return False to have it routed."""
        spool, size = run.spool, run.stop - run.start + 4 * run.count + _RUN_BYTES
        if not (self._has_room(size) and spool.may_send_run_ahead(run.count, size)):
            return False
        entry = [run.keep(), client, run.acknowledgements[: 4 * run.count], spool]
        entry += run.spool_options, size
        self._enter(entry, run.count)
        spool.connection.forward_run(run, entry[_FIRST])
        return True

    def on_stored(self, spool: object, first: int, last: int) -> None:
        """Take a neighbour's word for its messages in a range of numbers."""
        for entry in self._entries:
            if entry[_SPOOL] is spool and first <= entry[_FIRST] + entry[_SAFE] <= last:
                entry[_SAFE] = min(last + 1 - entry[_FIRST], len(entry[_ANSWERS]) >> 2)
        while self._entries and _is_safe(self._entries[0]):
            self._answer(self._entries[0])

    def finish(self) -> None:
        """Store what is still in doubt, and acknowledge it after the commit."""
        while self._entries:
            entry = self._entries[0]
            if _is_safe(entry):
                self._answer(entry)
                continue
            message, spool = entry[_MESSAGES][entry[_SAFE]], entry[_SPOOL]
            self._number(message, entry[_FIRST] + entry[_SAFE], entry[_UPTIME])
            # Behind a later number the neighbour's mark would cover it, and so lose it.
            is_in_order = spool.backlog.newest == spool.newest_known
            if is_in_order and not message.stamp:
                message.stamp = stamp.make(*stamp.read(message, self._router.clock))
            keepers = {spool.backlog: entry[_OPTIONS] | SENT_AHEAD * is_in_order}
            try:
                self._router.store.add(message, keepers)
            except StoreError:
                entry[_CLIENT].refuse(FULL, "store_full")  # It keeps the message.
            entry[_SAFE] += 1
            if is_in_order:
                spool.newest_known = spool.backlog.newest
            spool.wake()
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

    def _has_room(self, size: int) -> bool:
        router = self._router
        if self.is_due or router.clock.uptime < self._rests_until:
            return False
        is_within = self._borrowed + size <= _BUFFERS_MAX * router.limits.buffer_bytes
        return is_within and size <= router.memory.spare()

    def _may_send(self, message: Message, spool: Any) -> bool:
        is_awaited = message.asker is not None
        return is_awaited and self._has_room(ram_bytes(message)) and spool.may_send_ahead(message)

    def _make_way(self, spool: object) -> None:
        """Store what is in doubt for a spool, so that the next message cannot overtake it."""
        for entry in self._entries:
            if entry[_SPOOL] is spool and not _is_safe(entry):
                return self.finish()

    def _enter_message(self, message: Message, spool: Any, options: int) -> None:
        answer = pack(">BBH", 0x40, 2, message.packet_id)
        entry: list[Any] = [(message.own(),), message.asker, answer, spool]
        entry += options, ram_bytes(message)
        self._number(message, 0, self._router.clock.uptime)  # This may need heap, so it is first.
        self._enter(entry, 1)
        message.seq = entry[_FIRST]

    def _enter(self, entry: list[Any], count: int) -> None:
        """Number an entry's messages, fill it in from _FIRST on, and await their answers."""
        router = self._router
        first = router.store.take_seq(count) + 1 - count
        entry += first, router.clock.now, router.clock.uptime, 0
        # A MemoryError here ends the client's connection, so the count then no longer matters.
        entry[_CLIENT].answers_owed += 1
        self._entries.append(entry)
        self._borrowed += entry[_BYTES]
        router.memory.owe(entry[_BYTES])
        self.is_due = True  # If the next line fails, no later message may overtake these.
        entry[_SPOOL].ahead += list(range(first, first + count))
        self.is_due = False

    def _number(self, message: Message, seq: int, uptime: int) -> None:
        """Give a message what the store would have given it."""
        clock = self._router.clock
        message.seq, message.boot, message.uptime = seq, clock.boot, uptime
        message.date = clock.boot_date and clock.boot_date + uptime

    def _answer(self, entry: list[Any]) -> None:
        client = entry[_CLIENT]
        if client.is_open:
            client.send(entry[_ANSWERS], True)
        client.answers_owed -= 1
        self._entries.pop(0)
        self._borrowed -= entry[_BYTES]
        self._router.memory.repay(entry[_BYTES])


def _is_safe(entry: list[Any]) -> bool:
    return bool(4 * entry[_SAFE] == len(entry[_ANSWERS]))
