"""A full store stops nothing local, records all that it misses, and does not wear itself out."""

import json

from tests.mqtt.room_cases import FULL, abandon, fill, losses
from tests.mqtt.will_cases import device, state
from tools.kit import packets
from tools.kit.rig import Rig

READING = bytes(300)
QUEUE = {"name": "jobs", "filters": ["jobs/#"], "quota": 4000}


def fill_the_store(rig, topics=("a", "b")):
    """Fill it with backlogs of which none has reached its quota."""
    for size in (1000, 0):
        while sum(rig.broker.publish(topic, bytes(size)) for topic in topics):
            rig.run_until_idle()
    assert rig.node.store.is_short and "dropped/backlog_full" not in rig.counters


def full_site(rig=None):
    """Return a rig that two absent sessions have filled, and its lamp."""
    rig = rig or Rig(96)
    for name in (b"a", b"b"):
        abandon(rig, name, name)
    lamp = rig.connect(b"lamp", 4, durable=True)
    lamp.subscribe(b"press")
    fill_the_store(rig)
    return rig, lamp


def press(rig, lamp, times):
    switch = rig.connect(b"switch", 4)
    for number in range(times):
        assert switch.publish(b"press", b"%d" % number) == 0
        assert lamp.payloads() == [b"%d" % number]


def held(rig, name):
    return rig.broker.server.sessions[name].backlog.count


def case_two_backlogs_fill_the_store_and_a_persistent_lamp_still_switches():
    rig, lamp = full_site()
    stored = held(rig, b"a")
    for _ in range(300):
        stored += rig.broker.publish("a", READING)
        press(rig, lamp, 2)
    assert rig.broker.publish("new/state", b"on", retain=True)
    rig.power_cycle()
    assert held(rig, b"a") == stored and "lamp" not in losses(rig)
    press(rig, rig.connect(b"lamp", 4, durable=True), 2)


def case_a_full_store_lets_a_burst_and_a_long_command_through_to_a_connected_lamp():
    rig, lamp = full_site(Rig(160))
    for _ in range(5):
        assert all(rig.broker.publish("press", bytes(60)) for _ in range(150))
        assert len(lamp.take()) == 150
        assert rig.connect().publish(b"press", bytes(6000)) == 0 and len(lamp.take()) == 1


def case_the_gaps_of_a_full_store_add_up_through_power_cuts():
    rig, _ = full_site()
    before = held(rig, b"a") + losses(rig)["a"]
    for _ in range(5):
        sensor = rig.connect()
        for _ in range(40):
            assert sensor.publish(b"a", READING) in (0, FULL)
        rig.power_cycle()
    assert held(rig, b"a") + losses(rig)["a"] == before + 200


def case_skipping_wears_the_flash_no_more_than_storing():
    rig, lamp = full_site()
    before = sum(rig.flash.erases)
    for _ in range(1000):
        rig.broker.publish("a", READING)
        press(rig, lamp, 1)
    erases = sum(rig.flash.erases) - before
    assert erases < 1000 * len(READING) // 4096
    before = sum(rig.flash.erases)
    rig.wait(120)
    assert sum(rig.flash.erases) == before


def case_a_camera_that_keeps_trying_wears_nothing_and_gets_in_once_there_is_room():
    for is_store_full in (False, True):
        rig = Rig(96)
        if is_store_full:
            full_site(rig)
        else:
            abandon(rig, b"a", b"a")
            fill(rig, "a")
        before = sum(rig.flash.erases)
        for _ in range(20):
            assert rig.connect(version=4).publish(b"a", bytes(20000)) is None
        assert sum(rig.flash.erases) <= before + 3
        assert rig.counters["refused/" + ("store_full" if is_store_full else "backlog_full")] == 20
        reader = rig.connect(b"a", durable=True)
        reader.take()
        assert rig.connect(version=4).publish(b"a", bytes(20000)) == 0
        assert reader.payloads() == [bytes(20000)]


def case_many_absent_sessions_leave_room_for_those_who_are_here():
    sleepers = ["sleeper/%d" % number for number in range(26)]
    for filters in (0, 60):  # With the second, the records of losses would enlarge the reserve.
        rig = Rig(170, limits={"sessions": 32})
        abandon(rig, b"many", *[b"a/rather/long/name/%d" % n for n in range(filters)])
        for name in sleepers:
            abandon(rig, name.encode(), name.encode())
        lamp = full_site(rig)[1]
        assert rig.broker.publish("sleeper/0", b"open")
        fill_the_store(rig, sleepers * 2)
        press(rig, lamp, 200)
        newcomer = rig.connect(b"new", durable=True)
        assert newcomer.subscribe(b"press") == 1


def case_absent_sessions_leave_room_for_a_connected_one_that_shares_their_messages():
    rig = Rig(48)
    for name in (b"a", b"b"):
        abandon(rig, name, name)
    abandon(rig, b"lamp", b"press")
    watcher = rig.connect(b"w", 4, durable=True)
    watcher.subscribe(b"a")
    watcher.subscribe(b"b")
    for _ in range(90):
        for topic in "ab" * 4:
            rig.broker.publish(topic, READING)
        assert len(watcher.take()) == 8
    assert rig.counters["dropped/store_full"]


def case_large_messages_that_a_stalled_consumer_misses_are_not_written():
    rig = Rig(96)
    for name in (b"a", b"b"):
        abandon(rig, name, name)
    stalled = rig.connect(b"c", durable=True)
    stalled.subscribe(b"c")
    stalled.acknowledges = False
    fill_the_store(rig, "abc")
    camera, before = rig.connect(), sum(rig.flash.erases)
    for _ in range(20):
        assert camera.publish(b"c", bytes(6000)) == FULL
    assert sum(rig.flash.erases) <= before + 3


def case_a_stalled_consumer_does_not_fill_the_store_with_notices_of_its_gap():
    rig = Rig(96)
    for name in (b"a", b"b"):
        abandon(rig, name, name)
    stalled = rig.connect(b"c", durable=True)
    stalled.subscribe(b"c")
    stalled.subscribe(b"$gap")
    stalled.acknowledges = False
    fill_the_store(rig, "abc")
    for _ in range(400):
        rig.broker.publish("c", READING)
        rig.wait(1)
    stalled.hang_up()
    back = rig.connect(b"c", durable=True)
    rig.wait(1)
    gaps = [json.loads(m.payload)["count"] for m in back.take() if m.topic == b"$gap"]
    assert sum(gaps) == losses(rig)["c"] and len(gaps) < 40


def case_a_queue_that_has_left_the_settings_keeps_what_it_has_and_counts_the_rest():
    rig = Rig(messaging=True, queues=[QUEUE])
    rig.broker.publish("jobs/1", b"kept")
    for start in range(2):
        rig.connect(will=(b"jobs/gone", b"", 2, b""))
        rig.power_cycle(messaging=False, queues=[])
        rig.broker.publish("jobs/2")  # before the first turn
        sensor = rig.connect(version=4)
        assert sensor.publish(b"jobs/3") == sensor.publish(b"$queue/jobs") == 0
        assert losses(rig) == {"$queue/jobs": 4 * (start + 1)}
    rig.power_cycle(messaging=True, queues=[QUEUE])
    worker = rig.connect()
    worker.subscribe(b"$queue/jobs")
    assert worker.payloads() == [b"kept"]


def case_what_nobody_could_send_again_is_a_gap_even_where_others_are_refused():
    rig = Rig(queues=[dict(QUEUE, filters=["log"])])
    while not rig.connect().publish(b"log"):
        pass
    assert not losses(rig)
    sensor = rig.connect(version=4, will=(b"log", b"gone", 2, b""))
    sensor.publish(b"log", b"here", 0)  # A birth is raised to QoS 1.
    sensor.hang_up()
    assert losses(rig) == {"$queue/jobs": 2}


def case_a_device_that_is_hung_up_on_stays_online_while_it_comes_back():
    rig = Rig()
    abandon(rig, b"away", b"log")
    fill(rig)
    sensor = device(rig, version=4, keepalive=10)
    for _ in range(3):
        sensor.publish(b"log", b"x")
        assert not sensor.is_open and state(rig) == b"online"
        rig.wait(10)
        sensor = device(rig, version=4, keepalive=10)
    sensor.publish(b"log", b"x")
    rig.wait(18)
    assert state(rig) == b"offline"


def case_a_write_may_fail_while_room_is_made_for_a_large_message():
    rig, photo = Rig(32, limits={"backlog_percent": 100}), bytes(5000)
    away, camera = rig.connect(b"away", durable=True), rig.connect(b"camera")
    away.subscribe(b"photo", 1)
    away.hang_up()
    assert camera.publish(b"state", photo * 3, 1, True) == 0
    kept = [camera.publish(b"photo", photo) for _ in range(30)].count(0)
    assert 0 < kept < 30
    # In one turn, so that the room of the deleted value has not been won back yet.
    rig.failures = 100
    camera.send(
        packets.publish(5, b"state", b"", 1, True, 1)
        + packets.publish(5, b"photo", photo, 1, False, 2)
    )
    assert rig.counters["store/failed"]
    rig.failures = 0
    rig.wait(5)
    assert rig.connect(b"away", durable=True).payloads() == [photo] * kept
