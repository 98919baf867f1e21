"""What the specifications ask of a server. Clause numbers are those of MQTT 5."""

from tools.kit import packets
from tools.kit.packets import connect, frame, publish, subscribe, text
from tools.kit.rig import Rig

MALFORMED, PROTOCOL_ERROR = 0x81, 0x82
ALIAS = b"\x23\0\1"


def _with(properties, topic=b"a"):
    return publish(5, topic, properties=properties)


# After CONNECT: what is wrong, the bytes, and the reason in the DISCONNECT.
VIOLATIONS = [
    ("reserved type", b"\0\0", MALFORMED),
    ("five length bytes", b"\x30\xff\xff\xff\xff\x01", MALFORMED),
    ("second CONNECT", connect(), PROTOCOL_ERROR),
    ("CONNACK", frame(0x20, b"\0\0\0"), PROTOCOL_ERROR),
    ("SUBACK", frame(0x90, b"\0\1\0\0"), PROTOCOL_ERROR),
    ("PINGRESP", packets.PONG, PROTOCOL_ERROR),
    ("AUTH with no method", frame(0xF0), PROTOCOL_ERROR),
    ("PINGREQ flags", b"\xc1\0", MALFORMED),
    ("PINGREQ body", b"\xc0\1\0", MALFORMED),
    ("DISCONNECT flags", b"\xe2\0", MALFORMED),
    ("PUBACK flags", b"\x42\2\0\1", MALFORMED),
    ("PUBREL flags", b"\x60\2\0\1", MALFORMED),
    ("SUBSCRIBE flags", b"\x80" + subscribe(5, [b"a"])[1:], MALFORMED),
    ("UNSUBSCRIBE flags", b"\xa0" + packets.unsubscribe(5, b"a")[1:], MALFORMED),
    ("QoS 3", b"\x36" + publish(5, b"a", qos=1)[1:], MALFORMED),
    ("DUP at QoS 0", b"\x38" + publish(5, b"a")[1:], MALFORMED),
    ("packet id 0", publish(5, b"a", qos=1, packet_id=0), PROTOCOL_ERROR),
    ("short PUBACK", b"\x40\1\1", MALFORMED),
    ("PUBACK reason", b"\x40\3\0\1\x05", PROTOCOL_ERROR),
    ("PUBREL reason", b"\x62\3\0\1\x80", PROTOCOL_ERROR),
    ("DISCONNECT reason", b"\xe0\1\x8e", PROTOCOL_ERROR),
    ("expiry after none", frame(0xE0, b"\0\5\x11\0\0\0\1"), PROTOCOL_ERROR),
    ("topic past the end", frame(0x30, b"\0\x09a"), MALFORMED),
    ("empty topic", publish(5, b""), PROTOCOL_ERROR),
    ("+ in a topic", publish(5, b"a/+"), 0x90),
    ("# in a topic", publish(5, b"a#"), 0x90),
    ("NUL", publish(5, b"a\0"), MALFORMED),
    ("overlong NUL", publish(5, b"\xc0\x80"), MALFORMED),
    ("surrogate", publish(5, b"\xed\xa0\x80"), MALFORMED),
    ("beyond Unicode", publish(5, b"\xf4\x90\x80\x80"), MALFORMED),
    ("cut character", publish(5, b"\xe2\x82"), MALFORMED),
    ("unknown property", _with(b"\x7e\0"), MALFORMED),
    ("the mesh's stamp", _with(b"\x7f\0\1x"), MALFORMED),
    ("another packet's property", _with(b"\x21\0\1"), MALFORMED),
    ("repeated property", _with(b"\x01\0\x01\0"), PROTOCOL_ERROR),
    ("payload format 2", _with(b"\x01\2"), PROTOCOL_ERROR),
    ("property past its table", frame(0x30, b"\0\1a\2\x02\0\0\0\1"), MALFORMED),
    ("padded length", frame(0x30, b"\0\1a\x80\0"), MALFORMED),
    ("bad text in a property", _with(b"\x26" + text(b"k") + text(b"\xff")), MALFORMED),
    ("wildcard response topic", _with(b"\x08" + text(b"#")), PROTOCOL_ERROR),
    ("subscription id in PUBLISH", _with(b"\x0b\1"), PROTOCOL_ERROR),
    ("alias 0", _with(b"\x23\0\0"), 0x94),
    ("alias too high", _with(b"\x23\0\x09"), 0x94),
    ("unknown alias", _with(ALIAS, b""), PROTOCOL_ERROR),
    ("no filter", subscribe(5, []), PROTOCOL_ERROR),
    ("nothing to unsubscribe", frame(0xA2, b"\0\1\0"), PROTOCOL_ERROR),
    ("empty filter", subscribe(5, [b""]), MALFORMED),
    ("# not last", subscribe(5, [b"#/a"]), MALFORMED),
    ("+ in a level", subscribe(5, [b"a+"]), MALFORMED),
    ("reserved options", subscribe(5, [b"a"], 0x40), MALFORMED),
    ("subscription QoS 3", subscribe(5, [b"a"], 3), PROTOCOL_ERROR),
    ("retain handling 3", subscribe(5, [b"a"], 0x30), PROTOCOL_ERROR),
    ("subscription id 0", subscribe(5, [b"a"], 0, b"\x0b\0"), PROTOCOL_ERROR),
    ("shared No Local", subscribe(5, [b"$share/g/a"], 4), PROTOCOL_ERROR),
    ("too large", b"\x30\xff\xff\x7f", 0x95),
]


def _flagged(flags, version=5, tail=b""):
    body = text(b"MQTT") + bytes([version, flags, 0, 0]) + b"\0" * (version == 5)
    return frame(0x10, body + text(b"c") + tail)


# In place of a good CONNECT: the code in the CONNACK, or None for a silent close.
BAD_CONNECTS = [
    ("PUBLISH first", publish(4, b"a"), None),
    ("HTTP", b"GET / HTTP/1.1\r\n" * 5, None),
    ("protocol name", frame(0x10, text(b"MQTX") + b"\4\2\0\0\0\0"), None),
    ("version 6", _flagged(2, 6), 1),
    ("3.1.1 without an id or a clean session", connect(b"", 4, False), 2),
    ("3.1 without an id", connect(b"", 3), 2),
    ("3.1.1 reserved flag", _flagged(3, 4), None),
    ("3.1.1 password alone", _flagged(0x42, 4, text(b"p")), None),
    ("reserved flag", _flagged(3), MALFORMED),
    ("will QoS without a will", _flagged(0x0A), MALFORMED),
    ("will retain without a will", _flagged(0x22), MALFORMED),
    ("will QoS 3", connect(will=(b"a", b"", 6, b"")), MALFORMED),
    ("missing user name", _flagged(0x82), MALFORMED),
    ("trailing bytes", _flagged(2, 5, b"x"), MALFORMED),
    ("wildcard will", connect(will=(b"#", b"", 0, b"")), 0x90),
    ("will on $SYS", connect(will=(b"$SYS/a", b"", 0, b"")), 0x87),
    ("bad text in the id", connect(b"\xff"), MALFORMED),
    ("id too long", connect(b"x" * 257), 0x85),
    ("Receive Maximum 0", connect(properties=b"\x21\0\0"), PROTOCOL_ERROR),
    ("Maximum Packet Size 0", connect(properties=b"\x27\0\0\0\0"), PROTOCOL_ERROR),
    ("authentication method", connect(properties=b"\x15" + text(b"SCRAM")), 0x8C),
    ("authentication data alone", connect(properties=b"\x16" + text(b"x")), PROTOCOL_ERROR),
]


def case_each_violation_gets_its_reason_and_harms_nobody_else():
    rig = Rig()
    bystander = rig.connect()
    bystander.subscribe(b"#")
    for what, data, reason in VIOLATIONS:
        peer = rig.connect()
        peer.send(data)
        assert (peer.reason, peer.is_open) == (reason, False), (what, peer.reason)
    for what, data, code in BAD_CONNECTS:
        peer = rig.open()
        peer.send(data + publish(5, b"a"))
        assert (peer.code, peer.is_open) == (code, False), (what, peer.code)
    assert bystander.is_open and not bystander.take()
    assert sum(rig.counters.values()) == len(VIOLATIONS) + len(BAD_CONNECTS)


def case_earlier_versions_are_closed_without_a_word():
    rig = Rig()
    for data in (publish(4, b"+"), subscribe(4, [b"a"], 4), b"\x40\3\0\1\0", b"\xe0\1\0"):
        peer = rig.connect(version=4)
        assert peer.send(data) == [] and not peer.is_open


def case_mqtt_3_1_may_mark_a_subscribe_as_a_duplicate():
    rig, again = Rig(), b"\x8a" + subscribe(4, [b"a"])[1:]
    assert rig.connect(b"old", 3).send(again) == [(0x90, b"\0\1\1")]
    assert rig.connect(b"new", 4).send(again) == []


def case_versions_and_qos_mix_freely():
    rig = Rig(limits={"clients": 12})
    readers = []
    for version in (3, 4, 5):
        for qos in (0, 1, 2):
            readers.append((rig.connect(b"%d-%d" % (version, qos), version, durable=qos == 2), qos))
            assert readers[-1][0].subscribe(b"a", qos) == qos
    for version in (3, 4, 5):
        writer = rig.connect(b"writer", version)
        for qos in (0, 1, 2):
            writer.publish(b"a", b"x", qos)
            for reader, most in readers:
                assert [(m.payload, m.qos) for m in reader.take()] == [(b"x", min(qos, most))]


def case_properties_pass_intact_live_queued_and_retained():
    pairs = b"\x26" + text(b"k") + text(b"2") + b"\x26" + text(b"k") + text(b"1")
    properties = b"\x01\1\x03" + text(b"text/plain") + pairs + b"\x08\0\1r\x09\0\2\0\xff"
    rig = Rig()
    live, away = rig.connect(), rig.connect(b"away", durable=True)
    for peer in (live, away):
        peer.subscribe(b"a")
    away.hang_up()
    live.publish(b"a", b"x", 1, True, properties)
    assert live.take()[0].properties == properties
    rig.power_cycle()
    late = rig.connect()
    late.subscribe(b"a")
    for peer in (late, rig.connect(b"away", durable=True)):
        assert [m.properties for m in peer.take()] == [properties]


def case_qos_2_is_routed_once_however_often_it_is_sent():
    rig = Rig()
    reader, writer = rig.connect(b"r", durable=True), rig.connect(b"w", durable=True)
    reader.subscribe(b"a", 2)
    reader.hang_up()
    writer.acknowledges = False
    data = publish(5, b"a", b"once", 2, packet_id=7)
    assert writer.send(data) == [(0x50, b"\0\7")]
    rig.power_cycle()
    writer = rig.connect(b"w", durable=True)
    assert writer.send(b"\x3c" + data[1:]) == [(0x50, b"\0\7"), (0x70, b"\0\7")]
    assert writer.send(b"\x62\2\0\7") == [(0x70, b"\0\7\x92")]
    assert rig.connect(b"r", durable=True).payloads() == [b"once"]


def case_what_was_in_flight_is_resent_under_its_own_id():
    rig = Rig()
    reader = rig.connect(b"r", durable=True)
    reader.acknowledges = False
    reader.subscribe(b"a", 2)
    for qos in (1, 2, 2):
        rig.connect(b"w").publish(b"a", b"", qos)
    first = reader.take()
    assert [m.duplicate for m in first] == [False] * 3
    reader.send(packets.acknowledge(packets.PUBREC, first[1].packet_id))
    rig.power_cycle()
    reader = rig.connect(b"r", durable=True)
    assert reader.answers[1] == (0x62, packets.acknowledge(packets.PUBREL, first[1].packet_id)[2:])
    resent = [(m.packet_id, m.duplicate) for m in reader.take()]
    assert resent == [(first[0].packet_id, True), (first[2].packet_id, True)]


def case_receive_maximum_holds_in_both_directions():
    rig = Rig()
    reader, writer = rig.connect(properties=b"\x21\0\2"), rig.connect()
    reader.acknowledges = writer.acknowledges = False
    reader.subscribe(b"a")
    for _ in range(5):
        writer.publish(b"a")
    sent = reader.take()
    assert len(sent) == 2
    reader.send(packets.acknowledge(packets.PUBACK, sent[0].packet_id))
    assert len(reader.take()) == 1
    assert writer.properties[:3] == b"\x21\0\x10"


def case_earlier_versions_may_have_the_usual_twenty_in_flight():
    for durable in (False, True):
        writer = Rig(limits={"window": 8, "buffer_bytes": 768}).connect(b"w", 4, durable=durable)
        answers = writer.send(b"".join([publish(4, b"a", b"", 2, True, n + 1) for n in range(20)]))
        assert [first for first, _ in answers] == [0x50] * 20 + [0x70] * 20


def case_aliases_work_in_both_directions():
    rig = Rig()
    reader, writer = rig.connect(properties=b"\x22\0\1\x27\0\0\0\x40"), rig.connect()
    reader.subscribe(b"#", 0)
    writer.publish(b"never/sent", bytes(100), 0)
    writer.publish(b"a", b"", 0, properties=ALIAS)
    writer.publish(b"", b"", 0, properties=ALIAS)
    writer.publish(b"b", b"", 0, properties=ALIAS)
    writer.publish(b"", b"", 0, properties=ALIAS)
    writer.publish(b"a", b"", 0)
    seen = [(m.topic, m.properties) for m in reader.take()]
    assert seen == [(b"a", ALIAS), (b"", ALIAS), (b"b", b""), (b"b", b""), (b"", ALIAS)]


def case_subscription_options_and_identifiers():
    rig = Rig()
    peer = rig.connect()
    peer.publish(b"a/b", b"kept", 1, True)
    for options, count in ((0x20, 0), (0x10, 0), (0x00, 1)):
        peer.subscribe(b"a/+", options, b"\x0b\5")
        assert [(m.retain, m.properties) for m in peer.take()] == [(True, b"\x0b\5")] * count
    peer.subscribe(b"a/#", 0x19, b"\x0b\x81\1")
    assert len(peer.take()) == 1
    peer.publish(b"a/b", b"new", 1, True)
    (message,) = peer.take()
    assert message.retain and message.qos == 1
    assert message.properties in (b"\x0b\5\x0b\x81\1", b"\x0b\x81\1\x0b\5")
    peer.subscribe(b"mine", 0x05)
    assert peer.publish(b"mine") == 0x10 and not peer.take()
    assert (peer.unsubscribe(b"mine"), peer.unsubscribe(b"mine")) == (0, 0x11)


def case_messages_and_sessions_expire():
    rig = Rig()
    options = {"clean": False, "properties": b"\x11\0\0\0\x0a"}
    reader, writer = rig.connect(b"r", **options), rig.connect()
    reader.subscribe(b"a")
    reader.hang_up()
    writer.publish(b"a", b"lasting", 1, False, b"\x02\0\0\0\x3c")
    writer.publish(b"a", b"brief", 1, True, b"\x02\0\0\0\2")
    rig.wait(9)
    reader = rig.connect(b"r", **options)
    reader.subscribe(b"a")
    assert [(m.payload, m.properties) for m in reader.take()] == [(b"lasting", b"\x02\0\0\0\x33")]
    reader.hang_up()
    rig.wait(12)
    assert not rig.connect(b"r", **options).present


def case_a_will_is_published_only_when_it_should_be():
    rig = Rig()
    watcher = rig.connect()
    watcher.subscribe(b"gone")
    will, delayed = (b"gone", b"bye", 2, b""), (b"gone", b"bye", 2, b"\x18\0\0\0\5")
    for ending, count in ((packets.GOODBYE, 0), (b"\xe0\1\4", 1), (b"\0\0", 1)):
        rig.connect(b"c", will=will).send(ending)
        assert len(watcher.take()) == count
    first = rig.connect(b"c", will=will)
    rig.connect(b"c", will=delayed, durable=True).hang_up()
    first.send()
    assert first.reason == 0x8E and len(watcher.take()) == 1
    rig.wait(4)
    rig.connect(b"c", will=delayed, durable=True).hang_up()  # back in time
    rig.wait(5)
    assert not watcher.take()
    rig.wait(1)
    assert watcher.payloads() == [b"bye"]


def case_keepalive_is_enforced_and_can_be_capped():
    rig = Rig(limits={"keepalive_seconds": 20})
    old, brisk, capped = rig.connect(version=4), rig.connect(keepalive=10), rig.connect()
    assert b"\x13\0\x14" in capped.properties
    rig.wait(15)
    assert brisk.is_open
    rig.wait(2)
    brisk.send()
    assert brisk.reason == 0x8D and capped.is_open
    rig.wait(100)
    assert old.is_open and not capped.is_open


def _member(rig, name, qos=1, **options):
    peer = rig.connect(name, **options)
    assert peer.subscribe(b"$share/g/job/+", qos) == qos
    return peer


def case_a_group_takes_turns_and_each_group_gets_everything():
    rig = Rig()
    writer = rig.connect()
    writer.publish(b"job/old", b"retained", 1, True)
    one, two, other = _member(rig, b"one", 0), _member(rig, b"two", version=4), rig.connect()
    other.subscribe(b"$share/h/job/+", 2, b"\x0b\x09")
    for number in range(10):
        writer.publish(b"job/new", b"%d" % number)
    ones, twos = one.take(), two.take()
    assert [m.qos for m in ones + twos] == [0] * 5 + [1] * 5
    assert sorted(int(m.payload) for m in ones + twos) == list(range(10))
    assert [m.properties for m in other.take()] == [b"\x0b\x09"] * 10
    assert (one.unsubscribe(b"$share/g/job/+"), one.unsubscribe(b"$share/g/job/+")) == (0, 0x11)
    writer.publish(b"job/new")
    writer.publish(b"job/new")
    assert (len(one.take()), len(two.take())) == (0, 2)
    for peer in (two, other):
        peer.hang_up()
    assert writer.publish(b"job/new") == 0x10 and rig.node.router.trie.count == 0
    for wrong in (b"$share", b"$share/g", b"$share//a", b"$share/+/a", b"$share/g/"):
        assert writer.subscribe(wrong) == 0x8F


def case_a_group_prefers_who_is_there_and_outlives_a_power_cut():
    rig = Rig()
    _member(rig, b"away", durable=True).hang_up()
    here = _member(rig, b"here")
    for _ in range(4):
        here.publish(b"job/a")
    assert len(here.take()) == 4
    rig.power_cycle()
    assert rig.connect().publish(b"job/a", b"saved") == 0
    rig.power_cycle()
    assert rig.connect(b"away", durable=True).payloads() == [b"saved"]


def case_a_member_that_reuses_a_recovered_id_shares_it_with_nobody():
    rig = Rig()
    for name in (b"1", b"2", b"3"):
        rig.connect(name, durable=name != b"2")
    rig.power_cycle()
    member = rig.connect(b"member")
    rig.broker.server.table.remove(rig.broker.server.sessions[b"3"])
    member.subscribe(b"$share/g/a")
    stranger = rig.connect()
    stranger.publish(b"a")
    assert (len(member.take()), len(stranger.take())) == (1, 0)


def case_a_shared_and_a_plain_subscription_keep_the_higher_qos():
    for shared_qos in (0, 1):
        rig = Rig()
        reader, writer = _member(rig, b"r", shared_qos, durable=True), rig.connect()
        reader.subscribe(b"job/#", 1 - shared_qos)
        reader.room = 0
        writer.publish(b"job/a", bytes(3000))  # so large that either copy has to be stored
        reader.hang_up()
        assert [m.qos for m in rig.connect(b"r", durable=True).take()] == [1]


def case_a_shared_and_a_plain_subscription_keep_to_receive_maximum():
    rig = Rig()
    reader = _member(rig, b"r", properties=b"\x21\0\1")
    reader.subscribe(b"job/#")
    reader.acknowledges = False
    rig.connect().publish(b"job/a")
    assert len(reader.take()) == 1


def case_retained_messages_in_flight_are_resent_before_newer_ones():
    for qos in (1, 2):
        rig = Rig()
        writer, reader = rig.connect(), rig.connect(b"r", durable=True)
        topics = [b"a/%02d" % number for number in range(40)]
        for topic in topics:
            writer.publish(topic, b"old", qos, True)
        reader.acknowledges = False
        reader.subscribe(b"a/#", qos)
        first = reader.take()
        reader.send(first[0].answer())
        first = first[1:] + reader.take()
        writer.publish(first[0].topic, b"live", qos)
        reader.hang_up()
        again = rig.connect(b"r", durable=True).take()
        resent = [m for m in again if m.duplicate and m.retain]
        assert {m.packet_id: m.topic for m in resent} == {m.packet_id: m.topic for m in first}
        assert [m.payload for m in again] == [b"old"] * 39 + [b"live"]
        assert rig.connect(b"r", durable=True).take() == []
