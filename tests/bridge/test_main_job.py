"""Sensor, board, flash, cable, bridge and Mosquitto, as real processes with stock clients."""

import re
import signal
import socket
import subprocess
import threading
from contextlib import suppress

import pytest

from midge_host.sim import runtimes
from midge_host.sim.cable import PullableCable
from tools.kit.client import Client
from tools.kit.processes import free_port, run_midge, wait_until


def mosquitto_pub(port, topic, text):
    command = [runtimes.mosquitto("mosquitto_pub"), "-h", "127.0.0.1", "-p", str(port), "-q", "1"]
    subprocess.run([*command, "-t", topic, "-m", text], check=True, timeout=60)


class Load:
    """Publishes numbered readings, a burst at a time, and notes which were acknowledged."""

    def __init__(self, port):
        self.acknowledged = []
        self._port = port
        self._stopping = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self):
        number = 0
        while not self._stopping:
            with suppress(OSError), Client(self._port) as sensor:
                while not self._stopping:
                    burst = range(number, number := number + 8)
                    sent = {n: sensor.paho.publish(f"reading/{n}", "x" * 64, 1).mid for n in burst}
                    for each, packet_id in sent.items():
                        if sensor.answer(packet_id).value == 0:
                            self.acknowledged.append(each)
            threading.Event().wait(0.05)

    def wait_for_more(self):
        wanted = len(self.acknowledged) + 100
        wait_until(lambda: len(self.acknowledged) >= wanted, "more readings")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stopping = True
        self._thread.join()


def test_nothing_acknowledged_is_lost_whatever_is_killed(start, keep, mosquitto_with, tmp_path):
    # A killed Mosquitto loses what it has acknowledged and not yet passed on, so its own log is
    # the witness of what reached it.
    mosquitto = mosquitto_with("log_type all", "log_dest stderr")
    earlier_logs = []

    def arrived():
        text = "\n".join([*earlier_logs, mosquitto.output])
        return [int(number) for number in re.findall(r"Received PUBLISH .*'reading/(\d+)'", text)]

    def wait_for_arrivals():
        last = load.acknowledged[-1]
        wait_until(lambda: last in arrived(), f"reading {last}")

    board = start("sim", "--serial", tmp_path / "board")
    cable = keep(PullableCable(tmp_path / "board", tmp_path / "usb"))
    bridge = start("bridge", "--device", cable.device, "--upstream", mosquitto.url)
    with Load(board.port) as load:
        for victim in (board, bridge, mosquitto, cable):
            load.wait_for_more()
            wait_for_arrivals()
            if victim is cable:
                cable.pull()
                load.wait_for_more()
                board.kill()
                board.start()
                load.wait_for_more()
                cable.plug()
                continue
            victim.kill()
            if victim is mosquitto:
                earlier_logs.append(mosquitto.output)
            if victim is not board:
                load.wait_for_more()
            victim.start()
    wait_for_arrivals()
    first_arrivals = list(dict.fromkeys(arrived()))
    assert set(load.acknowledged) <= set(first_arrivals)
    assert first_arrivals == sorted(first_arrivals)


def test_the_bridge_may_start_first_and_commands_come_down_without_echo(
    start, mosquitto, connect, tmp_path
):
    bridge = start("bridge", "--device", tmp_path / "usb", "--upstream", mosquitto.url)
    bridge.wait_for(f"waiting for {tmp_path / 'usb'}: no such device")
    board = start("sim", "--serial", tmp_path / "usb")
    valve, dashboard = connect(board.port, "valve", persistent=True), connect(mosquitto.port)
    dashboard.subscribe("valve/#")
    valve.subscribe("valve/#")
    bridge.wait_for("subscribed to valve/#")

    mosquitto_pub(board.port, "valve/state", "shut")
    up = dashboard.wait_for(1)[0]
    assert dict(up.properties.UserProperty)["origin"] == "sim"
    mosquitto_pub(mosquitto.port, "valve/set", "open")
    wait_until(lambda: b"open" in valve.payloads)
    assert valve.payloads == [b"shut", b"open"]

    # A durable subscriber's commands wait while the bridge and the board are away.
    valve.close()
    assert (bridge.stop(), board.stop()) == (0, 0)
    mosquitto_pub(mosquitto.port, "valve/set", "half")
    bridge.start()
    board.start()
    board.wait_for("ready")
    valve = connect(board.port, "valve", persistent=True)
    wait_until(lambda: b"half" in valve.payloads)
    mosquitto_pub(board.port, "valve/state", "done")
    wait_until(lambda: b"done" in dashboard.payloads)
    assert dashboard.payloads == [b"shut", b"open", b"half", b"done"]


def test_a_frozen_board_holds_up_no_other(start, mosquitto, connect, tmp_path):
    names = ("frozen", "well")
    boards = [
        start("sim", "--serial", tmp_path / f"usb-{name}", settings=f'name = "{name}"', store=name)
        for name in names
    ]
    devices = [word for name in names for word in ("--device", tmp_path / f"usb-{name}")]
    bridge = start("bridge", *devices, "--upstream", mosquitto.url)
    frozen, well = (connect(board.port, "device", persistent=True) for board in boards)
    for device, name in zip((frozen, well), names, strict=True):
        device.subscribe("all")
        device.subscribe(name)
        bridge.wait_for(f"subscribed to {name}")
    dashboard, commands = connect(mosquitto.port), [b"%0500d" % number for number in range(60)]
    boards[0].popen.send_signal(signal.SIGSTOP)
    try:
        for command in commands:
            dashboard.publish("all", command)
        well.wait_for(len(commands))
    finally:
        boards[0].popen.send_signal(signal.SIGCONT)
    frozen.wait_for(len(commands))
    assert frozen.payloads == well.payloads == commands


def test_a_udp_board_is_served_and_a_wrong_key_is_named(start, connect):
    port = free_port(socket.SOCK_DGRAM)
    udp = f'type = "udp"\nhost = "127.0.0.1"\nport = {port}\n'
    bridge = start("bridge", settings=f'[[downlinks]]\n{udp}keys.sim = "{"right" * 4}"')
    dashboard = connect(bridge.port)
    dashboard.subscribe("reading")
    with start("sim", settings=f'[[uplink.via]]\n{udp}key = "{"wrong" * 4}"') as board:
        connect(board.port).publish("reading", "1")
        bridge.wait_for("refused 'sim' calling from 127.0.0.1: its key is wrong")
    assert not dashboard.messages
    start("sim", settings=f'[[uplink.via]]\n{udp}key = "{"right" * 4}"')
    assert dashboard.wait_for(1)[0].payload == b"1"


def test_a_full_spool_tells_publishers_and_still_serves_local_subscribers(
    start, mosquitto, connect, tmp_path
):
    board = start("sim", "--serial", tmp_path / "usb", "--store-size", "64k")
    sensor, switch, dashboard = connect(board.port), connect(board.port), connect(mosquitto.port)
    switch.subscribe("reading")
    dashboard.subscribe("reading")
    accepted = []
    while (reason := sensor.publish("reading", payload := b"%01500d" % len(accepted))) == 0:
        accepted.append(payload)
    assert reason == 0x97
    assert connect(board.port, version=4).publish("reading", bytes(1500)) == 0
    assert len(switch.wait_for(len(accepted) + 2)) == len(accepted) + 2

    start("bridge", "--device", tmp_path / "usb", "--upstream", mosquitto.url)
    dashboard.wait_for(len(accepted))
    assert sensor.publish("reading", b"after") == 0
    wait_until(lambda: b"after" in dashboard.payloads)
    assert dashboard.payloads == [*accepted, b"after"]


@pytest.mark.parametrize("command", ["sim", "bridge"])
def test_a_malformed_packet_closes_only_its_own_connection(start, connect, command):
    node = start(command)
    bystander = connect(node.port)
    bystander.subscribe("a")
    with socket.create_connection(("127.0.0.1", node.port), timeout=60) as stranger:
        stranger.sendall(b"\x10\xff\xff\xff\xff\x7f")
        while stranger.recv(100):
            pass
    bystander.publish("a", "still here")
    assert bystander.wait_for(1)[0].payload == b"still here"
    node.popen.send_signal(signal.SIGINT)
    assert node.wait() == 0
    assert "Traceback" not in node.output


def test_a_bridge_that_cannot_start_says_why_in_one_line(start, tmp_path):
    running = start("bridge")
    (tmp_path / "board.toml").write_text('board = "pico"')
    elsewhere = ["--port", free_port(), "--store", tmp_path / "other"]
    for flags, cause in [
        (["--devise", "x"], "--device"),
        (["--port", running.port, "--store", tmp_path / "other"], "the port is in use"),
        (["--port", free_port(), "--store", tmp_path / "bridge"], "already in use"),
        ([*elsewhere, "--upstream", "localhost"], "write it as mqtt://HOST:PORT"),
        ([*elsewhere, "--device", "sock://127.0.0.1:1"], "protocol 'sock' not known"),
        ([*elsewhere, tmp_path / "board.toml"], "describes a board"),
    ]:
        result = run_midge("bridge", *flags)
        assert result.returncode != 0
        assert cause in result.stderr
        assert result.stderr.count("\n") == 1
        assert "ready" not in result.stdout


def test_the_demo_tells_the_whole_story():
    result = run_midge("demo")
    assert (result.returncode, result.stderr) == (0, "")
    assert "Mosquitto has 4 of 12 so far" in result.stdout
    assert "All 12 acknowledged readings arrived" in result.stdout
    assert 'The valve hears "open"' in result.stdout
