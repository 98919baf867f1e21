import json
import sys
from pathlib import Path

import pytest

from tools.kit.processes import Process, free_port, start_micropython

SERVE = Path(__file__).with_name("serve.py")


class Node:
    """A broker process that can be killed and started again on the same store and port."""

    def __init__(self, keep, folder, runtime, how, size, limits):
        self._keep, self._runtime, self._how = keep, runtime, how
        self.port = free_port()
        self.settings = {
            "store": {"path": str(folder / "store"), "size": size},
            "listeners": [{"port": self.port}],
            "limits": limits,
        }
        self.start()

    def start(self):
        arguments = SERVE, json.dumps(self.settings), self._how
        if self._runtime == "micropython":
            self.process = self._keep(start_micropython(*arguments))
        else:
            self.process = self._keep(Process(sys.executable, "-u", *arguments))
        self.process.wait_for("ready")

    def power_cycle(self):
        self.process.kill()
        self.start()


@pytest.fixture
def start(keep, tmp_path):
    def start_node(runtime="micropython", how="run", size=512 * 1024, **limits):
        return Node(keep, tmp_path, runtime, how, size, limits)

    return start_node
