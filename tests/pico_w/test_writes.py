"""No write blocks or vanishes on the real lwIP, with its stock pools and with enlarged ones."""

import socket
from statistics import median

import pytest

from tests.pico_w.site import PATIENCE
from tools.kit.processes import wait_until

pytestmark = [pytest.mark.pico_w, pytest.mark.timeout(900)]

LONGEST_WAIT = 0.3  # seconds of the board's time
STOCK, ENLARGED = False, True  # pools


def numbered(label, count, size):
    return [f"<{label}{number}>".encode().rjust(size, b".") for number in range(count)]


def check_delivery(
    site, publisher, subscriber, payloads, qos, pipelined=False, seconds=LONGEST_WAIT
):
    subscriber.messages.clear()
    for count, payload in enumerate(payloads, 1):
        if pipelined:
            publisher.paho.publish("reading", payload, qos)
        else:
            assert publisher.publish("reading", payload, qos) == 0
            subscriber.wait_for(count)
    subscriber.wait_for(len(payloads))
    assert subscriber.payloads == payloads
    longest = max(site.waits(publisher, subscriber, payloads))
    print(f"{len(payloads)} of {len(payloads[0])} B at QoS {qos}: {longest:.3f} s at most")
    assert longest < seconds


@pytest.mark.parametrize("fate", ["vanished", "stalled"])
@pytest.mark.parametrize("is_enlarged", [STOCK, ENLARGED], ids=["stock", "enlarged"])
def test_three_subscribers_that_take_nothing_cost_the_others_nothing(start, is_enlarged, fate):
    site = start(is_enlarged)
    healthy = site.connect("healthy")
    publisher = site.connect("publisher") if is_enlarged else healthy  # Stock pools take four.
    healthy.subscribe("reading")
    gone = [site.subscribe_and_stall(f"gone{n}", "reading", n % 2) for n in range(3)]
    if fate == "vanished":
        site.network.vanish(*gone)
    check_delivery(site, publisher, healthy, numbered("a", 100, 400), 0, pipelined=True)
    check_delivery(site, publisher, healthy, numbered("b", 40, 20), 1)
    check_delivery(site, publisher, healthy, numbered("c", 10, 400), 1)
    check_delivery(site, publisher, healthy, numbered("d", 100, 400), 0, pipelined=True)


def test_one_subscriber_is_served_when_all_the_others_have_vanished(start):
    site = start(ENLARGED)
    healthy, publisher = site.connect("healthy"), site.connect("publisher")
    healthy.subscribe("reading")
    gone = [site.subscribe_and_stall(f"gone{n}", "reading", n % 2) for n in range(22)]
    site.network.vanish(*gone)
    for size in 20, 700, 90, 1500:  # Mixed sizes leave what they hold strewn over lwIP's heap.
        check_delivery(site, publisher, healthy, numbered(f"{size}-", 8, size), 1, seconds=0.4)


def test_connections_that_were_closed_do_not_keep_the_memory(start):
    """lwIP would hold each one's data and slot for 10 s."""
    site = start(STOCK)
    healthy = site.connect("healthy")
    healthy.subscribe("reading")
    for number in range(8):
        address = site.subscribe_and_stall("restless", "reading", 0)  # It takes over from the last.
        assert site.wait_to_connect(address) < LONGEST_WAIT
        site.network.vanish(address)
        check_delivery(site, healthy, healthy, numbered(f"{number}-", number % 4 + 1, 600), 1)


def test_a_full_house_refuses_strangers_and_admits_a_takeover(start):
    site = start(STOCK)
    members = [site.connect(f"member{number}") for number in range(4)]
    for member in members:
        member.subscribe("news")  # or it would give way
    site.connect("first")  # An abandoned probe of the starting board may hold the spare socket.
    for number in range(8):
        site.let_pass(0.1)  # That socket closes after the refusal has left.
        stranger = site.connect(f"stranger{number}")
        assert stranger.connack.is_failure
        assert site.wait_to_connect(stranger.address) < LONGEST_WAIT
    assert site.connect("member0").publish("news", "back") == 0
    assert all(member.wait_for(1) for member in members[1:])
    wait_until(lambda: members[0].closed, "the old connection to end")


def test_a_client_with_nagle_on_is_not_kept_waiting_for_an_acknowledgement(start):
    site = start(STOCK)
    client, pairs = site.connect("sensor"), [numbered(f"{n}-", 2, 20) for n in range(12)]
    for first, second in pairs:
        client.publish("reading", first, qos=0)
        client.publish("reading", second, qos=1)
    # lwIP's own timer would make the median about 0.2 s.
    assert median(site.gaps(client, pair)[0] for pair in pairs) < 0.1


COUNTING = """
numbers = iter(range(1 << 20))
broker.every(0.25, lambda: broker.publish("count", str(next(numbers))))
"""


def test_a_short_outage_ends_no_connection(start):
    site = start(STOCK, after=COUNTING)
    client = site.connect("patient")
    client.subscribe("count")
    client.wait_for(1)
    site.pico.set_in_range(False)
    site.let_pass(2)
    site.pico.set_in_range(True)
    counts = [int(each.payload) for each in client.wait_for(len(client.messages) + 20)]
    assert counts == list(range(counts[0], counts[0] + len(counts))) and not client.closed


HOARDING = """
import socket
hoarder = socket.socket()
hoarder.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

def connect(message):
    hoarder.connect(socket.getaddrinfo(message.payload.decode(), 9000)[0][-1])
    broker.publish("news", "connected")

def fill(message):
    for size in message.payload.split():
        hoarder.write(bytes(int(size)))
    broker.publish("news", "filled")

broker.subscribe("connect", connect)
broker.subscribe("fill", fill)
"""


def let_the_application_hoard(site, client, sizes):
    """Have it write so many bytes to a socket of its own, whose peer has vanished."""
    address = site.network.add_device()
    site.enter_context(socket.create_server((address, 9000)))
    client.subscribe("news")
    client.publish("connect", address)
    client.wait_for(1)
    site.network.vanish(address)
    client.publish("fill", " ".join(map(str, sizes)), qos=0)


def test_no_write_blocks_while_the_application_holds_most_of_the_memory(start):
    site = start(STOCK, after=HOARDING)
    healthy = site.connect("healthy")
    healthy.subscribe("reading")
    let_the_application_hoard(site, healthy, [800] * 8)  # This leaves less than a segment.
    healthy.wait_for(2)
    check_delivery(site, healthy, healthy, numbered("a", 4, 900), 1, seconds=2)


ECHOING = """
def helper(payload):
    for number in range(6):
        broker.publish("echo", payload * 300, 0)

broker.subscribe("command", lambda message: helper(message.payload))
"""


def test_a_callback_has_the_stack_to_write(start):
    """A write that overflows the outbox is made at once, at the end of a long chain of calls."""
    site = start(ENLARGED, after=ECHOING)
    clients = [site.connect(f"client{number}") for number in range(2)]
    for client in clients:
        client.subscribe("echo", qos=0)
    clients[0].publish("command", "go")
    assert all(len(client.wait_for(6)) == 6 for client in clients)


# As if a later lwIP had gained a field.
ANOTHER_LAYOUT = """
import machine, sys
class Shifted:
    mem8, mem32 = machine.mem8, machine.mem32
    def __getitem__(self, address): return machine.mem16[address - 4]
    def __getattr__(self, name): return self if name == "mem16" else getattr(machine, name)
sys.modules["machine"] = Shifted()
"""
CLOSING = 'broker.subscribe("fill", lambda _: broker.every(1, hoarder.close))'


def test_on_another_layout_a_write_that_may_be_lost_ends_its_connection(start):
    site = start(STOCK, ANOTHER_LAYOUT, HOARDING + CLOSING)
    assert "can hold up the others" in site.console
    client = site.connect("healthy", persistent=True)
    let_the_application_hoard(site, client, [1] * 32)  # every segment
    wait_until(lambda: client.closed, "the connection to end", PATIENCE)
    assert client.payloads == [b"connected"]
    wait_until(site.is_listening, "lwIP to give the segments back", PATIENCE)
    assert site.connect("healthy", persistent=True).wait_for(1)[-1].payload == b"filled"
    assert site.pico.state().boots == 1


NO_RAW_SOCKETS = """
import socket as real, sys
class Sockets:
    def __getattr__(self, name): return getattr(object if name == "SOCK_RAW" else real, name)
sys.modules["socket"] = Sockets()
"""


def test_firmware_without_raw_sockets_still_serves(start):
    site = start(STOCK, NO_RAW_SOCKETS)
    assert "can hold up the others" in site.console
    assert site.connect("sensor").publish("reading", "1") < 0x80
