"""A simulated board whose power, cable and time a test controls."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import tomli_w

from midge_host.common.waiting import PATIENCE_SECONDS, wait_until
from midge_host.sim.cable import PullableCable
from midge_host.sim.client import Client
from midge_host.sim.processes import Midge, free_port

_ADVANCED = "midge: time advanced"
_STEP_SECONDS_MAX = 86400  # The ticks wrap, so the board must look at them every few days.
_TRACEBACK = "Traceback (most recent call last)"


class SimulatedBoard:
    """`midge sim` on a free port. Its files go in `folder`; options are that command's flags."""

    def __init__(
        self, folder: Path, settings: str | Path | dict[str, Any] | None, **options: object
    ) -> None:
        self.port = free_port()
        self._folder = folder
        self._has_cable = bool(options.pop("cable", False))
        self._is_plugged_in = self._has_cable
        self._lines_seen = 0  # The host had printed so many when the cable was last pulled.
        self._earlier_output = ""
        self._clients: list[Client] = []
        self._stack = ExitStack()
        options |= {"port": self.port, "store": folder / "store", "control": folder / "clock"}
        if self._has_cable:
            options["serial"] = folder / "uart"
        if isinstance(settings, dict):
            text, settings = tomli_w.dumps(settings), folder / "midge.toml"
            settings.write_text(text, "utf-8")
        self._arguments = [settings] if settings else []
        for name, value in options.items():
            flag = f"--{name.replace('_', '-')}"
            if value is not None and value is not False:
                self._arguments.append(flag if value is True else f"{flag}={value}")

    def start(self) -> None:
        os.mkfifo(self._folder / "clock")
        self._process = self._stack.enter_context(Midge("sim", *self._arguments))
        self._process.wait_for("midge: ready")
        if self._has_cable:
            self._start_host()

    def _start_host(self) -> None:
        port, device = free_port(), self._folder / "usb"
        bridge = Midge("bridge", "--device", device, "--port", port, "--store", self._folder / "pc")
        self._bridge = self._stack.enter_context(bridge)
        bridge.wait_for("ready")
        self.host = self._stack.enter_context(Client(port, "#")).connect()
        self._cable = self._stack.enter_context(PullableCable(self._folder / "uart", device))
        self.host.before_publishing = self._wait_for_link
        self._wait_for_link()

    def _wait_for_link(self) -> None:
        """Wait until the host knows of the board's subscriptions. Until then it keeps nothing."""
        if self._is_plugged_in:
            wait_until(self._has_joined, "the board to join the host")
            self._order(0, 0, True, "the board's link to the host", PATIENCE_SECONDS)

    def _has_joined(self) -> bool:
        """A board does not notice a short break, so only the host knows of its new connection."""
        return any(
            line.endswith(" is connected") for line in self._bridge.lines[self._lines_seen :]
        )

    @property
    def output(self) -> str:
        """All that the board has printed, over all its boots."""
        return self._earlier_output + self._process.output

    @property
    def failure(self) -> str | None:
        """Say what went wrong, if the application raised or the board stopped."""
        if _TRACEBACK in self.output:
            return f"the application raised:\n{self.output[self.output.index(_TRACEBACK) :]}"
        if self._process.popen.poll() is not None:
            return f"the board stopped:\n{self.output[-2000:]}"
        return None

    def connect(
        self, topics: str = "#", username: str | None = None, password: str | None = None
    ) -> Client:
        """Return a client of the board that is subscribed to topics."""
        client = self._stack.enter_context(Client(self.port, topics, username, password))
        self._clients.append(client.connect())
        return client

    def wait_for_output(self, text: str, timeout: float = PATIENCE_SECONDS) -> str:
        """Return the first line printed since the last boot that holds text."""
        return self._process.wait_for(text, timeout)

    def advance_time(
        self, seconds: float, step: float = 0, timeout: float = PATIENCE_SECONDS
    ) -> None:
        """Let that much of the board's time pass at once. Timers fire on the way, in order.

        A step of so many seconds makes a long time pass sooner, and lets timers be that late.
        """
        if seconds < 0:
            raise ValueError("time cannot go back")
        if not 0 <= step <= _STEP_SECONDS_MAX:
            raise ValueError("a step is at most a day")
        self._order(round(seconds * 1000), round(step * 1000), False, "the board's time", timeout)

    def _order(
        self, skip_ms: int, step_ms: int, needs_link: bool, what: str, timeout: float
    ) -> None:
        process = self._process
        before = process.lines.count(_ADVANCED)
        pipe = os.open(self._folder / "clock", os.O_RDWR)  # Never blocks, even with no reader.
        try:
            os.write(pipe, b"%d %d %d\n" % (skip_ms, step_ms, needs_link))
            wait_until(
                lambda: process.lines.count(_ADVANCED) > before or process.popen.poll() is not None,
                what,
                timeout,
            )
        finally:
            os.close(pipe)
        if self.failure:
            raise AssertionError(self.failure)

    def wait_until_idle(self) -> None:
        """Wait until the board has done, and printed, all that is due."""
        with suppress(AssertionError):
            self.advance_time(0)

    def power_cut(self) -> None:
        """Kill the board without warning and start it again. Its clients reconnect."""
        if self.failure:
            raise AssertionError(self.failure)
        self._process.kill()
        self._earlier_output = self.output + "\n"
        self._process.start()
        self._process.wait_for("midge: ready")
        for client in self._clients:
            client.close()
            client.connect()

    def unplug(self) -> None:
        """Pull the cable to the host."""
        self._the_cable().pull()
        self._is_plugged_in, self._lines_seen = False, len(self._bridge.lines)

    def plug_in(self) -> None:
        self.unplug()
        self._the_cable().plug()
        self._is_plugged_in = True

    def _the_cable(self) -> PullableCable:
        if not self._has_cable:
            raise ValueError("this board has no cable; start it with cable=True")
        return self._cable

    def close(self) -> None:
        self._stack.close()
