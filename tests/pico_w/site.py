"""An emulated Pico W with the settings that `midge init` writes, and the devices that use it."""

import socket
import threading
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import serial

from midge_host.build import firmware, parts, pools, rp2
from midge_host.common.boards import load_board
from midge_host.flashing import plan
from midge_host.settings.for_board import for_board
from midge_host.settings.load import load_settings
from midge_host.sim import runtimes
from tools.kit import packets
from tools.kit.client import Client
from tools.kit.processes import Process, run_midge, wait_until
from tools.pico import install
from tools.pico.capture import flows
from tools.pico.emulator import Pico, flash_image
from tools.pico.network import BOARD, Network

PORT = 1883
PATIENCE = 400  # seconds of this computer's time, which may be busy with other things


def initialise(folder, *arguments):
    """Run `midge init`. Return the settings file, and the passwords by user."""
    run_midge(
        "init",
        "--board",
        "pico-w",
        "--name",
        "boat",
        "--ssid",
        "quay",
        *arguments,
        cwd=folder,
        check=True,
    )
    file = Path(folder, "midge.toml")
    file.write_text(file.read_text().replace('{ env = "MIDGE_WIFI_PASSWORD" }', '"high water"'))
    return file, dict(map(str.split, file.with_suffix(".passwords").read_text().splitlines()))


def installed_image(file, is_enlarged, main, store_bytes=128 << 10):
    """Return a board's flash much as `midge flash` leaves it, in far less time."""
    settings = for_board(load_settings(file).for_broker(), load_board("pico-w"))
    settings["store"] = {"size": store_bytes}
    files = {path[1:]: content for path, content in plan.start_files(settings).items()}
    files["main.py"] = main.encode()
    program, constants = install.firmware("pico-w").read_bytes(), {"DIGEST": "test"}
    if is_enlarged:
        sizes = pools.Pools.for_clients(settings["limits"].get("clients"))
        program, constants = pools.enlarge(program, sizes), constants | sizes.constants()
    spare = firmware.spare_modules(parts.unused("rp2", True, settings))
    program = rp2.freeze(program, firmware.frozen_modules("armv6m", constants), spare)
    return flash_image(files, board="pico-w", program=program)


class Site(ExitStack):
    """The board on its network. What it prints while watched is gathered in `console`."""

    def __init__(self, image, passwords):
        super().__init__()
        self.passwords = passwords
        self.console = ""
        self.callback(lambda: print(f"--- the board's console\n{self.console}"))
        self.network = self.enter_context(Network())
        self.pico = self.enter_context(Pico(image, self.network))

    def watch(self):
        """Read the console until the board next restarts, and wait until it is on the network."""

        def read(port):
            with suppress(serial.SerialException), port:
                while True:
                    line = port.readline().decode(errors="replace")
                    self.console += line.rpartition("\x15")[2]  # after the link's last frame

        threading.Thread(
            target=read, args=[serial.serial_for_url(self.pico.url)], daemon=True
        ).start()
        self.wait(self.is_listening, "the board to listen")

    def is_listening(self):
        with suppress(OSError), socket.create_connection((BOARD, PORT), 1) as probe:
            probe.settimeout(PATIENCE)
            probe.sendall(packets.connect(version=4))
            return probe.recv(4)  # a refusal, as it has not logged in

    def wait(self, condition, what):
        """Wait for something that the board is to do, but not once it has crashed."""

        def is_met():
            assert "Traceback" not in self.console
            return condition()

        return wait_until(is_met, what, PATIENCE)

    def let_pass(self, seconds):
        """Wait for so much of the board's own time."""
        end = self.pico.state().seconds + seconds
        self.wait(lambda: self.pico.state().seconds >= end, "the board's time")

    def connect(self, name, address=None, user="device", **options):
        """Return a paho client, which has an address of its own."""
        address = address or self.network.add_device()

        def prepare(paho):
            paho.username_pw_set(user, self.passwords[user])
            paho.connect_timeout = PATIENCE

        client = Client(PORT, name, host=BOARD, source=address, prepare=prepare, **options)
        client.address = address
        return self.enter_context(client)

    def start_tool(self, program, address, *arguments):
        """Start mosquitto_pub or mosquitto_sub at an address, to use the board at QoS 1."""
        login = "-u", "device", "-P", self.passwords["device"]
        place = "-h", BOARD, "-A", address
        return Process(runtimes.mosquitto(program), *place, *login, "-q", 1, *arguments)

    def run_tool(self, *arguments):
        """Run one to its end, and return the lines that it printed."""
        with self.start_tool(*arguments) as tool:
            assert tool.wait(PATIENCE) == 0, tool.output
            return tool.lines

    def subscribe_and_stall(self, name, topic_filter, qos):
        """Return the address of a subscriber that reads nothing more, and has little room."""
        address = self.network.add_device()
        sock = self.enter_context(socket.socket())
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        sock.settimeout(PATIENCE)
        sock.bind((address, 0))
        sock.connect((BOARD, PORT))
        login = b"device", self.passwords["device"].encode()
        sock.sendall(packets.connect(name.encode(), 4, login=login))
        assert sock.recv(4) == b"\x20\2\0\0"
        sock.sendall(packets.subscribe(4, [topic_filter.encode()], qos))
        assert sock.recv(5) == b"\x90\3\0\1" + bytes([qos])
        return address

    def wait_to_connect(self, address):
        """Return for how many of its own seconds the board left a device's SYN unanswered."""
        seen = flows(self.network.capture)
        return seen[BOARD, address].opened_at - seen[address, BOARD].opened_at

    def gaps(self, client, payloads):
        """Return the seconds between the arrivals of a client's payloads at the board."""
        came = flows(self.network.capture)[client.address, BOARD]
        return [later - earlier for earlier, later in pairwise(map(came.time_of, payloads))]

    def waits(self, publisher, subscriber, payloads):
        """Return for how many of its own seconds the board held each payload.

        In a burst, that counts from when the one before it left.
        """
        seen = flows(self.network.capture)
        came, went = seen[publisher.address, BOARD], seen[BOARD, subscriber.address]
        left = [0, *map(went.time_of, payloads)]
        return [left[n + 1] - max(left[n], came.time_of(each)) for n, each in enumerate(payloads)]
