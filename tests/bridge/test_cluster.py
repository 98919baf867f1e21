"""A three-node NATS cluster as the upstream broker. It speaks MQTT 3.1.1, and replicates."""

import shutil
import subprocess
from contextlib import suppress

import pytest

from midge_host.common.cache import cached
from tools.kit.client import Client
from tools.kit.processes import Process, free_port, wait_until

pytestmark = pytest.mark.cluster


def unpack(folder):
    """Installing Debian's package would also start a server on the machine's network."""
    subprocess.run(["apt-get", "download", "nats-server"], cwd=folder, check=True)
    subprocess.run(["dpkg-deb", "--extract", *folder.glob("*.deb"), folder], check=True)


@pytest.fixture
def cluster(keep, tmp_path):
    program = shutil.which("nats-server") or cached("nats", unpack) / "usr/sbin/nats-server"
    route_ports = [free_port() for _ in range(3)]
    routes = ", ".join(f"nats://127.0.0.1:{port}" for port in route_ports)
    nodes = []
    for number, route_port in enumerate(route_ports):
        port, config = free_port(), tmp_path / f"nats-{number}.conf"
        config.write_text(f"""
            server_name: n{number}
            listen: 127.0.0.1:{free_port()}
            jetstream {{ store_dir: "{tmp_path}/nats-{number}" }}
            cluster {{ name: midge, listen: 127.0.0.1:{route_port}, routes: [{routes}] }}
            mqtt {{ listen: 127.0.0.1:{port} }}
        """)
        nodes.append(keep(Process(program, "--config", config)))
        nodes[-1].port = port
    return nodes


def join(keep, node, name):
    """Connect a persistent client, once the cluster has elected its leaders."""

    def attempt():
        with suppress(OSError):
            client = keep(Client(node.port, name, version=4, persistent=True))
            return None if client.closed or client.connack.is_failure else client

    return wait_until(attempt, "the cluster")


def test_the_bridge_moves_to_another_node_and_loses_nothing(
    cluster, start, keep, connect, tmp_path
):
    first, second, third = cluster
    dashboard = join(keep, third, "dashboard")
    dashboard.subscribe("reading")
    settings = f"""
        [[upstreams]]
        url = "mqtt://127.0.0.1:{first.port}"
        fallbacks = ["mqtt://127.0.0.1:{second.port}"]
        import = ["valve", "reading"]
    """
    board = start("sim", "--serial", tmp_path / "usb")
    bridge = start("bridge", "--device", tmp_path / "usb", settings=settings)
    bridge.wait_for(f"connected to mqtt://127.0.0.1:{first.port} (MQTT 3.1.1)")
    bridge.wait_for("subscribed to valve")
    sensor = connect(board.port)
    sensor.subscribe("valve")
    readings = [b"%d" % number for number in range(200)]

    def deliver(batch):
        for reading in batch:
            assert sensor.publish("reading", reading) == 0
        wait_until(lambda: set(batch) <= set(dashboard.payloads), "the readings", 120)

    deliver(readings[:100])
    first.kill()
    deliver(readings[100:])
    bridge.wait_for(f"connected to mqtt://127.0.0.1:{second.port}")
    assert list(dict.fromkeys(dashboard.payloads)) == readings
    dashboard.publish("valve", "open")
    assert sensor.wait_for(1)[0].payload == b"open"
