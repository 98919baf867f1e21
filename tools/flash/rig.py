"""The real broker on modelled storage, with a fake clock and MQTT 5 clients wired straight in.

Runs on CPython and on the unix port. Only the unix port has littlefs.
"""

from struct import pack

from midge.broker import Broker
from midge.clock import Clock
from midge.compat import TYPE_CHECKING
from midge.mqtt.wire import packet, sized, varint
from tools.flash.disk import Disk
from tools.flash.nor import BLOCK_BYTES, NorFlash, nor_medium

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from midge.compat import Buffer

    Tear = Callable[[int], bytes]  # From a seed to the image that a cut would leave now.

UNDER_LITTLEFS = ("rp2", "esp32")  # In place, beside the user's files.
STORAGES = ("nor", "disk", "rp2", "esp32")

CONNACK, PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP, SUBACK, UNSUBACK = 2, 3, 4, 5, 6, 7, 9, 11
_USER_FILES = {"/main.py": b"import app\n", "/calibration.bin": bytes(range(250)) * 20}
_FILESYSTEM_BLOCKS = 18  # Beyond the store's own.
_TURNS_MAX = 2000


class Rig:
    """One life of a broker, from power-on. The watcher is called before each storage operation."""

    def __init__(
        self,
        storage: str,
        segments: int,
        settings: "dict[str, Any]",
        image: bytes = b"",
        watcher: "Callable[[Tear], None] | None" = None,
    ) -> None:
        self.now = 0
        self.log: list[str] = []
        self.failures = 0  # So many of the next operations are torn, and then raise OSError.
        self.wires: list[Wire] = []
        self._watcher = watcher
        self._board = None
        clock = Clock(lambda: self.now)
        clock.boot = 1  # Not random, so that a seed gives the same bytes on flash.
        if storage == "files":  # Real ones, where the settings say. No watcher sees them.
            self.broker = Broker(settings, None, clock)
        elif storage == "disk":
            self.disk = Disk(segments, image)
            self.disk.watcher = self._before_sync
            self.broker = Broker(settings, self.disk, clock)
        elif storage == "nor":
            self.flash = NorFlash(segments, image=image)
            self.flash.watcher = self._before_operation
            self.broker = Broker(settings, nor_medium(self.flash), clock)
        else:
            from tools.flash.littlefs import Board

            self._board = Board(storage, segments + _FILESYSTEM_BLOCKS, image)
            self.flash = self._board.flash
            with self._board:
                for path, data in () if image else _USER_FILES.items():
                    with open(path, "wb") as file:
                        file.write(data)
                self.flash.watcher = self._before_operation
                store = {"size": segments * BLOCK_BYTES}
                self.broker = Broker(dict(settings, store=store), None, clock)
            assert self.broker.node.store.log.medium.wears
        self.node = self.broker.node
        self.node.log = self.log.append

    def turn(self, milliseconds: int = 0) -> bool:
        """Pass on what the clients have sent, and take a turn. Return whether more is to do."""
        self.now += milliseconds
        self.node.clock.update()
        for wire in self.wires:
            wire.deliver()
        self.wires = [wire for wire in self.wires if wire.is_open]
        return self.broker.poll() == 0 or any(wire.outgoing for wire in self.wires)

    def run_until_idle(self) -> None:
        for _ in range(_TURNS_MAX):
            if not self.turn():
                return
        raise AssertionError("the broker never comes to rest")

    def is_committed(self) -> bool:
        """Tell whether the broker claims that every acknowledgement it was sent is durable."""
        return not self.node.store.needs_commit()

    def check_user_files(self) -> None:
        if self._board:
            with self._board:
                for path, data in _USER_FILES.items():
                    with open(path, "rb") as file:
                        assert file.read() == data, path + " has changed"

    def _before_sync(self) -> None:
        if self._watcher:
            self._watcher(self.disk.torn)
        if self.failures:
            self.failures -= 1
            raise OSError(5, "injected failure")

    def _before_operation(self, address: int, data: "bytes | None") -> None:
        if self._watcher:
            self._watcher(lambda seed: self.flash.torn(address, data, seed))
        if self.failures:
            self.failures -= 1
            # A failed program clears only bits that it was asked to; a failed erase is arbitrary.
            self.flash.memory[:] = self.flash.torn(address, data, self.flash.programs)
            raise OSError(5, "injected failure")


class Wire:
    """A client's connection. on_packet(kind, flags, body) runs as soon as the broker writes."""

    def __init__(self, rig: Rig, on_packet: "Callable[[int, int, bytes], None]") -> None:
        self.is_open = True
        self.outgoing = b""
        self._incoming = b""
        self._on_packet = on_packet
        self._connection = self.accept(rig)
        rig.wires.append(self)

    def accept(self, rig: Rig) -> "Any":
        return rig.broker.server.accept(self, {})

    def connect(self, client_id: bytes, durable: bool, clean: bool = False) -> None:
        properties = b"\x05\x11\xff\xff\xff\xff" if durable else b"\0"
        self.send(0x10, b"\0\4MQTT\5" + pack(">BH", 2 * clean, 0) + properties + sized(client_id))

    def publish(
        self, topic: bytes, payload: bytes, flags: int, packet_id: int, properties: bytes = b""
    ) -> None:
        head = sized(topic) + (pack(">H", packet_id) if flags & 6 else b"")
        self.send(0x30 | flags, head + varint(len(properties)) + properties + payload)

    def subscribe(self, text: bytes, qos: int) -> None:
        self.send(0x82, b"\0\1\0" + sized(text) + pack("B", qos))

    def unsubscribe(self, text: bytes) -> None:
        self.send(0xA2, b"\0\1\0" + sized(text))

    def acknowledge(self, kind: int, packet_id: int) -> None:
        self.send(kind << 4 | 2 * (kind == PUBREL), pack(">H", packet_id))

    def send(self, first: int, body: bytes) -> None:
        self.outgoing += packet(first, body)

    def deliver(self) -> None:
        data, self.outgoing = self.outgoing, b""
        self._connection.feed(data)

    def hang_up(self) -> None:
        self._connection.close()
        self.close()

    def write(self, buffer: "Buffer", count: int) -> int:
        self._incoming += bytes(buffer[:count])
        while self.is_open and (length := _read_varint(self._incoming, 1)):
            size, start = length
            data = self._incoming
            if start + size > len(data):
                break
            self._incoming = data[start + size :]
            self._on_packet(data[0] >> 4, data[0] & 15, data[start : start + size])
        return count

    def close(self) -> None:
        self.is_open = False


def read_publish(flags: int, body: bytes) -> "tuple[bytes, int, bytes, bytes]":
    """Return a PUBLISH packet's topic, packet id, properties and payload."""
    topic_end = 2 + (body[0] << 8 | body[1])
    id_end = topic_end + 2 * (flags & 6 > 0)
    size, start = _read_varint(body, id_end) or (0, 0)
    packet_id = int.from_bytes(body[topic_end:id_end], "big")
    return body[2:topic_end], packet_id, body[start : start + size], body[start + size :]


def _read_varint(data: bytes, start: int) -> "tuple[int, int] | None":
    value = 0
    for at in range(start, len(data)):
        value |= (data[at] & 0x7F) << 7 * (at - start)
        if data[at] < 0x80:
            return value, at + 1
    return None
