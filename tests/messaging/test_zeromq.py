"""Real ZeroMQ sockets against a running bridge."""

import pytest
import zmq

from midge_host.common.errors import CommandError
from midge_host.settings.load import check_settings
from tools.kit.processes import free_port, wait_until


@pytest.fixture
def bridge(start, connect):
    """bridge(type, TOML) returns an MQTT client and a ZeroMQ socket of the opposite type."""
    context, sockets = zmq.Context(), []
    opposites = {"pub": "SUB", "sub": "PUB", "push": "PULL", "pull": "PUSH"}
    opposites |= {"req": "REP", "rep": "REQ"}

    def run(kind, settings):
        where = f"tcp://127.0.0.1:{free_port()}"
        node = start(f'[[zeromq]]\ntype = "{kind}"\nbind = "{where}"\n{settings}', "bridge")
        sockets.append(context.socket(getattr(zmq, opposites[kind])))
        sockets[-1].rcvtimeo = 60_000
        sockets[-1].connect(where)
        return connect(node.port), sockets[-1]

    yield run
    context.destroy(0)


def test_pub(bridge):
    client, socket = bridge("pub", 'filters = ["a/>", "!a/no"]')
    socket.subscribe(b"a/")
    wait_until(lambda: client.publish("a/hello") == 0 and socket.poll(20))
    client.publish("a/no", "0")
    client.publish("a/yes", "1")
    while (frames := socket.recv_multipart())[0] == b"a/hello":
        pass
    assert frames == [b"a/yes", b"1"]


def test_sub(bridge):
    client, socket = bridge("sub", 'prefix = ""')
    client.subscribe("#")
    client.subscribe("$SYS/forged")
    wait_until(lambda: socket.send(b"hello 0") or client.messages)
    for frames in ([b"a/#", b"0"], [b"\xff", b"0"], [b"$SYS/forged", b"0"], [b"a", b"b", b"c"]):
        socket.send_multipart(frames)
    socket.send_multipart([b"two frames", b"1"])
    socket.send(b"one frame 2")
    wait_until(lambda: client.messages[-1].topic == "one")
    heard = [(m.topic, m.payload) for m in client.messages if m.topic != "hello"]
    assert heard == [("two frames", b"1"), ("one", b"frame 2")]


def test_push(bridge):
    client, socket = bridge("push", 'queue = "q"\n[[queues]]\nname = "q"')
    for n in range(30):
        client.publish("$queue/q", n)
    assert [int(socket.recv()) for _ in range(30)] == list(range(30))


def test_pull_waits_while_the_queue_is_full(bridge):
    client, socket = bridge("pull", 'topic = "$queue/q"\n[[queues]]\nname = "q"\nquota = 500')
    client.subscribe("$SYS/event/backlog/filling")
    for n in range(60):
        socket.send(b"%d" % n)
    client.wait_for(1)
    client.subscribe("$queue/q")

    def jobs():
        return [int(m.payload) for m in client.messages if m.topic == "$queue/q"]

    wait_until(lambda: len(jobs()) >= 60)
    assert jobs() == list(range(60))


def test_req(bridge):
    client, socket = bridge("req", 'filters = ["shout"]')
    client.subscribe("answers")

    def ask():
        client.publish("shout", "hi", ResponseTopic="answers", CorrelationData=b"7")
        return socket.poll(50)

    wait_until(ask)
    socket.send(socket.recv().upper())
    reply = client.wait_for(1)[0]
    assert (reply.payload, reply.properties.CorrelationData) == (b"HI", b"7")


def test_rep(bridge):
    client, socket = bridge("rep", 'topic = "$queue/q"\ntimeout = 60')
    socket.send(b"anyone?")
    assert socket.recv_multipart() == [b"error", b"there is no queue at '$queue/q'"]
    client.subscribe("$endpoint/q/unused")
    socket.send(b"hi")
    asked = client.wait_for(1)[0].properties
    client.publish(asked.ResponseTopic, "HI", CorrelationData=asked.CorrelationData)
    assert socket.recv_multipart() == [b"HI"]


@pytest.mark.parametrize(
    ("table", "advice"),
    [
        ({"bind": "tcp://*:5555", "topic": "t"}, "anonymous"),
        ({"bind": "tcp://127.0.0.1:5555", "queue": "q"}, "takes topic"),
        ({"topic": "t"}, "bind or connect"),
    ],
)
def test_settings_are_checked(table, advice):
    with pytest.raises(CommandError, match=advice):
        check_settings({"zeromq": [{"type": "pull", **table}]}, "midge.toml")
