"""Simulated Pico Ws and a bridge with the settings that `midge init` writes, and a stopwatch."""

import os
import resource
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from aiohttp import BasicAuth

from midge_host.settings.templates import fresh_password
from tools.bench import Figure, cpu_seconds
from tools.kit.processes import Node, free_port, run_midge, wait_until
from tools.kit.sockets import RawClient

WHERE = "unix port and CPython"


class Farm(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.nodes: dict[str, Node] = {}
        self.times: dict[str, float] = {}
        self.settings: dict[str, dict[str, Any]] = {}
        self._web: dict[str, Any] = {"port": free_port(), "password": fresh_password()}
        self._init("bridge", "--bridge")["web"] = self._web

    def add(self, name: str, parent: str = "bridge") -> dict[str, Any]:
        """Return the settings of a new board, which calls its parent over UDP."""
        settings = self._init(name, "--board", "pico-w", "--uplink", "127.0.0.1")
        fresh = {"type": "udp", "host": "127.0.0.1", "port": free_port(), "keys": {}}
        downlink = self.settings[parent].setdefault("downlinks", [fresh])[0]
        carrier = settings["uplink"]["via"][0]
        carrier["port"], downlink["keys"][name] = downlink["port"], carrier["key"]
        return settings

    def start(self, name: str, *flags: object, store: str = "") -> Node:
        command = "bridge" if name == "bridge" else "sim"
        node = Node(command, self.folder / (store or name), *flags, settings=self.settings[name])
        self.nodes[name] = self.enter_context(node)
        return node

    def stop(self, name: str) -> None:
        self.nodes.pop(name).stop()

    def client(self, name: str, client_id: str = "", persistent: bool = False) -> RawClient:
        login = "device", self._password(name, "device")
        return RawClient(self.nodes[name].port, client_id, 5, login, persistent)

    def midge(self, *words: object, at: str = "") -> str:
        """Run a command, perhaps as the administrator of a node. It must succeed."""
        variables = dict(os.environ)
        if at:
            words += "--port", self.nodes[at].port, "--user", "admin"
            variables["MIDGE_PASSWORD"] = self._password(at, "admin")
        run = run_midge(*words, cwd=self.folder, env=variables)
        if run.returncode:
            raise ChildProcessError(f"{run.args} printed:\n{run.stdout}{run.stderr}")
        return run.stdout

    def page(self, path: str) -> bytes:
        login = {"Authorization": BasicAuth("owner", self._web["password"]).encode()}
        with urlopen(
            Request(f"http://127.0.0.1:{self._web['port']}/{path}", None, login)
        ) as answer:
            return bytes(answer.read())

    def wait_for_reports(self) -> None:
        def has_all() -> bool:
            return self.page("metrics").count(b"\nmidge_clients{") == len(self.nodes)

        wait_until(has_all, "every board's report")

    def wait_until_linked(self, name: str) -> None:
        def answers() -> str | None:
            with suppress(ChildProcessError):
                return self.midge("logs", "--node", name, at="bridge")
            return None

        wait_until(answers, name)

    @contextmanager
    def timing(self, job: str) -> Iterator[None]:
        before = self._clocks()
        yield
        for what, seconds in self._clocks().items():
            if seconds > before[what]:
                self.times[f"{job}: {what}"] = seconds - before[what]

    def _clocks(self) -> dict[str, float]:
        used = {name: cpu_seconds(node.popen.pid) for name, node in self.nodes.items()}
        commands = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        return {
            "elapsed": time.perf_counter(),
            "the computer's CPU": commands + used.pop("bridge", 0),
            "the boards' CPU": sum(used.values()),
        }

    def _init(self, name: str, *flags: str) -> dict[str, Any]:
        file = self.folder / "settings" / name / "node.toml"
        file.parent.mkdir(parents=True)
        self.midge("init", file, "--name", name, *flags)
        self.settings[name] = tomllib.loads(file.read_text())
        return self.settings[name]

    def _password(self, name: str, user: str) -> str:
        lines = (self.folder / "settings" / name / "node.passwords").read_text().splitlines()
        return dict(map(str.split, lines))[user]


def at_both_sizes(jobs: Callable[[Farm, int], None]) -> Iterator[Figure]:
    """Run jobs at a scale of 1 and of 10. They are named after the larger."""
    runs = []
    for scale in 1, 10:
        with Farm() as farm:
            jobs(farm, scale)
        runs.append(farm.times)
    for name, usual in runs[0].items():
        beside = "at a tenth of that", usual
        yield Figure(name, runs[1].get(name, 0), "s", WHERE, beside=beside)
