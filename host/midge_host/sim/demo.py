"""The demo's script. Every figure that it prints is counted from what the clients saw."""

import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from midge_host.common.errors import CommandError
from midge_host.common.waiting import wait_until
from midge_host.sim import runtimes
from midge_host.sim.cable import PullableCable
from midge_host.sim.client import Client
from midge_host.sim.processes import Midge, Mosquitto, free_port

_READINGS = "greenhouse/temperature"
_COMMANDS = "greenhouse/valve/set"
_PAUSE_SECONDS = 0.15  # A pause between lines lets a person follow.


def _heading(text: str) -> None:
    time.sleep(4 * _PAUSE_SECONDS)
    click.secho(f"\n{text}", bold=True)


def _line(text: str) -> None:
    click.echo(f"   {text}")
    time.sleep(_PAUSE_SECONDS)


class _Story:
    def __init__(self, stack: ExitStack, folder: Path) -> None:
        self._stack = stack
        self._acknowledged: list[str] = []
        self._port = free_port()
        serial = folder / "board-port"
        self._board = stack.enter_context(
            Midge("sim", "--port", self._port, "--store", folder / "flash", "--serial", serial)
        )
        self._board.wait_for("ready")
        self._sensor = self._connect(self._port)
        _line("The board is up: the real firmware, on MicroPython's unix port.")
        self._mosquitto = stack.enter_context(Mosquitto(folder / "mosquitto"))
        self._dashboard = self._connect(self._mosquitto.port, _READINGS)
        _line("Mosquitto is up, with a dashboard subscribed to the readings.")
        self._cable = stack.enter_context(PullableCable(serial, folder / "usb"))
        ends = ["--device", self._cable.device, "--upstream", self._mosquitto.url]
        self._bridge = stack.enter_context(
            Midge("bridge", *ends, "--port", free_port(), "--store", folder / "disk")
        )
        self._bridge.wait_for("ready")
        _line("The bridge is up, between the board's serial cable and Mosquitto.")

    def _connect(self, port: int, topics: str = "") -> Client:
        return self._stack.enter_context(Client(port, topics)).connect()

    def _arrived(self) -> list[str]:
        return [payload.decode() for payload in self._dashboard.payloads(_READINGS)]

    def _measure(self) -> str:
        """Publish the next reading, and return it once the board has acknowledged it."""
        number = len(self._acknowledged) + 1
        reading = f"reading {number:2}: {20 + number * 0.3:.1f} C"
        self._sensor.publish(_READINGS, reading)
        self._acknowledged.append(reading)
        return reading

    def _await_readings(self) -> None:
        wait_until(lambda: self._acknowledged[-1] in self._arrived(), "the readings")

    def connected(self) -> None:
        _heading("1. A sensor publishes to the board, and the readings reach Mosquitto.")
        for _ in range(4):
            reading = self._measure()
            self._await_readings()
            _line(f"{reading}  arrived")

    def unplugged(self) -> None:
        _heading("2. The cable is pulled. The board goes on taking readings.")
        self._cable.pull()
        for _ in range(4):
            _line(f"{self._measure()}  acknowledged, so it is in flash")

    def power_cut(self) -> None:
        _heading("3. The power goes: the board is killed with SIGKILL, then started again.")
        self._board.kill()
        self._board.start()
        self._board.wait_for("ready")
        self._sensor = self._connect(self._port)
        for _ in range(4):
            _line(f"{self._measure()}  acknowledged, so it is in flash")
        _line(f"Mosquitto has {len(self._arrived())} of {len(self._acknowledged)} so far.")

    def plugged_in(self) -> None:
        _heading("4. The cable returns.")
        seen = len(self._arrived())
        self._cable.plug()
        self._await_readings()
        heard = self._arrived()
        for reading in heard[seen:]:
            _line(f"{reading}  arrived")
        if heard != self._acknowledged:
            raise CommandError(f"the board acknowledged {self._acknowledged}, but {heard} arrived")
        _line(f"All {len(heard)} acknowledged readings arrived, once each and in order.")

    def command(self) -> None:
        _heading("5. A command travels down.")
        valve = self._connect(self._port, _COMMANDS)
        _line(f"A valve subscribes to {_COMMANDS} on the board.")
        self._bridge.wait_for(f"subscribed to {_COMMANDS}")
        self._dashboard.publish(_COMMANDS, "open")
        _line('The dashboard publishes "open" to Mosquitto.')
        _line(f'The valve hears "{valve.wait_for(_COMMANDS)[0].decode()}".')


def tell() -> None:
    runtimes.micropython()  # A first download must not count against any deadline below.
    runtimes.mosquitto()
    click.secho("sensor -> board (flash) == cable == bridge (disk) -> Mosquitto\n", bold=True)
    with TemporaryDirectory(prefix="midge-demo-") as folder, ExitStack() as stack:
        story = _Story(stack, Path(folder))
        story.connected()
        story.unplugged()
        story.power_cut()
        story.plugged_in()
        story.command()
    click.echo("\nNext: `midge sim` to try your own clients, or `midge init` for a real board.")
