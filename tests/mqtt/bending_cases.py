"""What real clients do beyond the specification, or beyond the usual."""

from struct import pack

from tests.mqtt.access_cases import HASH, login, user
from tools.flash.nor import Noise
from tools.kit import packets
from tools.kit.packets import connect, publish
from tools.kit.rig import Rig

SMALL = {"window": 8, "buffer_bytes": 1024}


def _burst(version, ids, duplicate=False):
    data = [publish(version, b"a", b"%d" % n, 2, False, packet_id) for n, packet_id in ids]
    return b"".join([bytes([each[0] | 8 * duplicate]) + each[1:] for each in data])


def _rig_with_reader():
    rig = Rig(256, limits=SMALL)
    reader = rig.connect(b"reader", durable=True)
    reader.subscribe(b"a", 2)
    reader.hang_up()
    return rig


def _received(rig):
    return [int(payload) for payload in rig.connect(b"reader", durable=True).payloads()]


def case_a_client_may_overrun_receive_maximum():
    for count, step, version, durable in (
        (40, 1, 5, False),
        (1000, 1, 5, True),
        (1000, 1, 4, False),
        (1000, 3, 4, True),  # other packets take ids in between
    ):
        rig = _rig_with_reader()
        writer = rig.connect(b"w", version, durable=durable)
        ids = [(n, (65500 + n * step) % 0xFFFF + 1) for n in range(count)]
        answers = writer.send(_burst(version, ids))
        assert answers == [(first, pack(">H", i)) for first in (0x50, 0x70) for _, i in ids]
        assert not rig.broker.server.sessions[b"w"].backlog.marks
        assert _received(rig) == list(range(count))


def case_an_overrun_is_routed_once_through_a_power_cut():
    for step, duplicate in ((1, True), (1, False), (3, True)):
        rig = _rig_with_reader()
        ids = [(n, (65400 + n * step) % 0xFFFF + 1) for n in range(300)]
        writer = rig.connect(b"w", durable=True)
        writer.acknowledges = False
        writer.send(_burst(5, ids[:200]))
        writer.send(b"".join([packets.acknowledge(packets.PUBREL, i) for _, i in ids[:140]]))
        rig.power_cycle()
        writer = rig.connect(b"w", durable=True)
        writer.send(_burst(5, ids[140:], duplicate))
        writer.send(_burst(5, [(n + 300, i) for n, i in ids]))  # the ids are free again
        assert writer.is_open and _received(rig) == list(range(600))


def case_an_id_that_a_run_only_spans_can_be_used():
    rig = _rig_with_reader()
    ids = list(range(2, 200, 2))
    ids.append(151)
    rig.connect(b"w", durable=True).send(_burst(5, enumerate(ids)))
    assert _received(rig) == list(range(100))


def case_an_overrun_with_random_ids_stops_only_a_persistent_session():
    noise = Noise(1)
    ids = list(enumerate(noise.below(600) * 100 + n + 1 for n in range(100)))
    for durable in (False, True):
        rig = _rig_with_reader()
        writer = rig.connect(b"w", durable=durable)
        answers = writer.send(_burst(5, ids))
        accepted = sum(first == 0x50 for first, _ in answers)
        assert (writer.reason, accepted == 100) == ((0x93, False) if durable else (None, True))
        assert _received(rig) == list(range(accepted))


def case_a_bridge_gets_no_echo_and_keeps_retain_flags():
    for version in (3, 4):
        rig, hello = Rig(), bytearray(connect(b"bridge", version))
        hello[10 if version == 3 else 8] |= 0x80
        bridge = rig.open(version)
        bridge.send(hello)
        assert bridge.subscribe(b"#") == 1
        for qos in (0, 1, 2):
            bridge.publish(b"theirs", b"x", qos)
        for retain in (True, False):
            rig.broker.publish("ours", "x", 1, retain)
        assert [(m.topic, m.retain) for m in bridge.take()] == [(b"ours", True), (b"ours", False)]


def case_a_connect_may_be_longer_than_the_buffer():
    will = b"gone", bytes(2000), 2, b""
    for version in (3, 4, 5):
        for size in (700, 1024, 2048, 4000):
            rig = Rig(limits=SMALL)
            lendable, reader = rig.node.memory.lendable, rig.connect()
            reader.subscribe(b"#")
            data = connect(b"c", version, will=will, login=(b"ann", b"t" * size))
            data += publish(version, b"early", b"x")
            peer = rig.open(version)
            for at in range(0, len(data), 333):
                peer.send(data[at : at + 333])
            peer.hang_up()
            assert peer.code == 0 and reader.payloads() == [b"x", will[1]]
            assert rig.node.memory.lendable == lendable


def case_one_that_is_too_long_gets_an_answer():
    rig = Rig(limits=SMALL, users=[{"name": "ann", "password": HASH}])
    memory = rig.node.memory
    lendable = memory.lendable
    codes = [login(rig, b"ann", b"c", bytes(9000), version=version).code for version in (3, 4, 5)]
    assert codes == [3, 3, 0x95] and rig.counters == {"refused/connect_size": 3}
    assert login(rig, b"ann", b"c", bytes(3000)).code == 0x86
    rig.open().send(connect(login=(b"ann", bytes(3000)))[:2000])
    rig.wait(12)
    assert memory.lendable == lendable
    memory.lend(memory.spare() - 2000)
    assert login(rig, b"ann", b"c", bytes(3000)).code == 0x97


def case_rules_that_forbid_a_mosquitto_bridge_its_state_do_not_keep_it_out():
    state = b"$SYS/broker/connection/far/state"
    for extra in ({}, {"vpn": "a"}):
        rig = Rig(
            users=[user("ann", publish=["#"], subscribe=["#"], **extra)], vpns=[{"name": "a"}]
        )
        for version, code in ((3, 0), (4, 0), (5, 0x87)):
            far = login(rig, b"ann", b"far", version=version, will=(state, b"0", 3, b""))
            assert far.publish(state, b"1", 1, True) == code and far.is_open
            far.hang_up()
        assert not rig.node.store.retained.count and rig.counters["refused/forbidden"] == 6
