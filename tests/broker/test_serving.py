"""The broker as a process, through stock clients."""

import socket

import pytest

from tools.kit import packets
from tools.kit.processes import wait_until


@pytest.mark.parametrize("how", ["run", "poll", "serve"])
@pytest.mark.parametrize("runtime", ["micropython", "cpython"])
def test_every_way_of_running_serves_clients_and_callbacks(application, connect, runtime, how):
    node = application(runtime, how)
    old, new = connect(node.port, version=4), connect(node.port, version=5)
    old.subscribe("app/echoed", 2)
    new.publish("app/raise")
    for qos in (0, 1, 2):
        new.publish("app/echo", b"%d" % qos, qos)
    large = bytes(range(256)) * 200
    new.publish("app/echo", large)
    assert [message.payload for message in old.wait_for(4)] == [b"0", b"1", b"2", large]
    new.publish("app/close")
    assert node.wait() == 0
    assert "ZeroDivisionError" in node.output
    assert "closed" in node.output


@pytest.mark.parametrize("version", [4, 5])
def test_what_was_acknowledged_outlives_a_kill(application, connect, version):
    node = application()
    with connect(node.port, "logger", version=version, persistent=True) as logger:
        logger.subscribe("tank/#")
    sensor = connect(node.port, version=version)
    readings = [b"%d" % number for number in range(100)]
    for reading in readings:
        sensor.publish("tank/level", reading, retain=True)
    node.kill()
    node.start()
    node.wait_for("ready")

    logger = connect(node.port, "logger", version=version, persistent=True)
    logger.wait_for(100)
    assert logger.session_present
    assert logger.payloads == readings
    display = connect(node.port)
    display.subscribe("+/level")
    assert [(m.payload, m.retain) for m in display.wait_for(1)] == [(b"99", True)]


def test_a_full_backlog_tells_its_publishers_and_starves_nobody_else(application, connect):
    node = application(size=64 * 1024, backlog_percent=5)
    with connect(node.port, "absent", persistent=True) as absent:
        absent.subscribe("#")
    switch, sensor = connect(node.port), connect(node.port)
    switch.subscribe("door")
    reasons = [sensor.publish("door", b"%0100d" % number) for number in range(40)]
    accepted = reasons.index(0x97)
    assert accepted > 10
    assert reasons == [0] * accepted + [0x97] * (40 - accepted)
    assert len(switch.wait_for(40)) == 40
    assert "'absent' is 80% full" in node.output
    assert connect(node.port, version=4).publish("door", b"x" * 100) == 0
    with pytest.raises(ConnectionError):  # Nobody took it, so it is left with its publisher.
        connect(node.port, version=4).publish("window", b"x" * 100)

    absent = connect(node.port, "absent", persistent=True)
    assert [int(m.payload) for m in absent.wait_for(accepted)] == list(range(accepted))
    wait_until(lambda: sensor.publish("door", b"x" * 100) == 0, "room in the backlog")


def test_a_malformed_packet_closes_only_its_own_connection(application, connect):
    node = application()
    bystander = connect(node.port)
    bystander.subscribe("a")
    with socket.create_connection(("127.0.0.1", node.port), timeout=30) as vandal:
        vandal.sendall(b"\x10\xff\xff\xff\xff\xff")
        assert vandal.recv(16) == b""
    bystander.publish("a", b"still here")
    assert bystander.wait_for(1)[0].payload == b"still here"


def test_a_silent_client_is_dropped_and_its_will_published(application, connect):
    node = application()
    watcher = connect(node.port)
    watcher.subscribe("gone")
    hello = packets.connect(b"s", 4, keepalive=1, will=(b"gone", b"bye", 0, b""))
    with socket.create_connection(("127.0.0.1", node.port), timeout=30) as silent:
        silent.sendall(hello)
        assert watcher.wait_for(1)[0].payload == b"bye"
