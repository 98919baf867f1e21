"""Takes over an upstream's notes from upstreams.db, where the first release kept them.

That happens once for each upstream. The file is only read.
"""

from contextlib import closing
from pathlib import Path

from midge.core.node import Node
from midge.errors import StoreError
from midge.upstream.notes import Notes
from midge.upstream.spool import LOST, SKIPPED_FROM


def take_over_notes(node: Node, folder: Path, name: str, prefix: str) -> None:
    path, notes = folder / "upstreams.db", Notes(node, name.encode())
    facts = notes.table("fact")
    if facts.get("client id") or not path.exists():
        return
    import sqlite3  # No later start needs it.

    try:
        with closing(sqlite3.connect(path)) as database:
            query = "SELECT upstream, kind, key, value FROM notes WHERE upstream IN (?, '')"
            rows = database.execute(query, (name,)).fetchall()
            pending = database.execute("SELECT * FROM owed WHERE upstream = ?", (name,)).fetchall()
    except sqlite3.Error as error:
        advice = "the spools are elsewhere, so it may be deleted"
        raise StoreError(f"cannot open {path}: {error}; {advice}") from None
    client_id = b""
    for upstream, kind, key, value in rows:
        match kind, key:
            case "fact", b"identity" if upstream:
                client_id = b"midge%016x" % value
            case "fact", b"identity" | b"restoring":
                facts.put(LOST if upstream else "identity", value)
            case "filter", _:
                notes.table(kind).put(prefix.encode() + key, value)
            case "echo", _:
                notes.table(kind).put(key.hex().encode(), value)
            case "mirrored", _:  # That was a CRC-32, plus one.
                notes.table("heard").put(key, value - 1 >> 2 | 1)
            case "contested" | "orphan", _:
                notes.table(kind).put(key, value)
            case "unsent", _:  # The spool may have skipped a value (1) or a deletion (2).
                local = node.router.retainer.get(key)
                first = local.seq if local else node.store.last_seq()
                facts.put(SKIPPED_FROM, min(facts.get(SKIPPED_FROM) or first, first))
                notes.table("deleted").put(key, int(value == 2 and not local))
    for _, topic, payload, qos, retain, *rest in pending:
        notes.table("pending").put(topic, [payload, qos, bool(retain), *rest])
    facts.put("client id", client_id)  # This is stored last, and says that the work is done.
    notes.save()
    node.store.commit()
