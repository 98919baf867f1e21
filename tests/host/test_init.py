"""`midge init` writes files that work as they are, and keeps their secrets private."""

import re
import tomllib

import pytest
from click.testing import CliRunner

from midge_host.cli import main
from midge_host.common.boards import all_boards, load_board
from midge_host.settings.for_board import for_board
from midge_host.settings.load import check_settings, load_settings


@pytest.fixture
def init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("MIDGE_WIFI_PASSWORD", "MIDGE_UPSTREAM_PASSWORD"):
        monkeypatch.setenv(variable, "long enough")
    return lambda *flags: CliRunner().invoke(main, ["init", *flags])


@pytest.mark.parametrize("model", [None, *all_boards()])
def test_each_boards_file_can_be_flashed(init, model):
    assert init(*["--board", model] * bool(model)).exit_code == 0
    board = load_board(model or "pico")
    flashed = for_board(load_settings("midge.toml").for_broker(), board)
    assert flashed["uplink"]["export"] == ["#"]
    assert ("wifi" in flashed) == bool(flashed["listeners"]) == board.has_wifi


@pytest.mark.parametrize("name", ["shed", "green.house", "bridge"])
def test_a_board_with_an_uplink_gets_a_bridge_that_knows_its_key(init, name):
    said = init("--board", "esp32-c3", "--name", name, "--uplink", "192.0.2.1").output
    udp, cable = load_settings("midge.toml").for_broker()["uplink"]["via"]
    bridge = load_settings("bridge.toml").for_broker()
    (downlink,) = bridge["downlinks"]
    assert downlink["keys"] == {name: udp["key"]} and downlink["port"] == udp["port"]
    assert (udp["host"], cable["type"]) == ("192.0.2.1", "console")
    assert udp["key"] not in said and bridge["name"] != name


def test_a_second_board_leaves_the_bridges_file_alone(init, tmp_path):
    (tmp_path / "bridge.toml").write_text("mine")
    said = init("--board", "pico-w", "--name", "shed", "--uplink", "pi.lan").output
    assert '"shed" = the key in midge.toml' in said
    assert (tmp_path / "bridge.toml").read_text() == "mine"


@pytest.mark.parametrize(
    "flags", ["--board=pico --uplink=pi", "--uplink=pi", "--ssid=a --uplink=pi:1"]
)
def test_an_uplink_that_cannot_work_is_refused(init, tmp_path, flags):
    assert init(*flags.split()).exit_code == 2
    assert not list(tmp_path.iterdir())


def test_a_networks_name_stays_text(init):
    ssid = 'Caf\u00e9 "x"\n[store]\\\x7f'
    assert init("--ssid", ssid).exit_code == 0
    assert load_settings("midge.toml").wifi.ssid == ssid


@pytest.mark.parametrize("flags", [[], ["--bridge"]])
def test_the_commented_examples_are_valid_too(init, tmp_path, flags):
    init("out.toml", *flags)
    text = re.sub(r"(?m)^# (?=\[|\w+ = )", "", (tmp_path / "out.toml").read_text())
    settings = check_settings(tomllib.loads(text), "out.toml")
    assert settings.upstreams if flags else settings.wifi


@pytest.mark.parametrize(("command", "flag"), [("sim", "--board=pico-w"), ("bridge", "--bridge")])
def test_the_fresh_password_logs_in_and_is_private(init, tmp_path, start, connect, command, flag):
    said = init("out.toml", flag).output
    passwords = dict(map(str.split, (tmp_path / "out.passwords").read_text().splitlines()))
    assert passwords["device"] not in said + (tmp_path / "out.toml").read_text()
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("out.*")} == {0o600}
    port = start(command, settings=tmp_path / "out.toml").port
    assert connect(port).connack.is_failure
    login = connect(port, login=("device", passwords["device"]))
    assert not login.connack.is_failure


def test_nothing_is_overwritten(init, tmp_path):
    (tmp_path / "midge.toml").write_text("mine")
    result = init()
    assert (result.exit_code, (tmp_path / "midge.toml").read_text()) == (1, "mine")
    assert "midge.toml exists" in result.output


@pytest.mark.parametrize("url", ["mqtt://broker.test", "mqtts://ann:secret@broker.test:8884"])
def test_a_board_with_an_upstream_needs_no_bridge(init, url):
    said = init("--ssid", "quay", "--upstream", url).output
    flashed = for_board(load_settings("midge.toml").for_broker(), load_board("pico-w"))
    assert flashed["upstreams"][0]["url"] == url and flashed["ntp"]
    assert flashed["uplink"] == {"via": [{"type": "console"}], "export": []}
    assert ("ca.pem" in said) == ("ca_file" in flashed["upstreams"][0]) == ("mqtts" in url)


def test_a_bridge_takes_an_upstream_too(init):
    assert init("--bridge", "--upstream", "wss://broker.test").exit_code == 0
    assert load_settings("bridge.toml").upstreams[0].url.scheme == "wss"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--upstream=broker.test", "write it as mqtt://"),
        ("--upstream=wss://broker.test", "only a bridge speaks WebSocket"),
        ("--upstream=mqtt://broker.test --board=pico", "has no Wi-Fi"),
        ("--upstream=mqtt://broker.test --ssid=a --uplink=pi", "either"),
    ],
)
def test_an_upstream_that_cannot_work_is_refused(init, tmp_path, flags, cause):
    result = init(*flags.split())
    assert result.exit_code == 2 and cause in result.output
    assert not list(tmp_path.iterdir())
