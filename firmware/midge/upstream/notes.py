"""What a node must remember about an upstream broker, apart from the spool.

The notes are small dictionaries in RAM. Each change is also a message in a backlog of their own,
so it shares the turn's commit, and the next start reads the dictionaries back.
"""

from binascii import crc32
from struct import pack, unpack_from

from midge.cbor import dumps, loads
from midge.compat import ON_MICROPYTHON, Any, const
from midge.core.kinds import NOTES
from midge.core.node import Node
from midge.errors import StoreError
from midge.message import Message
from midge.store.records import read_message

TOPICS_MAX = 32 if ON_MICROPYTHON else 200_000  # in a table that has an entry for each topic
_STALE_MAX = const(16)  # The backlog may hold this many changes, and two for each entry.
_ENTRY_BYTES = const(8)  # a topic's hash, and its number
_BUCKETS = const(32)
_BUCKET_BYTES = const(24 * _ENTRY_BYTES)


class Table:
    """A dictionary in which 0 means absent. When it is full, any entry gives way."""

    def __init__(self, name: str, notes: "Notes | None") -> None:
        self.name, self._notes = name, notes
        self.most = TOPICS_MAX
        self.values: dict[Any, Any] = {}
        self.unsaved: dict[object, None] = {}  # The store has older values for these keys.

    def get(self, key: object) -> Any:
        return self.values.get(key, 0)

    def put(self, key: object, value: object) -> None:
        values = self.values
        if value != values.get(key, 0):
            if len(values) >= self.most and key not in values:
                self.put(next(iter(values)), 0)
            if self._notes:
                self._notes.note_change(self, key)
            values[key] = value
            if not value:
                del values[key]

    def put_lazily(self, key: object, value: object) -> None:
        """As put(), for what Direct traffic changes. A new value stays in RAM until save()."""
        if not value or (key not in self.values and len(self.values) < self.most):
            self.put(key, value)
        elif self.values.get(key, value) != value:
            self.unsaved[key], self.values[key] = None, value

    def save(self, key: object) -> None:
        if self._notes and key in self.unsaved:
            self._notes.note_change(self, key)

    def clear(self) -> None:
        for key in list(self.values):
            self.put(key, 0)


class TopicTable:
    """A 31-bit number for each topic. Those that a table has no room for are known by a hash.

    Nothing gives way: if a topic's bucket is full too, its number is not kept.
    """

    def __init__(self, named: Table, buckets: Table) -> None:
        self.values, self._named, self._buckets = named.values, named, buckets

    def get(self, topic: bytes) -> Any:
        if topic in self.values or not self._buckets.values:
            return self._named.get(topic)
        _, bucket, at = self._find(topic)
        return at < len(bucket) and unpack_from("<i", bucket, at + 4)[0]

    def put(self, topic: bytes, number: int, is_lazy: bool = False) -> None:
        table, old = self._named, self.get(topic)
        if number == old:
            return
        key: object = topic
        value: object = number
        if topic not in self.values and (old or len(self.values) >= table.most):
            key, bucket, at = self._find(topic)
            if at == _BUCKET_BYTES:
                return
            entry = pack("<Ii", crc32(topic), number) if number else b""
            table, value = self._buckets, bucket[:at] + entry + bucket[at + _ENTRY_BYTES :] or 0
        if is_lazy and old and number:
            table.put_lazily(key, value)
        else:
            table.put(key, value)

    def save(self, topic: bytes) -> None:
        self._named.save(topic)
        if self._buckets.unsaved and topic not in self.values and self.get(topic):
            self._buckets.save(self._find(topic)[0])

    def clear(self) -> None:
        self._named.clear()
        self._buckets.clear()

    def _find(self, topic: bytes) -> tuple[int, bytes, int]:
        """Return a bucket's key, the bucket, and the topic's place in it or else its end."""
        tag = pack("<I", crc32(topic))
        bucket = self._buckets.get(tag[0] % _BUCKETS) or b""
        at = bucket.find(tag)
        return tag[0] % _BUCKETS, bucket, len(bucket) if at % _ENTRY_BYTES else at


class Notes:
    def __init__(self, node: Node, name: bytes) -> None:
        self._node, store = node, node.store
        self._tables: dict[str, Table] = {}
        self._changed: dict[tuple[Table, object], None] = {}
        found = [backlog for backlog in node.backlogs(NOTES) if backlog.name == name]
        self._backlog = backlog = found[0] if found else store.catalog.create(node.router.new_id())
        store.define(backlog, NOTES, name, b"", True)
        cursor = store.cursor(backlog.position)
        while record := cursor.read(backlog.newest):
            if backlog.options_in(record, cursor.seq) >= 0:
                table, key, value = self._read(record)
                table.values[key] = value
                if not value:
                    del table.values[key]

    def table(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = Table(name, self)
        return self._tables[name]

    def topic_table(self, name: str) -> TopicTable:
        return TopicTable(self.table(name), self.table(name + " by hash"))

    def note_change(self, table: Table, key: object) -> None:
        """This touches only RAM, so it may be called during routing."""
        if not self._changed:
            self._node.agenda.later(self.save)
        self._changed[table, key] = None

    def save(self) -> bool:
        """Have the next commit hold every change. Return False if there was none."""
        if not self._changed:
            return False
        try:
            self._write_changes()
        except StoreError:  # The store has reported it, and the spool must still drain.
            self._changed.clear()
        return True

    def _write_changes(self) -> None:
        for change in list(self._changed):
            self._write(*change)
            del self._changed[change]
            for _ in range(2):
                entries = sum([len(table.values) for table in self._tables.values()])
                if self._backlog.count > 2 * entries + _STALE_MAX:
                    self._retire_oldest()

    def _write(self, table: Table, key: object) -> None:
        change = Message(b"$note", dumps((table.name, key, table.get(key))), 1)
        self._node.store.add(change, {self._backlog: 1})
        table.unsaved.pop(key, None)

    def _read(self, record: memoryview) -> tuple[Table, object, object]:
        change, store = read_message(record), self._node.store
        name, key, value = loads(store.payload(change)) if store.is_intact(change) else ("", 0, 0)
        return self.table(name), key, value

    def _retire_oldest(self) -> None:
        """Let go of the oldest change, having written it again if it still holds."""
        backlog = self._backlog
        backlog.rewind()
        if record := backlog.next(self._node.store.last_seq(), 0, False):
            table, key, value = self._read(record)
            if key in table.unsaved or (value and value == table.get(key)):
                self._write(table, key)
            backlog.release(backlog.cursor.seq, True)
