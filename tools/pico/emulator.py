"""Drives an emulated Pico from tests and benchmarks.

Time on the board follows counted cycles at 125 MHz, plus 45 ms for a sector erase and
0.4 ms for a page program. `python -m tools.pico.emulator` runs one until Ctrl-C.
"""

import json
import shutil
import signal
import struct
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mpremote.transport_serial import SerialTransport

from midge_host.build import firmware, parts, rp2
from midge_host.common.boards import load_board
from midge_host.common.waiting import wait_until
from midge_host.sim import runtimes
from tools.pico import install
from tools.pico.network import Network

BLANK = b"\xff" * (2 << 20)

_HERE = Path(__file__).parent
_FLASH_ADDRESS = 0x10000000
_UF2_BLOCK_BYTES = 512


@dataclass
class State:
    port: int
    boots: int
    halted: str | None  # "off", "cut", "fault" or "bootsel"; None while it runs
    cycles: int  # executed since this boot; sleep and flash delays add none
    seconds: float  # of the board's time since this boot
    erases: int  # sectors, over all boots
    pages: int  # programmed, over all boots
    torn: str | None  # "erase" or "program", if the power failed during one


def flash_image(
    files: Mapping[str, bytes | Path] | None = None,
    board: str = "pico",
    program: bytes | None = None,
) -> bytes:
    """Return a flash chip's contents: MicroPython, and a filesystem that holds `files`.

    `files` maps a path on the board to its bytes, or to a file or folder here.
    `program` is a UF2 file or a binary to use in place of the board's plain MicroPython.
    """
    image = bytearray(with_program(BLANK, program or install.firmware(board).read_bytes()))
    contents = dict(files or {})
    if contents:
        filesystem = _pack(contents, load_board(board).flash.filesystem_bytes)
        image[-len(filesystem) :] = filesystem
    return bytes(image)


def frozen_program(**settings: object) -> bytes:
    """Return a Pico's MicroPython with Midge frozen into it, as `midge flash` leaves it."""
    spare = firmware.spare_modules(parts.unused("rp2", False, settings))
    return rp2.freeze(install.firmware().read_bytes(), firmware.frozen_modules("armv6m"), spare)


def with_program(flash: bytes, program: bytes) -> bytes:
    """Return flash as the boot ROM would leave it, given a UF2 file or a plain binary."""
    image = bytearray(flash)
    if program.startswith(b"UF2\n"):
        for block in range(0, len(program), _UF2_BLOCK_BYTES):
            address, count = struct.unpack_from("<II", program, block + 12)
            offset = address - _FLASH_ADDRESS
            image[offset : offset + count] = program[block + 32 : block + 32 + count]
    else:
        image[: len(program)] = program
    return bytes(image)


def _pack(files: Mapping[str, bytes | Path], size: int) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        root, image = Path(scratch, "root"), Path(scratch, "image")
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                (root / name).write_bytes(content)
            else:
                (shutil.copytree if content.is_dir() else shutil.copy)(content, root / name)
        interpreter = [str(runtimes.micropython()), "-X", "heapsize=32M"]
        subprocess.run([*interpreter, _HERE / "mkfs.py", root, image, str(size)], check=True)
        return image.read_bytes()


class Pico:
    """A running Pico. pyserial, mpremote and `midge` reach its console at `url`.

    With a network it is a Pico W, and needs that board's image.
    """

    def __init__(self, image: bytes | None = None, network: Network | None = None) -> None:
        taps = [network.tap] if network else []
        radio = [str(network.tap), str(network.capture)] if network else []
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "flash")
            file.write_bytes(image or flash_image())
            parts = install.rp2040js(), install.boot_rom(), file
            self._node = subprocess.Popen(
                ["node", _HERE / "emulator.mjs", *parts, *radio],
                pass_fds=taps,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            self.url = f"socket://127.0.0.1:{self.state().port}"

    def state(self) -> State:
        return self._ask("state")

    def run(self, script: str, seconds: float = 600) -> str:
        """Interrupt the board, run script after a soft reset, and return what it printed."""
        console = SerialTransport(self.url)
        try:
            console.enter_raw_repl(timeout_overall=60)
            printed, traceback = console.exec_raw(script, timeout=seconds)
        finally:
            console.close()
        text: str = (printed + traceback).decode(errors="replace").replace("\r\n", "\n")
        if traceback:
            raise RuntimeError(text)
        return text

    def cut_during_write(self, after: int = 0, seed: int = 0, during: str = "any") -> None:
        """Let `after` writes ("erase", "program" or "any") finish, and tear the next."""
        self._ask("cut_after", after, seed, during)

    def wait_for_cut(self, seconds: float = 240) -> str:
        """Wait until that has happened, and return "erase" or "program"."""
        return wait_until(lambda: self.state().torn, "the power cut", seconds)

    def power_off(self) -> None:
        self._ask("power_off")

    def power_on(self) -> None:
        self._ask("power_on")

    def set_in_range(self, in_range: bool) -> None:
        """Take a Pico W's network away, or bring it back. The board has to join it again."""
        self._ask("in_range", in_range)

    def image(self) -> bytes:
        """Return the flash as it is now, for another Pico to start from."""
        with tempfile.TemporaryDirectory() as scratch:
            self._ask("save", f"{scratch}/flash")
            return Path(scratch, "flash").read_bytes()

    def load(self, image: bytes) -> None:
        """Replace the flash and start afresh, as the boot ROM does once it has taken a UF2 file."""
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(image)
            self._ask("load", file.name)

    def start_profile(self, symbols: list[tuple[int, str]]) -> None:
        self._ask("start_profile", symbols)

    def end_profile(self) -> list[dict[str, Any]]:
        """Return what profile.mjs has counted."""
        with tempfile.NamedTemporaryFile() as file:
            self._ask("end_profile", file.name)
            return list(json.load(file))

    def _ask(self, *command: object) -> State:
        assert self._node.stdin and self._node.stdout
        print(json.dumps(command), file=self._node.stdin, flush=True)
        answer = self._node.stdout.readline()
        if not answer:
            raise ChildProcessError("the emulator has stopped")
        return State(**json.loads(answer))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._node.communicate()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with Pico() as pico:
        print(f"A Pico is ready at {pico.url}", flush=True)
        signal.pause()
