"""Turns this process into the unix port, running the real firmware as a simulated board.

Nothing stays between the user and the interpreter, so SIGKILL is a power cut.
"""

import json
import os
import subprocess
import tempfile
import tty
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from midge.sizing import TLS_BYTES
from midge_host.build import firmware
from midge_host.common.boards import load_board
from midge_host.common.errors import CommandError
from midge_host.settings import NodeSettings
from midge_host.settings.for_simulator import for_simulator
from midge_host.settings.load import load_settings
from midge_host.settings.local_admin import add_local_admin
from midge_host.sim import runtimes
from midge_host.sim.files import install

_WIDE_HEAP_FACTOR = 1.75  # The same objects take 1.5 to 1.9 times the heap on 64 bits.
_ROOMY_HEAP_BYTES = 8 << 20
SIMULATOR_BYTES = 2 << 10  # of a 32-bit heap, for the simulator's own code
# The heap that a byte of code takes in ROMFS and not when it is frozen, with words of 32 and of 64
# bits. tests/speed/test_heap.py holds the simulator's limits to those of frozen code.
_ROM_HEAP_PER_BYTE = 0.42, 0.695
_LEAST_HEAP_BYTES = 16 << 10
_DESCRIBE = (
    "import sys; print(sys.implementation._mpy, sys.maxsize, *sys.implementation.version[:2])"
)


@dataclass
class Options:
    """The arguments of `midge sim`."""

    config: Path | None
    port: int | None
    store: Path | None
    store_size: int | None
    serial: Path | None
    heap: int | None
    frozen: bool
    micropython: Path | None
    board: str | None
    app: Path | None
    fakes: Path | None
    control: Path | None


def simulate(options: Options) -> NoReturn:
    file = load_settings(options.config, has_radio=False)
    board = load_board(name) if (name := options.board or file.board) else None
    if options.heap and options.heap < _LEAST_HEAP_BYTES:
        raise CommandError("--heap: MicroPython cannot start in that little; try 256k", 2)

    interpreter = (options.micropython or runtimes.micropython()).absolute()
    architecture, is_wide = _describe(interpreter)
    frozen = options.frozen or bool(board and board.frozen)
    settings = for_simulator(file, options.config, board)
    heap = options.heap
    if board and not heap:
        heap = board.heap_bytes + board.psram_bytes + SIMULATOR_BYTES
        # The unix port's TLS allocates outside the heap, where a board's has to fit.
        heap -= TLS_BYTES * sum(upstream.url.uses_tls for upstream in file.upstreams)
        heap = int(heap * (_WIDE_HEAP_FACTOR if is_wide else 1))
        if frozen:
            keys = [*filter(settings.get, settings), *["uplink"] * bool(options.serial)]
            heap += int(firmware.loaded_bytes(architecture, keys) * _ROM_HEAP_PER_BYTE[is_wide])
    # A limited heap gets the build that a board gets. Otherwise tracebacks keep their lines.
    search_path = [firmware.build(architecture, lean=bool(heap) or frozen)]
    fakes = options.fakes or (options.app and options.app.parent / "fakes")
    if fakes and fakes.is_dir():
        search_path.insert(0, fakes.absolute())

    if not (options.config or heap):
        settings["messaging"] = True  # There is room, and it stores nothing until it is asked to.
    store = Path(options.store or settings["store"]["path"]).absolute()
    root = install(store, settings, options.app, architecture)
    carrier = options.serial and {"type": "serial", "device": _open_cable(options.serial)}
    orders: dict[str, Any] = {
        "root": str(root),
        "store": {"path": str(store)}
        | ({"size": options.store_size} if options.store_size else {}),
        "port": options.port,
        "carrier": carrier,
        "admin": None if heap else _local_admin(settings, options.port),  # It costs heap.
        "has_app": bool(options.app),
        "has_ntp": bool(file.wifi and file.wifi.ntp),
        "control": options.control and str(options.control),
        "cable": options.serial and str(options.serial.absolute()),
    }

    # An open, nameless file: it holds a password's hash, and a command line is public.
    with tempfile.TemporaryFile("w+") as handover:
        os.set_inheritable(handover.fileno(), True)
        program = f"from simulator.run import main; main({handover.fileno()})"
        if frozen:
            image = str(firmware.rom_image(architecture))
            program = f"from simulator.rom import mount; mount({image!r}); {program}"
        program = f"import sys; sys.path.remove(''); {program}"  # The user's folder may hide ours.
        command = [str(interpreter), "-X", f"heapsize={heap or _ROOMY_HEAP_BYTES}", "-c", program]
        orders["process"] = {"command": command, "descriptors": _inherited()}
        json.dump(orders, handover, ensure_ascii=False)
        handover.flush()
        path = ":".join([*map(str, search_path), ".frozen"])
        os.execve(interpreter, command, os.environ | {"MICROPYPATH": path})


def _inherited() -> list[int]:
    """Return the descriptors that the interpreter will have, and must keep through a reset."""
    kept = []
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # One was the listing's own.
            kept += [descriptor] * os.get_inheritable(descriptor)
    return kept


def _local_admin(settings: NodeSettings, port: int | None) -> dict[str, Any] | None:
    """Return a user for the board to add, for as long as its settings name none."""
    if settings.get("users"):
        return None
    settings["listeners"][0]["port"] = port or settings["listeners"][0]["port"]
    add_local_admin(settings)
    return dict(settings["users"][0])


def _describe(interpreter: Path) -> tuple[str, bool]:
    """Return the interpreter's native architecture, and whether its words have 64 bits."""
    answer = subprocess.run(
        [interpreter, "-c", _DESCRIBE], stdin=subprocess.DEVNULL, capture_output=True
    )
    try:
        mpy, largest, *version = map(int, answer.stdout.split())
    except ValueError:
        raise CommandError(f"{interpreter} is not a MicroPython unix port") from None
    if version < [1, 25]:
        raise CommandError(f"{interpreter} is older than MicroPython 1.25")
    return firmware.architecture_of(mpy), largest > 1 << 32


def _open_cable(link: Path) -> int:
    """Make a pseudo-terminal, link its far end at `link`, and return the board's end."""
    if link.is_symlink():
        target = os.readlink(link)
        if not target.startswith(("/proc/", "/dev/ttys", "/dev/pts/")):
            raise CommandError(f"--serial: {link} is a link to {target}; choose another path")
        if target.startswith("/proc/") and link.is_char_device():
            raise CommandError(f"--serial: {link} is in use by another simulated board")
        link.unlink()
    elif link.exists():
        raise CommandError(f"--serial: {link} exists; choose a path that does not")
    near, far = os.openpty()
    tty.setraw(far)
    os.set_blocking(near, False)
    for end in (near, far):  # The far end stays open too, or ours would hang up between hosts.
        os.set_inheritable(end, True)
    # A terminal's name is soon given to another. A link through /proc dies with this process.
    through_proc = Path(f"/proc/{os.getpid()}/fd/{far}")
    try:
        link.symlink_to(through_proc if through_proc.exists() else os.ttyname(far))
    except OSError as error:
        raise CommandError(f"--serial: cannot create {link}: {error.strerror}") from None
    return near
