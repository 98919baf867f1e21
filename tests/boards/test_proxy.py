"""`midge proxy` in front of a simulated board's cable."""

import socket

import pytest

from tools.kit import packets
from tools.kit.processes import Midge, free_port, wait_until


@pytest.fixture
def cable(keep, start, tmp_path):
    device, port = tmp_path / "cable", free_port()
    board = start("sim", "--serial", device)
    proxy = keep(Midge("proxy", "--device", device, "--port", port))
    proxy.wait_for("ready")
    return board, proxy, port


def test_clients_share_the_cable_and_return_after_a_power_cut(cable, connect):
    board, proxy, port = cable
    listener, speaker = connect(port), connect(port, version=4)
    listener.subscribe("big")
    payload = bytes(range(256)) * 200
    speaker.publish("big", payload, retain=True)
    assert listener.wait_for(1)[0].payload == payload

    board.kill()
    wait_until(lambda: listener.closed and speaker.closed)
    board.start()
    wait_until(lambda: proxy.output.count("ready") == 2)
    latecomer = connect(port)
    latecomer.subscribe("big")
    assert latecomer.wait_for(1)[0].payload == payload
    assert proxy.stop() == 0


def test_what_a_client_sent_before_hanging_up_still_arrives(cable, connect):
    board, _, port = cable
    listener = connect(int(board.command[board.command.index("--port") + 1]))
    listener.subscribe("t")
    with socket.create_connection(("127.0.0.1", port)) as hasty:
        hasty.sendall(packets.connect(b"h", 4))
        assert hasty.recv(4) == b"\x20\x02\0\0"
        hasty.sendall(b"".join(b"\x30\x17\x00\x01t%020d" % number for number in range(400)))
    assert [int(message.payload) for message in listener.wait_for(400)] == list(range(400))
