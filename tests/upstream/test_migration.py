"""A bridge's notes move from upstreams.db into its store, once."""

import sqlite3
from binascii import crc32

import pytest

from midge.errors import StoreError
from midge.message import Message
from midge.settings import normalise
from midge_host.upstream.migration import take_over_notes
from midge_host.upstream.spools import BridgeSpool
from tools.kit.rig import Rig

NOTES = [
    ("", "fact", b"identity", 7),
    ("up", "fact", b"identity", 0xABC),
    ("up", "fact", b"mark", 5),
    ("up", "filter", b"set/\xfd", 3),
    ("up", "mirrored", b"set/a", crc32(b"old") + 1),
    ("up", "deposited", b"ours", 9),
    ("up", "contested", b"set/b", 12),
    ("up", "orphan", b"set/c", 1),
    ("up", "unsent", b"skipped", 1),
    ("up", "unsent", b"deleted", 2),
    ("other", "filter", b"other", 3),
]


def start(rig, folder):
    table = {"name": "up", "url": "mqtt://broker", "prefix": "site/", "preset": "home-assistant"}
    rig.power_cycle()
    take_over_notes(rig.node, folder, "up", "site/")
    table = normalise({"upstreams": [table]})["upstreams"][0]
    return BridgeSpool(rig.node, table | {"cbor": []})


def test_every_kind_of_note_is_taken_over_once(tmp_path):
    with sqlite3.connect(tmp_path / "upstreams.db") as database:
        database.execute("CREATE TABLE notes (upstream, kind, key, value)")
        database.executemany("INSERT INTO notes VALUES (?, ?, ?, ?)", NOTES)
        database.execute("CREATE TABLE owed (upstream, topic, payload, qos, retain, a, b, c)")
        owed = [(b"state", 1), (b"doorbell", 0)]
        database.executemany("INSERT INTO owed VALUES ('up', ?, x'31', 1, ?, x'', -1, x'')", owed)
    rig = Rig()
    for topic in "delivered", "skipped":
        rig.broker.publish(topic, "1", retain=True)

    spool = start(rig, tmp_path)
    assert (spool.facts.get("client id"), spool.translator.identity) == (b"midge%016x" % 0xABC, 7)
    assert spool.filters.values == {b"site/set/\xfd": 3}
    assert spool.heard.values == {b"set/a": spool.translator.checksum(Message(b"set/a", b"old"))}
    assert (spool.contested.get(b"set/b"), spool.notes.table("orphan").get(b"set/c")) == (12, 1)
    owed = spool.owed_topics(spool.facts.get("skipped from"), rig.node.store.last_seq())
    assert set(owed) == {b"", b"skipped", b"deleted"}
    assert (spool.state_of(b"state").payload, spool.state_of(b"doorbell")) == (b"1", None)

    spool.filters.clear()
    rig.run_until_idle()
    spool = start(rig, tmp_path)
    assert not spool.filters.values and spool.heard.values


def test_a_damaged_file_is_named_with_the_remedy(tmp_path):
    (tmp_path / "upstreams.db").write_bytes(b"nonsense" * 100)
    with pytest.raises(StoreError, match="it may be deleted"):
        start(Rig(), tmp_path)
