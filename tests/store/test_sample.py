"""sample_v1/ is a store of format 1 with every kind of record. Every later release must open it.

sample_v2/ has what format 2 adds. Never regenerate either: for a new format, add another folder.
"""

import shutil
import struct
import zlib
from pathlib import Path

from midge import cbor
from midge.store.summary import Summary
from midge_host.cli.export.store_folder import open_folder
from tools.kit.processes import run_micropython
from tools.kit.rig import Rig

SAMPLE = Path(__file__).with_name("sample_v1")
FOREVER = b"\xff" * 4
PEER_LIMITS = struct.pack("<4I", 67584, 2048, 250, 32)
RETRIES = {"max_redeliveries": 5, "ttl": 1_000_000_000, "window": 4}
# By kind and name: settings, marks, the first bytes of each payload, and each filter with its
# options and subscription identifier.
BACKLOGS = {
    b"S away": (FOREVER, [], [b"first", b"once", b"012345678", b"from afar"], {b"a/\xfc": (5, 0)}),
    b"S sender": (FOREVER, [7], [], {}),
    b"S picky": (FOREVER, [0x10000 + 4146], [b"skipped"], {b"p/\xfd": (0x1A, 42)}),
    b"S member": (FOREVER, [], [b"shared"], {b"\xfe$share/crew/task": (5, 0)}),
    b"S bound": (FOREVER, [], [], {b"\xfe\0$queue/retries": (1, 0)}),
    b"S $vpn/acme/lamp": (
        FOREVER + b"ann",
        [],
        [b"on"],
        {b"$vpn/acme/\xfc/\xfd": (5, 0), b"$vpn/acme$/$SYS/x": (5, 0)},
    ),
    b"Q $queue/jobs": (
        {"max_redeliveries": 3},
        [],
        [b"work"],
        {b"$queue/jobs": (1, 0), b"job/\xfc/\xfd": (1, 0), b"\xfejob/test": (1, 0)},
    ),
    b"Q $queue/retries": (
        RETRIES,
        [4149 * 256 + 1],
        [b"tried"],
        {b"$queue/retries": (1, 0), b"retry": (1, 0)},
    ),
    b"Q $queue/dead": (
        {"for_dead": True, "quota": 1 << 21},
        [],
        [b"rejected"],
        {b"$queue/dead": (1, 0)},
    ),
    b"Q $queue/audit": (
        {"endpoint": b"login", "dead": ""},
        [],
        [b"ann"],
        {b"$queue/audit": (1, 0), b"login": (1, 0)},
    ),
    b"R $replay": (b"0", [], [b"work", b"skipped"], {b"job/\xfd": (0, 0)}),
    b"U uplink": (PEER_LIMITS, [0xCAFE, 70000], [b"up", b"direct", b""], {b"reading": (0x21, 0)}),
    b"D shed": (PEER_LIMITS, [0xB007, 9], [b"open", b""], {b"valve/\xfc": (0x21, 3)}),
    b"B cloud": (b"", [], [b"7", b"kept"], {b"shed/\xfd": (0x21, 0)}),
}


def test_the_sample_is_laid_out_as_documented_and_holds_every_kind_of_record():
    kinds, flags, origins = set(), 0, set()
    for path in SAMPLE.iterdir():
        data = path.read_bytes()
        magic, checksum, version, by_checkpoint, _, _, erases, complement, source = (
            struct.unpack_from("<4sIBBHIiiI", data)
        )
        if magic != b"Midg":
            origins.add("retired" if magic == bytes(4) else "unused")
            continue
        assert (checksum, version, complement) == (zlib.crc32(data[8:34]), 1, ~erases)
        origins.add("copy" if source else "checkpoint" if by_checkpoint else "head")
        at = 34
        while (size := int.from_bytes(data[at : at + 2], "little")) not in (0, 0xFFFF):
            record, at = data[at : at + size], at + size
            if zlib.crc32(record[:-4]).to_bytes(4, "little") != record[-4:]:
                kinds.add("torn")
                break
            kinds.add(min(record[2], 0x80))
            flags |= record[2] if record[2] & 0x80 else 0
            kinds.add({(1, 15): "short state", (8, 19): "given up"}.get((record[2], size)))
        kinds.add("sealed" if not size and at < len(data) else None)
    assert kinds >= {1, 2, 3, 4, 5, 6, 7, 8, 0x80, "short state", "given up", "torn", "sealed"}
    assert flags == 0xFF
    assert origins >= {"copy", "checkpoint", "retired"}


def test_the_sample_holds_every_kind_of_backlog():
    found = {}
    with open_folder(SAMPLE) as store:
        for backlog in store.backlogs:
            filters = store.node.router.trie.filters(backlog.id)
            found[backlog.kind + b" " + backlog.name] = (
                cbor.loads(backlog.settings) if backlog.kind == b"Q" else backlog.settings,
                list(backlog.marks),
                [bytes(message.payload[:9]) for message in store.messages([backlog], False)],
                {compiled: (options, tag) for compiled, options, tag in filters},
            )
    assert found == BACKLOGS


def test_the_sample_opens_with_all_that_it_holds(tmp_path):
    script = """
        import sys
        from tools.kit.packets import publish
        from tools.kit.rig import Rig

        settings = {"store": {"path": sys.argv[1]}, "messaging": True}
        rig = Rig(storage="files", uplink={"via": [], "export": ["reading"]}, **settings)
        events = [name for name in rig.counters if name.startswith("store/")]
        assert events == ["store/torn"], events

        def receive(name, text=None, resend=False):
            peer = rig.connect(name, durable=True)
            if text:
                peer.subscribe(text)
            if resend:
                peer.acknowledges = False
                peer.send(publish(5, b"a/3", b"once", 2, packet_id=7, duplicate=True))
            return [(m.topic, m.payload, b"text/plain" in m.properties) for m in peer.take()]

        assert [rig.node.backlogs(kind)[0].count for kind in (b"R", b"U", b"D")] == [2, 3, 2]
        assert receive(b"picky") == [(b"p/1", b"skipped", False)]
        assert receive(b"bound") == [(b"retry", b"tried", False)]
        rig.broker.publish("task", "next")
        assert receive(b"member") == [(b"task", b"shared", False), (b"task", b"next", False)]
        assert receive(b"sender", resend=True) == []
        rig.broker.publish("unwanted", "x")
        rig.broker.publish("job/test", "x")
        rig.broker.publish("a/6", "new")
        assert receive(b"away") == [
            (b"a/1", b"first", False),
            (b"a/3", b"once", True),
            (b"a/4", b"0123456789" * 300, False),
            (b"a/5", b"from afar", False),
            (b"a/6", b"new", False),
        ]
        assert receive(b"reader", b"#") == [(b"mode", b"auto", False)]
        assert receive(b"worker", b"$queue/jobs") == [(b"job/1", b"work", False)]
    """
    run_micropython(script, shutil.copytree(SAMPLE, tmp_path / "store"))


def test_the_sample_keeps_all_that_it_holds_through_every_cut_of_its_upgrade():
    def waiting(rig):
        return {backlog.name: backlog.count for backlog in rig.node.backlogs(b"S")}

    def cut(tear):
        images.append(tear(len(images)))

    images = []
    image = b"".join(path.read_bytes() for path in sorted(SAMPLE.iterdir()))
    rig = Rig(40, "disk", image, cut)
    before = waiting(rig)
    for number in range(40):
        rig.broker.publish("filler", b"%900d" % number, retain=True)
    rig.node.store.compact()
    assert len(images) > 60 and before[b"away"] == 4
    for image in images:
        life = Rig(40, "disk", image)
        assert waiting(life) == before
        payloads = [payload[:9] for payload in life.connect(b"away", durable=True).payloads()]
        assert payloads == BACKLOGS[b"S away"][2]


def test_the_sample_of_format_2_opens_with_all_that_it_holds(tmp_path):
    folder = shutil.copytree(SAMPLE.with_name("sample_v2"), tmp_path / "store")
    rig = Rig(storage="files", store={"path": str(folder), "size": 16 * 4096})
    log = rig.node.store.log
    kinds = {log.peek(index, at, 3)[2] for index in log.order for at, _ in log.records(index)}
    assert 0 in kinds and {kind & 0xE0 for kind in kinds} >= {0x40, 0x60}
    assert Summary(log).read(0)
    assert not rig.counters
    messages = rig.connect(b"away", durable=True).take()
    expected = [(b"t/%d" % (n % 3), b"%d" % n) for n in range(900) if n > 500 or n % 100 == 50]
    assert [(message.topic, message.payload) for message in messages] == expected
    reader = rig.connect(b"reader")
    reader.subscribe(b"t/#")
    assert reader.payloads() == [b"897"]
    rig.broker.close()
