"""Topics of which a link sends only the newest value.

A cursor runs ahead of the spool's own and notes each such topic's last
message. Nothing extra is stored, so it also works on what a restart finds.
"""

from midge.compat import const
from midge.message import Message
from midge.store.backlog import Backlog
from midge.store.records import topic_of
from midge.store.store import Store
from midge.topics.filters import EITHER, compile_filter
from midge.topics.trie import Trie

_TOPICS_MAX = const(64)  # Topics beyond this many send every value.
_STRIDE = const(4)  # A step reads this many records, so that looking ahead outruns publishing.


class StateTopics:
    def __init__(self, store: Store, backlog: Backlog, texts: list[str]) -> None:
        self._backlog, self._cursor = backlog, store.cursor(backlog.cursor.seq)
        self._newest: dict[bytes, int] = {}
        self._filters = Trie()
        for text in texts:
            self._filters.add(compile_filter(text.encode(), EITHER), 0, 0)

    def look_ahead(self) -> bool:
        """Take a step. Return False once the end of the spool has been reached."""
        backlog, cursor, newest = self._backlog, self._cursor, self._newest
        if cursor.seq < backlog.cursor.seq:
            cursor.jump(backlog.cursor.seq)
        for _ in range(_STRIDE):
            record = cursor.read(backlog.newest)
            if not record:
                return False
            # A Direct message may yet give way, so it supersedes only other Direct ones.
            options = backlog.options_in(record, cursor.seq)
            topic = topic_of(record) if options >= 0 else b""
            if topic and self._filters.match(topic, 0, len(topic)):
                key = topic + (b"\1" if options & 3 else b"\0")
                if key in newest or len(newest) < _TOPICS_MAX:
                    newest[key] = cursor.seq
        return True

    def is_superseded(self, message: Message) -> bool:
        last = 0
        for key in message.topic + b"\1", message.topic + b"\0":
            seq = self._newest.get(key, 0)
            if seq <= message.seq:
                self._newest.pop(key, 0)
            elif key[-1] or not self._backlog.options & 3:
                last = seq
        return last > 0
