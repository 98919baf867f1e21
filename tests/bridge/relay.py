"""A TCP relay in front of a broker, to cut the connection or to make the broker seem different."""

import socket
import threading
from contextlib import suppress

from tools.kit.processes import free_port

_REFUSED_VERSION = b"\x20\x02\x00\x01"


class Relay:
    def __init__(self, broker, only_mqtt311=False):
        self.is_up = True
        self.hangs_up_once = False
        self.answers = threading.Event()  # While it is clear, the broker's packets wait.
        self.answers.set()
        self.requests = threading.Event()  # Likewise, the client's.
        self.requests.set()
        self.sent = b""  # all that the client has sent
        self._broker_port = broker.port
        self._only_mqtt311 = only_mqtt311
        self._sockets = []
        port = free_port()
        self.url = f"mqtt://127.0.0.1:{port}"
        self._listener = socket.create_server(("127.0.0.1", port))
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_up = False
        while self._sockets:
            with suppress(OSError), self._sockets.pop() as end:
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                is_mqtt5 = b"MQTT\x05" in client.recv(16, socket.MSG_PEEK)
                is_up, self.hangs_up_once = self.is_up and not self.hangs_up_once, False
                if not is_up or (self._only_mqtt311 and is_mqtt5):
                    client.recv(4096)
                    client.send(_REFUSED_VERSION * is_up)
                    client.close()
                    continue
                try:
                    broker = socket.create_connection(("127.0.0.1", self._broker_port))
                except ConnectionRefusedError:
                    client.close()
                    continue
                self._sockets += [client, broker]
                for ends in ((client, broker, True), (broker, client, False)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target, is_upward):
        with suppress(OSError):
            while data := source.recv(65536):
                if is_upward:
                    self.sent += data
                    self.requests.wait()
                else:
                    self.answers.wait()
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.answers.set()
        self.requests.set()
        self.cut()
        with suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
