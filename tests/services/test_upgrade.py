"""The folder of a released bridge (62517c6) opens with nothing lost or repeated.

released_bridge.zip has that folder, and the files of the Mosquitto that it knew. record() made
it: `python -m tests.services.test_upgrade PYTHON`, given the Python of the released version.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.services.site import expect, listening, numbered, on, send
from tools.kit.client import Client
from tools.kit.processes import Mosquitto, Process, free_port, run_midge, wait_until

pytestmark = pytest.mark.services

SAMPLE = Path(__file__).with_name("released_bridge.zip")
PROTOCOLS = {"a": "5", "b": "3.1.1"}
READINGS, PHOTO = numbered(20), bytes(2000)


def settings_for(broker):
    tables = [
        f'{{ name = "{name}", url = "{broker.url}", protocol = "{protocol}", prefix = "{name}/",'
        f' export = ["reading", "state", "photo/{name}"] }}'
        for name, protocol in PROTOCOLS.items()
    ]
    return f'upstreams = [{", ".join(tables)}]\n[store]\nsize = "1M"'


def record(python, folder):
    """Half of the readings arrive, a photo dies, and the bridge is killed during an outage."""
    port, file = free_port(), folder / "bridge.toml"
    with Mosquitto(folder / "mosquitto-0", "persistence true", "max_packet_size 1000") as broker:
        file.write_text(settings_for(broker))
        owner = listening(Client(broker.port, "owner", persistent=True), "+/reading", "+/photo/+")
        for name in PROTOCOLS:
            owner.publish(f"{name}/set/{name}", "old", retain=True)
        flags = "--port", port, "--store", folder / "bridge"
        bridge = Process(python, "-m", "midge_host", "bridge", file, *flags)
        bridge.wait_for("ready")
        device = listening(Client(port, "device", persistent=True), "set/+", "reading")
        device.wait_for(2)
        device.publish("set/a", "newer", retain=True)
        device.publish("state", "on", retain=True)
        device.publish("photo/a", PHOTO)
        send(device, "reading", READINGS[:10])
        owner.wait_for(20)
        time.sleep(10)  # The bridge reads its value back, and leaves its mark.
        owner.close()
    send(device, "reading", READINGS[10:])
    expect(device, "reading", READINGS)
    device.publish("fence")
    time.sleep(2)
    bridge.kill()
    file.unlink()
    (folder / "mosquitto-0/mosquitto.conf").unlink()
    shutil.make_archive(SAMPLE.with_suffix(""), "zip", folder)


def test_a_released_bridge_carries_on(start, mosquitto_with, connect, tmp_path):
    shutil.unpack_archive(SAMPLE, tmp_path)
    broker = mosquitto_with("persistence true")
    owner = connect(broker.port, "owner", persistent=True)
    for name in PROTOCOLS:  # Only the bridge's old sessions can save these up.
        owner.publish(f"{name}/set/door", f"saved up at {name}")

    def run_bridge(fence):
        """Return it, and all that reached the device before the fences that follow."""
        bridge = start("bridge", settings=settings_for(broker))
        device = connect(bridge.port, "device", persistent=True)
        device.publish("reading", fence)
        wait_until(lambda: owner.payloads.count(fence) >= 2)
        for name in PROTOCOLS:
            owner.publish(f"{name}/set/fence", fence)
        wait_until(lambda: len(on(device, "set/fence")) >= 2)
        device.publish("nowhere")  # This follows its acknowledgements.
        assert on(device, "reading") == [fence]
        return bridge, sorted(payload for payload in device.payloads if payload != fence)

    bridge, heard = run_bridge(b"first")
    assert heard == [b"saved up at a", b"saved up at b"]
    bridge.stop()
    bridge, heard = run_bridge(b"second")
    assert heard == []
    for name in PROTOCOLS:
        assert on(owner, f"{name}/reading") == [*READINGS[10:], b"first", b"second"]
    for topic, value in (("set/a", b"newer"), ("set/b", b"old"), ("state", b"on")):
        assert listening(connect(bridge.port), topic).wait_for(1)[0].payload == value
    assert "1 messages from a" in run_midge("queue", "requeue", "--port", bridge.port).stdout
    expect(owner, "a/photo/a", [PHOTO])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(sys.argv[1], Path(scratch))
