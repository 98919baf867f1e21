"""The brokers that Midge is compared with, each as a process that listens on loopback."""

import subprocess
import sys
from pathlib import Path

from midge_host.common.cache import cached
from midge_host.common.waiting import is_listening, wait_until
from midge_host.sim.processes import Process, free_port

AMQTT_VERSION = "0.12.1"


class Amqtt(Process):
    """The asyncio broker, on CPython, with its logging plugins off."""

    def __init__(self, folder: Path) -> None:
        self.port = free_port()
        config = folder / "amqtt.yaml"
        config.write_text(
            f"listeners: {{default: {{type: tcp, bind: '127.0.0.1:{self.port}'}}}}\n"
            "plugins: {amqtt.plugins.authentication.AnonymousAuthPlugin: {allow_anonymous: true}}\n"
        )
        # In a folder of its own, so that its pinned dependencies do not displace ours.
        packages = cached(f"amqtt-{AMQTT_VERSION}", _install_amqtt)
        script = packages / "bin" / "amqtt"
        super().__init__(sys.executable, script, "-c", config, env={"PYTHONPATH": str(packages)})
        wait_until(lambda: is_listening(self.port), lambda: f"amqtt:\n{self.output}")


def _install_amqtt(folder: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(folder)]
    subprocess.run([*pip, f"amqtt=={AMQTT_VERSION}"], check=True, capture_output=True)
