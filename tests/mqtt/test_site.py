"""Full nodes and power cuts, as the commands and the other nodes see them."""

import pytest

from midge_host.common.waiting import wait_until
from tools.kit import packets
from tools.kit.processes import run_midge
from tools.sim.mesh import Mesh


def test_a_node_with_every_slot_and_subscription_taken_can_be_examined(start, connect, tmp_path):
    cable, settings = tmp_path / "cable", 'name = "shed"\n[limits]\nclients = 3\nsubscriptions = 16'
    port = start("sim", "--serial", cable, settings=settings).port
    devices = [connect(port, f"device-{number}", persistent=True) for number in range(3)]
    for device in devices:
        device.subscribe("cmd")
    assert [devices[0].subscribe(str(number)) for number in range(20)][-1] == 0x97
    assert connect(port).connack == 0x97
    for way in (("--port", port), ("--device", cable)):
        assert run_midge("status", *way).stdout.startswith("shed ")
        assert "device-2" in run_midge("queue", "sessions", *way).stdout
    assert not any(device.closed for device in devices)


def test_a_device_that_dies_with_the_board_goes_offline_upstream(
    start, connect, mosquitto, tmp_path
):
    board = start("sim", "--serial", tmp_path / "cable")
    start("bridge", "--device", tmp_path / "cable", "--upstream", mosquitto.url)
    port = board.port
    cloud = connect(mosquitto.port)
    cloud.subscribe("+/state")

    def announce(name):
        device = connect(
            port, version=4, prepare=lambda paho: paho.will_set(f"{name}/state", "offline", 1, True)
        )
        device.paho.publish(f"{name}/state", "online", 0, True)

    def states():
        return {message.topic: message.payload for message in cloud.messages}

    announce("pump")
    announce("lamp")
    wait_until(lambda: len(states()) == 2, states)
    board.power_cycle()
    announce("lamp")
    wait_until(lambda: states() == {"pump/state": b"offline", "lamp/state": b"online"}, states)
    connect(port).publish("last/state", "x")
    wait_until(lambda: "last/state" in states(), states)
    assert states()["lamp/state"] == b"online"


def test_copies_of_retained_values_leave_a_vpn_its_quota():
    mesh = Mesh()
    root = mesh.add("root")
    board = mesh.add("board", vpns=[{"name": "a", "retained": 2}])
    mesh.join(board, root, baud=115200)
    mesh.start()
    board.listen("$vpn/a/#")
    mesh.run_until_quiet()
    for number in range(3):
        root.publish(f"$vpn/a/theirs/{number}", b"x", 1, True)
    mesh.run_until_quiet()
    assert board.retained("$vpn/a/theirs/2") == b"x"
    kept = [board.broker.publish(f"$vpn/a/{number}", b"x", 1, True) for number in range(3)]
    assert kept == [True, True, False]


class Sink:
    def write(self, buffer, count):
        return count


@pytest.mark.parametrize("will_qos", [0, 1, 2])
@pytest.mark.parametrize("retain", [False, True])
def test_a_birth_follows_its_will_across_a_link_that_was_down(will_qos, retain):
    mesh = Mesh()
    root, board = mesh.add("root"), mesh.add("board")
    mesh.join(board, root, baud=115200)
    mesh.start()
    inbox = root.listen("state", durable=True)
    hello = packets.connect(b"lamp", 4, will=(b"state", b"offline", will_qos << 1 | retain, b""))
    hello += packets.publish(4, b"state", b"online", 0, retain)
    root.cut_power()
    for _ in range(2):
        board.boot()
        board.attempt(lambda: board.broker.server.accept(Sink(), {}).feed(hello))
        mesh.run(5000)
    root.boot()
    mesh.run_until_quiet()
    assert b"offline" in inbox.payloads and inbox.payloads[-1] == b"online"
    assert root.retained("state") == (b"online" if retain else None)
