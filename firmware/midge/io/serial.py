"""Carries a link on MicroPython's console, a UART or a terminal device."""

import select

from midge.compat import TYPE_CHECKING, const
from midge.link.serial import SerialLink

if TYPE_CHECKING:
    from typing import Any

    from midge.broker import Broker

_READ = const(1)
_WRITE = const(4)
_TURN_BYTES = const(256)
_WRITE_WAIT_MS = const(20)  # for a USB host to take the last frame; then this one is dropped


class SerialPort:
    def __init__(self, broker: "Broker", source: "Any", sink: "Any", baud: int, ring: int) -> None:
        self._loop, self._clock = broker.loop, broker.node.clock
        self._source, self._sink = source, sink
        self._readable: Any = select.poll()
        self._readable.register(source, _READ)
        self._writable: Any = select.poll()
        self._writable.register(sink, _WRITE)
        self._byte = bytearray(1)
        self._inbox = memoryview(bytearray(_TURN_BYTES))
        self._wait_ms = 0
        # Some eight frames are in the heap at once, so a node with small buffers has small ones.
        frame_bytes = broker.node.limits.buffer_bytes // 2
        self.link = SerialLink(self._write, baud, None, ring, frame_bytes)
        self.link.delivers_at_once = False
        self._watch()
        broker.node.hooks.chores.append(self._watch)

    def _watch(self) -> None:
        if self._source not in self._loop.watched:
            self._loop.watch(self._source, self._read)

    def _read(self, events: int) -> None:
        source, inbox, byte, count = self._source, self._inbox, self._byte, 0
        try:
            if hasattr(source, "any"):
                count = source.readinto(inbox[: max(1, source.any())]) or 0
            else:
                # A console's read waits until it is full, and a poll promises just one byte.
                poll = self._readable.ipoll
                while count < _TURN_BYTES and any(poll(0)) and source.readinto(byte):
                    inbox[count] = byte[0]
                    count += 1
        except OSError:
            pass
        if count:
            try:
                self.link.feed(inbox[:count], self._clock.now)
            except MemoryError:
                pass  # The frames in these bytes are sent again.
            self.link.deliver()
        else:  # a terminal that has hung up is always ready, so look again in a second
            self._loop.forget(source)

    def _write(self, frame: bytes) -> None:
        is_ready = any(self._writable.ipoll(self._wait_ms))
        self._wait_ms = _WRITE_WAIT_MS * is_ready  # a host that is not reading costs one wait
        try:
            if is_ready:
                self._sink.write(frame)
        except OSError:
            pass  # the link sends it again
