"""Child processes for the demo, the tests and the benchmarks: started, watched and never leaked."""

import random
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from midge_host.common.waiting import PATIENCE_SECONDS, wait_until
from midge_host.sim import runtimes

# Below the ports that systems give to outgoing connections, which could take one while its server
# restarts. Each is offered once, in an order that other processes do not share.
_ports = iter(random.Random().sample(range(12_000, 32_000), 5000))


def free_port(kind: socket.SocketKind = socket.SOCK_STREAM) -> int:
    """Return a loopback port that nothing is using."""
    for port in _ports:
        with socket.socket(type=kind) as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no loopback port is free")


class Process:
    """A running program, whose stdout and stderr are gathered in `lines`. It can be restarted."""

    def __init__(self, *command: object, env: Mapping[str, str] | None = None) -> None:
        self.command = [str(word) for word in command]
        self._env = env
        self.start()

    def start(self) -> None:
        """Run the command (again, after stop or kill), with empty `lines`."""
        self.lines: list[str] = []
        self.popen = subprocess.Popen(
            self.command,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        self._reader = threading.Thread(target=self._gather, daemon=True)
        self._reader.start()

    def _gather(self) -> None:
        lines, pipe = self.lines, self.popen.stdout
        assert pipe
        with pipe:
            for line in pipe:
                lines.append(line.rstrip("\n"))

    @property
    def output(self) -> str:
        return "\n".join(self.lines)

    def wait_for(self, text: str, seconds: float = PATIENCE_SECONDS) -> str:
        """Return the first line that holds text; fail at once if the program ends without one."""

        def find() -> str | None:
            ended = not self._reader.is_alive()
            found = next((line for line in self.lines if text in line), None)
            if ended and not found:
                raise ChildProcessError(f"{self.command} ended before {text!r}:\n{self.output}")
            return found

        return wait_until(find, lambda: f"{text!r} from {self.command}:\n{self.output}", seconds)

    def wait(self, seconds: float = PATIENCE_SECONDS) -> int:
        """Return the exit code, once the program has ended and its output is in."""
        code = self.popen.wait(seconds)
        self._reader.join(5)
        return code

    def stop(self) -> int:
        """Ask the program to end, with SIGTERM, and return its exit code."""
        self.popen.terminate()
        try:
            return self.wait(10)
        except subprocess.TimeoutExpired:
            return self.kill()

    def kill(self) -> int:
        """End the program with SIGKILL, as a power cut would."""
        self.popen.kill()
        return self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Midge(Process):
    """A `midge` command, such as Midge("bridge", "--port", 1883)."""

    def __init__(self, *arguments: object, env: Mapping[str, str] | None = None) -> None:
        super().__init__(sys.executable, "-P", "-m", "midge_host", *arguments, env=env)


class Mosquitto(Process):
    """A Mosquitto on loopback that keeps its files in folder. It is listening once started."""

    def __init__(self, folder: Path, *settings: str, port: int | None = None) -> None:
        self.port = port or free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        folder.mkdir(parents=True, exist_ok=True)
        config = folder / "mosquitto.conf"
        defaults = [
            "user root",  # Heeded only by root, who would else become a user that cannot read here.
            "allow_anonymous true",
            "set_tcp_nodelay true",
            "max_queued_messages 10000000",
            f"persistence_location {folder}/",
            f"listener {self.port} 127.0.0.1",
        ]
        overridden = {line.split()[0] for line in settings} - {"listener"}
        kept = [line for line in defaults if line.split()[0] not in overridden]
        config.write_text("\n".join([*kept, *settings, ""]))
        super().__init__(runtimes.mosquitto(), "-c", config)

    def start(self) -> None:
        super().start()
        self.wait_for(" running")
