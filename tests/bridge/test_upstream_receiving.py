"""Coming down: interest, imports, retained values, and no echo or stale command."""

import pytest

from tests.bridge.relay import Relay
from tools.kit.processes import Midge, free_port, wait_until

PROTOCOLS = pytest.mark.parametrize("protocol", ['protocol = "5"', 'protocol = "3.1.1"'])


def until_fence(sender, receiver, topic):
    """Return what the receiver got ahead of a message that is sent now."""
    sender.publish(topic, "fence")
    wait_until(lambda: b"fence" in receiver.payloads)
    payloads = receiver.payloads
    receiver.messages.clear()
    return payloads[: payloads.index(b"fence")]


@PROTOCOLS
def test_nothing_echoes_but_an_equal_message_still_comes(bridge_to, mosquitto, connect, protocol):
    bridge = bridge_to(mosquitto, protocol, 'prefix = "site/"')
    lamp, dashboard = connect(bridge.port), connect(mosquitto.port)
    dashboard.subscribe("site/lamp/#", noLocal=True)
    lamp.publish("lamp/config", "retained", retain=True)
    dashboard.wait_for(1)
    lamp.subscribe("lamp/#", retainHandling=2, noLocal=True)
    bridge.wait_for("subscribed to site/lamp/#")
    for qos in (0, 1, 1):
        lamp.publish("lamp/state", "on", qos)
    dashboard.wait_for(4)
    dashboard.publish("site/lamp/state", "on")
    assert until_fence(dashboard, lamp, "site/lamp/x") == [b"on"]
    assert until_fence(lamp, dashboard, "lamp/x") == [b"retained", b"on", b"on", b"on"]


def test_an_echo_is_known_after_a_crash(bridge_to, mosquitto, connect, keep):
    relay = keep(Relay(mosquitto))
    bridge = bridge_to(relay, 'protocol = "3.1.1"')
    lamp, dashboard = connect(bridge.port, "lamp", persistent=True), connect(mosquitto.port)
    lamp.subscribe("lamp", noLocal=True)
    dashboard.subscribe("lamp", noLocal=True)
    bridge.wait_for("subscribed to lamp")
    relay.answers.clear()
    lamp.publish("lamp", "on")
    dashboard.wait_for(1)
    bridge.kill()
    relay.cut()
    relay.is_up = True
    relay.answers.set()
    bridge.start()
    dashboard.wait_for(2)  # It was never acknowledged, so it goes up again.
    assert until_fence(dashboard, connect(bridge.port, "lamp", persistent=True), "lamp") == []


def test_two_upstreams_that_are_joined_make_no_loop(start, mosquitto, connect):
    bridge = start("bridge", "--upstream", mosquitto.url, "--upstream", mosquitto.url)
    lamp, dashboard = connect(bridge.port), connect(mosquitto.port)
    lamp.subscribe("lamp/#", noLocal=True)
    wait_until(lambda: bridge.output.count("subscribed to lamp/#") == 2)
    dashboard.subscribe("lamp/state")
    lamp.publish("lamp/state", "on")
    dashboard.wait_for(2)
    assert until_fence(dashboard, lamp, "lamp/x") == []


def test_a_bridge_is_not_its_own_upstream(keep, tmp_path):
    port = free_port()
    flags = ["--port", port, "--upstream", f"mqtt://127.0.0.1:{port}", "--store", tmp_path]
    keep(Midge("bridge", *flags)).wait_for("it is this bridge's own listener")


def test_only_anchored_or_imported_filters_reach_the_broker(bridge_to, mosquitto, connect):
    bridge = bridge_to(mosquitto, 'import = ["+/set", "!safe/#"]')
    device, dashboard = connect(bridge.port), connect(mosquitto.port)
    for topic_filter in ("#", "$smf/room/lamp*", "safe/door"):
        device.subscribe(topic_filter)
    bridge.wait_for("subscribed to room/+")
    bridge.wait_for("subscribed to safe/door")
    for topic in ("valve/set", "valve/other", "room/lamp1", "safe/set", "safe/door"):
        dashboard.publish(topic, topic)
    assert until_fence(dashboard, device, "x/set") == [b"valve/set", b"room/lamp1"]
    device.close()
    bridge.wait_for("unsubscribed from room/+")


def test_imports_can_be_the_only_way_down_and_never_reach_the_dollar_topics(
    bridge_to, mosquitto, connect
):
    lines = ['import = ["+/set"]', "follow_subscriptions = false", 'prefix = "p"']
    bridge = bridge_to(mosquitto, *lines)
    bridge.wait_for("subscribed to p/+/set")
    device, dashboard = connect(bridge.port), connect(mosquitto.port)
    for topic_filter in ("valve/#", "$SYS/set"):
        device.subscribe(topic_filter)
    for topic in ("valve/other", "$SYS/set", "valve/set"):
        dashboard.publish(f"p/{topic}", topic)
    assert until_fence(dashboard, device, "p/valve/set") == [b"valve/set"]
    assert "valve/#" not in bridge.output


def test_overlapping_filters_bring_a_message_once(bridge_to, mosquitto, connect):
    bridge = bridge_to(mosquitto)
    device, dashboard = connect(bridge.port), connect(mosquitto.port)
    for topic_filter in ("a/+/c", "a/b/+"):
        device.subscribe(topic_filter)
        bridge.wait_for(f"subscribed to {topic_filter}")
    for _ in range(2):
        dashboard.publish("a/b/c", "toggle")
    assert until_fence(dashboard, device, "a/b/x") == [b"toggle"] * 2


@PROTOCOLS
def test_an_outage_saves_commands_only_for_durable_subscribers(
    bridge_to, mosquitto, connect, keep, protocol
):
    relay = keep(Relay(mosquitto))
    bridge = bridge_to(relay, protocol)
    clean, durable = connect(bridge.port), connect(bridge.port, "d", persistent=True)
    clean.subscribe("pump")
    durable.subscribe("schedule")
    for topic in ("pump", "schedule"):
        bridge.wait_for(f"subscribed to {topic}")
    relay.cut()
    dashboard = connect(mosquitto.port)
    dashboard.publish("pump", "on, at noon")
    dashboard.publish("schedule", "6:00")
    relay.is_up = True
    assert durable.wait_for(1)[0].payload == b"6:00"
    wait_until(lambda: bridge.output.count("subscribed to pump") == 2)
    assert until_fence(dashboard, clean, "pump") == []


@PROTOCOLS
def test_retained_values_follow_the_broker(bridge_to, mosquitto, connect, protocol):
    dashboard = connect(mosquitto.port)
    dashboard.publish("setpoint", "18", retain=True)
    bridge = bridge_to(mosquitto, protocol, 'import = ["setpoint"]')
    bridge.wait_for("subscribed to setpoint")

    def retained():
        with connect(bridge.port) as late:
            late.subscribe("setpoint")
            late.subscribe("$smf/*/fence")
            return until_fence(late, late, "local/fence")

    for value in (b"18", b"21", b""):
        dashboard.publish("setpoint", value, retain=True)
        wait_until(lambda value=value: retained() == [value] * bool(value), f"{value}")


def test_the_last_value_to_reach_the_broker_wins(bridge_to, mosquitto, connect, keep):
    relay = keep(Relay(mosquitto))
    bridge = bridge_to(relay, 'import = ["setpoint"]')
    bridge.wait_for("subscribed to setpoint")
    relay.cut()
    thermostat = connect(bridge.port)
    thermostat.subscribe("setpoint")
    thermostat.publish("setpoint", "ours", retain=True)
    connect(mosquitto.port).publish("setpoint", "theirs", retain=True)
    relay.is_up = True
    thermostat.wait_for(3)
    assert thermostat.payloads == [b"ours", b"theirs", b"ours"]
    for node in (bridge, mosquitto):
        late = connect(node.port)
        late.subscribe("setpoint")
        assert late.wait_for(1)[0].payload == b"ours"


def test_a_full_destination_makes_the_broker_wait(start, mosquitto, connect):
    settings = '[[queues]]\nname = "q"\nfilters = ["job"]\nquota = "2k"'
    bridge = start("bridge", "--upstream", mosquitto.url, settings=settings)
    bridge.wait_for("subscribed to job")
    dashboard, jobs = connect(mosquitto.port), [b"%0500d" % number for number in range(8)]
    for job in jobs:
        dashboard.publish("job", job)
    bridge.wait_for("full")
    bridge.kill()  # What it could not store it has not acknowledged.
    bridge.start()
    bridge.wait_for("ready")
    worker = connect(bridge.port)
    worker.subscribe("$queue/q")
    wait_until(lambda: jobs[-1] in worker.payloads)
    assert list(dict.fromkeys(worker.payloads)) == jobs


@PROTOCOLS
def test_retained_changes_that_the_broker_did_not_save_up_arrive(
    bridge_to, mosquitto, connect, protocol
):
    dashboard = connect(mosquitto.port)
    for topic in ("set/same", "set/changed", "set/deleted"):
        dashboard.publish(topic, "old", retain=True)
    bridge = bridge_to(mosquitto, protocol)
    with connect(bridge.port, "d", persistent=True) as device:
        device.subscribe("set/#")
        device.wait_for(3)
        device.publish("fence")  # Its acknowledgements have been stored.
    bridge.stop()
    changes = {"set/changed": b"new", "set/added": b"new", "set/deleted": b""}
    for topic, payload in changes.items():
        dashboard.publish(topic, payload, 0, retain=True)
    dashboard.publish("fence")
    bridge.start()
    bridge.wait_for("ready")
    device = connect(bridge.port, "d", persistent=True)
    device.subscribe("set/#", retainHandling=2)
    wait_until(lambda: b"" in device.payloads)
    late = connect(bridge.port)
    late.subscribe("set/#")
    until_fence(late, late, "set/fence")
    assert "set/same" not in [message.topic for message in device.messages]
    late.subscribe("set/+")
    assert sorted(until_fence(late, late, "set/fence")) == [b"new", b"new", b"old"]


def test_a_retained_conflict_is_settled_after_a_crash(bridge_to, mosquitto, connect, keep):
    relay = keep(Relay(mosquitto))
    bridge = bridge_to(relay, 'import = ["setpoint"]', "presence = false")
    bridge.wait_for("subscribed to setpoint")
    thermostat = connect(bridge.port)
    thermostat.subscribe("setpoint")
    relay.requests.clear()
    thermostat.publish("setpoint", "ours", retain=True)
    connect(mosquitto.port).publish("setpoint", "theirs", retain=True)
    thermostat.wait_for(2)
    relay.answers.clear()
    relay.requests.set()
    wait_until(lambda: b"\x40\x02" in relay.sent)  # A PUBACK: "theirs" will not come again.
    bridge.kill()
    relay.cut()
    relay.is_up = True
    relay.answers.set()
    bridge.start()
    bridge.wait_for("ready")
    late = connect(bridge.port)
    late.subscribe("setpoint")
    wait_until(lambda: late.payloads[-1:] == [b"ours"])


@PROTOCOLS
def test_a_repeated_value_does_not_undo_a_newer_one(bridge_to, mosquitto, connect, keep, protocol):
    relay, dashboard = keep(Relay(mosquitto)), connect(mosquitto.port)
    for topic in ("set/private", "set/deleted"):
        dashboard.publish(topic, "old", retain=True)
    bridge = bridge_to(relay, protocol, 'export = ["#", "!set/private"]')
    device = connect(bridge.port)
    device.subscribe("set/#", noLocal=True)
    device.wait_for(2)
    until_fence(dashboard, device, "set/fence")
    relay.cut()
    device.publish("set/private", "new", retain=True)
    device.publish("set/deleted", "", retain=True)
    relay.is_up = True
    wait_until(lambda: bridge.output.count("subscribed to set/#") == 2)
    assert until_fence(dashboard, device, "set/fence") == []
