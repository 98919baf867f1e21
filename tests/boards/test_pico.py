"""Real Pico firmware in the emulator, from `midge flash` to Mosquitto."""

import hashlib
import itertools
import re
import subprocess
from ast import literal_eval
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest

from midge_host.build import rp2
from midge_host.common.boards import load_board
from midge_host.common.paths import FIRMWARE
from midge_host.flashing import copying, micropython, releases
from midge_host.flashing.releases import Release
from midge_host.sim import runtimes
from tests.boards import bootsel
from tests.boards.blank import download_site
from tools.kit.client import Client
from tools.kit.processes import Midge, free_port, run_midge, wait_until
from tools.pico import install
from tools.pico.emulator import BLANK, Pico, flash_image, frozen_program, with_program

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
    with Pico(flash_image(USERS_FILES, program=frozen_program(messaging=True))) as pico:
        untouched = pico.image()
        assert "Would copy /midge.json" in flash(pico, folder, "--dry-run")
        assert "--main replace" in flash(pico, folder)
        assert pico.image() == untouched

        pico.cut_during_write(after=2)
        assert flash(pico, folder, "--main", "replace").endswith("run `midge flash` again")
        pico.power_on()
        report = flash(pico, folder)
        assert "answers over the cable" in report and "128 KiB holds about" in report, report
        return pico.image()


@pytest.fixture
def pico(keep, flashed):
    return keep(Pico(flashed))


@pytest.fixture
def plain_pico(keep, flashed):
    """The same files and store under the plain MicroPython."""
    return keep(Pico(with_program(flashed, install.firmware().read_bytes())))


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
    crash = pico.run("print(open('midge-crash.txt').read())")
    assert record in crash and ("hang" in fault or 'File "midge/launch.py", line' in crash)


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
    pico = keep(
        Pico(flash_image({"network.py": FAKE_RADIO}, program=frozen_program(messaging=True)))
    )
    (tmp_path / "midge.toml").write_text(PICO_W + WIFI)
    report = bootsel.flash(pico, tmp_path).output
    assert "'shed' it will be green-house-2.local" in report
    assert "'own' it will be 192.168.4.1" in report
    wait_until(lambda: pico.state().boots == 2, "a reset", 240)

    (tmp_path / "midge.toml").write_text(PICO_W)  # The radio has to go off, too.
    assert "Resetting" in bootsel.flash(pico, tmp_path).output
    wait_until(lambda: pico.state().boots == 3, "a reset", 240)


@pytest.fixture
def official(keep, tmp_path, monkeypatch):
    """Have the emulator's MicroPython downloaded, as if it were a release that has been booted."""
    image = bootsel.local_uf2(tmp_path).read_bytes()
    release = Release("RPI_PICO", "1.25.0", "2025-04-15", hashlib.sha256(image).hexdigest())
    site = download_site({"/RPI_PICO-20250415-v1.25.0.uf2": (image, None)})
    monkeypatch.setattr(releases, "BOOTED", [release])
    monkeypatch.setattr(releases, "DOWNLOADS", keep(site))
    # The user's own cache must not take this image for an official one.
    monkeypatch.setattr(micropython, "cached", lambda _, fetch: fetch(tmp_path) or tmp_path)
    monkeypatch.setattr("midge_host.flashing.installing._RETURN_SECONDS", 10)
    (tmp_path / "midge.toml").write_text(settings())


def test_a_blank_pico_gets_midge_frozen_in_and_new_settings_need_no_image(keep, official, tmp_path):
    pico = keep(Pico(BLANK))
    wait_until(lambda: pico.state().halted == "bootsel", "the drive")
    report = bootsel.flash(pico, tmp_path, "--yes").output
    assert "with Midge frozen in" in report and "runs build" in report, report
    assert "Copied 2 files" in report and "answers over the cable" in report

    boots = pico.state().boots
    (tmp_path / "midge.toml").write_text("watchdog = 60\n" + settings())
    report = bootsel.flash(pico, tmp_path).output
    assert "Copied 1 files" in report and "answers over the cable" in report, report
    assert pico.state().boots == boots


INSPECTION = """
import os
mine = [open(name, "rb").read() for name in ("main-1.py.old", "notes.txt")]
print(dict(free=os.statvfs("/")[4], lib=os.listdir("/lib"), mine=mine))
"""
OLD_FILES = """
import os
os.mkdir("/lib")
os.mkdir("/lib/midge")
for number in range(20):
    with open("/lib/midge/old%d.mpy" % number, "wb") as file:
        file.write(bytes(3000))
"""


def retained(keep, connect, pico):
    proxy, port = start_proxy(keep, pico)
    client = connect(port)
    client.subscribe("before")
    payload = client.wait_for(1)[0].payload
    proxy.stop()
    return payload


def test_an_upgrade_from_files_keeps_everything_through_interruptions(
    keep, pico, official, connect, tmp_path
):
    proxy, port = start_proxy(keep, pico)
    assert connect(port).publish("before", "kept", retain=True) < 0x80
    proxy.stop()
    pico = keep(Pico(with_program(pico.image(), install.firmware().read_bytes())))
    as_files = literal_eval(pico.run(OLD_FILES + INSPECTION))
    assert "as files Midge needs" in bootsel.flash(pico, tmp_path).output

    def unplugged(uf2):
        pico.load(bootsel.take_uf2(pico.image(), uf2[: len(uf2) // 1024 * 512]))
        raise KeyboardInterrupt

    assert bootsel.flash(pico, tmp_path, "--yes", on_the_way=unplugged).exit_code
    wait_until(lambda: pico.state().halted == "bootsel", "the drive to return with no button")

    def cut_among_the_files(repl, changes):
        pico.cut_during_write(after=10)
        apply(repl, changes)

    apply = copying.apply
    with patch.object(copying, "apply", cut_among_the_files):
        assert "run `midge flash` again" in bootsel.flash(pico, tmp_path, "--yes").output
    pico.wait_for_cut()
    pico.power_on()
    report = bootsel.flash(pico, tmp_path).output
    assert "answers over the cable" in report and "Installed" not in report, report

    assert retained(keep, connect, pico) == b"kept"
    frozen = literal_eval(pico.run(INSPECTION))
    assert frozen["lib"] == [] and frozen["free"] > as_files["free"] + 15
    assert frozen["mine"] == list(USERS_FILES.values())

    assert "as files Midge needs" in bootsel.flash(pico, tmp_path, "--stock").output
    assert retained(keep, connect, pico) == b"kept"


def swapping(first):
    """Return a fault for the way to the boot ROM, which spares the files after the first."""
    faults = [first]
    return lambda uf2: faults.pop()(uf2) if faults else uf2


def with_another_digest(uf2):
    program = rp2.from_uf2(uf2)
    return rp2.to_uf2(re.sub(rb"[0-9a-f]{64}\0", b"0" * 64 + b"\0", program))


@pytest.mark.parametrize(
    ("fault", "report"),
    [(with_another_digest, "reports another build"), (lambda uf2: uf2[:-512], "is silent")],
    ids=["another build", "no start"],
)
def test_the_plain_image_is_put_back_if_the_edited_one_fails(
    plain_pico, official, tmp_path, fault, report
):
    pico = plain_pico
    files = rp2.filesystem(rp2.from_uf2(bootsel.local_uf2(tmp_path).read_bytes()))
    result = bootsel.flash(pico, tmp_path, "--yes", on_the_way=swapping(fault))
    assert result.exit_code and report in result.output and "put back" in result.output
    assert "midge" not in pico.run("help('modules')")
    assert b"precious " * 400 in pico.image()[files.start :]


def test_a_board_that_hangs_is_told_the_way_back_and_it_works(plain_pico, official, tmp_path):
    pico = plain_pico

    def hanging(uf2):
        program = rp2.from_uf2(uf2)
        return rp2.to_uf2(program[:512] + b"\xfe\xe7" * 4096)  # b .

    result = bootsel.flash(pico, tmp_path, "--yes", on_the_way=hanging)
    assert result.exit_code and "hold BOOTSEL" in result.output, result.output
    pico.load(bytes(256) + pico.image()[256:])  # As with the button, the boot ROM stays.
    wait_until(lambda: pico.state().halted == "bootsel", "the drive")
    report = bootsel.flash(pico, tmp_path, "--yes").output
    assert "Copied 0 files" in report and "answers over the cable" in report, report


def test_an_image_that_would_move_the_filesystem_is_refused(pico, tmp_path):
    (tmp_path / "midge.toml").write_text(settings())
    image = bootsel.local_uf2(tmp_path, "pico-w")
    report = bootsel.flash(pico, tmp_path, "--yes", "--freeze", "--firmware", image).output
    assert "would be lost" in report
    assert pico.state().boots == 1


def test_firmware_with_midge_compiled_in_gets_only_the_settings(pico, tmp_path):
    (tmp_path / "midge.toml").write_text("watchdog = 60\n" + settings())
    (tmp_path / "own.uf2").write_bytes(rp2.to_uf2(install.frozen_firmware().read_bytes()))
    report = bootsel.flash(pico, tmp_path, "--yes", "--firmware", "own.uf2").output
    assert "Copied 1 files" in report and "answers over the cable" in report, report
    assert "as files" not in report and "'lib'" not in pico.run("import os; print(os.listdir())")


def test_a_pico_w_gets_a_new_image_only_for_other_pools(keep, tmp_path):
    pico = keep(Pico(flash_image({"main.py": b""}, board="pico-w")))
    own = "--firmware", bootsel.local_uf2(tmp_path, "pico-w"), "--freeze"

    def flash_for(clients, *arguments, name="shed"):
        text = f"{PICO_W}{WIFI}\nlimits.clients = {clients}\nlisteners = [{{}}]"
        (tmp_path / "midge.toml").write_text(text.replace("green_house.2", name))
        return bootsel.flash(pico, tmp_path, "--device", pico.url, "--main=keep", *arguments).output

    assert "sized for 12 clients" in flash_for(12, *own, "--yes")
    report = flash_for(12, name="barn")
    assert "Copied 1 files" in report and "Installed" not in report, report
    assert "as --firmware FILE --freeze" in flash_for(20)
    assert "sized for 20 clients" in flash_for(20, *own)  # It is the same MicroPython.
    script = "import midge_image, socket\nprint(len([socket.socket() for _ in range(30)]))"
    assert pico.run(script) == "30\n"
