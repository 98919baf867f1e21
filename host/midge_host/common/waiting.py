"""Waits for something that another process does."""

import socket
import time
from collections.abc import Callable

PATIENCE_SECONDS = 60.0


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until[T](
    condition: Callable[[], T | None],
    what: str | Callable[[], str] = "a condition",
    seconds: float = PATIENCE_SECONDS,
) -> T:
    """Return the first true value of condition(), or raise TimeoutError naming what was awaited."""
    deadline, pause = time.monotonic() + seconds, 0.0002
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what() if callable(what) else what}")
        time.sleep(pause)
        pause = min(1.5 * pause, 0.02)  # Most answers over loopback come within a millisecond.
    return result
