"""Watches a board start, and then asks its broker for an MQTT connection over the cable."""

import time
from collections.abc import Callable

import serial

from midge.compat import ticks_ms
from midge.link.serial import SerialLink
from midge_host.common.errors import CommandError

# A first start erases the whole store, at up to 0.4 s for each 4 KiB.
_START_SECONDS = 360
_ANSWER_SECONDS = 30
_ATTEMPTS = 3
_CONNECT = b"\x10\x17\x00\x04MQTT\x04\x02\x00\x3c\x00\x0bmidge-flash"
_DISCONNECT = b"\xe0\x00"
_CONNACK = b"\x20"


class Silent(CommandError):
    """The board does not answer at all."""


class Console:
    def __init__(self, port: serial.Serial) -> None:
        self._port = port
        self._link = SerialLink(port.write, on_text=self._gather)
        self._text = b""
        self._answer = b""

    def wait_until_ready(self) -> str:
        """Return the line that the firmware prints once it serves."""
        # Nothing is sent meanwhile: a hello would be typed into the REPL of a board that failed.
        self._wait(lambda: self._line("midge: ready") or self._has_stopped(), _START_SECONDS, False)
        if ready := self._line("midge: ready"):
            return ready
        said = self._line("midge: stopped") or self._text[-300:].decode(errors="replace")
        failure = CommandError if self._has_stopped() else Silent
        raise failure(f"the broker did not start: {' '.join(said.split()) or 'no answer'}")

    def _has_stopped(self) -> bool:
        return bool(self._line("midge: stopped")) or b"\n>>> " in self._text

    def check_broker_answers(self) -> None:
        # A board that is busy for some seconds, as just after its start, resets the link.
        for _ in range(_ATTEMPTS):
            self._connect()
            if stopped := self._line("midge: stopped"):
                raise CommandError(f"the broker started, and then failed: {stopped}")
            if self._answer.startswith(_CONNACK):
                return
        raise CommandError("the broker started, but does not answer over the cable")

    def _connect(self) -> None:
        self._wait(lambda: self._link.up or self._has_stopped(), _ANSWER_SECONDS)
        self._answer = b""
        if channel := self._link.open(self):
            channel.write(_CONNECT, len(_CONNECT))
            self._wait(lambda: self._answer or self._has_stopped(), _ANSWER_SECONDS)
            channel.write(_DISCONNECT, len(_DISCONNECT))
            channel.close()
            self._wait(lambda: not self._link.queue or self._has_stopped(), 2)

    def _wait(self, done: Callable[[], object], seconds: float, speak: bool = True) -> None:
        deadline = time.monotonic() + seconds
        patience = self._port.timeout  # The REPL needs it back.
        try:
            self._port.timeout = 0.02
            while not done() and time.monotonic() < deadline:
                if speak:
                    self._link.tick(ticks_ms())
                    self._link.feed(self._port.read(4096), ticks_ms())
                else:
                    self._gather(self._port.read(4096))
            self._port.timeout = patience
        except OSError:
            raise Silent("the board vanished while it was starting") from None

    def _gather(self, text: bytes) -> None:
        self._text = self._text[-16384:] + text

    def _line(self, start: str) -> str:
        lines = self._text.decode(errors="replace").split("\n")[:-1]
        found = (line[line.index(start) :].strip() for line in lines if start in line)
        return next(found, "")

    # As the sink of a channel:

    def feed(self, data: bytes) -> None:
        self._answer += data

    def writable(self) -> None:
        """The two packets above always fit."""

    def close(self) -> None:
        self._answer += b"\0"
