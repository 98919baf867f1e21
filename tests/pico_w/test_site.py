"""A whole site on one Pico W, from `midge init` to Mosquitto, through all that goes wrong there."""

import operator
import re
import time
from collections import defaultdict
from pathlib import Path

import pytest
from paho.mqtt.client import topic_matches_sub

from tests.boards import bootsel
from tests.pico_w.device import Device
from tests.pico_w.site import PATIENCE, Site, initialise
from tools.kit.client import Client
from tools.kit.processes import Mosquitto, Node
from tools.pico.emulator import BLANK
from tools.pico.network import HOST

pytestmark = [pytest.mark.pico_w, pytest.mark.timeout(1800)]

CLIENTS, SESSIONS, SUBSCRIPTIONS, RETAINED = 24, 32, 400, 1000
HUB_SUBSCRIPTIONS = 70  # as Home Assistant has
REPORT_SECONDS = 4  # between one device's readings


def filters_of(name, watched, count):
    return [f"boat/{watched}/reading", *(f"boat/{name}/set/{n}" for n in range(count - 1))]


class Boat:
    """A hub that hears every device, devices that hear their neighbour, and sleeping loggers."""

    def __init__(self, site):
        self.site = site
        names = ["hub", *(f"device{number}" for number in range(1, CLIENTS))]
        self.devices = [Device(site, name, 4 + n % 2) for n, name in enumerate(names)]
        self.sleepers = {
            f"logger{number}": site.network.add_device() for number in range(SESSIONS - CLIENTS)
        }
        each, more = divmod(SUBSCRIPTIONS - HUB_SUBSCRIPTIONS, SESSIONS - 1)
        self.filters = {
            name: filters_of(name, names[(n + 1) % CLIENTS], each + (n <= more))
            for n, name in enumerate([*names, *self.sleepers])
        }
        self.filters["hub"] = filters_of("hub", "+", HUB_SUBSCRIPTIONS)
        self.retained = {
            (f"boat/{names[n % CLIENTS]}/config/{n}", b'{"unit": "V", "number": %d}' % n)
            for n in range(RETAINED)
        }
        self._reported_at = 0
        for device in self.devices:
            site.callback(device.power_off)

    def logger(self, name, *arguments):
        topics = [word for each in self.filters[name] for word in ("-t", each)]
        return ["mosquitto_sub", self.sleepers[name], "-c", "-i", name, *topics, *arguments]

    def move_in(self):
        for name in self.sleepers:
            self.site.run_tool(*self.logger(name, "-E"))
        for device in self.devices:
            device.power_on()
        self.wait(lambda d: d.is_connected, "to connect")
        for device in self.devices:
            device.subscribe(self.filters[device.name])
        self.wait(lambda d: len(d.granted) == len(self.filters[d.name]), "to subscribe")
        assert all(code == 1 for device in self.devices for code in device.granted)
        by_name = {device.name: device for device in self.devices}
        for topic, payload in sorted(self.retained):
            by_name[topic.split("/")[1]].publish(topic, payload, retain=True)
        self.wait(lambda d: not d.pending(), "to have their retained messages acknowledged")

    def wait(self, is_done, what, devices=None):
        def late():
            return [device.name for device in devices or self.devices if not is_done(device)]

        self.site.wait(lambda: not late(), lambda: f"{late()} {what}")

    def report(self):
        """Let every device publish a reading, if that is due by the board's clock."""
        now = self.site.pico.state().seconds
        if not 0 <= now - self._reported_at < REPORT_SECONDS:
            self._reported_at = now
            for device in self.devices:
                device.report()

    def carry_on_until(self, condition, what):
        self.site.wait(lambda: self.report() or condition(), what)

    def carry_on_for(self, seconds):
        end = self.site.pico.state().seconds + seconds
        self.carry_on_until(lambda: self.site.pico.state().seconds >= end, "the board's time")

    def carry_on(self, devices=None):
        """Go on until each device has had two more readings acknowledged."""
        goals = {each: len(each.acknowledged) + each.pending() + 2 for each in self.devices}

        def is_done(device):
            self.report()
            device.pending()
            return len(device.acknowledged) >= goals[device]

        self.wait(is_done, "to be acknowledged again", devices)

    def restart(self, devices):
        """Start devices afresh that have vanished. Their old connections stay open on the board."""
        for device in devices:
            device.power_off()
        self.site.network.reappear(*(device.address for device in devices))
        for device in devices:
            device.power_on()
        self.wait(lambda d: d.is_connected, "to connect again", devices)

    def acknowledged(self, topic_filter="#"):
        everything = set().union(*(device.acknowledged for device in self.devices))
        return {each for each in everything if topic_matches_sub(topic_filter, each[0])}


def install(site, folder):
    image = bootsel.local_uf2(folder, "pico-w")
    application = Path(__file__).with_name("application.py")
    arguments = "--firmware", image, "--freeze", "--yes", "--app", application
    result = bootsel.flash(site.pico, folder, *arguments)
    print(result.output)
    assert result.exit_code == 0
    site.watch()
    limits = site.wait(lambda: re.search(r"Limits: (.*)\n", site.console), "the limits")[1]
    wanted = CLIENTS, SESSIONS, SUBSCRIPTIONS, RETAINED
    assert all(map(operator.ge, map(int, limits.split()), wanted)), limits


def start_upstream(site, folder):
    """Return a subscriber to all that reaches Mosquitto through a bridge."""
    mosquitto = site.enter_context(Mosquitto(folder / "mosquitto"))
    subscriber = site.enter_context(Client(mosquitto.port))
    subscriber.subscribe("boat/#")
    flags, settings = ["--upstream", mosquitto.url], folder / "bridge.toml"
    bridge = site.enter_context(Node("bridge", folder / "pc", *flags, settings=settings))
    site.callback(
        lambda: print(
            "--- the bridge", *(x for x in bridge.lines if "subscribed to" not in x), sep="\n"
        )
    )
    return subscriber


def lose_wifi(boat):
    for seconds in 1, 8:
        boat.site.pico.set_in_range(False)
        boat.carry_on_for(seconds)
        boat.site.pico.set_in_range(True)
        boat.carry_on()


def lose_devices(boat):
    gone, others = boat.devices[:3], boat.devices[3:]  # The hub is among them.
    boat.site.network.vanish(*(device.address for device in gone))
    connections = [len(device.sessions_present) for device in others]
    for _ in range(2):
        boat.carry_on(others)
    assert connections == [len(device.sessions_present) for device in others]
    boat.restart(gone)
    boat.carry_on()


def restart_all_devices(boat):
    boat.report()
    boat.site.network.vanish(*(device.address for device in boat.devices))
    boat.site.let_pass(1)
    began = boat.site.pico.state().seconds
    boat.restart(boat.devices)
    print(f"All were back in {boat.site.pico.state().seconds - began:.1f} s")
    boat.carry_on()


def cut_the_power(boat):
    pico = boat.site.pico
    for seed, (after, during) in enumerate([(5, "program"), (0, "erase")]):
        pico.cut_during_write(after, seed, during)
        boat.carry_on_until(lambda: pico.state().torn, "the power cut")
        pico.power_on()
        boat.site.watch()
        print(f"It listened {pico.state().seconds:.1f} s after the power came back")
        for device in boat.devices:
            device.report(
                insists=True
            )  # Only by sending does it learn that its connection is gone.
        boat.carry_on()


def wait_for_all(site, expected, arrived, who):
    def missing():
        return sorted(expected - arrived())

    assert expected
    site.wait(lambda: not missing(), lambda: f"{who} to get {missing()[:5]}")


def check_devices(boat):
    boat.wait(lambda d: not d.pending(), "to have everything acknowledged")
    for device in boat.devices:
        wanted = boat.acknowledged(boat.filters[device.name][0])
        wait_for_all(boat.site, wanted, device.received.copy, device.name)
        assert not device.refusals and all(device.sessions_present[1:]), device.name
        device.power_off()
    for name, address in boat.sleepers.items():
        # This is behind all that waits for the logger, so it marks the end.
        last = boat.filters[name][-1]
        boat.site.run_tool("mosquitto_pub", address, "-t", last, "-m", "end")
        with boat.site.start_tool(*boat.logger(name, "-v")) as logger:
            logger.wait_for(f"{last} end", PATIENCE)
        wanted = boat.acknowledged(boat.filters[name][0])
        assert wanted and {f"{t} {p.decode()}" for t, p in wanted} <= set(logger.lines), name


def check_retained(boat):
    arguments = "-t", "boat/+/config/#", "-v", "--retained-only", "-C", str(RETAINED)
    lines = boat.site.run_tool("mosquitto_sub", boat.site.network.add_device(), *arguments)
    assert set(lines) == {f"{topic} {payload.decode()}" for topic, payload in boat.retained}


def check_upstream(boat, subscriber):
    def arrived():
        return {(each.topic, each.payload) for each in list(subscriber.messages)}

    wait_for_all(boat.site, boat.acknowledged(), arrived, "Mosquitto")
    assert {p for topic, p in arrived() if topic == "boat/board/fast_path"} == {b"True"}
    counted = defaultdict(set)
    for boot, seconds in (p.split() for topic, p in arrived() if topic == "boat/board/seconds"):
        counted[boot].add(int(seconds))
    assert len(counted) >= 3 and all(max(each) == len(each) for each in counted.values())


def test_nothing_acknowledged_is_lost_whatever_goes_wrong(keep, tmp_path):
    _, passwords = initialise(tmp_path, "--uplink", HOST)
    site = keep(Site(BLANK, passwords))
    began = time.monotonic()
    install(site, tmp_path)
    boots = site.pico.state().boots
    upstream = start_upstream(site, tmp_path)
    boat = Boat(site)
    assert sum(map(len, boat.filters.values())) == SUBSCRIPTIONS
    for step in (
        *(Boat.move_in, Boat.carry_on),
        *(lose_wifi, lose_devices, restart_all_devices, cut_the_power),
        *(check_devices, check_retained),
    ):
        print(f"{time.monotonic() - began:4.0f} s: {step.__name__}")
        step(boat)
    check_upstream(boat, upstream)
    assert site.pico.state().boots == boots + 2  # It never crashed.
