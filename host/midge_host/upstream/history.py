"""The home-assistant preset, for consumers that treat whatever arrives as live.

An old reading goes under the history prefix. Its topic gets only the newest one: before the
backlog if that is already on the bridge, or else when the board has stopped sending old ones.
That newest value is pending, and stays on disk until the broker has it.
"""

from midge.compat import ticks_diff
from midge.core.node import Node
from midge.forward import stamp
from midge.forward.forwarder import GAP
from midge.message import Message
from midge.store.backlog import Backlog
from midge.store.log import Cursor
from midge.store.records import read_message
from midge_host.upstream.memory import PendingValues
from midge_host.upstream.spools import in_full, keeping_stamp

_QUIET_MS = 2000
_RECORDS_PER_TURN = 1024
_TOPICS_MAX = 100_000  # Beyond these, an old reading goes only to the history.


class History:
    def __init__(
        self, node: Node, backlog: Backlog, pending: PendingValues, after_seconds: int
    ) -> None:
        self._node = node
        self._backlog = backlog
        self._after_seconds = after_seconds
        self._pending = pending  # the newest value, for the topic itself
        self._unsent: set[bytes] = set()  # of those, on this connection
        self._told: dict[bytes, int] = {}  # topic -> number of a spooled value that went ahead
        self._ahead: Cursor | None = None
        self._old_at: int | None = None  # when the last old message passed

    def start(self) -> None:
        """Begin a connection, with a rewound spool."""
        self._told.clear()
        self._unsent = set(self._pending.messages)
        self._ahead = self._node.store.cursor(self._backlog.cursor.seq)
        self._old_at = None

    def look_ahead(self) -> bool:
        """Read on through the spool. Return False once its end has been seen."""
        cursor = self._ahead
        if not cursor:
            return False
        for _ in range(_RECORDS_PER_TURN):
            record = cursor.read(self._backlog.newest)
            if not record:
                self._ahead = None
                return False
            if self._backlog.options_in(record, cursor.seq) >= 0:
                message = read_message(record, self._node.clock)
                is_pending = message.topic in self._unsent or self._is_old(message)
                if is_pending and self._keep_pending(in_full(self._node, message)):
                    self._told[message.topic] = message.seq
        return True

    def is_due(self) -> bool:
        """Tell whether a value is to be sent on its own topic now."""
        if not self._unsent or self._old_at is None:
            return bool(self._unsent)
        is_quiet = ticks_diff(self._node.clock.now, self._old_at) >= _QUIET_MS
        return is_quiet and not self._backlog.unread()

    def take_pending(self) -> Message:
        """Return a value to send. Until on_done() is called, each new connection sends it again."""
        return self._pending.messages[self._unsent.pop()]

    def on_done(self, message: Message) -> None:
        if self._pending.messages.get(message.topic) is message:
            self._pending.discard(message.topic)

    def takes(self, message: Message) -> bool:
        """Tell whether a message that is about to be sent belongs in the history."""
        if 0 < message.seq <= self._told.get(message.topic, 0):
            return True
        if not self._is_old(message):
            self._pending.discard(message.topic)
            self._unsent.discard(message.topic)
            return False
        self._keep_pending(message)
        self._old_at = self._node.clock.now
        return True

    def _keep_pending(self, message: Message) -> bool:
        has_room = (
            message.topic in self._pending.messages or len(self._pending.messages) < _TOPICS_MAX
        )
        if has_room:
            self._pending.put(keeping_stamp(self._node, message))
            self._unsent.add(message.topic)
        return has_room

    def _is_old(self, message: Message) -> bool:
        clock = self._node.clock
        date = stamp.read(message, clock)[2]
        is_reading = not message.topic.startswith(GAP)
        return is_reading and (not date or clock.date() - date > self._after_seconds)
