"""Times a busy Pico W by its own clock. It is a benchmark that shares the tests' site.

Run it as root, with `make bench-pico-w`.
"""

import statistics
import tempfile
from pathlib import Path

from tests.pico_w.site import Site, initialise, installed_image
from tools.kit.client import Client
from tools.kit.processes import Mosquitto, Node
from tools.pico.capture import flows
from tools.pico.network import BOARD, HOST

RETAINED, BACKLOG, PRESSES = 1000, 1500, 200
MAIN = f"""
from midge import launch
broker = launch.open_broker(launch.load_settings())
for number in range({RETAINED}):
    broker.publish("home/room%d/sensor%d/state" % divmod(number, 10), "%d;" % number, 0, True)
for number in range({BACKLOG}):
    broker.publish("log/level", b"%032d" % number, 0)
launch.serve(broker)
"""


def subscribing_ms(site, name, filters, count):
    """Return the time from a SUBSCRIBE's arrival until its last retained value has left."""
    client = site.connect(name)
    client.paho.subscribe([(each, 0) for each in filters])
    site.wait(lambda: len(client.messages) >= count, "the retained values")
    seen, last = flows(site.network.capture), client.messages[-1]
    came = seen[client.address, BOARD].time_of(filters[-1].encode())
    return 1000 * (seen[BOARD, client.address].time_of(last.topic.encode()) - came)


def presses_ms(site, switch, lamp, label, goes_on):
    payloads = []
    while len(payloads) < PRESSES and goes_on():
        payloads.append(b"%s %d." % (label, len(payloads)))
        switch.paho.publish("lamp/set", payloads[-1])
        site.wait(lambda: lamp.payloads[-1:] == payloads[-1:], "the lamp")
        site.let_pass(0.03)
    waits = [1000 * wait for wait in site.waits(switch, lamp, payloads)]
    worst = statistics.quantiles(waits, n=100, method="inclusive")[98]
    return f"median {statistics.median(waits):.0f} ms, 99th {worst:.0f} ms, of {len(waits)}"


def main(folder):
    file, passwords = initialise(folder, "--uplink", HOST)
    with Site(installed_image(file, True, MAIN, 512 << 10), passwords) as site:
        site.watch()
        one = subscribing_ms(site, "panel", ["home/room7/+/state"], 10)
        print(f"A wildcard that matches 10 of {RETAINED} retained topics: {one:.0f} ms")
        many = subscribing_ms(site, "hub", [f"home/room{n}/sensor3/+" for n in range(70)], 70)
        print(f"70 wildcards at once, which match one each: {many:.0f} ms")

        switch, lamp = site.connect("switch"), site.connect("lamp")
        lamp.subscribe("lamp/set", 0)
        for number in range(20):
            site.connect(f"sensor{number}")
        upstream = site.enter_context(Mosquitto(folder / "upstream"))
        collector = site.enter_context(Client(upstream.port))
        collector.subscribe("log/#")
        flags = "--upstream", upstream.url
        site.enter_context(Node("bridge", folder / "disk", *flags, settings=folder / "bridge.toml"))
        site.wait(lambda: collector.messages, "the backlog to start")

        def is_draining():
            return len(collector.messages) < BACKLOG

        print("Press to lamp, in a drain:", presses_ms(site, switch, lamp, b"busy", is_draining))
        site.wait(lambda: not is_draining(), "the backlog to end")
        site.let_pass(2)
        print("Press to lamp, afterwards:", presses_ms(site, switch, lamp, b"calm", lambda: True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
