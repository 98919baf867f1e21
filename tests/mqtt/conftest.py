import json
import socket

import pytest

from tests.support import free_port, start_micropython
from tools.kit import packets

SERVE = """
    import json, sys
    from midge import Broker
    broker = Broker(json.load(open(sys.argv[-1])))
    print("ready")
    broker.run()
"""


class Socket:
    """A client that sends and reads bare packets."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send = self.socket.sendall
        self._packets, self._rest = [], b""

    def read(self):
        """Return the next packet as (first byte, body), or None once the broker has closed."""
        while not self._packets:
            try:
                data = self.socket.recv(1 << 16)
            except ConnectionResetError:
                return None
            if not data:
                return None
            self._packets, self._rest = packets.split(self._rest + data)
        return self._packets.pop(0)

    def exchange(self, data=b""):
        """Send, and return all that comes before the answer to a ping; None marks a close."""
        self.send(data + packets.PING)
        found = []
        while found[-1:] not in ([(0xD0, b"")], [None]):
            found.append(self.read())
        return [packet for packet in found if packet != (0xD0, b"")]


@pytest.fixture
def dial(keep):
    def open_socket(port):
        client = Socket(port)
        keep(client.socket)
        return client

    return open_socket


@pytest.fixture
def serve(keep, tmp_path):
    """serve(**settings) starts a broker on the unix port, and returns its port."""

    def start(**settings):
        port = free_port()
        store = {"path": str(tmp_path / f"store-{port}"), "size": 1 << 20}
        settings = {"store": store, "listeners": [{"port": port}], **settings}
        (file := tmp_path / "settings.json").write_text(json.dumps(settings))
        keep(start_micropython(SERVE, file)).wait_for("ready")
        return port

    return start
