"""A value of ours that is gone upstream goes here too, but only if somebody deleted it."""

import pytest

from tests.bridge.relay import Relay
from tools.kit.processes import wait_until


def retained(connect, node):
    with connect(node.port) as late:
        late.subscribe("+/x")
        late.publish("fence/x", "fence")
        wait_until(lambda: b"fence" in late.payloads)
        return {each.topic: each.payload for each in late.messages if each.retain}


def watch_marks(connect, broker):
    marks = connect(broker.port)
    marks.subscribe("midge/bridge/mark")
    return marks


@pytest.mark.parametrize("protocol", ["5", pytest.param("3.1.1", marks=pytest.mark.long)])
def test_a_deletion_during_an_outage_is_found(
    bridge_to, mosquitto_with, connect, tmp_path, protocol
):
    rules = "topic +/x\ntopic midge/#\nuser b\ntopic write +/x\ntopic midge/#\n"
    (tmp_path / "acl").write_text(rules + "topic read gone/x\ntopic read kept/x\n")
    broker = mosquitto_with(f"acl_file {tmp_path / 'acl'}")
    dashboard = watch_marks(connect, broker)
    bridge = bridge_to(broker, f'protocol = "{protocol}"', 'import = ["+/x"]', 'username = "b"')
    bridge.wait_for("subscribed to +/x")
    sensor = connect(bridge.port)
    for topic in ("unreadable/x", "kept/x", "gone/x"):
        sensor.publish(topic, "1", retain=True)
    dashboard.wait_for(1)
    dashboard.subscribe("gone/x", retainHandling=2)
    sensor.publish("gone/x", "2", retain=True)
    wait_until(lambda: b"2" in dashboard.payloads)
    sensor.subscribe("midge/fence")
    dashboard.publish("midge/fence", retain=True, payload="x")
    sensor.wait_for(1)  # So the bridge has the broker's answer to "2".
    bridge.stop()
    dashboard.publish("gone/x", "", 0, retain=True)
    bridge.start()
    bridge.wait_for("ready")
    wait_until(lambda: "gone/x" not in retained(connect, bridge))
    assert retained(connect, bridge) == {"unreadable/x": b"1", "kept/x": b"1"}


@pytest.mark.long
def test_what_a_broker_lost_in_a_crash_is_kept(bridge_to, mosquitto_with, connect, keep):
    broker = mosquitto_with("persistence true")
    relay, dashboard = keep(Relay(broker)), watch_marks(connect, broker)
    bridge = bridge_to(relay, 'import = ["+/x"]')
    bridge.wait_for("subscribed to +/x")
    sensor = connect(bridge.port)
    sensor.publish("saved/x", "1", retain=True)
    dashboard.publish("theirs/x", "1", retain=True)
    dashboard.wait_for(1)
    sensor.publish("fence")
    broker.stop()  # It saves the session, which the crash below goes back to.
    broker.start()
    dashboard = watch_marks(connect, broker)
    sensor.publish("unsaved/x", "1", retain=True)
    dashboard.wait_for(2)
    relay.cut()
    broker.kill()
    broker.start()
    connect(broker.port).publish("theirs/x", "", 0, retain=True)
    relay.is_up = True
    wait_until(lambda: "theirs/x" not in retained(connect, bridge))  # The check has been made.
    assert retained(connect, bridge) == {"saved/x": b"1", "unsaved/x": b"1"}
