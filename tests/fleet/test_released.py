"""Today's bridge and commands with boards that run the released firmware.

That firmware is kept here, as a clone may lack the history. This made the file:
    git archive --format=tar 62517c6:firmware midge | xz -9e > tests/fleet/released.tar.xz
"""

import json
import os
import tarfile
import tomllib
from pathlib import Path

import pytest

from midge_host.common.errors import Exit
from midge_host.settings.passwords import hash_password
from midge_host.sim import runtimes
from tools.kit.processes import Process, free_port, wait_until

pytestmark = pytest.mark.fleet

PROGRAM = """
import json, os, midge
from midge.launch import open_broker, serve
broker = open_broker(json.loads(os.getenv("SETTINGS")))
serve(broker, "no application")
"""


@pytest.fixture
def start_released(keep, fleet):
    with tarfile.open(Path(__file__).with_name("released.tar.xz")) as archive:
        archive.extractall(fleet.folder / "released", filter="data")

    def start(name, **more):
        port = free_port()
        settings = tomllib.loads((fleet.folder / f"{name}.toml").read_text()) | more
        settings["listeners"] = [{"host": "127.0.0.1", "port": port, "anonymous": True}]
        settings["store"] = {"path": str(fleet.folder / name), "size": 256 << 10}
        variables = {"MICROPYPATH": f"{fleet.folder}/released", "SETTINGS": json.dumps(settings)}
        command = runtimes.micropython(), "-X", "heapsize=4M", "-c", PROGRAM
        board = keep(Process(*command, env=os.environ | variables))
        board.wait_for("ready")
        board.port = port
        return board

    return start


def test_messages_cross_a_fleet_that_is_half_upgraded(fleet, start_released, connect):
    """The order is today's bridge, an old board, a new one, and an old one again."""
    line = [None, "bridge", "north", "gate", "well", None]
    for parent, name, child in zip(line, line[1:], line[2:], strict=False):
        fleet.write(name, parent, child)
    north, _, well = start_released("north"), fleet.start("gate"), start_released("well")
    sensor = connect(well.port)
    for number in range(20):  # These wait for the bridge.
        assert sensor.publish("level", str(number)) < 0x80
    assert connect(north.port).publish("mode", "eco", retain=True) < 0x80
    sensor.subscribe("valve")

    north.kill()
    dashboard = connect(fleet.start("bridge").port)
    dashboard.subscribe("level")
    north.start()
    dashboard.wait_for(20)
    assert dashboard.payloads == [b"%d" % number for number in range(20)]
    wait_until(lambda: fleet.midge("get", "mode").stdout == "mode eco\n", "the retained value")
    assert dashboard.publish("valve", "open", retain=True) < 0x80
    assert sensor.wait_for(1)[0].payload == b"open"

    def status():
        return json.loads(fleet.midge("status", "--json").stdout)

    wait_until(lambda: len(status()["nodes"]) == 4, "every report")
    assert status()["well"]
    assert fleet.midge("status", "--node", "north").stdout.startswith("north ")
    assert "too old for this" in fleet.midge("logs", "--node", "north").stderr
    assert "too old to reach the boards behind" in fleet.midge("logs", "--node", "gate").stderr


def test_an_old_board_still_checks_the_login_and_says_what_it_lacks(
    fleet, start_released, monkeypatch
):
    admin = {"name": "admin", "admin": True, "password": hash_password("secret", 1)}
    users = '[[users]]\nname = "admin"\nadmin = true\npassword = "{password}"'.format(**admin)
    fleet.write("bridge", None, "north", more=users)
    fleet.write("north", "bridge")
    fleet.start("bridge")
    start_released("north", users=[admin])
    monkeypatch.setenv("MIDGE_PASSWORD", "secret")
    fleet.wait_for("north", "--user", "admin")
    for command in (("deploy", "north.toml"), ("logs",), ("restart",)):
        result = fleet.midge(*command, "--node", "north", "--user", "admin")
        assert result.returncode == Exit.FAILED
        assert "north is too old for this; upgrade it once by cable" in result.stderr
