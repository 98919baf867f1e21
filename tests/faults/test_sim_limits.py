"""The simulator's limits follow from its heap and its store, as a board's do."""

import random

import pytest

from tools.kit import packets
from tools.kit.sockets import RawClient


@pytest.fixture
def sim(start):
    return lambda *flags: start("sim", *flags).port


def test_a_plain_simulator_takes_hundreds_of_clients_and_thousands_of_subscriptions(sim, keep):
    port, clients = sim(), []
    for number in range(300):
        clients.append(client := keep(RawClient(port, f"client {number}")))
        filters = [b"room/%d/sensor/%d/+" % (number, n) for n in range(9)] + [b"all"]
        assert client.exchange(packets.subscribe(5, filters)) == [(0x90, b"\0\1\0" + b"\1" * 10)]
    assert clients[0].try_publish(b"room/299/sensor/8/state", b"one")
    assert clients[0].try_publish(b"all", b"every")
    assert clients.pop().drain(2) == [(b"room/299/sensor/8/state", b"one"), (b"all", b"every")]
    assert all(client.drain(1) == [(b"all", b"every")] for client in clients)


@pytest.mark.bits32
@pytest.mark.parametrize("board", ["pico-w", "esp32"])
def test_an_image_larger_than_the_heap_reaches_a_client_that_was_away(sim, board):
    port = sim("--board", board)
    for size in (83_000, 200_000):
        image = random.Random(size).randbytes(size)
        with RawClient(port, "viewer", persistent=True) as viewer:
            assert viewer.try_subscribe(b"camera")
        with RawClient(port, "camera") as camera:
            assert camera.try_publish(b"camera", image)
        with RawClient(port, "viewer", persistent=True) as viewer:
            assert viewer.drain(1) == [(b"camera", image)]
