"""The firmware's own carriers, between real unix-port processes."""

from pathlib import Path

import pytest

from midge_host.settings.passwords import hash_password
from tools.kit.client import Client
from tools.kit.processes import Midge, free_port, run_micropython, wait_until

KEY = "a key that is long enough"


@pytest.fixture
def board(start):
    return lambda name, settings, *flags: start(
        "sim", *flags, settings=f'name = "{name}"\n{settings}', store=name
    )


def calling(port, key=KEY):
    return f'[uplink]\nvia = [{{type = "udp", host = "127.0.0.1", port = {port}, key = "{key}"}}]\n'


def listening(port, name):
    return (
        f'[[downlinks]]\ntype = "udp"\nhost = "127.0.0.1"\nport = {port}\nkeys.{name} = "{KEY}"\n'
    )


def wired_to(device):
    return f'[[downlinks]]\ntype = "serial"\ndevice = "{device}"\n'


def test_two_hops_over_serial_and_udp(board, connect, tmp_path):
    port, cable = free_port(), tmp_path / "cable"
    root = board("root", listening(port, "esp"))
    pico = board("pico", "", "--serial", cable)
    board("esp", calling(port) + wired_to(cable))
    above, below = connect(root.port, "above"), connect(pico.port, "below")
    above.subscribe("tank/#", 1)
    below.subscribe("valve/set", 1)
    above.publish("valve/set", b"open", 1, retain=True)
    readings = [b"%d" % number for number in range(100)] + [bytes(range(256)) * 200]
    for reading in readings:
        below.publish("tank/level", reading, 1)
    assert [message.payload for message in above.wait_for(len(readings))] == readings
    assert below.wait_for(1)[0].payload == b"open"


def test_a_serial_device_that_vanishes_is_opened_again(board, connect, tmp_path):
    pico = board("pico", "", "--serial", tmp_path / "cable")
    above = connect(board("esp", wired_to(tmp_path / "cable")).port)
    above.subscribe("tank", 1)
    for count in 1, 2:
        with Client(pico.port) as sensor:
            assert sensor.publish("tank", b"%d" % count) == 0
        assert above.wait_for(count)[-1].payload == b"%d" % count
        pico.kill()
        pico.start()
        pico.wait_for("ready")


def test_a_board_widens_filters_and_keeps_what_its_child_cannot_take(board, connect):
    port = free_port()
    root = board("root", listening(port, "esp") + "[limits]\nsubscriptions = 10\n")
    esp = board("esp", calling(port) + "[limits]\npacket_bytes = 4000\n")
    above, below = connect(root.port), connect(esp.port, "below", persistent=True)
    for number in range(30):
        below.subscribe(f"valve/{number}", 1)
    root.wait_for("wider ones stand in")
    wait_until(lambda: above.publish("valve/29", b"probe") == 0, "the interest to arrive")
    assert above.publish("valve/29", bytes(5000)) == above.publish("valve/29", b"next") == 0
    root.wait_for("midge queue browse dead")
    assert [message.payload for message in below.wait_for(2)] == [b"probe", b"next"]


def test_two_boards_may_not_share_a_key(keep, tmp_path):
    (tmp_path / "twins.toml").write_text(listening(free_port(), "a") + f'keys.b = "{KEY}"')
    flags = "--port", free_port(), "--store", tmp_path / "store"
    keep(Midge("bridge", tmp_path / "twins.toml", *flags)).wait_for("its own key")


def test_a_wrong_key_is_reported_by_the_parent(board):
    port = free_port()
    root = board("root", listening(port, "shed"))
    board("shed", calling(port, "not the key that it needs"))
    root.wait_for("'shed' has a wrong key")


def test_a_bridge_three_boards_and_two_brokers_lose_nothing_to_kills(
    board, connect, start, mosquitto_with, tmp_path
):
    brokers = [mosquitto_with(), mosquitto_with()]
    watchers = [connect(broker.port) for broker in brokers]
    for watcher in watchers:
        watcher.subscribe("tank/#", 1)
    port, usb, uart = free_port(), tmp_path / "usb", tmp_path / "uart"
    boards = {
        "wired": board("wired", "", "--serial", usb),
        "pico": board("pico", "", "--serial", uart),
        "esp": board("esp", calling(port) + wired_to(uart)),
    }
    upstreams = [word for broker in brokers for word in ("--upstream", broker.url)]
    bridge = start("bridge", *upstreams, settings=listening(port, "esp") + wired_to(usb))

    def readings(watcher, name):
        """Upstream delivery is at least once, so keep each reading's first arrival."""
        payloads = (m.payload for m in list(watcher.messages) if m.topic == f"tank/{name}")
        return [int(payload) for payload in dict.fromkeys(payloads)]

    count = 0
    for victim in boards["esp"], bridge, boards["wired"]:
        for name, sim in boards.items():
            with Client(sim.port) as sensor:
                for number in range(count, count + 40):
                    assert sensor.publish(f"tank/{name}", b"%d" % number) == 0
        count += 40
        victim.kill()
        victim.start()
        victim.wait_for("ready")
    for watcher in watchers:
        for name in boards:
            wait_until(lambda w=watcher, n=name: len(readings(w, n)) == count, f"{name}'s readings")
            assert readings(watcher, name) == list(range(count))

    valve = connect(boards["pico"].port)
    valve.subscribe("valve/set", 1)
    watchers[1].publish("valve/set", b"open", retain=True)
    assert valve.wait_for(1)[0].payload == b"open"


def test_links_keep_vpns_apart(board, connect):
    port, password = free_port(), hash_password("secret")
    tables = [
        f'[[vpns]]\nname = "{vpn}"\n[[users]]\nname = "{vpn}"\nvpn = "{vpn}"\n'
        f'password = "{password}"\n'
        for vpn in ("red", "blue")
    ]
    # In opposite orders, so that only the names can tie the two nodes' VPNs together.
    root = board("root", listening(port, "esp") + "".join(tables))
    esp = board("esp", calling(port) + "".join(reversed(tables)))
    clients = {
        (sim, vpn): connect(sim.port, login=(vpn, "secret"))
        for sim in (root, esp)
        for vpn in ("red", "blue")
    }
    for (sim, vpn), client in clients.items():
        client.subscribe("#", noLocal=True)
        client.publish(f"from/{sim.port}", vpn.encode(), retain=True)
    for client in clients.values():
        client.wait_for(1)
    for (_, vpn), client in clients.items():
        client.publish("last", vpn.encode())
    for (_, vpn), client in clients.items():
        wait_until(lambda c=client: c.messages[-1].topic == "last", "the last message")
        assert set(client.payloads) == {vpn.encode()}


def test_shared_subscriptions_and_inboxes_work_across_a_link(board, connect):
    port = free_port()
    root, esp = board("root", listening(port, "esp")), board("esp", calling(port))
    workers, boss = [connect(esp.port, f"worker-{n}") for n in range(2)], connect(root.port, "boss")
    boss.subscribe("$inbox/boss/#")
    for worker in workers:
        worker.subscribe("$share/crew/jobs")
    wait_until(lambda: boss.publish("jobs", b"probe") == 0, "the interest to arrive")
    wait_until(lambda: workers[0].publish("$inbox/boss/x", b"hi") == 0, "the inbox to be known")
    for number in range(20):
        boss.publish("jobs", b"%d" % number)
    wait_until(lambda: sum(len(worker.messages) for worker in workers) == 21, "every job")
    assert all(worker.messages for worker in workers)
    assert boss.wait_for(1)[0].payload == b"hi"


def test_two_boards_on_a_uart_that_loses_bytes(tmp_path):
    assert "all arrived" in run_micropython(Path(__file__).with_name("uart_pair.py"), tmp_path)
