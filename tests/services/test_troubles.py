"""No device, filter or message costs the others their uplink, and no trouble kills a message."""

import time
from itertools import pairwise

import pytest

from tests.services.site import expect, numbered, on, round_trip, send, wait_for_filter
from tools.kit.processes import wait_until

pytestmark = pytest.mark.services
protocols = pytest.mark.parametrize("protocol", ["5", "3.1.1"])
roots = pytest.mark.parametrize(("kind", "protocol"), [("mesh", "5"), ("board", "3.1.1")])


def trickle(sensor, count):
    """Publish at each QoS for some seconds, so that readings meet every hang-up."""
    for payload in numbered(count):
        for qos in (0, 1, 2):
            sensor.paho.publish(f"reading/{qos}", payload, qos)
        time.sleep(0.2)


def expect_trickle(dashboard, count):
    for qos in (0, 1, 2):
        expect(dashboard, f"reading/{qos}", numbered(count))


def wait_for_dead(site, sensor, topics):
    """Other traffic goes on meanwhile, as a message is at fault only if others get through."""

    def have_died():
        sensor.publish("other", "x")
        time.sleep(0.5)
        return sorted(site.dead()) == sorted(topics)

    wait_until(have_died, site.dead)


@roots
def test_a_filter_that_mosquitto_hangs_up_on_is_set_aside(site, stand_in, user, kind, protocol):
    site, dashboard = site(kind, protocol=protocol), user("reading/+")
    odd = ["relay/\tset", "relay/\x7f", "relay/\x85", "relay/\uffff"]
    site.device(*odd, name="odd", persistent=True)
    relay = site.device("relay/set")
    trickle(site.device(), 10)
    expect_trickle(dashboard, 10)
    wait_for_filter(stand_in, "relay/set")
    dashboard.publish("relay/set", "on")
    expect(relay, "relay/set", [b"on"])
    assert r"relay/\tset" in site.root.output
    assert site.dead() == [] and len(stand_in.connected_at) < 10


@roots
def test_a_topic_that_mosquitto_hangs_up_on_is_set_aside(site, user, kind, protocol):
    site, dashboard = site(kind, protocol=protocol), user("reading/+")
    for qos in (0, 1):
        site.device().publish("relay/\tstate", "on", qos)
    trickle(site.device(), 10)
    expect_trickle(dashboard, 10)
    wait_until(lambda: len(site.dead()) == 1)


@roots
def test_filters_that_a_policy_forbids_are_found_and_named(site, stand_in, user, kind, protocol):
    stand_in.change(forbidden=(b"secret/",))
    stand_in.go_down()  # All the filters are then asked for at once.
    site, dashboard = site(kind, protocol=protocol), user("reading/+")
    good = [f"valve/{number}" for number in range(6)]
    valves = site.device(*good[:2], "secret/a", *good[2:4], "secret/b/#", *good[4:])
    stand_in.come_up()
    trickle(site.device(), 20)
    expect_trickle(dashboard, 20)
    for topic in good:
        wait_for_filter(stand_in, topic)
    for text in ("secret/a", "secret/b/#"):
        site.root.wait_for(text)
    for topic in good:
        dashboard.publish(topic, "open")
        expect(valves, topic, [b"open"])
    assert site.dead() == [] and stand_in.breaches["forbidden"] < 15


@pytest.mark.parametrize("qos", [0, 1])
@roots
def test_a_topic_that_a_policy_forbids_is_found_and_named(
    site, stand_in, user, kind, protocol, qos
):
    stand_in.change(forbidden=(b"secret/",))
    site, dashboard = site(kind, protocol=protocol), user("reading/+")
    sensor, offender = site.device(), site.device()
    for payload in numbered(30):
        offender.publish("secret/t", payload, qos)
        for each in (0, 1):
            sensor.publish(f"reading/{each}", payload, each)
        time.sleep(0.2)
    expect(dashboard, "reading/1", numbered(30))
    expect(dashboard, "reading/0", numbered(30), 10)
    site.root.wait_for("secret/t")
    wait_for_dead(site, sensor, ["secret/t"] * 30 * qos)
    assert stand_in.breaches["forbidden"] < 12


def test_many_forbidden_topics_in_a_row_do_not_block_the_rest(site, stand_in, user):
    stand_in.change(forbidden=(b"secret/",))
    stand_in.go_down()
    site, dashboard = site(), user("reading")
    sensor, secrets = site.device(), [f"secret/{number}" for number in range(6)]
    for topic in secrets:
        send(sensor, topic, numbered(2))
    send(sensor, "reading", numbered(5))
    stand_in.come_up()
    expect(dashboard, "reading", numbered(5))
    wait_for_dead(site, sensor, secrets * 2)


@protocols
def test_a_policy_that_forbids_presence_stops_nothing_else(site, stand_in, user, protocol):
    stand_in.change(forbidden=(b"midge/",))
    site, dashboard = site(protocol=protocol), user("reading")
    send(site.device(), "reading", numbered(10))
    expect(dashboard, "reading", numbered(10))
    assert "reading" not in site.dead()


@pytest.mark.parametrize("kind", ["bridge", "board"])
def test_requeued_messages_go_up_once_the_policy_allows_them(site, stand_in, user, kind):
    stand_in.change(forbidden=(b"secret/",))
    site, dashboard = site(kind), user("secret/t", "reading")
    sensor, bystander = site.device(), site.device("secret/t")
    send(sensor, "secret/t", numbered(5), retain=True)
    send(sensor, "reading", numbered(3))
    wait_until(lambda: len(site.dead()) == 5)
    stand_in.change(forbidden=())
    assert site.midge("queue", "requeue") == "requeued 5 messages from upstream\n"
    expect(dashboard, "secret/t", numbered(5))
    assert site.dead() == [] and on(bystander, "secret/t") == numbered(5)
    notes = [dict(message.properties.UserProperty) for message in dashboard.messages]
    assert all(note["origin"] == "root" and "midge-dead-cause" not in note for note in notes)
    assert user("secret/t").wait_for(1)[0].payload == b"4"


def test_what_was_not_exported_is_requeued_only_once_it_is(start, connect, site, user):
    with start("bridge") as alone:
        send(connect(alone.port), "private", numbered(3))
    narrow, dashboard = site(export=["public"]), user("private")
    assert "3 messages stay" in narrow.midge("queue", "requeue")
    narrow.root.stop()
    assert "requeued 3 messages" in site().midge("queue", "requeue")
    expect(dashboard, "private", numbered(3))


@pytest.mark.parametrize(("kind", "protocol"), [("bridge", "3.1.1"), ("board", "5")])
def test_a_broker_that_is_full_for_30_seconds_kills_nothing(site, stand_in, user, kind, protocol):
    site, dashboard = site(kind, protocol=protocol), user("reading/+")
    site.root.wait_for("connected to")
    stand_in.change(is_full=True)
    sensor = site.device()
    for payload in numbered(5):
        for place in range(4):
            sensor.publish(f"reading/{place}", payload)
    time.sleep(30)
    stand_in.change(is_full=False)
    for place in range(4):
        expect(dashboard, f"reading/{place}", numbered(5))
    assert site.dead() == []


def test_a_broker_whose_queue_is_full_kills_nothing_though_it_takes_presence(start, connect):
    """A Midge hangs up on a 3.1.1 publisher when its queue is full, and only for that topic."""
    queue = {"name": "q", "filters": ["reading"], "quota": "2k"}
    hub = start("bridge", settings={"name": "hub", "queues": [queue]}, store="hub")
    table = {"url": f"mqtt://127.0.0.1:{hub.port}", "protocol": "3.1.1"}
    bridge = start("bridge", settings={"upstreams": [table]})
    send(connect(bridge.port), "reading", numbered(20, 200))
    time.sleep(30)
    consumer = connect(hub.port)
    consumer.subscribe("$queue/q")
    expect(consumer, "reading", numbered(20, 200))


@pytest.mark.parametrize(("kind", "protocol"), [("bridge", "5"), ("board", "3.1.1")])
def test_a_connection_that_is_cut_every_5_kb_keeps_its_pace(site, stand_in, user, kind, protocol):
    stand_in.change(cut_after_bytes=5000)
    stand_in.go_down()
    site, dashboard = site(kind, protocol=protocol), user("reading")
    send(site.device(), "reading", numbered(200, 200))
    stand_in.come_up()
    expect(dashboard, "reading", numbered(200, 200))
    pauses = [later - earlier for earlier, later in pairwise(stand_in.connected_at)]
    assert len(pauses) >= 8 and sorted(pauses)[-3] < 4  # Doubling would have passed this.
    assert site.dead() == []


@protocols
def test_nothing_comes_back_down_after_a_cut(site, stand_in, user, protocol):
    stand_in.change(heeds_options=False)
    site, owner = site(protocol=protocol), user("reading", "fence/up")
    device = site.device("reading", "fence/down")
    wait_for_filter(stand_in, "reading")
    stand_in.go_down()
    send(device, "reading", numbered(100, 100))
    stand_in.change(cut_after_bytes=3000, is_up=True)
    expect(owner, "reading", numbered(100, 100))
    round_trip(stand_in, device, owner)
    assert on(device, "reading") == numbered(100, 100)


@pytest.mark.parametrize(
    "rules",
    [{}, {"has_subscription_ids": False}, {"has_subscription_ids": False, "heeds_options": False}],
    ids=["mosquitto", "no_ids", "no_ids_or_options"],
)
@pytest.mark.parametrize(("kind", "protocol"), [("mesh", "5"), ("board", "5"), ("bridge", "3.1.1")])
def test_an_old_retained_command_comes_once_and_overwrites_nothing(
    site, stand_in, user, kind, protocol, rules
):
    stand_in.change(**rules)
    owner = user("fence/up")
    owner.publish("pump/set", "old", retain=True)
    site = site(kind, protocol=protocol, export=["fence/up"])
    pump = site.device("pump/set", "fence/down", name="pump", persistent=True)
    expect(pump, "pump/set", [b"old"])
    site.device().publish("pump/set", "newer", retain=True)
    for trouble in ("cut", "cut", "power"):
        round_trip(stand_in, pump, owner)
        stand_in.go_down()
        if trouble == "power":
            site.root.power_cycle()
        stand_in.come_up()
        if pump.closed:
            pump.open(site.board.port)
    for _ in range(2):
        round_trip(stand_in, pump, owner)
    assert on(pump, "pump/set") == [b"old", b"newer"]
    assert site.device("pump/set").wait_for(1)[0].payload == b"newer"
    stand_in.go_down()
    owner.publish("pump/set", "newest", retain=True)
    stand_in.come_up()
    expect(pump, "pump/set", [b"old", b"newer", b"newest"])


@protocols
def test_a_value_set_during_an_outage_outlives_the_old_command(site, stand_in, user, protocol):
    stand_in.change(has_subscription_ids=False, heeds_options=False)
    owner = user("fence/up")
    owner.publish("pump/set", "old", retain=True)
    site = site("mesh", protocol=protocol)
    pump = site.device("pump/set", "fence/down")
    expect(pump, "pump/set", [b"old"])
    round_trip(stand_in, pump, owner)
    stand_in.go_down()
    site.device().publish("pump/set", "newer", retain=True)
    stand_in.come_up()
    for _ in range(3):
        round_trip(stand_in, pump, owner)
    assert on(pump, "pump/set") == [b"old", b"newer"]
    for reader in (site.device("pump/set"), user("pump/set")):
        assert reader.wait_for(1)[0].payload == b"newer"


@protocols
def test_a_value_of_the_mesh_is_not_deleted_because_the_broker_is_silent(
    site, stand_in, user, protocol
):
    site, owner = site("mesh", protocol=protocol), user("fence/up", "midge/#")
    device = site.device("setting/+", "fence/down")
    device.publish("setting/limit", "30", retain=True)
    round_trip(stand_in, device, owner)
    time.sleep(8)  # Time enough to read the value back and to be sure that the broker has it.
    stand_in.go_down()
    owner.publish("setting/limit", b"", 0, retain=True)  # Mosquitto saves up no QoS 0.
    stand_in.come_up()
    round_trip(stand_in, device, owner)
    time.sleep(12)
    assert on(device, "setting/limit") == [b"30"]
    assert site.device("setting/limit").wait_for(1)[0].payload == b"30"
    assert not [message for message in owner.messages if message.topic.endswith("/mark")]
