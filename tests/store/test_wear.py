"""Direct messages wear the flash no faster than leaves it ten years."""

import pytest

from midge.core.wear import FILLING, SECONDS_AN_ERASE
from tools.kit import packets
from tools.kit.rig import Rig

BLOCKS = 24
AWAY = {"via": [], "export": ["up/#"]}
TOPICS = [f"state/{number}" for number in range(20)]


def run(rig, seconds, each_second, step=1):
    """Return the erases that so many seconds cause."""
    before = sum(rig.flash.erases)
    for _ in range(0, seconds, step):
        rig.now += 1000 * step
        each_second()
        rig.run_until_idle()
    return sum(rig.flash.erases) - before


def budget(seconds):
    return BLOCKS * seconds / SECONDS_AN_ERASE


def flood(rig):
    for _ in range(10):
        rig.broker.publish("up/flood", bytes(200), 0)


def change(rig, topics=TOPICS):
    for topic in topics:
        rig.broker.publish(topic, b"%0100d" % rig.now, 0, True)


def spent(traffic, **settings):
    rig = Rig(BLOCKS, uplink=AWAY, **settings)
    while not rig.node.router.wear.is_over:
        run(rig, 1, lambda: traffic(rig))
    return rig


def values(rig):
    reader = rig.connect()
    reader.subscribe(b"state/#", 0)
    found = {message.topic.decode(): message.payload for message in reader.take()}
    reader.hang_up()
    return found


@pytest.mark.parametrize("traffic", [flood, change])
@pytest.mark.parametrize("restarts", [False, True])
def test_the_budget_holds_also_across_restarts(traffic, restarts):
    rig = spent(traffic)
    erases = 0
    for _ in range(16):
        erases += run(rig, 200, lambda: traffic(rig), 10)
        if restarts:
            rig.power_cycle()
            rig.run_until_idle()  # A start may compact, whatever the traffic.
    assert 0 < erases < budget(3200) + 8


def test_a_full_spool_turns_over_slowly_and_every_drop_is_counted():
    rig = spent(flood)
    run(rig, 600, lambda: flood(rig), 10)
    counters, kept = rig.counters, rig.node.router.neighbours[0].backlog.count
    dropped = counters["dropped/wear"] + counters["dropped/gave_way"]
    assert counters["store/over_budget"] == 1
    assert kept + dropped == rig.node.monitor.received
    assert [loss["count"] for loss in rig.node.router.losses.unseen()] == [dropped]


def test_values_that_wait_are_served_and_subscribing_writes_nothing():
    rig = spent(change)

    def change_and_look():
        change(rig)
        assert values(rig) == dict.fromkeys(TOPICS, b"%0100d" % rig.now)

    assert run(rig, 30, change_and_look) <= 1
    rig.broker.publish("state/new", b"new", 0, True)
    before = values(rig)
    assert before["state/new"] == b"new"
    run(rig, 700, int, 10)
    rig.power_cycle()
    assert values(rig) == before


def test_values_beyond_the_ram_are_dropped_and_counted():
    rig = spent(change)
    rig.node.memory.lendable = 8000
    many = [f"state/{number}" for number in range(200)]
    assert run(rig, 40, lambda: change(rig, many)) < 2 * BLOCKS
    assert rig.counters["dropped/wear"] > 3000
    assert rig.node.memory.spare() >= 0
    rig.broker.publish("state/199", b"", 0, True)
    assert "state/199" not in values(rig)


def test_a_sensor_loses_nothing_beside_values_that_have_spent_the_budget():
    rig = spent(change)

    def change_and_read():
        change(rig)
        rig.broker.publish("up/reading", b"21.50", 0)

    run(rig, 300, change_and_read, 5)
    rig.power_cycle()
    assert rig.node.router.neighbours[0].backlog.count == 60


def test_guaranteed_messages_do_not_spend_the_budget():
    rig = Rig(BLOCKS, uplink=AWAY)

    def traffic():
        rig.broker.publish("setting", b"%01500d" % rig.now, 1, True)
        rig.broker.publish("up/reading", b"21.50", 0)

    assert run(rig, 400, traffic) > FILLING * BLOCKS
    assert not rig.node.router.wear.is_over


def test_a_full_store_that_churns_wears_its_blocks_evenly():
    rig = Rig(32, uplink=AWAY)
    while rig.broker.publish("up/reading", bytes(900)):
        pass
    for number in range(1200):
        rig.broker.publish("setting", b"%01900d" % number, retain=True)
        rig.run_until_idle()
    assert max(rig.flash.erases) < sum(rig.flash.erases) / 32 + 16


def test_large_direct_messages_keep_to_the_budget():
    rig = Rig(BLOCKS)
    camera, viewer = rig.connect(), rig.connect()
    viewer.subscribe(b"photo", 0)
    photo = packets.publish(5, b"photo", bytes(9000), 0, False, 0)
    assert run(rig, 100, lambda: (camera.send(photo), viewer.send())) < 4 * BLOCKS
    assert len(viewer.messages) + rig.counters["dropped/wear"] == 100
