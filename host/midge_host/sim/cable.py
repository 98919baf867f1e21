"""A pretend USB cable, for pulling out."""

import os
import pty
import select
import threading
import tty
from contextlib import suppress
from pathlib import Path
from typing import Self


class PullableCable:
    """Joins a simulated board's port to `device`, which exists only while the cable is in.

    As with USB, the device also goes away while the board has no power.
    """

    def __init__(self, board: Path, device: Path) -> None:
        self.device = device
        self._board = board
        self._pulled = threading.Event()
        self.plug()

    def plug(self) -> None:
        self._pulled.clear()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def pull(self) -> None:
        self._pulled.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._pulled.wait(0.05):
            with suppress(OSError), open(self._board, "r+b", 0, opener=_as_device) as board:
                self._carry(board.fileno())

    def _carry(self, board: int) -> None:
        host, device = pty.openpty()
        try:
            tty.setraw(device)
            os.set_blocking(host, False)
            self.device.symlink_to(os.ttyname(device))
            while not self._pulled.is_set():
                for end in select.select([board, host], [], [], 0.05)[0]:
                    if not (data := os.read(end, 4096)):
                        return
                    with suppress(BlockingIOError):  # Nobody is reading.
                        os.write(host if end == board else board, data)
        finally:
            self.device.unlink(missing_ok=True)
            os.close(host)
            os.close(device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pull()


def _as_device(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOCTTY | os.O_NONBLOCK)
