"""Real boards, a bridge and brokers: one full backlog stops nothing else."""

import json

import pytest

from midge_host.settings.passwords import hash_password
from tests.bridge.relay import Relay
from tests.bridge.test_upstream_receiving import until_fence
from tests.bridge.test_watching import login
from tools.kit.processes import run_midge, wait_until

READINGS = [b"%01000d" % number for number in range(60)]
SMALL = ("--store-size", "128k")


def upstream(name, broker, *lines):
    return "\n".join(["[[upstreams]]", f'name = "{name}"', f'url = "{broker.url}"', *lines, ""])


@pytest.fixture
def dead(keep, mosquitto_with):
    """A relay that is down, in front of its own `broker`."""
    broker = mosquitto_with()
    relay = keep(Relay(broker))
    relay.is_up, relay.broker = False, broker
    return relay


@pytest.mark.parametrize(("hog", "valves_vpn"), [("absent", "red"), ("stalled", "blue")])
def test_a_full_session_holds_up_no_command(start, connect, tmp_path, hog, valves_vpn):
    users = "red", valves_vpn
    hashed = hash_password("secret")
    vpns = "".join(
        f'[[vpns]]\nname = "{vpn}"\n[[users]]\nname = "{vpn}"\nvpn = "{vpn}"\n'
        f'password = "{hashed}"\n'
        for vpn in ("red", "blue")
    )
    board = start("sim", "--serial", tmp_path / "usb", *SMALL, settings=vpns)
    bridge = start("bridge", "--device", tmp_path / "usb", settings=vpns)
    full = connect(board.port, "hog", persistent=True, **login("red"))
    full.paho.manual_ack_set(True)
    full.subscribe("#")
    if hog == "absent":
        full.close()
    valve = connect(board.port, **login(users[1]))
    valve.subscribe("valve")
    flood, switch = (connect(bridge.port, **login(user)) for user in users)
    wait_until(lambda: switch.publish("valve", "probe") == 0 and valve.messages)
    for reading in READINGS * 2:
        flood.publish("noise", reading)
    switch.publish("valve", "open")
    assert b"open" in until_fence(switch, valve, "valve")


@pytest.mark.long
def test_an_absent_board_holds_up_no_other(start, connect, mosquitto, tmp_path):
    cables = [word for name in "ab" for word in ("--device", tmp_path / f"usb-{name}")]
    away, here = (
        start("sim", "--serial", tmp_path / f"usb-{name}", settings=f'name = "{name}"', store=name)
        for name in "ab"
    )
    bridge = start("bridge", *cables, "--upstream", mosquitto.url, settings='store.size = "1M"')
    connect(away.port, "log", persistent=True).subscribe("cmd/log")
    valve, dashboard = connect(here.port), connect(mosquitto.port)
    valve.subscribe("cmd/valve")
    for topic in "log", "valve":
        bridge.wait_for(f"subscribed to cmd/{topic}")
    away.kill()
    bridge.wait_for("board a is away")
    for _ in range(120):
        dashboard.publish("cmd/log", bytes(10_000))
    assert until_fence(dashboard, valve, "cmd/valve") == []
    bridge.wait_for("'a' is missing messages")


def test_a_dead_upstream_does_not_stop_a_healthy_one(start, connect, mosquitto, dead, tmp_path):
    board = start("sim", "--serial", tmp_path / "usb")
    settings = upstream("well", mosquitto) + upstream("ill", dead, 'quota = "16k"')
    bridge = start("bridge", "--device", tmp_path / "usb", settings=settings)
    bridge.wait_for("well: connected")
    sensor, well, ill = connect(board.port), connect(mosquitto.port), connect(dead.broker.port)
    well.subscribe("tank")
    for topic in "tank", "midge/+/gap":
        ill.subscribe(topic)
    watcher = connect(dead.broker.port)
    watcher.subscribe("state/#")
    for topic in "state/changed", "state/deleted":
        sensor.publish(topic, "old", retain=True)
    for reading in READINGS:
        sensor.publish("tank", reading)
    sensor.publish("state/changed", bytes(2000), retain=True)
    sensor.publish("state/deleted", "", retain=True)
    sensor.publish("tank", bytes(2000))
    assert [each.payload for each in well.wait_for(61)][:60] == READINGS
    dead.is_up = True
    gap = json.loads(wait_until(lambda: [m for m in ill.messages if "gap" in m.topic])[0].payload)
    kept = ill.payloads[:-1]
    assert kept == READINGS[: len(kept)]
    assert (gap["backlog"], gap["count"]) == ("ill", 62 - len(kept))
    wait_until(lambda: {b"", bytes(2000)} <= set(watcher.payloads))  # They follow the drain.
    assert until_fence(sensor, ill, "tank")
    ill.subscribe("state/#")
    assert until_fence(sensor, ill, "tank") == [bytes(2000)]


def test_boards_wait_for_the_only_upstream_and_their_gap_follows(start, connect, dead, tmp_path):
    board = start("sim", "--serial", tmp_path / "usb", *SMALL, settings='name = "esp"')
    settings = upstream("only", dead, 'quota = "16k"')
    start("bridge", "--device", tmp_path / "usb", settings=settings).wait_for("is connected")
    sensor, dashboard = connect(board.port), connect(dead.broker.port)
    for topic in "tank", "midge/+/gap":
        dashboard.subscribe(topic)
    sent = [b"%01000d" % number for number in range(150)]
    stored = [reading for reading in sent if sensor.publish("tank", reading) == 0]
    assert 40 < len(stored) < len(sent)
    dead.is_up = True
    *readings, gap = dashboard.wait_for(len(stored) + 1)
    assert [reading.payload for reading in readings] == stored
    assert gap.topic == "midge/esp/gap"
    assert json.loads(gap.payload)["count"] == len(sent) - len(stored)


def test_the_spool_of_a_removed_upstream_can_be_forgotten(start, connect, mosquitto, dead):
    with start("bridge", settings=upstream("old", dead)) as first:
        connect(first.port).publish("tank", "kept")
    bridge = start("bridge", settings=upstream("new", mosquitto))
    bridge.wait_for("1 messages wait for 'old'")
    forgotten = run_midge("forget", "old", "--yes", "--port", bridge.port)
    assert forgotten.returncode == 0, forgotten.stderr
