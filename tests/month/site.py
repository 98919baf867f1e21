"""A greenhouse: a simulated board, its cable, a bridge and Mosquitto, and what its owner types."""

import json
from contextlib import ExitStack
from pathlib import Path

from click.testing import CliRunner

from midge_host.cli import main
from midge_host.common.errors import Exit
from midge_host.sim.board import SimulatedBoard
from midge_host.sim.cable import PullableCable
from tests.month.devices import Device, Network
from tools.kit.processes import Mosquitto, Node, start_micropython
from tools.kit.umqtt import umqtt_folder
from tools.unix32 import micropython32

NAME = "greenhouse"


def _midge(*words, **environment):
    return CliRunner().invoke(main, [*map(str, words)], env=environment, catch_exceptions=False)


class Site(ExitStack):
    """Both nodes have the settings that `midge init` writes, unchanged."""

    def open(self, folder, profile):
        settings, cable = folder / "midge.toml", folder / "usb"
        for flags in (
            [settings, "--board", profile, "--name", NAME, "--ssid", "Farm"],
            [folder / "bridge.toml", "--bridge"],
        ):
            assert _midge("init", *flags).exit_code == 0
        lines = (folder / "midge.passwords").read_text().splitlines()
        self._passwords = dict(line.split() for line in lines)

        self._mosquitto = self.enter_context(Mosquitto(folder / "mosquitto"))
        flags = ["--device", cable, "--upstream", self._mosquitto.url]
        bridge = Node("bridge", folder / "bridge", *flags, settings=folder / "bridge.toml")
        self.bridge = self.enter_context(bridge)
        self.board = SimulatedBoard(
            folder, settings, board=profile, serial=folder / "uart", micropython=micropython32()
        )
        self.callback(self.board.close)
        self.board.start()
        self.callback(lambda: print(f"--- board\n{self.board.output}\n--- bridge\n{bridge.output}"))
        self.cable = self.enter_context(PullableCable(folder / "uart", cable))
        self.network = Network(self._check)
        self.callback(lambda: [device.die() for device in list(self.network.devices)])

    def __exit__(self, *failure):
        if failure[0] and hasattr(self, "network"):
            print("--- midge status\n" + self._run("status", "--timeout", 10).output)
        return super().__exit__(*failure)

    def device(self, name, **options):
        return Device(self.network, self.board.port, name, self._passwords["device"], **options)

    def far_device(self, name, **options):
        """Return a client of the upstream broker."""
        return Device(self.network, self._mosquitto.port, name, **options)

    def start_valve(self):
        script = Path(__file__).with_name("valve.py")
        arguments = self.board.port, self._passwords["device"]
        return self.enter_context(start_micropython(script, *arguments, path=[umqtt_folder()]))

    def ask(self, *words):
        """Run a command as the board's administrator, and return each line of its JSON."""
        result = self._run(*words, "--json", "--timeout", 60)
        is_answered = result.exit_code in (0, Exit.UNWELL)
        assert is_answered, f"`midge {' '.join(words)}` failed: {result.stderr}"
        return [json.loads(line) for line in result.stdout.splitlines()]

    def report(self):
        return self.ask("status")[0]["nodes"][0]

    def retained(self, topics):
        return {row["topic"]: row["payload"] for row in self.ask("get", topics)}

    def _run(self, *words):
        login = "--port", self.board.port, "--user", "admin"
        return _midge(*words, *login, MIDGE_PASSWORD=self._passwords["admin"])

    def _check(self):
        assert not self.board.failure, self.board.failure
