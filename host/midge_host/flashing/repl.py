"""A board's raw REPL, through mpremote: what the board is, and the files on it."""

import io
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import serial
from mpremote.transport import TransportError
from mpremote.transport_serial import SerialTransport

from midge_host.build.edit import Origin
from midge_host.common.errors import CommandError
from midge_host.common.serial_port import cause_of
from midge_host.flashing.images import is_psram_build

_ATTEMPTS = 3  # Opening the port may reset an ESP32, which then misses the first Ctrl-C.
_CHUNK_BYTES = 1024


@dataclass(frozen=True)
class Identity:
    machine: str
    build: str  # such as RPI_PICO_W; "" before MicroPython 1.25
    banner: str  # sys.version
    version: tuple[int, ...]
    mpy: int
    heap_bytes: int
    filesystem: range | None  # as offsets in the flash
    flash_bytes: int
    frozen_midge: str | None  # its version
    record: dict[str, Any]  # the module `midge_image`, if `midge flash` froze that Midge in
    runs_wifi: bool  # Midge is installed, with settings that start the radio

    @property
    def has_psram(self) -> bool:
        return self.heap_bytes > 1 << 20  # No chip has so much of its own.

    @property
    def has_psram_build(self) -> bool:
        return is_psram_build(self.machine)

    @property
    def digest(self) -> str | None:
        return self.record.get("DIGEST")

    @property
    def origin(self) -> Origin | None:
        return Origin.recorded_in(self.record)


class Repl:
    def __init__(self, device: str) -> None:
        self.device = device
        try:
            self._transport = SerialTransport(device, timeout=10)
        except TransportError, ValueError:
            raise CommandError(f"cannot open {device}: {_why_not(device)}") from None
        self.serial = self._transport.serial
        self._has_started_radio = False

    def enter(self) -> bool:
        """Stop whatever the board is running. Return False if MicroPython does not answer."""
        with self._connected():
            for _ in range(_ATTEMPTS):
                # mpremote prints what it did not expect, which could be any bytes at all.
                with suppress(TransportError), redirect_stdout(io.StringIO()):
                    self._transport.enter_raw_repl(timeout_overall=5)
                    break
            else:
                return False
            self._transport.exec(Path(__file__).with_name("agent.py").read_text())
        return True

    def call(self, function: str, *arguments: str) -> Any:
        """Return the result of one of agent.py's functions, or of another that it can name."""
        with self._connected():
            return self._transport.eval(f"{function}(*{arguments!r})")

    def identity(self) -> Identity:
        fields = self.call("describe")
        filesystem = fields.pop("filesystem")
        return Identity(**fields, filesystem=filesystem and range(*filesystem))

    def heap_beside_radio(self) -> int:
        self._has_started_radio = True
        return int(self.call("heap_beside_radio"))

    def digests(self, *paths: str) -> dict[str, str]:
        """Return the SHA-256 of each file at or below paths."""
        with self._connected():
            lines = self._transport.exec(f"show_digests(*{paths!r})").decode().splitlines()
        return {path: digest for digest, path in (line.split(" ", 1) for line in lines)}

    def read(self, path: str) -> bytes:
        with self._connected():
            return bytes(self._transport.fs_readfile(path))

    def write(self, path: str, data: bytes) -> None:
        """Replace a file. An interruption leaves the old one."""
        draft = "/midge.part"
        with self._connected():
            self._transport.fs_writefile(draft, data, _CHUNK_BYTES)
        self.call("make_parents", path)
        self.call("os.rename", draft, path)

    def restart(self) -> None:
        """Run main.py afresh. A soft reset keeps the USB port, so nothing it prints is missed."""
        with self._connected():
            self._transport.exit_raw_repl()
            self._transport.read_until(1, b">>> ")
            self.serial.write(b"\x04")

    def resume(self) -> None:
        """Let the board run as it did before it was entered."""
        if self._has_started_radio:
            self._leave_by("machine.reset()")
        else:
            self.restart()

    def reset(self) -> None:
        """Stop whatever the board is running, and reset all of it. A USB port goes and returns."""
        if not self.enter():
            raise CommandError(f"cannot reset {self.device}; unplug it and plug it in again")
        self._leave_by("machine.reset()")

    def enter_bootloader(self) -> None:
        self._leave_by("machine.bootloader()")

    def _leave_by(self, call: str) -> None:
        with suppress(OSError, TransportError):  # The port may vanish before it answers.
            self._transport.exec_raw_no_follow(f"import machine; {call}")
        time.sleep(0.5)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except (OSError, TransportError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise CommandError(f"{self.device}: {cause}; run `midge flash` again") from None

    def close(self) -> None:
        with suppress(OSError):  # A port that has gone has no control lines to clear.
            self._transport.close()
        self.serial.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _why_not(device: str) -> str:
    """Open the port again for the cause, which mpremote keeps to itself."""
    try:
        serial.serial_for_url(device, exclusive=True).close()
    except (OSError, ValueError) as error:
        return cause_of(error)
    return "it was not ready; try again"
