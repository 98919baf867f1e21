"""Reaching an upstream broker: addresses, protocols, TLS, WebSocket, passwords and presence."""

import subprocess

import pytest
import trustme

from midge_host.sim import runtimes
from tests.bridge.relay import Relay
from tools.kit.processes import ROOT, free_port, run_midge, wait_until


def assert_carries(bridge, broker, connect, **options):
    dashboard = connect(broker.port, **options)
    dashboard.subscribe("up")
    connect(bridge.port).publish("up", "x" * 50_000)
    assert dashboard.wait_for(1)[0].payload == b"x" * 50_000
    valve = connect(bridge.port)
    valve.subscribe("down")
    bridge.wait_for("subscribed to down")
    for number in range(200):
        dashboard.paho.publish("down", number, 1)
    valve.wait_for(200)
    assert valve.payloads == [b"%d" % number for number in range(200)]


def test_a_fallback_address_and_an_older_protocol_are_found(bridge_to, mosquitto, keep, connect):
    old = keep(Relay(mosquitto, only_mqtt311=True))
    bridge = bridge_to(f"mqtt://127.0.0.1:{free_port()}", f'fallbacks = ["{old.url}"]')
    assert "MQTT 3.1.1" in bridge.wait_for(f"connected to {old.url}")
    assert_carries(bridge, mosquitto, connect)


def test_a_hang_up_does_not_make_a_known_broker_seem_older(bridge_to, mosquitto, keep):
    relay = keep(Relay(mosquitto))
    bridge = bridge_to(relay)
    relay.cut()
    relay.hangs_up_once = relay.is_up = True
    wait_until(lambda: bridge.output.count("connected to") == 2)
    assert "3.1.1" not in bridge.output


def test_bad_settings_end_the_bridge_with_the_code_that_its_service_does_not_restart(tmp_path):
    (tmp_path / "midge.toml").write_text("nonsense = 1")
    code = run_midge("bridge", tmp_path / "midge.toml").returncode
    assert f"RestartPreventExitStatus={code}\n" in (ROOT / "host/midge-bridge.service").read_text()


@pytest.fixture
def certificates(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("127.0.0.1", "client"):
        both = authority.issue_cert(name).private_key_and_cert_chain_pem
        both.write_to_path(tmp_path / f"{name}.pem")
    return tmp_path


def test_tls_verifies_the_broker_and_shows_a_client_certificate(
    bridge_to, mosquitto_with, certificates, connect
):
    port, own = free_port(), certificates / "127.0.0.1.pem"
    broker = mosquitto_with(
        f"listener {port} 127.0.0.1",
        f"cafile {certificates / 'ca.pem'}",
        f"certfile {own}",
        f"keyfile {own}",
        "require_certificate true",
    )
    trust, identity = 'ca_file = "ca.pem"', 'cert_file = "client.pem"'
    for host, lines in (("127.0.0.1", [identity]), ("localhost", [trust, identity])):
        with bridge_to(f"mqtts://{host}:{port}", *lines, connects=False) as refused:
            refused.wait_for("its certificate is refused")
    assert_carries(bridge_to(f"mqtts://127.0.0.1:{port}", trust, identity), broker, connect)


def test_websocket_over_tls(start, bridge_to, certificates, connect):
    port = free_port()
    listeners = f"""
        [[listeners]]
        [[listeners]]
        port = {port}
        websocket = true
        tls = {{ certificate = "127.0.0.1.pem", key = "127.0.0.1.pem" }}"""
    broker = start("bridge", settings=listeners, store="broker")
    assert_carries(bridge_to(f"wss://127.0.0.1:{port}", 'ca_file = "ca.pem"'), broker, connect)


def test_passwords_are_used_and_never_shown(bridge_to, mosquitto_with, tmp_path, monkeypatch):
    passwords = tmp_path / "passwords"
    tool = runtimes.mosquitto("mosquitto_passwd")
    subprocess.run([tool, "-b", "-c", passwords, "me", "hunter2"], check=True)
    broker = mosquitto_with("allow_anonymous false", f"password_file {passwords}")
    with bridge_to(f"mqtt://me:hunter3@127.0.0.1:{broker.port}", connects=False) as wrong:
        wrong.wait_for("it refused the connection: Not authorized")
    monkeypatch.setenv("SECRET", "hunter2")
    right = bridge_to(broker, 'username = "me"', 'password = { env = "SECRET" }')
    assert "hunter" not in wrong.output + right.output


def test_presence_follows_the_board_and_the_bridge(start, mosquitto, connect, tmp_path):
    watcher = connect(mosquitto.port)
    watcher.subscribe("midge/+/status")

    def expect(**states):
        def heard():
            return {m.topic.split("/")[1]: m.payload.decode() for m in watcher.messages}

        wait_until(lambda: heard() == states, lambda: f"{states}, not {heard()}")

    board = start("sim", "--serial", tmp_path / "usb")
    bridge = start("bridge", "--device", tmp_path / "usb", "--upstream", mosquitto.url)
    expect(bridge="online", sim="online")
    bridge.stop()
    expect(bridge="offline", sim="offline")
    bridge.start()
    expect(bridge="online", sim="online")
    board.kill()
    expect(bridge="online", sim="offline")
    bridge.kill()
    expect(bridge="offline", sim="offline")
    late = connect(mosquitto.port)
    late.subscribe("midge/+/status")
    assert [message.payload for message in late.wait_for(2)] == [b"offline"] * 2
