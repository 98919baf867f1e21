"""Who is told what when something is full, and who gives way."""

import json

from midge import cbor
from tests.mqtt.access_cases import ANONYMOUS, CABLE, login, user
from tools.kit import packets
from tools.kit.rig import Rig

FORBIDDEN, FULL = 0x87, 0x97
HOUR, DAY = 3600, 24 * 3600
NOT_KEPT = b"\x11\0\0\0\0"  # Session Expiry Interval


def abandon(rig, name, *filters, **options):
    peer = rig.connect(name, durable=True, **options)
    for text in filters:
        assert peer.subscribe(text, 2) == 2
    peer.hang_up()


def fill(rig, topic="log"):
    while rig.broker.publish(topic, bytes(1000)):
        pass
    while rig.broker.publish(topic):
        pass


def pass_time(rig, seconds):
    """Days pass much sooner with health reports off."""
    for _ in range(seconds // 600):
        rig.now += 600_000
        rig.run_until_idle()


def sessions(rig):
    return sorted(name for name, each in rig.broker.server.sessions.items() if each.backlog.kind)


def losses(rig):
    return {loss["name"]: loss["count"] for loss in rig.node.router.losses.unseen()}


def ask(peer, command, **arguments):
    peer.publish(b"$admin/" + command, cbor.dumps(arguments))
    return cbor.loads(peer.payloads()[-1])


def case_a_skipped_message_is_acknowledged_as_each_version_allows():
    rig = Rig()
    abandon(rig, b"away", b"log")
    fill(rig)
    lamp = rig.connect()
    lamp.subscribe(b"log", 2)
    for version, code in ((3, 0), (4, 0), (5, FULL)):
        for qos in (1, 2):
            switch = rig.connect(b"switch", version, durable=True)
            for _ in range(2):  # under the same packet id
                assert switch.publish(b"log", b"press", qos) == code
            assert lamp.payloads() == [b"press"] * 2 and switch.is_open
    rig.power_cycle()
    assert not rig.broker.server.sessions[b"switch"].backlog.marks


def case_only_a_client_that_does_nothing_else_is_hung_up_on():
    rig = Rig()
    abandon(rig, b"away", b"log")
    fill(rig)
    for wanted, code in ((None, None), (b"cmd", 0), (b"$share/g/cmd", 0)):
        sensor = rig.connect(version=4)
        if wanted:
            sensor.subscribe(wanted)
        assert sensor.publish(b"log", b"x") == code and sensor.is_open == bool(wanted)


def case_a_large_message_with_no_room_is_a_gap():
    rig = Rig(16)
    reader = rig.connect(b"reader")
    reader.subscribe(b"photo")
    assert rig.connect().publish(b"photo", bytes(60000)) == FULL
    assert losses(rig) == {"reader": 1} and not reader.take()


def case_a_session_is_told_of_its_gap_whatever_its_rules_and_nobody_can_forge_that():
    for extra, prefix in (({}, ""), ({"vpn": "a"}, "$vpn/a/")):
        ann = user("ann", subscribe=["log"], publish=["#", "$gap"], **extra)
        rig = Rig(users=[ann], vpns=[{"name": "a"}])
        abandon(rig, b"away", b"log", b"$gap", login=(b"ann", b"passwd"))
        fill(rig, prefix + "log")
        assert login(rig, b"ann").publish(b"$gap", b"{}") == FORBIDDEN
        peer = login(rig, b"ann", b"away", durable=True)
        rig.wait(1)
        notices = [message for message in peer.take() if message.topic != b"log"]
        assert [(m.topic, json.loads(m.payload)["count"]) for m in notices] == [(b"$gap", 2)]


def case_a_refusal_names_the_client_and_the_topic():
    rig = Rig()
    peer, blamed = rig.connect(b"c"), rig.node.monitor.blamed
    peer.publish(b"$SYS/x")
    assert blamed["refused/forbidden"][1:] == (b"c", b"$SYS/x")
    peer.subscribe(b"$admin/#")
    assert blamed["refused/forbidden"][1:] == (b"c", b"$admin/#")
    rig.connect(b"d", will=(b"$gap", b"", 0, b""))
    assert blamed["refused/forbidden"][1:] == (b"d", b"$gap")
    peer.send(b"\0\0")
    assert blamed["refused/protocol"][1] == b"c"


def case_the_longest_absent_empty_session_gives_way():
    rig = Rig(limits={"sessions": 3})
    for name in (b"holds", b"older", b"newer"):
        abandon(rig, name, name)
        rig.wait(1)
    rig.broker.publish("holds")
    abandon(rig, b"fourth")
    assert sessions(rig) == [b"fourth", b"holds", b"newer"]
    assert rig.counters == {"session/gave_way": 1} and not losses(rig)


def case_a_session_with_an_open_qos_2_message_is_not_empty():
    rig = Rig(limits={"sessions": 1})
    peer = rig.connect(b"writer", durable=True)
    peer.acknowledges = False
    peer.publish(b"a", b"", 2)
    peer.hang_up()
    abandon(rig, b"other")
    assert sessions(rig) == [b"writer"]


def case_a_new_id_at_each_start_is_never_locked_out():
    rig = Rig(limits={"sessions": 4})
    for start in range(10):
        peer = rig.connect(b"run-%d" % start, 4 + start % 2, durable=True)
        assert peer.code == 0 and (NOT_KEPT in peer.properties) == (start in (5, 7, 9))
        peer.subscribe(b"news")
        rig.broker.publish("news")
        assert len(peer.take()) == 1
        peer.send(b"\xe0\7\0\5" + packets.FOREVER if start % 2 else packets.GOODBYE)
        assert peer.reason is None
        rig.broker.publish("news")
    assert len(rig.broker.server.sessions) == 4 and not losses(rig)
    assert rig.counters["refused/sessions"] == 6


def case_a_week_adds_up_across_power_cuts_with_no_clock():
    rig = Rig(health=False, limits={"sessions": 2})
    for name in (b"gone", b"visitor"):
        abandon(rig, name, b"news")
    rig.broker.publish("news")
    for day in range(7):
        for hours in (1, 11, 12):
            assert NOT_KEPT in rig.connect(b"new", durable=True).properties
            programs = rig.flash.programs
            pass_time(rig, hours * HOUR)
            assert rig.flash.programs - programs < 60
            rig.power_cycle()
        if day == 3:
            rig.connect(b"visitor", durable=True)
            rig.power_cycle()
            rig.broker.publish("news")
    for name in (b"new", b"newer"):
        rig.connect(name, durable=True)
    assert sessions(rig) == [b"new", b"visitor"] and losses(rig) == {"gone": 2}


def case_session_expiry_adds_up_too_and_is_never_early():
    rig, options = Rig(), {"clean": False, "properties": b"\x11\0\0\x0e\x10"}  # an hour
    for periods, present in ((5, False), (5, True), (5, True), (7, True), (0, False)):
        peer = rig.connect(b"c", **options)
        assert peer.present == present
        for _ in range(periods):
            rig.power_cycle()
            pass_time(rig, 600)


def case_a_device_that_is_on_its_way_back_after_a_cut_goes_last():
    rig = Rig(limits={"sessions": 2})
    rig.connect(b"device", durable=True).subscribe(b"cmd")
    rig.power_cycle()
    for start in range(3):
        rig.wait(5)
        abandon(rig, b"run-%d" % start)
    assert sessions(rig) == [b"device", b"run-2"]


def case_sessions_give_their_filters_up():
    rig = Rig(limits={"subscriptions": 4})
    abandon(rig, b"bare")
    abandon(rig, b"holds", b"a", b"b")
    abandon(rig, b"empty", b"c", b"d")
    rig.broker.publish("a")
    peer = rig.connect()
    assert [peer.subscribe(text) for text in (b"1", b"2", b"3")] == [1, 1, FULL]
    assert sessions(rig) == [b"bare", b"holds"]


def case_a_full_store_is_taken_back_from_a_session_that_has_been_away_for_a_week():
    rig = Rig(32, health=False, limits={"backlog_percent": 100})
    abandon(rig, b"empty", b"cmd")
    abandon(rig, b"gone", b"log")
    for _ in range(40):
        rig.broker.publish("log", bytes(1000))
    pass_time(rig, 8 * DAY)
    assert sessions(rig) == [b"empty", b"gone"]  # as nobody needs the room
    abandon(rig, b"recent", b"news")
    fill(rig, "news")
    rig.wait(3)
    assert sessions(rig) == [b"empty", b"recent"] and rig.broker.publish("news")
    assert losses(rig)["gone"] == 40


def case_a_vpn_makes_room_only_among_its_own():
    quota = {"name": "a", "sessions": 2, "subscriptions": 2, "size": 3000}
    rig, door = Rig(health=False, vpns=[quota]), {"vpn": "a"}
    abandon(rig, b"outside", b"x")
    rig.wait(1)
    for number in range(4):
        abandon(rig, b"%d" % number, listener=door)
        rig.wait(1)
    assert sessions(rig) == [b"$vpn/a/2", b"$vpn/a/3", b"outside"]
    abandon(rig, b"2", b"x", b"y", listener=door)
    abandon(rig, b"3", b"log", listener=door)
    assert sessions(rig) == [b"$vpn/a/3", b"outside"]
    fill(rig, "$vpn/a/log")
    pass_time(rig, 8 * DAY)
    assert sessions(rig) == [b"$vpn/a/3", b"outside"]
    rig.broker.publish("$vpn/a/log")
    rig.wait(1)
    assert sessions(rig) == [b"outside"]


def case_sleeping_sensors_give_their_slots_up():
    rig = Rig(limits={"clients": 4})
    lamp, switch = rig.connect(b"lamp"), rig.connect(b"switch")
    lamp.subscribe(b"light")
    sensors = []
    for number in range(12):
        sensors.append(rig.connect(b"sensor-%d" % number, 4))
        assert sensors[-1].code == 0
        rig.wait(3)
        switch.send(packets.PING)
    assert [sensor.is_open for sensor in sensors] == [False] * 10 + [True] * 2
    assert lamp.is_open and switch.is_open


def case_only_a_login_takes_the_slot_of_a_login():
    rig = Rig(limits={"clients": 1}, users=[user("ann")])
    sensor = login(rig, b"ann")
    rig.wait(6)
    assert login(rig, b"ann", password=b"wrong").code == 0x86
    assert rig.connect(listener=ANONYMOUS).code == FULL and sensor.is_open
    rig.wait(1)
    assert login(rig, b"ann").code == 0 and not sensor.is_open


def case_a_slot_is_kept_for_the_administrator_on_the_network_and_on_the_cable():
    rig = Rig(limits={"clients": 2}, users=[user("ann"), user("root", admin=True)])
    devices = [login(rig, b"ann", b"lamp"), rig.connect(b"fan", listener=CABLE)]
    assert login(rig, b"ann").code == rig.connect(b"pump", listener=CABLE).code == FULL
    for name in (b"midge-cli-1", b"midge-cli-2"):  # the second takes over from the first
        admins = [login(rig, b"root", name), rig.connect(name + b"c", listener=CABLE)]
        assert [ask(admin, b"session/list")["result"]["rows"] for admin in admins] == [[], []]
    assert rig.broker.server.online == 4 and all(device.is_open for device in devices)
    devices[0].hang_up()
    assert [login(rig, b"ann").code for _ in range(2)] == [0, FULL]


def case_filters_are_kept_for_the_administrator():
    rig = Rig(limits={"subscriptions": 8}, users=[user("ann"), user("root", admin=True)])
    for peer in (login(rig, b"ann"), rig.connect(b"fan", listener=CABLE)):
        assert [peer.subscribe(b"%d" % number) for number in range(20)][-1] == FULL
    for admin in (login(rig, b"root"), rig.connect(b"midge-cli-1", listener=CABLE)):
        assert admin.subscribe(b"$SYS/status/#", 0) == 0


def case_and_for_the_midge_command_where_there_are_no_users():
    rig = Rig(limits={"clients": 1})
    assert [rig.connect(name).code for name in (b"a", b"b", b"midge-cli-1")] == [0, FULL, 0]


def case_all_devices_may_restart_at_once():
    rig = Rig(limits={"clients": 4}, users=[user("ann")])
    lendable = rig.node.memory.lendable
    names = [b"device-%d" % number for number in range(4)]
    for _ in range(2):
        peers = [rig.open() for _ in names]
        for place, peer in enumerate(peers):
            peer.send(packets.connect(names[place], login=(b"ann", b"passwd")))
        assert [peer.code for peer in peers] == [0] * 4
    assert rig.node.memory.lendable == lendable


def case_long_ids_are_counted():
    rig = Rig()
    memory = rig.node.memory
    memory.take(memory.free - 500)
    codes = [rig.connect(b"%0256d" % number, durable=True).code for number in range(3)]
    assert codes == [0, 0, FULL] and rig.connect(b"short", durable=True).code == 0
    rig.connect(b"%0256d" % 0).hang_up()
    assert memory.free == 500 - 224
    rig.power_cycle()
    assert len(sessions(rig)) == 2


def case_sessions_are_listed_and_removed_without_messaging():
    rig = Rig()
    abandon(rig, b"away", b"news")
    rig.broker.publish("news")
    admin = rig.connect(listener=CABLE)
    (row,) = ask(admin, b"session/list")["result"]["rows"]
    assert (row["name"], row["messages"], row["filters"]) == ("away", 1, ["news"])
    assert ask(admin, b"session/remove", name="away") == {"result": 1}
    assert ask(admin, b"session/remove", name="away") == {"error": "'away' has no session"}
