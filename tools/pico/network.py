"""A private network for an emulated Pico W: a tap, DHCP and DNS, and no route out.

Entering it moves the calling thread into a new network namespace, which needs root. Threads and
programs that it then starts are there too, with a loopback of their own, so fetch and build first.
"""

import fcntl
import os
import shutil
import struct
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from midge_host.sim.processes import Process

HOST = "192.0.2.1"
BOARD = "192.0.2.2"
NAME_SERVER = "192.0.2.3"  # It gives HOST for every name in .test, and asks no other server.

_TAP = "wifi"
_TUNSETIFF = 0x400454CA
_TAP_WITHOUT_HEADER = 0x1002


class Network:
    """`tap` is the descriptor from which a board reads Ethernet frames, and to which it writes."""

    def __enter__(self) -> Self:
        if os.geteuid() or not shutil.which("dnsmasq"):
            raise SystemExit("An emulated network needs root, and: apt-get install dnsmasq-base")
        with ExitStack() as stack:
            self.capture = Path(stack.enter_context(tempfile.TemporaryDirectory()), "board.pcap")
            outside = stack.enter_context(open("/proc/thread-self/ns/net"))
            os.unshare(os.CLONE_NEWNET)
            stack.callback(os.setns, outside, os.CLONE_NEWNET)
            self.tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
            stack.callback(os.close, self.tap)
            fcntl.ioctl(
                self.tap, _TUNSETIFF, struct.pack("16sH22x", _TAP.encode(), _TAP_WITHOUT_HEADER)
            )
            _ip("link set lo up", f"link set {_TAP} up", f"address add {HOST}/24 dev {_TAP}")
            self.reappear(NAME_SERVER)
            dhcp = Process(
                *("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-ping"),
                *("--no-resolv", "--no-hosts", f"--address=/test/{HOST}"),
                f"--dhcp-option=option:dns-server,{NAME_SERVER}",
                *("--leasefile-ro", "--dhcp-authoritative", f"--dhcp-range={BOARD},{BOARD}"),
            )
            stack.enter_context(dhcp).wait_for("IP range")
            self._devices = 0
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add_device(self) -> str:
        """Return a new address for a client to bind to. Each takes a place in lwIP's ARP table."""
        self._devices += 1
        address = f"192.0.2.{10 + self._devices}"
        self.reappear(address)
        return address

    def vanish(self, *addresses: str) -> None:
        """Let nothing more reach these devices or come from them, not even a reset."""
        _ip(*(f"address delete {address}/24 dev {_TAP}" for address in addresses))

    def reappear(self, *addresses: str) -> None:
        _ip(*(f"address add {address}/24 dev {_TAP}" for address in addresses))


def _ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
