"""Real Pico firmware in the emulator, from `midge flash` to Mosquitto."""

import itertools
import re
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from midge_host import runtimes
from midge_host.boards import load_board
from midge_host.paths import FIRMWARE
from tests.boards import bootsel
from tests.support import Client, Midge, free_port, run_midge, wait_until
from tools.pico.emulator import Pico, flash_image

pytestmark = [pytest.mark.pico, pytest.mark.timeout(900)]

USERS_FILES = {"main.py": b"print('mine')\n", "notes.txt": b"precious " * 1000}


@cache
def settings():
    """What `midge init` writes, with a store that is quick to prepare."""
    with TemporaryDirectory() as folder:
        run_midge("init", "--board", "pico", cwd=folder, check=True)
        return Path(folder, "midge.toml").read_text() + '[store]\nsize = "128k"\n'


def flash(pico, folder, *arguments, top=""):
    (folder / "midge.toml").write_text(top + settings())
    command = Midge("flash", folder / "midge.toml", "--device", pico.url, *arguments)
    command.wait(600)
    return command.output


@pytest.fixture(scope="module")
def flashed(tmp_path_factory):
    """The flash of a user's Pico after a first `midge flash`, which lost power and was rerun."""
    folder = tmp_path_factory.mktemp("flash")
    with Pico(flash_image(USERS_FILES)) as pico:
        untouched = pico.image()
        assert "Would copy /midge.json" in flash(pico, folder, "--dry-run")
        assert "--main replace" in flash(pico, folder)
        assert pico.image() == untouched

        pico.cut_during_write(after=200)
        assert flash(pico, folder, "--main", "replace").endswith("run `midge flash` again")
        pico.power_on()
        report = flash(pico, folder)
        assert "answers over the cable" in report and "128 KiB holds about" in report, report
        assert " 0 were up to date" not in report
        assert "as files, because freezing would replace" in report and "more of the heap" in report
        return pico.image()


@pytest.fixture
def pico(keep, flashed):
    return keep(Pico(flashed))


def start_proxy(keep, pico):
    port = free_port()
    proxy = keep(Midge("proxy", "--device", pico.url, "--port", port))
    proxy.wait_for("ready", 240)
    return proxy, port


def test_stock_clients_use_it_through_the_proxy(keep, pico, connect):
    proxy, port = start_proxy(keep, pico)
    client = connect(port)
    client.subscribe("bytes")
    every_byte = bytes(range(256)) * 20
    address = ["-h", "127.0.0.1", "-p", str(port), "-t", "bytes", "-q", "1"]
    publish = [runtimes.mosquitto("mosquitto_pub"), *address, "-r", "-s"]
    subprocess.run(publish, input=every_byte, check=True, timeout=120)
    assert client.wait_for(1)[0].payload == every_byte
    subscribe = [runtimes.mosquitto("mosquitto_sub"), *address, "-C", "1", "-N"]
    assert subprocess.check_output(subscribe, timeout=120) == every_byte
    assert proxy.stop() == 0


def publish_until_cut(port, numbers, acknowledged):
    with suppress(ConnectionError), Client(port, "sensor") as sensor:
        for number in numbers:
            assert sensor.publish("reading", f"{number:064}") < 0x80
            acknowledged.append(number)


def test_nothing_acknowledged_is_lost_to_cuts_or_a_second_flash(
    keep, pico, mosquitto, connect, tmp_path
):
    proxy, port = start_proxy(keep, pico)
    numbers, acknowledged, torn = itertools.count(), [], []

    def cut(after, during="any"):
        boots = proxy.output.count("ready:")
        pico.cut_during_write(after, len(torn), during)
        publish_until_cut(port, numbers, acknowledged)
        torn.append(pico.wait_for_cut())
        pico.power_on()
        wait_until(lambda: proxy.output.count("ready:") > boots, lambda: proxy.output, 240)

    for after in (7, 20, 33):
        cut(after, "program")
    cut(0, "erase")
    cut(5)
    assert len(acknowledged) >= 40 and {"erase", "program"} == set(torn)
    proxy.stop()

    report = flash(pico, tmp_path, "--app", FIRMWARE / "examples/alarm.py")
    # The application, the settings, and at most a module or two that it names.
    assert re.search("Copied [2-4] files", report) and "answers over the cable" in report, report

    upstream = connect(mosquitto.port)
    upstream.subscribe("reading")
    bridge = ["--upstream", mosquitto.url, "--port", free_port(), "--store", tmp_path / "pc"]
    keep(Midge("bridge", "--device", pico.url, *bridge))
    wait_until(lambda: f"{acknowledged[-1]:064}".encode() in upstream.payloads, "the backlog", 240)
    arrived = [int(payload) for payload in upstream.payloads]
    assert arrived == sorted(set(arrived)) and set(acknowledged) <= set(arrived)


def test_mpremote_gets_in_and_the_watchdog_leaves_it_alone(keep, pico):
    start_proxy(keep, pico)[0].stop()
    script = (
        "import time\ntime.sleep(10)\nfor f in 'main-1.py.old', 'notes.txt': print(open(f).read())"
    )
    expected = b"\n".join(USERS_FILES.values()).decode()
    assert pico.run(script) == expected + "\n"
    assert pico.state().boots == 1


def test_the_watchdog_outlasts_a_pico_ws_blocked_send(pico):
    """That send waits in the same delay as sleep_ms(), for longer than the hardware allows."""
    pico.run(
        "import time\nfrom midge.board.watchdog import Watchdog\n"
        "watchdog = Watchdog(30)\nwatchdog.arm()\n"
        "for _ in range(200): time.sleep_ms(50)"
    )
    assert pico.state().boots == 1


@pytest.mark.parametrize(
    ("fault", "record"),
    [
        ("broker.every(1, hang)", "the loop stood still"),
        ("1 // 0", "ZeroDivisionError"),
    ],
    ids=["hang", "exception"],
)
def test_a_crash_is_recorded_and_followed_by_a_restart(
    keep, pico, connect, tmp_path, fault, record
):
    (tmp_path / "app.py").write_text(
        "import os, time\n"
        "def hang():\n    while True:\n        time.sleep(1)\n"
        f"def setup(broker):\n    if 'midge-crash.new' not in os.listdir():\n        {fault}\n"
    )
    report = flash(pico, tmp_path, "--app", tmp_path / "app.py", top="watchdog = 3\n")
    assert "hang" in fault or "did not start: midge: stopped by ZeroDivisionError" in report
    wait_until(lambda: pico.state().boots == 2, "a restart", 240)
    proxy, port = start_proxy(keep, pico)
    assert connect(port).publish("alive") < 0x80
    proxy.stop()
    assert record in pico.run("print(open('midge-crash.txt').read())")


FAKE_RADIO = b"""
def hostname(name): pass
class WLAN:
    IF_STA = IF_AP = PM_NONE = SEC_WPA_WPA2 = 0
    def __init__(self, *_): pass
    def __getattr__(self, name): return lambda *_, **__: False
"""
PICO_W = 'board = "pico-w"\nname = "green_house.2"\nstore = { size = "64k" }\n'
WIFI = 'wifi = { ssid = "shed", access_point = { ssid = "own", password = "battery staple" } }'


def test_new_wifi_settings_end_with_a_full_reset(keep, tmp_path, monkeypatch):
    monkeypatch.setattr("midge_host.flashing.flash.identify", lambda _: load_board("pico-w"))
    pico = keep(Pico(flash_image({"network.py": FAKE_RADIO}, midge=True)))
    (tmp_path / "midge.toml").write_text(PICO_W + WIFI)
    report = bootsel.flash(pico, tmp_path).output
    assert "'shed' it will be green-house-2.local" in report
    assert "'own' it will be 192.168.4.1" in report
    wait_until(lambda: pico.state().boots == 2, "a reset", 240)

    (tmp_path / "midge.toml").write_text(PICO_W)  # The radio has to go off, too.
    assert "Resetting" in bootsel.flash(pico, tmp_path).output
    wait_until(lambda: pico.state().boots == 3, "a reset", 240)
