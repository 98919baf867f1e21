"""Wills through power cuts, and devices that must not be left offline."""

from tests.mqtt.access_cases import login, user
from tools.kit import packets
from tools.kit.rig import Rig

STATE = b"lamp/state"
DELAY = b"\x18\0\0\0\x0a"


def will(qos=1, retain=True, payload=b"offline", properties=b""):
    return STATE, payload, qos << 1 | retain, properties


def device(rig, name=b"lamp", birth_qos=1, retain=True, **options):
    options["will"] = options.get("will") or will()
    peer = rig.connect(name, **options)
    peer.publish(STATE, b"online", birth_qos, retain)
    return peer


def state(rig, topic=STATE):
    rig.run_until_idle()
    message = rig.node.router.retainer.get(topic)
    return message and bytes(message.payload)


def watcher(rig, qos=2, **options):
    peer = rig.connect(b"watcher", durable=True, **options)
    if not peer.present:
        peer.subscribe(STATE, qos)
    return peer


def case_a_will_is_published_once_after_a_power_cut():
    extra = b"\x03" + packets.text(b"text/plain")
    for version, durable, qos in ((3, False, 1), (4, True, 2), (5, False, 1), (5, True, 0)):
        rig, properties = Rig(), extra * (version == 5)
        watcher(rig).hang_up()
        device(rig, version=version, durable=durable, will=will(qos, properties=properties))
        for _ in range(2):
            rig.power_cycle()
            assert state(rig) == b"offline"
        heard = [(m.payload, m.qos, m.properties) for m in watcher(rig).take()][1:]
        assert heard == [(b"offline", qos, properties)] * (qos > 0)


def case_the_application_hears_a_will_from_before_the_cut():
    rig, heard = Rig(), []
    rig.connect(will=will(0, False))
    rig.power_cycle()
    rig.broker.subscribe("lamp/#", heard.append)
    rig.run_until_idle()
    assert [message.payload for message in heard] == [b"offline"]


def case_a_will_that_was_withdrawn_or_published_does_not_come_back():
    for ending, count in ((packets.GOODBYE, 0), (b"\xe0\1\4", 1)):
        for visits in (1, 3):
            rig = Rig()
            for _ in range(visits):
                peer = rig.connect(b"lamp", will=will(1, False))
                rig.wait(5)
                watcher(rig).take()
                peer.send(ending)
            rig.wait(0 if visits == 1 else 62 if count else 5)
            rig.power_cycle()
            assert len(watcher(rig).take()) == count


def case_a_clean_shutdown_publishes_each_will_once():
    rig = Rig()
    watcher(rig).hang_up()
    device(rig).hang_up()
    device(rig)
    rig.broker.close()
    rig.power_cycle()
    assert watcher(rig).payloads() == [b"online", b"offline"] * 2


def case_reconnecting_writes_nothing():
    def sleep(rig, peer):
        peer.send(packets.GOODBYE)
        rig.wait(10)

    def drop(rig, peer):
        rig.wait(5)
        peer.hang_up()
        rig.wait(5)

    def restart(rig, peer):
        rig.wait(5)

    for end, retain, names in ((sleep, True, b"%d"), (drop, False, b"%d"), (restart, False, b"")):
        rig = Rig()
        for visit in range(20):
            if visit == 5:
                programs = rig.flash.programs
            name = names % visit if names else b"lamp"
            end(rig, device(rig, name, 0, retain, will=will(1, retain)))
        assert rig.flash.programs == programs, end


def case_a_device_that_has_come_and_gone_is_covered_again_by_its_birth():
    rig = Rig()
    for _ in range(3):
        device(rig).hang_up()
        rig.wait(62)
    device(rig)
    rig.power_cycle()
    assert state(rig) == b"offline"


def case_a_device_that_is_up_ends_online_whatever_the_qos():
    def cut(rig, old):
        rig.power_cycle()

    def drop_and_cut(rig, old):
        old.hang_up()
        rig.power_cycle()

    def take_over(rig, old):
        pass

    for fault in (cut, drop_and_cut, take_over):
        for will_qos in (0, 1, 2):
            for birth_qos in (0, 1, 2):
                for retain in (False, True):
                    rig, own = Rig(16), will(will_qos, retain)
                    old = device(rig, b"lamp", birth_qos, retain, will=own)
                    watcher(rig).hang_up()
                    fault(rig, old)
                    device(rig, b"lamp", birth_qos, retain, will=own)
                    last = watcher(rig).take()[-1]
                    # A client hands over a QoS 2 message only at its PUBREL.
                    assert last.payload == b"online" and last.qos >= will_qos
                    assert state(rig) == (b"online" if retain else None)


def case_a_birth_does_not_overtake_a_will_that_waits_for_a_slow_subscriber():
    rig = Rig()
    slow = rig.connect(properties=b"\x21\0\1")
    slow.subscribe(b"#")
    slow.acknowledges = False
    rig.broker.publish("other")
    for _ in range(2):
        device(rig, birth_qos=0, retain=False, will=will(1, False))
    first, slow.acknowledges = slow.take()[0], True
    slow.send(packets.acknowledge(packets.PUBACK, first.packet_id))
    assert slow.payloads() == [b"online", b"offline", b"online"]


def case_only_the_birth_has_its_qos_raised():
    rig = Rig()
    reader, lamp = watcher(rig), device(rig, birth_qos=0, retain=False)
    lamp.publish(STATE, b"online", 0)
    assert [message.qos for message in reader.take()] == [1, 0]


def case_a_late_time_out_does_not_mark_a_device_that_has_a_new_id():
    for payload, properties in ((b"offline", b""), (b"offline since 9", b""), (b"offline", DELAY)):
        rig = Rig()
        device(rig, b"boot-1", keepalive=10, durable=True, will=will(properties=properties))
        rig.wait(2)
        reader = watcher(rig)
        lamp = device(rig, b"boot-2", will=will(payload=payload, properties=properties))
        rig.wait(30)
        assert rig.counters["refused/keepalive"] == 1 and set(reader.payloads()) == {b"online"}
        lamp.hang_up()
        assert state(rig) == payload


def case_nor_one_that_retains_nothing():
    rig = Rig()
    reader = rig.connect()
    reader.subscribe(STATE)
    for name, keepalive in ((b"boot-1", 10), (b"boot-2", 0)):
        device(rig, name, 0, False, keepalive=keepalive, will=will(0, False))
    rig.wait(20)
    assert reader.payloads() == [b"online"] * 2


def case_nor_one_that_has_since_gone_to_sleep():
    rig = Rig()
    device(rig, b"boot-1", keepalive=10)
    device(rig, b"boot-2").send(packets.GOODBYE)
    rig.wait(20)
    assert state(rig) == b"online"


def case_a_stale_connection_does_not_hide_the_death_of_a_newer_one():
    rig = Rig()
    device(rig, b"boot-1")
    device(rig, b"boot-2").hang_up()
    assert state(rig) == b"offline"


def case_devices_that_share_a_topic_keep_their_wills():
    rig = Rig()
    reader = watcher(rig)
    first = device(rig, b"a", will=will(payload=b"a died"))
    second = device(rig, b"b", will=will(payload=b"b died"))
    rig.wait(2)
    first.send(packets.PING)
    rig.wait(2)
    second.publish(STATE, b"b is well")
    first.hang_up()
    assert reader.payloads()[-1] == b"a died"


def case_a_delayed_will_waits_after_a_restart_too():
    for returns, expected in ((False, b"offline"), (True, b"online")):
        rig = Rig()
        device(rig, durable=True, will=will(properties=DELAY))
        rig.power_cycle()
        rig.wait(9)
        assert state(rig) == b"online"
        if returns:
            rig.connect(b"lamp", durable=True)
        rig.wait(3)
        assert state(rig) == expected
        rig.power_cycle()
        rig.wait(12)
        assert state(rig) == expected


def case_a_delay_ends_with_the_session():
    rig = Rig()
    device(rig, will=will(properties=DELAY))
    rig.power_cycle()
    assert state(rig) == b"offline"
    device(rig, durable=True, will=will(properties=DELAY)).hang_up()
    assert state(rig) == b"online"
    rig.connect(b"lamp")
    assert state(rig) == b"offline"


def case_a_stored_will_keeps_to_its_vpn_and_to_the_rules_of_today():
    users = [user("ann", vpn="a"), user("bob"), user("eve"), user("gone")]
    rig = Rig(users=users, vpns=[{"name": "a"}])
    for name in (b"ann", b"bob", b"eve", b"gone"):
        login(rig, name, will=(name, b"offline", 3, b""))
    rig.connect(listener={"vpn": "a", "anonymous": True}, will=(b"guest", b"offline", 3, b""))
    users[2:] = [user("eve", publish=["other"])]
    rig.power_cycle(users=users)
    topics = (b"$vpn/a/ann", b"$vpn/a/guest", b"bob", b"ann", b"eve", b"gone")
    assert [state(rig, topic) for topic in topics] == [b"offline"] * 3 + [None] * 3


def case_a_full_store_leaves_no_dead_device_online():
    for is_early in (True, False):
        for payload in (b"offline", bytes(1500)):
            rig = Rig(24)
            writer = rig.connect()
            writer.publish(STATE, b"new", 1, True)
            if is_early:
                device(rig, will=will(payload=payload))
            for size in (1000, 10):
                for number in range(500):
                    writer.publish(b"fill/%d/%d" % (size, number), bytes(size), 1, True)
            assert writer.publish(b"more", bytes(1000), 1, True) == 0x97
            if not is_early:
                device(rig, will=will(payload=payload))
            rig.power_cycle()
            assert state(rig) != b"online", (is_early, len(payload))


def case_a_long_will_waits_on_flash():
    rig, extra = Rig(limits={"buffer_bytes": 1024}), b"\x09" + packets.text(b"p" * 300)
    watcher(rig).hang_up()
    for payload in (b"a" * 3000, b"b" * 3000, b"b" * 3000):
        lamp = rig.connect(b"lamp", will=will(payload=payload, properties=extra))
        assert len(lamp.connection.will.text) < 50
    rig.power_cycle()
    heard = [(message.payload, message.properties) for message in watcher(rig).take()]
    assert heard == [(b"a" * 3000, extra)] + [(b"b" * 3000, extra)] * 2


def case_a_client_that_is_not_let_in_leaves_no_will():
    rig = Rig(limits={"clients": 1})
    rig.connect()
    for payload in (b"offline", bytes(1000)):
        assert rig.connect(will=will(payload=payload)).code == 0x97
    rig.power_cycle()
    assert state(rig) is None


def case_more_wills_than_one_record_can_list_stay_in_ram():
    rig = Rig(limits={"buffer_bytes": 256, "clients": 70})
    peers = [rig.connect(will=(b"%d" % number, b"offline", 3, b"")) for number in range(70)]
    assert rig.counters == {"refused/will_storage": 6}
    peers[0].send(packets.GOODBYE)
    peers[-1].hang_up()
    rig.power_cycle()
    rig.run_until_idle()
    assert rig.node.store.retained.count == 63 + 1


def case_the_will_of_a_client_that_gave_way_waits_for_its_keepalive():
    for keepalive, returns_as, expected in (
        (20, None, b"offline"),
        (20, b"lamp", b"online"),
        (20, b"another id", b"online"),
        (0, None, b"online"),
    ):
        rig = Rig(limits={"clients": 1})
        lendable = rig.node.memory.lendable
        device(rig, keepalive=keepalive)
        rig.wait(6)
        rig.connect(b"newcomer").hang_up()
        rig.wait(23)
        assert state(rig) == b"online"
        if returns_as:
            rig.connect(returns_as, will=will()).send(packets.GOODBYE)
        rig.wait(3)
        assert state(rig) == expected and rig.node.memory.lendable == lendable


def case_a_direct_will_outlasts_a_spell_of_failing_writes():
    for failures in range(1, 40, 3):
        rig = Rig()
        lamp, other = device(rig, will=will(0)), rig.connect(b"other")
        rig.failures = failures
        other.publish(b"other", b"1", 1, True)
        lamp.hang_up()
        rig.wait(70)
        assert not rig.failures
        rig.power_cycle()
        assert state(rig) == b"offline"
