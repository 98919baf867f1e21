import json
import sys
from pathlib import Path

import pytest

from tools.kit.processes import Process, free_port, start_micropython

SERVE = Path(__file__).with_name("serve.py")


@pytest.fixture
def application(keep, tmp_path):
    """application(runtime, how) returns a Process of serve.py, which is serving on its `port`."""

    def start(runtime="micropython", how="run", size=512 * 1024, **limits):
        store, port = {"path": str(tmp_path / "store"), "size": size}, free_port()
        settings = json.dumps({"store": store, "listeners": [{"port": port}], "limits": limits})
        if runtime == "micropython":
            process = keep(start_micropython(SERVE, settings, how))
        else:
            process = keep(Process(sys.executable, "-u", SERVE, settings, how))
        process.wait_for("ready")
        process.port = port
        return process

    return start
