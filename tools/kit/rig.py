"""The real broker in this process, on modelled storage, with a clock that moves when told to.

Clients are wired straight in. A Peer makes one call and has the answer; a Wire reacts to each
packet as it is written, which can be in the middle of a turn. Only MicroPython has littlefs.
"""

import gc

from midge import Broker
from midge.clock import Clock
from midge.compat import TYPE_CHECKING
from tools.flash.disk import Disk
from tools.flash.nor import BLOCK_BYTES, NorFlash, nor_medium
from tools.kit import packets
from tools.kit.packets import CONNACK, DISCONNECT, PUBACK, PUBCOMP, PUBLISH, PUBREC, PUBREL, SUBACK

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from midge.compat import Buffer

    Tear = Callable[[int], bytes]  # From a seed to the image that a cut would leave now.
    Listener = dict[str, Any] | None

UNDER_LITTLEFS = ("rp2", "esp32")  # In place, beside the user's files.
STORAGES = ("nor", "disk", "rp2", "esp32")

_USER_FILES = {"/main.py": b"import app\n", "/calibration.bin": bytes(range(250)) * 20}
_FILESYSTEM_BLOCKS = 18  # Beyond the store's own.
_TURNS_MAX = 5000
_LOG_LINES = 20


class Rig:
    """A broker with so many blocks of one of the STORAGES, or with "files" where `store` says.

    The storage starts as `image`. The watcher is called before each operation on a model.
    """

    def __init__(
        self,
        blocks: int = 64,
        storage: str = "nor",
        image: bytes = b"",
        watcher: "Callable[[Tear], None] | None" = None,
        **settings: "Any",
    ) -> None:
        self.settings = settings
        self.now = 0
        self.failures = 0  # So many of the next operations are torn, and then raise OSError.
        self._storage, self._watcher, self._boots = storage, watcher, 0
        if storage == "disk":
            self.disk = Disk(blocks, image)
            self.disk.watcher = self._before_sync
        elif storage == "nor":
            self.flash = NorFlash(blocks, image=image)
            self.flash.watcher = self._before_operation
        elif storage != "files":
            self._format_littlefs(blocks, image)
        self.power_cycle()

    def power_cycle(self, **changes: "Any") -> Broker:
        """Start again from what is stored, with these settings changed."""
        self.settings.update(changes)
        self._boots += 1
        clock = Clock(lambda: self.now)
        clock.boot = self._boots  # Not random, so that a seed gives the same bytes on flash.
        if self._storage in UNDER_LITTLEFS:
            with self._board:
                self.broker = Broker(self.settings, None, clock)
            assert self.broker.node.store.log.medium.wears
        elif self._storage == "nor":
            self.broker = Broker(self.settings, nor_medium(self.flash), clock)
        else:
            medium = self.disk if self._storage == "disk" else None
            self.broker = Broker(self.settings, medium, clock)
        self.wires: list[Wire] = []
        self.log: list[str] = []  # The newest lines only, so that a long run's heap stays level.
        self.node = self.broker.node
        self.node.log = self._note
        self.counters = self.node.monitor.counters
        return self.broker

    def turn(self, milliseconds: int = 0) -> bool:
        """Pass on what the wires have sent, and take a turn. Return whether more is to do."""
        self.now += milliseconds
        if not self.wires:
            return self.broker.poll() == 0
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

    def wait(self, seconds: float) -> None:
        self.run_until_idle()
        for _ in range(int(seconds * 4)):
            self.now += 250
            self.run_until_idle()

    def open(self, version: int = 5, listener: "Listener" = None) -> "Peer":
        """Return a Peer that has sent nothing yet."""
        return Peer(self, version, listener)

    def connect(
        self,
        name: bytes = b"",
        version: int = 5,
        listener: "Listener" = None,
        durable: bool = False,
        **options: "Any",
    ) -> "Peer":
        """Return a Peer, whose `code` is that of its CONNACK. options go to packets.connect."""
        if durable:
            options["properties"] = options.get("properties", b"") + packets.FOREVER
            options["clean"] = False
        peer = self.open(version, listener)
        peer.send(packets.connect(name, version, **options))
        return peer

    def is_committed(self) -> bool:
        """Tell whether the broker claims that every acknowledgement it was sent is durable."""
        return not self.node.store.log.urgent

    def check_user_files(self) -> None:
        if self._storage in UNDER_LITTLEFS:
            with self._board:
                for path, data in _USER_FILES.items():
                    with open(path, "rb") as file:
                        assert file.read() == data, path + " has changed"

    def _format_littlefs(self, blocks: int, image: bytes) -> None:
        from tools.flash.littlefs import Board

        self._board = Board(self._storage, blocks + _FILESYSTEM_BLOCKS, image)
        with self._board:
            for path, data in () if image else _USER_FILES.items():
                with open(path, "wb") as file:
                    file.write(data)
        self.flash = self._board.flash
        self.flash.watcher = self._before_operation
        self.settings["store"] = {"size": blocks * BLOCK_BYTES}

    def _note(self, line: str) -> None:
        if len(self.log) == _LOG_LINES:
            self.log.pop(0)
        self.log.append(line)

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


class Stream:
    """Stands in for the socket under one of the broker's connections."""

    room = 1 << 29  # The bytes that it will still take.
    is_open = True
    is_reset = False

    def __init__(self, rig: Rig, listener: "Listener" = None) -> None:
        self._unread = b""
        self.connection = self.accept(rig, listener)

    def accept(self, rig: Rig, listener: "Listener") -> "Any":
        return rig.broker.server.accept(self, listener or {})

    def write(self, buffer: "Buffer", count: int) -> int:
        if self.is_reset:
            raise OSError(104)
        count = min(count, self.room)
        self.room -= count
        self._unread += bytes(buffer[:count])
        return count

    def close(self) -> None:
        self.is_open = False

    def read(self) -> "list[tuple[int, bytes]]":
        """Return the whole packets that the broker has written, as (first byte, body)."""
        found, self._unread = packets.split(self._unread)
        return found


class Peer(Stream):
    """A client that reads only when it is called, and then acknowledges unless told not to."""

    acknowledges = True
    code: "int | None" = None  # of the CONNACK
    present: "bool | None" = None
    reason: "int | None" = None  # of the broker's DISCONNECT

    def __init__(self, rig: Rig, version: int, listener: "Listener") -> None:
        self.rig, self.version = rig, version
        self.messages: list[packets.Delivery] = []
        self.answers: list[tuple[int, bytes]] = []
        super().__init__(rig, listener)

    def hang_up(self) -> None:
        self.connection.close()
        self.rig.run_until_idle()

    def send(self, data: bytes = b"") -> "list[tuple[int, bytes]]":
        """Send bytes, converse until all is quiet, and return the answers other than PUBLISH."""
        before = len(self.answers)
        while True:
            self.connection.feed(data)
            self.connection.writable()
            self.rig.run_until_idle()
            data = b"".join([self._reply_to(first, body) for first, body in self.read()])
            if not (data and self.acknowledges):
                return self.answers[before:]

    def publish(
        self,
        topic: bytes,
        payload: bytes = b"",
        qos: int = 1,
        retain: bool = False,
        properties: bytes = b"",
    ) -> "int | None":
        """Return the reason code; None if there is no answer."""
        data = packets.publish(self.version, topic, payload, qos, retain, 1, properties)
        for first, body in self.send(data):
            if first >> 4 in (PUBACK, PUBREC):
                return body[2] if body[2:] else 0
        return None

    def subscribe(
        self, topic_filter: bytes, options: int = 1, properties: bytes = b""
    ) -> "int | None":
        answers = self.send(packets.subscribe(self.version, [topic_filter], options, properties))
        return answers[0][1][-1] if answers and answers[0][0] >> 4 == SUBACK else None

    def unsubscribe(self, topic_filter: bytes) -> int:
        return self.send(packets.unsubscribe(self.version, topic_filter))[0][1][-1]

    def take(self) -> "list[packets.Delivery]":
        """Return the messages that have come since the last call."""
        self.send()
        messages, self.messages = self.messages, []
        return messages

    def payloads(self) -> "list[bytes]":
        return [message.payload for message in self.take()]

    def topics(self) -> "list[bytes]":
        return [message.topic for message in self.take()]

    def _reply_to(self, first: int, body: bytes) -> bytes:
        kind = first >> 4
        if kind == PUBLISH:
            self.messages.append(packets.Delivery(self.version, first, body))
            return self.messages[-1].answer()
        self.answers.append((first, body))
        if kind == CONNACK:
            self.present, self.code, self.properties = bool(body[0]), body[1], body[3:]
        elif kind == DISCONNECT:
            self.reason = body[0]
        elif kind == PUBREL:
            return packets.acknowledge(PUBCOMP, packets.packet_id_of(body))
        elif kind == PUBREC and body[2:] < b"\x80":
            return packets.acknowledge(PUBREL, packets.packet_id_of(body))
        return b""


class Wire(Stream):
    """An MQTT 5 client whose on_packet(kind, flags, body) runs as soon as the broker writes.

    What it sends reaches the broker in the rig's next turn.
    """

    def __init__(
        self,
        rig: Rig,
        on_packet: "Callable[[int, int, bytes], None]" = lambda *_: None,
        listener: "Listener" = None,
    ) -> None:
        self.outgoing = b""
        self._on_packet = on_packet
        self._arrived: list[tuple[int, bytes]] = []
        super().__init__(rig, listener)
        rig.wires.append(self)

    def connect(self, client_id: bytes, durable: bool, clean: bool = False) -> None:
        self.send(packets.connect(client_id, 5, clean, 0, packets.FOREVER * durable))

    def publish(self, topic: bytes, payload: bytes, *fields: "Any", **options: "Any") -> None:
        """The arguments are those of packets.publish."""
        self.send(packets.publish(5, topic, payload, *fields, **options))

    def subscribe(self, topic_filter: bytes, options: int) -> None:
        self.send(packets.subscribe(5, [topic_filter], options))

    def acknowledge(self, kind: int, packet_id: int) -> None:
        self.send(packets.acknowledge(kind, packet_id))

    def send(self, data: bytes) -> None:
        self.outgoing += data

    def deliver(self) -> None:
        data, self.outgoing = self.outgoing, b""
        self.connection.feed(data)

    def hang_up(self) -> None:
        self.connection.close()
        self.close()

    def write(self, buffer: "Buffer", count: int) -> int:
        self._unread += bytes(buffer[:count])
        self._arrived += self.read()
        while self.is_open and self._arrived:  # A callback may hang up.
            first, body = self._arrived.pop(0)
            self._on_packet(first >> 4, first & 15, body)
        return count


def fill_the_heap(spare_bytes: int) -> "list[bytearray | None]":
    """Return a list that holds all but so much of what was free of MicroPython's heap."""
    ballast: list[bytearray | None] = [None] * 8000
    count = 0
    for size in (4096, 200, 8):
        try:
            while True:
                ballast[count] = bytearray(size)
                count += 1
        except MemoryError:
            if size == 4096:
                large = count
    for place in range(large - spare_bytes // 4096, large):  # neighbours, as the last to fit
        ballast[place] = None
    gc.collect()
    return ballast


def cases_in(names: "dict[str, Any]") -> "list[Callable[[], None]]":
    """Return a module's functions named case_*, which are tests for both interpreters."""
    return [names[name] for name in sorted(names) if name.startswith("case_")]
