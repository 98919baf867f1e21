"""What a bridge must remember about its sessions upstream, apart from its spools.

It is a small SQLite file in the store's folder. Losing it costs no stored message: the bridge
then starts new sessions.
"""

import secrets
import sqlite3
from contextlib import suppress
from pathlib import Path

from midge.errors import StoreError
from midge.message import Message

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS notes (
    upstream TEXT, kind TEXT, key BLOB, value INTEGER, PRIMARY KEY (upstream, kind, key)
);
CREATE TABLE IF NOT EXISTS owed (
    upstream TEXT, topic BLOB, payload BLOB, qos INTEGER, retain INTEGER,
    properties BLOB, expiry INTEGER, stamp BLOB, PRIMARY KEY (upstream, topic)
);
"""


class Notes:
    """A dictionary of positive numbers that outlives the process. Reading it touches no disk."""

    def __init__(self, database: sqlite3.Connection, upstream: str, kind: str) -> None:
        self._database = database
        self._owner = upstream, kind
        query = "SELECT key, value FROM notes WHERE upstream = ? AND kind = ?"
        self.values: dict[bytes, int] = dict(database.execute(query, self._owner))

    def get(self, key: bytes) -> int:
        return self.values.get(key, 0)

    def put(self, key: bytes, value: int) -> None:
        """Set a value; 0 removes it."""
        if value == self.get(key):
            return
        row: tuple[object, ...] = (*self._owner, key)
        if value:
            self.values[key] = value
            statement, row = "REPLACE INTO notes VALUES (?, ?, ?, ?)", (*row, value)
        else:
            del self.values[key]
            statement = "DELETE FROM notes WHERE upstream = ? AND kind = ? AND key = ?"
        # A full disk is reported by the store, and must not stop the spool from draining.
        with suppress(sqlite3.OperationalError):
            self._database.execute(statement, row)

    def clear(self) -> None:
        for key in list(self.values):
            self.put(key, 0)


class PendingValues:
    """A message for each topic, which outlives a power cut once save() has returned."""

    def __init__(self, path: Path, upstream: str) -> None:
        self._database = sqlite3.connect(path)
        self._database.execute("PRAGMA synchronous = FULL")
        self._upstream = upstream
        self._changed: set[bytes] = set()
        self.messages: dict[bytes, Message] = {}
        rows = self._database.execute("SELECT * FROM owed WHERE upstream = ?", (upstream,))
        for _, topic, payload, qos, retain, *rest in rows:
            message = self.messages[topic] = Message(topic, payload, qos, bool(retain))
            message.properties, message.expiry, message.stamp = rest

    def put(self, message: Message) -> None:
        self.messages[message.topic] = message
        self._changed.add(message.topic)

    def discard(self, topic: bytes) -> None:
        if self.messages.pop(topic, None):
            self._changed.add(topic)

    def save(self) -> None:
        # As with Notes, a full disk must not stop the spool. The next call tries again.
        with suppress(sqlite3.OperationalError):
            with self._database as database:
                for topic in self._changed:
                    key = self._upstream, topic
                    database.execute("DELETE FROM owed WHERE upstream = ? AND topic = ?", key)
                    if m := self.messages.get(topic):
                        row = (*key, m.payload, m.qos, m.retain, m.properties, m.expiry, m.stamp)
                        database.execute("INSERT INTO owed VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
            self._changed.clear()

    def close(self) -> None:
        self.save()
        self._database.close()


class Memory:
    """One upstream's notes."""

    def __init__(self, folder: Path, upstream: str) -> None:
        path = folder / "upstreams.db"
        try:
            self._database = database = sqlite3.connect(path, isolation_level=None)
            database.executescript(_SCHEMA)
            self.facts = Notes(database, upstream, "fact")
            self.filters = Notes(database, upstream, "filter")  # subscribed to, with their levels
            self.echoes = Notes(database, upstream, "echo")  # digests, and how many are due
            self.mirrored = Notes(database, upstream, "mirrored")  # see Mirror
            self.confirmed = Notes(database, upstream, "deposited")  # see OwnRetained
            self.contested = Notes(database, upstream, "contested")  # see Inbound
            self.unsent = Notes(database, upstream, "unsent")  # see Spool
            self.orphans = Notes(database, upstream, "orphan")  # See Spool.
            self.pending = PendingValues(path, upstream)  # see History
            # The same at every start. Every broker takes an id of up to 23 letters and digits.
            self.client_id = f"midge{self._identity(self.facts):016x}"
            self.bridge_id = self._identity(Notes(database, "", "fact"))  # shared by all upstreams
        except sqlite3.Error as error:
            advice = "the spools are elsewhere, so it may be deleted"
            raise StoreError(f"cannot open {path}: {error}; {advice}") from None

    def _identity(self, facts: Notes) -> int:
        if not facts.get(b"identity"):
            facts.put(b"identity", secrets.randbits(62) + 1)
            self._database.execute("PRAGMA wal_checkpoint")
        return facts.get(b"identity")

    def close(self) -> None:
        self.pending.close()
        self._database.close()
