"""Whoever stops reading costs the host a bounded amount, and only until it is cut off."""

import select
import socket

import psutil
import pytest
import zmq

from midge_host.cli.client.cable import attach
from midge_host.cli.client.options import Target
from tools.kit import packets
from tools.kit.processes import free_port, wait_until

_CONNECT = packets.connect(b"c", 4)
_SUBSCRIBE = packets.subscribe(4, [b"t"])
_UPGRADE = (
    b"GET /mqtt HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n"
    b"Sec-WebSocket-Protocol: mqtt\r\n\r\n"
)
_BINARY, _PING = 0x82, 0x89


def frame(kind, data):
    return bytes([kind, 0x80 | len(data), 0, 0, 0, 0]) + data


@pytest.mark.parametrize("way", ["node", pytest.param("device", marks=pytest.mark.long)])
def test_a_paused_command_makes_the_board_keep_its_messages(start, connect, keep, tmp_path, way):
    cable = tmp_path / "usb"
    board, target = start("sim", "--serial", cable), Target(device=str(cable))
    if way == "node":
        bridge = start("bridge", "--device", cable)
        bridge.wait_for("board sim is connected")
        target = Target(node="sim", port=bridge.port)
    command, sensor = keep(target.connect(manual_ack=True)), connect(board.port)
    command.subscribe("t")
    payloads = [b"%d" % number for number in range(40)]
    for payload in payloads:
        assert sensor.publish("t", payload) == 0
    arrived = [command.receive(60) for _ in range(16)]
    command.subscribe("fence")
    assert command.receive(0) is None
    for message in arrived:
        command.mqtt.ack(message.mid, message.qos)
        if len(arrived) < len(payloads):
            arrived.append(command.receive(60))
    assert [message.payload for message in arrived] == payloads


@pytest.mark.long
def test_the_proxy_lets_go_of_a_closed_client_that_never_reads(start, connect, keep, tmp_path):
    board = start("sim", "--serial", tmp_path / "usb")
    near, far = map(keep, socket.socketpair())
    far.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    keep(attach(str(tmp_path / "usb"), 115200, 60, far))
    near.sendall(_CONNECT + _SUBSCRIBE)
    assert len(near.recv(9, socket.MSG_WAITALL)) == 9
    sensor = connect(board.port)
    sensor.publish("t", bytes(60_000))
    wait_until(lambda: len(near.recv(8192, socket.MSG_PEEK)) > 2000)
    near.sendall(b"\xe0\0")  # DISCONNECT, so the board closes the channel
    hang_up = select.poll()
    hang_up.register(near, select.POLLHUP)
    wait_until(lambda: hang_up.poll(0), "the proxy to hang up")


@pytest.fixture
def websocket(start, keep):
    """A bridge, and a client that has logged in over WebSocket."""
    port = free_port()
    bridge = start(
        "bridge", settings=f"[[listeners]]\n[[listeners]]\nport = {port}\nwebsocket = true"
    )
    client = keep(socket.socket())
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", port))
    for request in (_UPGRADE, frame(_BINARY, _CONNECT), frame(_BINARY, _SUBSCRIBE)):
        client.sendall(request)
        assert client.recv(4096)
    return bridge, client


def test_a_websocket_that_pings_and_never_reads_is_cut_off(websocket):
    _, client = websocket
    with pytest.raises(ConnectionError):
        for _ in range(500):  # 32 MB, which is beyond the system's own buffers
            client.sendall(frame(_PING, bytes(125)) * 500)


@pytest.mark.long
def test_a_closed_websocket_that_never_reads_is_let_go(websocket, connect):
    bridge, client = websocket
    sensor = connect(bridge.port)
    for _ in range(10):
        sensor.publish("t", bytes(1_000_000))
    process = psutil.Process(bridge.popen.pid)

    def is_held():
        return any(each.raddr == client.getsockname() for each in process.net_connections())

    assert is_held()
    connect(bridge.port, "c")
    wait_until(lambda: not is_held(), "the bridge to close its socket")


@pytest.fixture
def zeromq(start, keep):
    """zeromq(our socket type, *lines of the [[zeromq]] table): a bridge, and our socket."""

    def join(kind, *lines):
        address = f"tcp://127.0.0.1:{free_port()}"
        table = ["[[zeromq]]", f'bind = "{address}"', *lines]
        queue = ["[[queues]]", 'name = "q"', 'quota = "2k"']
        bridge = start("bridge", settings="\n".join(queue + table))
        ours = keep(keep(zmq.Context()).socket(kind))
        ours.linger, ours.sndhwm = 0, 1
        ours.connect(address)
        return bridge, ours

    return join


@pytest.mark.long
def test_a_full_queue_soon_blocks_a_zeromq_sender(zeromq):
    _, push = zeromq(zmq.PUSH, 'type = "pull"', 'topic = "$queue/q"')
    push.sndtimeo = 500
    with pytest.raises(zmq.Again):
        for _ in range(300):
            push.send(bytes(200_000))


@pytest.mark.long
def test_requests_that_zeromq_leaves_unanswered_are_not_kept_whole(zeromq, connect):
    bridge, server = zeromq(zmq.ROUTER, 'type = "req"', 'filters = ["$ask"]')
    asker, process = connect(bridge.port), psutil.Process(bridge.popen.pid)
    wait_until(lambda: asker.publish("$ask", ResponseTopic="r") == 0 and server.poll(100))
    before = process.memory_info().rss
    for _ in range(30):
        asker.publish("$ask", bytes(1_000_000), ResponseTopic="r")
        while not server.recv_multipart()[-1]:
            pass
    assert process.memory_info().rss - before < 20_000_000
