import json
from contextlib import closing

import pytest

from tools.kit.processes import board_build, free_port, start_micropython
from tools.kit.sockets import Socket

SERVE = """
    import json, sys
    from midge import Broker
    broker = Broker(json.load(open(sys.argv[-1])))
    print("ready")
    broker.run()
"""


@pytest.fixture
def dial(keep):
    return lambda port: keep(closing(Socket(port)))


@pytest.fixture
def serve(keep, tmp_path):
    """serve(**settings) starts a board's build on the unix port, and returns its port."""

    def start(**settings):
        port = free_port()
        store = {"path": str(tmp_path / f"store-{port}"), "size": 1 << 20}
        settings = {"store": store, "listeners": [{"port": port}], **settings}
        (file := tmp_path / "settings.json").write_text(json.dumps(settings))
        keep(start_micropython(SERVE, file, path=[board_build()])).wait_for("ready")
        return port

    return start
