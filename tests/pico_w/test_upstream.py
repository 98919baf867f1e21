"""A Pico W that reaches Mosquitto by itself, over TLS, with no bridge."""

import socket
import threading
import time
from contextlib import suppress
from itertools import count

import pytest
import trustme

from tests.boards import bootsel
from tests.boards.test_ntp import answer
from tests.pico_w.device import Device
from tests.pico_w.site import Site, initialise, installed_image
from tools.kit.client import Client
from tools.kit.cloud import Cloud
from tools.pico.emulator import BLANK
from tools.pico.network import HOST, NAME_SERVER

pytestmark = [pytest.mark.pico_w, pytest.mark.timeout(1800)]

CONNECTED = "connected to mqtts://broker.test:8883"
MAIN = "from midge.launch import boot\nboot()"
# The application takes all the heap that is free, and gives back only small gaps.
CROWDING = """
from midge import launch
broker = launch.open_broker(launch.load_settings())
held = [None] * 400
try:
    for place in range(len(held)):
        held[place] = bytes(400)
except MemoryError:
    for place in range(0, len(held), 3):
        held[place] = None
broker.run()
"""


def write_settings(folder, has_certificate):
    file, passwords = initialise(folder, "--upstream", "mqtts://broker.test")
    text = file.read_text().replace("pool.ntp.org", "time.test")
    if has_certificate:
        text = text.replace("# cert_file", "cert_file").replace("# key_file", "key_file")
    file.write_text(text.replace('export = ["#"]', 'export = ["boat/#"]'))
    return file, passwords


def make_cloud(folder, *settings, **options):
    return Cloud(folder, "broker.test", *settings, address="0.0.0.0", tls_port=8883, **options)


def serve_the_time(site):
    server = site.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    server.bind((HOST, 123))

    def serve():
        with suppress(OSError):
            while True:
                question, address = server.recvfrom(100)
                server.sendto(answer(question[40:], int(time.time())), address)

    threading.Thread(target=serve, daemon=True).start()


class Voyage:
    """A sensor and a pump on the board, and an office that is a client of the cloud."""

    def __init__(self, site, cloud):
        self.site, self.cloud = site, cloud
        self.office = site.enter_context(
            Client(cloud.port, "office", persistent=True, reconnect=True)
        )
        self.office.subscribe("boat/+/reading")
        self.sensor, self.pump = Device(site, "sensor", 5), Device(site, "pump", 4)
        for device in self.sensor, self.pump:
            site.callback(device.power_off)
            device.power_on()
        site.wait(lambda: self.pump.is_connected, "the pump to connect")
        self.pump.subscribe(["pump/set"])
        self._orders, self._reported_at = count(), 0

    def carry_on_until(self, condition, what):
        def is_met():
            now = self.site.pico.state().seconds
            if not 0 <= now - self._reported_at < 0.25:
                self._reported_at = now
                self.sensor.report()
            return condition()

        self.site.wait(is_met, what)

    def take_readings(self, number):
        goal = len(self.sensor.acknowledged) + self.sensor.pending() + number
        self.carry_on_until(lambda: len(self.sensor.acknowledged) >= goal, "more readings")

    def order(self):
        command = "pump/set", b"order %d" % next(self._orders)
        self.site.wait(lambda: not self.office.closed, "the office to connect")
        assert self.office.publish(*command) < 0x80
        return command

    def catch_up(self, command=None):
        """Wait until all that the board has acknowledged is upstream, and a command is down."""
        self.take_readings(4)
        wanted = self.sensor.acknowledged.copy()

        def missing():
            return sorted(wanted - {(m.topic, m.payload) for m in list(self.office.messages)})

        self.carry_on_until(lambda: not missing(), lambda: f"the cloud to get {missing()[:3]}")
        command = command or self.order()
        self.carry_on_until(lambda: command in self.pump.received, f"the pump to get {command}")


def lose_wifi(voyage):
    voyage.site.pico.set_in_range(False)
    command, end = voyage.order(), voyage.site.pico.state().seconds + 8
    voyage.carry_on_until(lambda: voyage.site.pico.state().seconds > end, "the board's time")
    voyage.site.pico.set_in_range(True)
    voyage.catch_up(command)


def restart_the_broker(voyage):
    """While it is away the Wi-Fi goes too, so that the board dials with no network."""
    site = voyage.site
    voyage.cloud.stop()
    voyage.take_readings(20)
    site.pico.set_in_range(False)
    site.wait(lambda: "not on its Wi-Fi network" in site.console, "the board to say so")
    site.pico.set_in_range(True)
    voyage.cloud.start()
    voyage.catch_up()


def cut_the_power(voyage):
    """One cut comes while readings are on their way up, and one as they are written to flash."""
    pico = voyage.site.pico
    for is_broker_away in False, True:
        command = voyage.order()
        if is_broker_away:
            voyage.cloud.stop()
            voyage.take_readings(10)
            pico.cut_during_write(3, during="program")
            voyage.carry_on_until(lambda: pico.state().torn, "the power cut")
        else:  # The broker's acknowledgement stands in for a write, so there may be none to tear.
            for _ in range(8):
                voyage.sensor.report(insists=True)
            voyage.site.wait(lambda: voyage.sensor.pending() < 8, "an acknowledgement")
            pico.power_off()
        pico.power_on()
        voyage.site.watch()
        for device in voyage.sensor, voyage.pump:
            device.report(insists=True)  # Only by sending does it learn of the cut.
        if is_broker_away:
            voyage.cloud.start()
        voyage.catch_up(command)


def test_readings_go_up_and_commands_come_down_whatever_goes_wrong(keep, tmp_path):
    _, passwords = write_settings(tmp_path, has_certificate=True)
    image = bootsel.local_uf2(tmp_path, "pico-w")
    site = keep(Site(BLANK, passwords))
    cloud = site.enter_context(make_cloud(tmp_path, "require_certificate true", "log_type all"))
    serve_the_time(site)
    result = bootsel.flash(site.pico, tmp_path, "--firmware", image, "--freeze", "--yes")
    assert result.exit_code == 0 and "answers over the cable" in result.output, result.output
    site.watch()
    boots, voyage = site.pico.state().boots, Voyage(site, cloud)
    site.wait(lambda: "pump/set" in cloud.output, "the board to subscribe upstream")
    for step in Voyage.catch_up, lose_wifi, restart_the_broker, cut_the_power:
        step(voyage)
    assert not voyage.sensor.refusals
    assert site.pico.state().boots == boots + 2  # It never crashed.


class Stopwatch:
    """Two local clients, between which the board relays one message after another."""

    def __init__(self, site):
        self._site, self._numbers = site, count()
        self._sender, self._receiver = site.connect("sender"), site.connect("receiver")
        self._sender.paho.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._receiver.subscribe("local/tick", 0)

    def waits_until(self, what, condition):
        """Return for how many of the board's seconds each message waited in it."""
        site, sent = self._site, []

        def is_met():
            sent.append(b"<%d>" % next(self._numbers))
            self._sender.paho.publish("local/tick", sent[-1])
            site.wait(lambda: self._receiver.payloads[-1:] == sent[-1:], "a local message")
            return condition()

        site.wait(is_met, what)
        waits = site.waits(self._sender, self._receiver, sent)
        long = [round(1000 * wait) for wait in waits if wait > 0.1]
        print(f"Until {what}: at most {1000 * max(waits):.0f} ms; over 100 ms: {long}")
        return waits

    def waits_until_printed(self, text):
        start = len(self._site.console)
        return self.waits_until(repr(text), lambda: text in self._site.console[start:])


@pytest.fixture
def board(keep, tmp_path):
    """board(...) returns a Site and its Cloud, which is not running yet."""

    def start(main, has_certificate=False, **options):
        file, passwords = write_settings(tmp_path, has_certificate)
        cloud = keep(
            make_cloud(tmp_path, *["require_certificate true"] * has_certificate, **options)
        )
        cloud.stop()
        site = keep(Site(installed_image(file, True, main), passwords))
        return site, cloud

    return start


def test_local_traffic_waits_only_for_a_handshakes_arithmetic(board):
    site, cloud = board(MAIN)
    site.network.vanish(NAME_SERVER)
    serve_the_time(site)
    site.watch()
    watch = Stopwatch(site)
    assert max(watch.waits_until_printed("TLS needs the time, from time.test")) < 0.15
    site.network.reappear(NAME_SERVER)
    assert max(watch.waits_until_printed("the connection was refused")) < 0.15
    cloud.start()
    assert max(watch.waits_until_printed(CONNECTED)) < 1.5

    for certificate, complaint in [
        ({"authority": trustme.CA()}, "not correctly signed by the trusted CA"),
        ({"name": "other.test"}, "does not match with the expected CN"),
    ]:
        cloud.stop()
        cloud.certify(**certificate)
        cloud.start()
        watch.waits_until_printed(complaint)
        assert "New client connected" not in cloud.output


def test_a_full_and_fragmented_heap_connects_again_and_again(board):
    site, cloud = board(CROWDING, has_certificate=True, key_type=trustme.KeyType.RSA)
    serve_the_time(site)
    site.watch()
    watch = Stopwatch(site)
    for name, outcome in ("", CONNECTED), ("other.test", "does not match"), ("", CONNECTED):
        cloud.stop()
        cloud.certify(name)
        cloud.start()
        watch.waits_until_printed(outcome)
