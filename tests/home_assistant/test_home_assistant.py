"""Home Assistant's own MQTT integration, against a board and through the bridge."""

import json
import os
import time
from pathlib import Path

import pytest

from tests.services.stand_in import Rules, StandIn
from tools import home_assistant
from tools.kit.processes import Process, free_port, run_midge, wait_until

pytestmark = pytest.mark.home_assistant

ENTITIES = {
    "sensor/temperature": {"state_topic": "shed/temperature"},
    "switch/porch": {"state_topic": "porch/state", "command_topic": "porch/set"},
    "binary_sensor/bell": {"state_topic": "door/bell", "off_delay": 1},
}


class Assistant(Process):
    def __init__(self, folder, port, *login):
        routes = Path("/proc/self/net/route").read_text().splitlines()[1:]
        assert not routes, "Home Assistant must have no way out: use `make test-home-assistant`"
        script, packages = Path(__file__).with_name("assistant.py"), home_assistant.packages()
        folder.mkdir()
        command = home_assistant.python(), script, folder, free_port(), port, *login
        super().__init__(*command, env={"PYTHONPATH": str(packages)})

    def states(self, entity):
        return [line.split()[2] for line in self.lines if line.startswith(f"state {entity} ")]

    def expect(self, entity, state):
        wait_until(lambda: self.states(entity)[-1:] == [state], f"{entity} to be {state}")

    def fired(self):
        return sorted(line.split()[1] for line in self.lines if line.startswith("fired "))


def announce(device, *availability):
    """Publish what a device with discovery would."""
    device.subscribe("porch/set")
    shared = {
        "availability": [{"topic": each} for each in availability],
        "availability_mode": "all",
    }
    for path, topics in ENTITIES.items():
        name = path.split("/")[1]
        config = {"name": name, "unique_id": name, "qos": 1} | topics | shared
        assert device.publish(f"homeassistant/{path}/config", json.dumps(config), retain=True) == 0
    device.publish("shed/temperature", "20", retain=True)
    device.publish("porch/state", "OFF", retain=True)


def check_state_and_commands(assistant, device):
    assistant.wait_for("running with", 120)
    assistant.expect("sensor.temperature", "20")
    assistant.expect("switch.porch", "off")
    time.sleep(1)  # Home Assistant gathers its subscriptions for a moment before it sends them.
    device.publish("door/bell", "ON")
    assert device.wait_for(1)[0].payload == b"ON"  # An automation has switched the porch light.
    device.publish("porch/state", "ON", retain=True)
    assistant.expect("switch.porch", "on")
    assistant.expect("binary_sensor.bell", "off")
    assert assistant.fired() == ["entity", "topic"] and "ERROR" not in assistant.output


@pytest.mark.parametrize("board", ["pico-w", "esp32"])
def test_against_a_board(start, connect, keep, tmp_path, board):
    run_midge("init", "--board", board, "--name", "shed", cwd=tmp_path, check=True)
    passwords = dict(map(str.split, (tmp_path / "midge.passwords").read_text().splitlines()))
    sim, login = start("sim", settings=tmp_path / "midge.toml"), ("device", passwords["device"])

    def with_will(paho):
        paho.will_set("shed/status", "offline", 1, True)

    device = connect(sim.port, login=login, prepare=with_will)
    announce(device, "shed/status")
    device.publish("shed/status", "online", retain=True)
    assistant = keep(Assistant(tmp_path / "assistant", sim.port, *login))
    check_state_and_commands(assistant, device)

    as_admin = os.environ | {"MIDGE_PASSWORD": passwords["admin"]}
    report = run_midge(
        "status", "--json", "--port", sim.port, "--user", "admin", env=as_admin
    ).stdout
    assert "shed" in report
    assert "refused/" not in report, "the board has no room for all that Home Assistant asks for"

    device.paho.socket().shutdown(2)
    assistant.expect("sensor.temperature", "unavailable")
    sim.power_cycle()
    connect(sim.port, login=login).publish("shed/status", "online", retain=True)
    assistant.expect("sensor.temperature", "20")
    assert assistant.fired() == ["entity", "topic"]


def test_through_the_bridge(start, connect, keep, mosquitto, tmp_path):
    way_up, cable = keep(StandIn(mosquitto, Rules())), tmp_path / "usb"
    assistant = keep(Assistant(tmp_path / "assistant", mosquitto.port))
    board = start("sim", "--serial", cable, settings={"name": "shed"})
    table = {"url": way_up.url, "preset": "home-assistant", "history_after": 5}
    bridge = start("bridge", "--device", cable, settings={"upstreams": [table]})
    device, historian = connect(board.port), connect(mosquitto.port)
    historian.subscribe("history/door/bell")
    announce(device, "midge/bridge/status", "midge/shed/status")
    check_state_and_commands(assistant, device)

    def cut_the_power_too():
        board.power_cycle()  # The press is then of unknown age.
        bridge.start()

    outages = [
        (way_up.go_down, way_up.come_up),
        (bridge.kill, bridge.start),
        (bridge.kill, cut_the_power_too),
    ]
    for number, (begin, end) in enumerate(outages, 1):
        begin()
        assistant.expect("sensor.temperature", "unavailable")
        device.publish("door/bell", "ON")
        for value in (f"{number}.1", f"{number}.2"):
            device.publish("shed/temperature", value, retain=True)
        time.sleep(7)  # Now they are old.
        end()
        historian.wait_for(number)
        assistant.expect("sensor.temperature", f"{number}.2")
        assert f"{number}.1" not in assistant.states("sensor.temperature")
        assert assistant.fired() == ["entity", "topic"]

    connect(board.port).publish("door/bell", "ON")
    wait_until(lambda: assistant.fired() == ["entity", "entity", "topic", "topic"], "a new press")
    board.kill()
    assistant.expect("sensor.temperature", "unavailable")
