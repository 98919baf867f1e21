"""Takes docs/status.png: the status page of a real bridge, with three simulated boards."""

import json
import math
import random
import shutil
import tempfile
from contextlib import ExitStack, chdir
from pathlib import Path

from playwright.sync_api import sync_playwright

from midge_host.cli.client.connection import Connection
from midge_host.cli.client.options import Target
from midge_host.sim import runtimes
from midge_host.sim.processes import Midge, Mosquitto, Process, free_port
from tools.kit.processes import Node

_PICTURE = Path(__file__).parents[1] / "docs" / "status.png"
_PORTS = {"greenhouse": "tty0", "pump-house": "tty1", "weather": "tty2"}
_BEDS = ["north-bed-01", "north-bed-02", "south-bed-01", "south-bed-02"]
_SECONDS = 130


def _start_board(stack: ExitStack, folder: Path, name: str) -> tuple[Midge, Connection]:
    flags = "--board", "pico-w", "--serial", _PORTS[name]
    board = stack.enter_context(
        Node("sim", folder / f"{name}-store", *flags, settings={"name": name})
    )
    port = board.port
    absent = ["-p", port, "-i", "irrigation", "-c", "-q", 1, "-t", f"{name}/soil/0", "-E"]
    Process(runtimes.mosquitto("mosquitto_sub"), *absent).wait()
    return board, stack.enter_context(Target(port=port).connect())


def _publish(sensors: dict[str, Connection], second: int) -> None:
    readings = {
        "greenhouse/air": {"celsius": round(random.gauss(23, 0.2), 1), "humidity": 64},
        "greenhouse/vent": 35,
        "greenhouse/schedule": {"days": ["mon", "wed", "fri"], "beds": _BEDS, "minutes": 12},
        "pump-house/pressure": round(random.gauss(2.4, 0.05), 2),
        "pump-house/tank/level": 73,
        "weather/wind": round(random.uniform(2, 6), 1),
    }
    for topic, value in readings.items():
        if sensor := sensors.get(topic.split("/")[0]):
            sensor.publish(topic, json.dumps(value).encode(), retain=True)
    for bed in range(round(4 + 3 * math.sin(second / 14))):
        sensors["greenhouse"].publish(f"greenhouse/soil/{bed}", b"%d" % random.randint(38, 45))


def main() -> None:
    with ExitStack() as stack:
        folder, web = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        stack.enter_context(chdir(folder))
        upstream = stack.enter_context(Mosquitto(folder / "mosquitto"))
        boards = {name: _start_board(stack, folder, name) for name in _PORTS}
        settings = {"upstreams": [{"name": "home", "url": upstream.url}]}
        flags = [f"--web={web}", *(f"--device={device}" for device in _PORTS.values())]
        stack.enter_context(Node("bridge", folder / "store", *flags, settings=settings))

        playwright = stack.enter_context(sync_playwright())
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 800})
        page.goto(f"http://127.0.0.1:{web}/")
        sensors = {name: sensor for name, (_, sensor) in boards.items()}
        for second in range(_SECONDS):
            _publish(sensors, second)
            page.wait_for_timeout(1000)
            if second == _SECONDS // 2:
                del sensors["weather"]
                boards["weather"][0].kill()
        page.screenshot(path=_PICTURE, full_page=True)


if __name__ == "__main__":
    main()
