"""A simulated Pico W with a user, a bridge and four clients that never let up."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from tests.faults.client import Client
from tests.mqtt.access_cases import HASH
from tests.support import Midge, free_port, wait_until
from tools.kit import packets

pytestmark = [pytest.mark.bits32, pytest.mark.long]

_SECONDS = 180
_LOGIN = b"device", b"passwd"
_KEY = "a key that only these two nodes share"
_FILTERS = b"# state/# data/# data/+/a +/1/#".split()


def pester(port, number, until):
    """Return the labels of the messages that were acknowledged, and the number of connections."""
    chance, promised, count, visits = random.Random(number), set(), 0, 0
    while time.monotonic() < until:
        visits += 1
        with suppress(OSError):
            client = Client(port, b"device %d" % number, chance.random() < 0.5, _LOGIN)
            with closing(client.socket):
                client.subscribe(chance.choice(_FILTERS))
                for _ in range(chance.randrange(20)):
                    count += 1
                    label = b"%d%04x" % (number, count)
                    payload = label.ljust(chance.choice((5, 50, 300, 1000, 2000, 3000)), b".")
                    if client.publish(b"data/%d/%c" % (number, chance.choice(b"ab")), payload):
                        promised.add(label)
                    client.send(packets.publish(5, b"state/%d" % (count % 128), label, 0, True))
                    time.sleep(0.01)
    return promised, visits


def test_it_stays_up_and_the_bridge_gets_all_that_was_acknowledged(keep, connect, tmp_path):
    port, bridge_port, link_port = free_port(), free_port(), free_port()
    (tmp_path / "bridge.toml").write_text(
        f'[[downlinks]]\ntype = "udp"\nhost = "127.0.0.1"\nport = {link_port}\nkeys.shed = "{_KEY}"'
    )
    (tmp_path / "shed.toml").write_text(
        f'name = "shed"\n[[users]]\nname = "device"\npassword = "{HASH}"\n'
        f'[uplink]\nexport = ["#"]\n'
        f'[[uplink.via]]\ntype = "udp"\nhost = "127.0.0.1"\nport = {link_port}\nkey = "{_KEY}"'
    )
    flags = "--port", bridge_port, "--store", tmp_path / "bridge"
    keep(Midge("bridge", tmp_path / "bridge.toml", *flags)).wait_for("ready")
    flags = "--board", "pico-w", "--port", port, "--store", tmp_path / "shed"
    (board := keep(Midge("sim", tmp_path / "shed.toml", *flags))).wait_for("ready")
    watcher = connect(bridge_port, "watcher", persistent=True)
    watcher.subscribe("data/#")
    with Client(port, b"", False, _LOGIN) as client:
        assert all(client.publish(b"state/%d" % number, b"idle", True) for number in range(128))

    until = time.monotonic() + _SECONDS
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda number: pester(port, number, until), range(4)))
    promised = set().union(*(labels for labels, _ in results))
    print(len(promised), "messages in", sum(visits for _, visits in results), "connections")
    assert board.popen.poll() is None and len(promised) > 1000
    wait_until(lambda: promised <= {payload[:5] for payload in watcher.payloads}, "every message")
