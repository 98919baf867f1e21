"""The bridge's TLS and WebSocket listeners, and the settings for access."""

import socket
import ssl

import pytest
import trustme
from paho.mqtt import client as paho
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect as open_websocket

from midge_host.common.errors import CommandError
from midge_host.settings.load import check_settings
from midge_host.settings.passwords import hash_password
from tools.kit import packets
from tools.kit.client import Client
from tools.kit.processes import Midge, free_port, run_midge

HASH = hash_password("sesame", 10)
TLS = 'certificate = "server.pem", key = "server.pem"'
LISTENERS = {
    "plain": "",
    "tls": f"tls = {{ {TLS} }}",
    "mutual": f'tls = {{ {TLS}, client_ca = "ca.pem" }}',
    "ws": "websocket = true",
    "wss": f"websocket = true\ntls = {{ {TLS} }}",
    "open": 'websocket = true\nanonymous = true\norigins = ["https://home.example"]',
}


@pytest.fixture(scope="module")
def bridge(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("listeners"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name in ("server", "client"):
        pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        pem.write_to_path(folder / f"{name}.pem")
    ports = {name: free_port() for name in LISTENERS}
    sections = [f"[[listeners]]\nport = {ports[name]}\n{LISTENERS[name]}" for name in ports]
    sections.append(f'[[users]]\nname = "ann"\npassword = "{HASH}"')
    (folder / "midge.toml").write_text("\n".join(sections))
    with Midge("bridge", folder / "midge.toml", "--store", folder / "store") as process:
        process.wait_for("ready")
        process.ports, process.folder = ports, folder
        yield process
        with _client(process, "tls"), _client(process, "ws"):
            assert process.stop() == 0
        assert "Traceback" not in process.output


def _client(bridge, kind, password="sesame"):
    def prepare(client: paho.Client):
        client.username_pw_set("ann", password)
        if kind in ("ws", "wss"):
            client.transport = "websockets"
        if kind in ("tls", "mutual", "wss"):
            certificate = bridge.folder / "client.pem" if kind == "mutual" else None
            client.tls_set(bridge.folder / "ca.pem", certificate)

    return Client(bridge.ports[kind], prepare=prepare)


@pytest.mark.parametrize("kind", ["tls", "mutual", "ws", "wss"])
def test_messages_of_any_size_pass_both_ways(bridge, keep, kind):
    near, far = keep(_client(bridge, "plain")), keep(_client(bridge, kind))
    payloads = [b"", b"x", bytes(range(256)) * 256]
    for reader, writer in ((near, far), (far, near)):
        reader.subscribe(kind, noLocal=True)
        for payload in payloads:
            assert writer.publish(kind, payload) == 0
        assert [message.payload for message in reader.wait_for(3)] == payloads


def test_all_that_a_tls_client_sent_before_it_hung_up_is_read(bridge, keep):
    reader = keep(_client(bridge, "plain"))
    reader.subscribe("last")
    context = ssl.create_default_context(cafile=bridge.folder / "ca.pem")
    for number, count in enumerate(range(3500, 6500, 750)):
        plain = socket.create_connection(("127.0.0.1", bridge.ports["tls"]), timeout=60)
        with context.wrap_socket(plain, server_hostname="127.0.0.1") as secured:
            secured.sendall(packets.connect(b"", 4, login=(b"ann", b"sesame")))
            assert secured.recv(10) == b"\x20\2\0\0"
            burst = packets.publish(4, b"unheard", bytes(87)) * count
            secured.sendall(burst + packets.publish(4, b"last", b"%d" % count))
            secured.shutdown(socket.SHUT_WR)
            assert reader.wait_for(number + 1)[-1].payload == b"%d" % count


def test_a_wrong_password_is_told_before_the_close(bridge, keep):
    assert keep(_client(bridge, "wss", "wrong")).connack == 0x86


def test_tls_answers_neither_plain_text_nor_a_missing_certificate(bridge, dial):
    hello = packets.connect(login=(b"ann", b"sesame"))
    assert dial(bridge.ports["tls"]).exchange(hello)[0] in (None, (0x15, b"\3\0\2"))
    context = ssl.create_default_context(cafile=bridge.folder / "ca.pem")
    plain = socket.create_connection(("127.0.0.1", bridge.ports["mutual"]), timeout=60)
    with context.wrap_socket(plain, server_hostname="127.0.0.1") as secured:
        try:
            secured.sendall(hello)
            answer = secured.recv(10)
        except (ssl.SSLError, ConnectionError):
            answer = b""
    assert answer == b""


def test_only_named_pages_reach_an_anonymous_websocket(bridge):
    port = bridge.ports["open"]

    def dial(origin, host="127.0.0.1"):
        sock = socket.create_connection(("127.0.0.1", port))
        return open_websocket(
            f"ws://{host}:{port}", sock=sock, origin=origin, subprotocols=["mqtt"]
        )

    for origin in (None, "https://home.example", f"http://127.0.0.1:{port}"):
        with dial(origin) as page:
            for byte in packets.connect():  # frames need not line up with packets
                page.send(bytes([byte]))
            assert page.recv(60)[0] == 0x20
            page.send("text")
            with pytest.raises(ConnectionClosed):
                page.recv(60)
    for stranger in (
        ("https://other.example",),
        ("null",),
        (f"http://a.example:{port}", "a.example"),
    ):
        with pytest.raises(InvalidStatus, match="403"):
            dial(*stranger)


def test_a_missing_certificate_is_one_line(tmp_path):
    config = tmp_path / "midge.toml"
    config.write_text(f"[[listeners]]\nport = {free_port()}\n{LISTENERS['tls']}")
    result = run_midge("bridge", config, "--store", tmp_path / "store")
    assert result.returncode and "server.pem" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"users": [{"name": "a", "password": "hunter2"}]}, "midge passwd"),
        ({"users": [{"name": "a"}]}, "add a password"),
        ({"users": [{"name": "a", "password": HASH, "vpn": "b"}]}, "no VPN called b"),
        ({"users": [{"name": "anonymous", "admin": True}]}, "only publish and subscribe"),
        ({"listeners": [{"host": "192.0.2.1", "websocket": True}]}, "open to the network"),
        ({"listeners": [{"admin": True}]}, "admin"),
        ({"board": "pico-w", "listeners": [{"websocket": True}]}, "only a bridge"),
    ],
)
def test_wrong_settings_name_their_cause(settings, cause):
    with pytest.raises(CommandError, match=cause) as refusal:
        check_settings(settings, "midge.toml")
    assert "hunter2" not in str(refusal.value)
