"""The demo's script. Every figure that it prints is counted from what the clients saw."""

import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion

from midge_host.common.errors import CommandError
from midge_host.common.waiting import wait_until
from midge_host.sim import runtimes
from midge_host.sim.cable import PullableCable
from midge_host.sim.processes import Midge, Mosquitto, free_port

_READINGS = "greenhouse/temperature"
_COMMANDS = "greenhouse/valve/set"
_PAUSE_SECONDS = 0.15  # A pause between lines lets a person follow.


class _Device:
    """A stock MQTT client, which gathers what it hears."""

    def __init__(self, stack: ExitStack, port: int) -> None:
        self.heard: list[str] = []
        self._answered: set[int] = set()
        self._client = client = paho.Client(CallbackAPIVersion.VERSION2, reconnect_on_failure=False)
        client.on_message = lambda _c, _u, message: self.heard.append(message.payload.decode())
        client.on_publish = lambda _c, _u, packet_id, *_: self._answered.add(packet_id)
        client.on_subscribe = lambda _c, _u, packet_id, *_: self._answered.add(packet_id)
        client.connect("127.0.0.1", port)
        client.loop_start()
        stack.callback(client.loop_stop)
        stack.callback(client.disconnect)
        wait_until(client.is_connected, "a client's connection")

    def subscribe(self, topic: str) -> None:
        packet_id = self._client.subscribe(topic, 1)[1]
        wait_until(lambda: packet_id in self._answered, f"the subscription to {topic}")

    def publish(self, topic: str, text: str) -> None:
        packet_id = self._client.publish(topic, text, 1).mid
        wait_until(lambda: packet_id in self._answered, f"the acknowledgement of {text!r}")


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
        self._sensor = _Device(stack, self._port)
        _line("The board is up: the real firmware, on MicroPython's unix port.")
        self._mosquitto = stack.enter_context(Mosquitto(folder / "mosquitto"))
        self._dashboard = _Device(stack, self._mosquitto.port)
        self._dashboard.subscribe(_READINGS)
        _line("Mosquitto is up, with a dashboard subscribed to the readings.")
        self._cable = stack.enter_context(PullableCable(serial, folder / "usb"))
        ends = ["--device", self._cable.device, "--upstream", self._mosquitto.url]
        self._bridge = stack.enter_context(
            Midge("bridge", *ends, "--port", free_port(), "--store", folder / "disk")
        )
        self._bridge.wait_for("ready")
        _line("The bridge is up, between the board's serial cable and Mosquitto.")

    def _measure(self) -> str:
        """Publish the next reading, and return it once the board has acknowledged it."""
        number = len(self._acknowledged) + 1
        reading = f"reading {number:2}: {20 + number * 0.3:.1f} C"
        self._sensor.publish(_READINGS, reading)
        self._acknowledged.append(reading)
        return reading

    def _await_readings(self) -> None:
        wait_until(lambda: self._acknowledged[-1] in self._dashboard.heard, "the readings")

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
        self._sensor = _Device(self._stack, self._port)
        for _ in range(4):
            _line(f"{self._measure()}  acknowledged, so it is in flash")
        _line(f"Mosquitto has {len(self._dashboard.heard)} of {len(self._acknowledged)} so far.")

    def plugged_in(self) -> None:
        _heading("4. The cable returns.")
        heard, seen = self._dashboard.heard, len(self._dashboard.heard)
        self._cable.plug()
        self._await_readings()
        for reading in heard[seen:]:
            _line(f"{reading}  arrived")
        if heard != self._acknowledged:
            raise CommandError(f"the board acknowledged {self._acknowledged}, but {heard} arrived")
        _line(f"All {len(heard)} acknowledged readings arrived, once each and in order.")

    def command(self) -> None:
        _heading("5. A command travels down.")
        valve = _Device(self._stack, self._port)
        valve.subscribe(_COMMANDS)
        _line(f"A valve subscribes to {_COMMANDS} on the board.")
        self._bridge.wait_for(f"subscribed to {_COMMANDS}")
        self._dashboard.publish(_COMMANDS, "open")
        _line('The dashboard publishes "open" to Mosquitto.')
        wait_until(lambda: valve.heard, "the command")
        _line(f'The valve hears "{valve.heard[0]}".')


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
