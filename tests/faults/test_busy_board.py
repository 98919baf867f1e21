"""A simulated Pico W with a user, a bridge and four clients that never let up."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from tests.mqtt.access_cases import HASH
from tools.kit import packets
from tools.kit.processes import free_port, wait_until
from tools.kit.sockets import RawClient

pytestmark = [pytest.mark.bits32, pytest.mark.long]

_SECONDS = 180
_LOGIN = "device", "passwd"
_KEY = "a key that only these two nodes share"
_FILTERS = b"# state/# data/# data/+/a +/1/#".split()


def pester(port, number, until):
    """Return the labels of the messages that were acknowledged, and the number of connections."""
    chance, promised, count, visits = random.Random(number), set(), 0, 0
    while time.monotonic() < until:
        visits += 1
        with suppress(OSError):
            client = RawClient(port, f"device {number}", 5, _LOGIN, chance.random() < 0.5)
            with closing(client):
                client.try_subscribe(chance.choice(_FILTERS))
                for _ in range(chance.randrange(20)):
                    count += 1
                    label = b"%d%04x" % (number, count)
                    payload = label.ljust(chance.choice((5, 50, 300, 1000, 2000, 3000)), b".")
                    if client.try_publish(b"data/%d/%c" % (number, chance.choice(b"ab")), payload):
                        promised.add(label)
                    client.send(packets.publish(5, b"state/%d" % (count % 128), label, 0, True))
                    time.sleep(0.01)
    return promised, visits


def test_it_stays_up_and_the_bridge_gets_all_that_was_acknowledged(start, connect):
    link_port = free_port()
    above = (
        f'[[downlinks]]\ntype = "udp"\nhost = "127.0.0.1"\nport = {link_port}\nkeys.shed = "{_KEY}"'
    )
    below = (
        f'name = "shed"\n[[users]]\nname = "device"\npassword = "{HASH}"\n'
        f'[uplink]\nexport = ["#"]\n'
        f'[[uplink.via]]\ntype = "udp"\nhost = "127.0.0.1"\nport = {link_port}\nkey = "{_KEY}"'
    )
    bridge_port = start("bridge", settings=above).port
    board = start("sim", "--board", "pico-w", settings=below)
    port = board.port
    watcher = connect(bridge_port, "watcher", persistent=True)
    watcher.subscribe("data/#")
    with RawClient(port, login=_LOGIN) as client:
        assert all(client.try_publish(b"state/%d" % number, b"idle", True) for number in range(128))

    until = time.monotonic() + _SECONDS
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda number: pester(port, number, until), range(4)))
    promised = set().union(*(labels for labels, _ in results))
    print(len(promised), "messages in", sum(visits for _, visits in results), "connections")
    assert board.popen.poll() is None and len(promised) > 1000
    wait_until(lambda: promised <= {payload[:5] for payload in watcher.payloads}, "every message")
