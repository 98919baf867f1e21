"""What a bridge adds to the home-assistant preset, under which an old event becomes history.

Here old state goes under the history prefix too, so that it is not replayed. A state's topic
also gets its newest value: before the backlog if that is already on the bridge, or else when the
board has stopped sending old ones. That value is pending, and is noted until the broker has it.
"""

from midge.forward import stamp
from midge.message import Message
from midge.store.records import read_message
from midge.upstream.spool import Spool

_QUIET_MS = 2000
_RECORDS_PER_TURN = 1024


class History:
    def __init__(self, spool: Spool) -> None:
        self._spool, self._clock = spool, spool.node.clock
        self._is_state, self._is_old = spool.translator.is_state, spool.translator.is_old
        self._pending = spool.notes.table("pending")
        for topic, (_, _, is_retained, *_) in list(self._pending.values.items()):
            if not (is_retained or self._is_state(topic)):
                self._pending.put(topic, 0)

    def start(self) -> None:
        """Begin a connection, with a rewound spool."""
        self._told: dict[bytes, int] = {}  # For each topic, the number of a value that went ahead.
        self._unsent = dict.fromkeys(self._pending.values)
        self._ahead = self._spool.node.store.cursor(self._spool.backlog.cursor.seq)
        self._has_looked_ahead = False
        self._old_at = self._clock.now - _QUIET_MS  # when the last old state passed

    def prepare(self, owed: dict[bytes, None]) -> bool:
        """Read on through the spool, and return True until its end has been seen."""
        backlog, cursor = self._spool.backlog, self._ahead
        for _ in range(0 if self._has_looked_ahead else _RECORDS_PER_TURN):
            if not (record := cursor.read(backlog.newest)):
                break
            if backlog.options_in(record, cursor.seq) >= 0:
                message = read_message(record, self._clock)
                if (message.topic in self._unsent or self._is_old(message)) and self._keep(message):
                    self._told[message.topic] = message.seq
        else:
            if not self._has_looked_ahead:
                return True
        is_quiet = self._clock.now - self._old_at >= _QUIET_MS and not backlog.unread()
        if is_quiet or not self._has_looked_ahead:
            owed |= self._unsent
            self._unsent, self._has_looked_ahead = {}, True
        return False

    def takes(self, message: Message) -> bool:
        """Tell whether a message that is about to be sent goes to the history."""
        is_state = message.retain or self._is_state(message.topic)
        if not (is_state and 0 < message.seq <= self._told.get(message.topic, 0)):
            if not self._is_old(message):
                if is_state:
                    self._pending.put(message.topic, 0)
                    self._unsent.pop(message.topic, None)
                return False
            if self._keep(message):
                self._old_at = self._clock.now
        return True

    def state_of(self, topic: bytes) -> Message | None:
        if not (fields := self._pending.get(topic)):
            return None
        state = Message(topic, *fields[:3])
        state.properties, state.expiry, state.stamp = fields[3:]
        return state

    def on_state_sent(self, state: Message) -> None:
        if self._pending.get(state.topic) == self._fields(state):
            self._pending.put(state.topic, 0)

    def _keep(self, message: Message) -> bool:
        if is_state := message.retain or self._is_state(message.topic):
            self._pending.put(message.topic, self._fields(message))
            self._unsent[message.topic] = None
        return is_state

    def _fields(self, message: Message) -> list[object]:
        origin = stamp.make(*stamp.read(message, self._clock))
        payload = self._spool.node.store.payload(message)
        return [payload, message.qos, message.retain, message.properties, message.expiry, origin]
