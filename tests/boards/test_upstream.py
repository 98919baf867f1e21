"""A simulated board that reaches Mosquitto by itself, and what `midge flash` makes of that."""

import json
import shutil
import socket
from datetime import UTC, datetime
from itertools import pairwise

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from midge import Broker
from midge.clock import Clock
from midge.io import dialer
from midge_host.common.boards import load_board
from midge_host.common.errors import CommandError
from midge_host.flashing import fit, plan
from midge_host.settings.for_board import for_board
from midge_host.settings.load import check_settings
from tools.kit.cloud import Cloud
from tools.kit.processes import wait_until

IDENTITY = {"ca_file": "ca.pem", "cert_file": "board.pem", "key_file": "board.key"}
TLS = {"url": "mqtts://broker.test"} | IDENTITY


@pytest.mark.parametrize("scheme", ["mqtt", "mqtts"])
def test_readings_go_up_and_commands_come_down(keep, tmp_path, start, connect, scheme):
    cloud = keep(Cloud(tmp_path, "localhost", "require_certificate true"))
    upstream = {"url": cloud.url, "import": ["pump/set"]}
    if scheme == "mqtts":
        upstream |= IDENTITY | {"url": f"mqtts://localhost:{cloud.tls_port}"}
    office = connect(cloud.port, "office", persistent=True, reconnect=True)
    office.subscribe("shed/raw")
    # It takes many reads of one TLS record, after the socket has nothing more to show.
    office.publish("pump/set", command := bytes(range(250)) * 40, retain=True)
    cloud.stop()
    board = start("sim", "--board", "pico-w", settings={"upstreams": [upstream]})
    readings = [b"%d" % number * number**2 for number in range(1, 40)]
    sensor = connect(board.port)
    for reading in readings:
        assert sensor.publish("shed/raw", reading) == 0
    board.wait_for("the connection was refused")
    board.power_cycle()
    pump = connect(board.port)
    pump.subscribe("pump/set")
    cloud.start()
    wait_until(lambda: office.payloads == readings, "the readings")
    assert pump.wait_for(1)[0].payload == command


def test_a_wrong_certificate_is_refused_and_the_right_one_is_then_taken(keep, tmp_path, start):
    cloud = keep(Cloud(tmp_path, "127.0.0.1"))
    cloud.stop()
    upstream = {"url": f"mqtts://127.0.0.1:{cloud.tls_port}", "ca_file": "ca.pem"}
    board = start("sim", settings={"upstreams": [upstream]})
    for certificate, outcome in [
        ({"authority": trustme.CA()}, "TLS: The certificate is not correctly signed"),
        ({"name": "other.test"}, "TLS: The certificate Common Name (CN) does not match"),
        ({"not_after": datetime(2025, 6, 1, tzinfo=UTC)}, "TLS: The certificate validity has"),
        ({}, "connected to"),
    ]:
        cloud.certify(**certificate)
        cloud.restart()
        board.wait_for(outcome)
        assert ("connected to" in board.output) == (not certificate)


class SlowTls:
    """Each handshake takes two seconds of its clock, as on a Pico W, and then fails."""

    def __init__(self):
        self.now, self.began = 0, []

    def learn_date(self, clock):
        return True

    def begin(self, host, sock, output):
        self.began.append(self.now // 1000)

    def shake_hands(self):
        self.now += 2000
        raise ValueError("a wrong certificate")


def test_handshakes_that_lead_nowhere_come_to_take_a_hundredth_of_the_time(
    keep, tmp_path, monkeypatch
):
    server, tls = keep(socket.create_server(("127.0.0.1", 0))), SlowTls()
    monkeypatch.setattr(dialer, "ticks_ms", lambda: tls.now)
    upstream = {"url": f"mqtt://127.0.0.1:{server.getsockname()[1]}"}
    settings = {"store": {"path": str(tmp_path), "size": 65536}, "upstreams": [upstream]}
    broker = Broker(settings | {"health": False}, clock=Clock(lambda: tls.now))
    dialer.Dialer(broker.node, broker.loop, {}, broker.upstreams[0], tls)
    while len(tls.began) < 9:
        tls.now += 250
        broker.poll()
    broker.close()
    gaps = [later - earlier for earlier, later in pairwise(tls.began)]
    assert gaps[0] < 10 and all(200 <= gap < 220 for gap in gaps[-2:]), gaps


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    Cloud(folder, "broker.test").stop()
    (folder / "bundle.pem").write_bytes((folder / "ca.pem").read_bytes() * 20)
    (folder / "text").write_text("not a certificate")
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    lock = serialization.BestAvailableEncryption(b"secret")
    key = ec.generate_private_key(ec.SECP256R1())
    (folder / "locked.key").write_bytes(key.private_bytes(*form, lock))
    shutil.copy(folder / "broker.pem", folder / "other.key")
    return folder


def files_for(model, folder, upstream, has_psram=False, **more):
    table = {"board": model, "wifi": {"ssid": "shed"}, "upstreams": [upstream]} | more
    board = load_board(model)
    settings = for_board(check_settings(table, "midge.toml", folder).for_broker(), board)
    fit.check_tls(board, settings, has_psram)
    return plan.start_files(settings)


@pytest.mark.parametrize("model", ["pico-w", "pico2-w", "esp32"])
def test_the_settings_name_the_certificates_that_are_installed(certificates, model):
    files = files_for(model, certificates, TLS, has_psram=model == "esp32")
    settings = json.loads(files[plan.SETTINGS])
    paths = [settings["upstreams"][0][key] for key in IDENTITY]
    assert all(path.startswith(plan.MANAGED) and files[path][0] == 0x30 for path in paths)
    assert settings["ntp"]


@pytest.mark.parametrize(
    ("model", "upstream", "more", "cause"),
    [
        ("esp32", TLS, {}, "TLS needs 44 KiB of heap, and an ESP32 can spare about"),
        ("pico", {"url": "mqtt://a.test"}, {"wifi": None}, "has no network"),
        ("pico-w", {"url": "mqtt://a.test"}, {"wifi": None}, "needs a network to join"),
        ("pico-w", {"url": "mqtt://[::1]"}, {}, "only IPv4"),
        (
            "pico-w",
            {"url": "wss://a.test", "ca_file": "ca.pem"},
            {},
            "only a bridge speaks WebSocket",
        ),
        ("pico-w", {"url": "mqtts://a.test"}, {}, "needs a ca_file"),
        ("pico-w", TLS | {"cbor": ["#"]}, {}, "only a bridge has cbor"),
        ("pico-w", TLS | {"state": ["heat"]}, {}, "state needs a preset"),
        ("pico-w", TLS, {"uplink": {"via": [{"type": "console"}]}}, "remove [uplink]"),
        ("pico-w", TLS | {"ca_file": "absent.pem"}, {}, "ca_file: cannot read"),
        ("pico-w", TLS | {"ca_file": "text"}, {}, "does not hold a certificate"),
        ("pico-w", TLS | {"ca_file": "bundle.pem"}, {}, "keep only those that this broker needs"),
        ("pico-w", TLS | {"key_file": "locked.key"}, {}, "the key has a password"),
        ("pico-w", TLS | {"key_file": "other.key"}, {}, "not the key of the first certificate"),
        ("pico-w", TLS | {"key_file": None}, {}, "does not hold a private key"),
    ],
)
def test_what_a_board_cannot_do_is_refused_with_its_cause(
    certificates, model, upstream, more, cause
):
    with pytest.raises(CommandError) as refusal:
        files_for(model, certificates, upstream, **more)
    assert cause in refusal.value.message
