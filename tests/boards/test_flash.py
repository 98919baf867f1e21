"""What `midge flash` decides and refuses. test_pico.py runs it against real firmware."""

import hashlib
import io
import json
import re
from unittest.mock import Mock

import pytest
import serial

from midge.compat import ticks_ms
from midge.link.serial import SerialLink
from midge_host.build import firmware
from midge_host.common.boards import identify, load_board
from midge_host.common.errors import CommandError
from midge_host.common.paths import FIRMWARE
from midge_host.flashing import plan
from midge_host.flashing.confirm import Console
from midge_host.flashing.fit import heap_for_files
from midge_host.settings.for_board import for_board
from midge_host.settings.load import check_settings, load_settings
from midge_host.settings.passwords import hash_password
from tools.kit.processes import free_port, run_micropython, run_midge
from tools.mip_package import package_json

WIFI = {"ssid": "shed"}


@pytest.mark.parametrize("architecture", ["armv6m", "armv7emsp", "xtensawin", "rv32imc", "x64"])
def test_the_firmware_compiles_to_native_code_for(architecture):
    headers = [path.read_bytes()[:3] for path in firmware.build(architecture).rglob("*.mpy")]
    native = {firmware.architecture_of(header[2] << 8) for header in headers}
    assert native == {"", architecture}


@pytest.mark.parametrize(
    ("machine", "name"),
    [
        ("Raspberry Pi Pico with RP2040", "pico"),
        ("Raspberry Pi Pico W with RP2040", "pico-w"),
        ("Raspberry Pi Pico2 with RP2350", "pico2"),
        ("Raspberry Pi Pico 2 W with RP2350", "pico2-w"),
        ("Generic ESP32 module with SPIRAM with ESP32", "esp32"),
        ("Generic ESP32S3 module with ESP32S3", "esp32-s3"),
        ("Generic ESP32S3 module with ESP32-S3", "esp32-s3"),
        ("ESP32C3 module with ESP32C3", "esp32-c3"),
    ],
)
def test_a_board_is_known_by_what_its_firmware_calls_it(machine, name):
    assert identify(machine).name == name


@pytest.mark.parametrize(
    ("name", "settings", "advice"),
    [
        ("pico", {"wifi": WIFI}, "midge proxy"),
        ("esp32", {"listeners": [{}]}, r"add a \[wifi\]"),
        ("pico", {"downlinks": [{"type": "uart", "id": 0}]}, "give tx and rx"),
        ("pico", {"downlinks": [{"type": "uart"}] * 2}, "two links are on one UART"),
    ],
)
def test_settings_that_the_board_cannot_honour_are_refused(name, settings, advice):
    with pytest.raises(CommandError, match=advice):
        for_board(settings, load_board(name))


@pytest.mark.parametrize(
    ("name", "given", "used"),
    [
        ("pico", {}, (1, 4, 5)),
        ("esp32", {}, (2, 17, 16)),
        ("esp32", {"rx": 4}, (2, 17, 4)),
        ("pico", {"id": 0, "tx": 0, "rx": 1}, (0, 0, 1)),
    ],
)
def test_a_uart_link_defaults_to_the_profiles_pins(name, given, used):
    carriers = [{"type": "uart"} | given]
    for table in {"uplink": {"via": carriers}}, {"downlinks": carriers}:
        flashed = for_board(check_settings(table, "").for_broker(), load_board(name))
        (uart,) = flashed.get("downlinks") or flashed["uplink"]["via"]
        assert (uart["id"], uart["tx"], uart["rx"]) == used


@pytest.mark.bits32
@pytest.mark.parametrize("extra", ["plain", "messaging", "upstream"])
def test_the_least_heap_that_is_accepted_serves_what_init_writes(start, connect, tmp_path, extra):
    top = "messaging = true\n" * (extra == "messaging")
    upstream = ["--upstream", f"mqtt://127.0.0.1:{free_port()}"] * (extra == "upstream")
    run_midge("init", "--ssid", "shed", *upstream, cwd=tmp_path, check=True)
    text = (tmp_path / "midge.toml").read_text()
    (tmp_path / "midge.toml").write_text(top + re.sub("(?m)^password = {.*", "", text))
    password = (tmp_path / "midge.passwords").read_text().split()[-1]
    needed = heap_for_files(load_settings(tmp_path / "midge.toml").for_broker())
    heap = needed + (5 << 10)  # which the simulator itself takes
    flags = "--heap", heap, "--store-size", "1m", "--serial", tmp_path / "cable"
    port = start("sim", *flags, settings=tmp_path / "midge.toml").port
    client = connect(port, login=("device", password))
    client.subscribe("tank/#")
    assert client.publish("tank/level", "73", retain=True) < 0x80
    assert client.wait_for(1)[0].payload == b"73"


def digests(files):
    return {path: hashlib.sha256(content).hexdigest() for path, content in files.items()}


def test_settings_are_absent_for_as_long_as_the_code_is_mixed():
    old = {"/lib/midge/a.mpy": b"1", "/lib/midge/gone.mpy": b"", plan.SETTINGS: b"{}"}
    new = {"/lib/midge/a.mpy": b"2", "/lib/midge/b.mpy": b"", plan.SETTINGS: b"{}"}
    changes = plan.compare(new, digests(old), keep_app=True)
    assert changes.remove == [plan.SETTINGS, "/lib/midge/a.mpy", "/lib/midge/gone.mpy"]
    assert list(changes.copy) == list(new)


USERS = [{"name": "ada", "password": hash_password("correct horse"), "publish": ["#"]}]
UDP = {"type": "udp", "port": 0, "keys": {"shed": "correct horse battery"}}


@pytest.mark.parametrize(
    ("settings", "left_out"),
    [
        ({}, {"rules.mpy", "messaging", "udp.mpy", "cpython.mpy"}),
        ({"users": USERS, "listeners": [{"port": 0}]}, {"messaging", "udp.mpy"}),
        ({"queues": [{"name": "jobs"}], "replay": {"filters": ["#"]}}, {"udp.mpy"}),
        ({"downlinks": [UDP], "limits": {"burst_bytes": 0}}, {"messaging"}),
    ],
)
def test_a_board_gets_the_modules_that_its_settings_can_load(settings, left_out, tmp_path):
    settings = settings | {"uplink": {"via": []}, "store": {"path": str(tmp_path / "store")}}
    files = plan.package_files("", settings)
    for path, code in files.items():
        (tmp_path / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path[1:]).write_bytes(code)
    parts = {part for path in files for part in path.split("/")}
    assert not parts & left_out
    assert {f"{name}.mpy" for name in ("admin", "aio", "crash", "moving", "share")} <= parts
    (tmp_path / "start.py").write_text(
        f"import sys; sys.path[:] = [{str(tmp_path / 'lib')!r}, '.frozen']\n"
        f"from midge import Broker; broker = Broker({settings!r}); broker.poll(); broker.close()"
    )
    run_micropython(tmp_path / "start.py")


@pytest.mark.parametrize(
    "statement",
    ["import midge.board.calendar", "from midge.board import calendar", "import helper"],
)
def test_a_board_gets_the_modules_that_its_application_imports(statement, tmp_path):
    (tmp_path / "helper.py").write_text("from midge.board.calendar import use_clock")
    (tmp_path / "app.py").write_text(f"def setup(broker):\n    {statement}")
    application = plan.application_files(tmp_path / "app.py", "").values()
    settings = {"uplink": {"via": []}}
    added = plan.package_files("", settings, application).keys() - plan.package_files("", settings)
    assert added == {"/lib/midge/board/calendar.mpy"}


def test_an_application_stays_until_it_is_replaced_or_removed():
    wanted = {plan.SETTINGS: b"{}"}
    present = digests(wanted | {"/lib/midge_app/midge_app.mpy": b"", plan.MAIN: b"mine"})
    assert plan.compare(wanted, present, keep_app=True).remove == []
    assert plan.compare(wanted, present, keep_app=False).remove[1:] == [
        "/lib/midge_app/midge_app.mpy"
    ]


def test_the_mip_package_names_every_module():
    shipped = json.loads((FIRMWARE / "package.json").read_text())
    assert shipped == json.loads(package_json()), "run: python -m tools.mip_package"


def test_watching_the_start_leaves_the_repl_its_patience():
    with serial.serial_for_url("loop://", timeout=10) as port:
        port.write(b"midge: ready, with a store of 64 KiB\n")
        assert Console(port).wait_until_ready().endswith("64 KiB")
        assert port.timeout == 10


class RestlessBoard(io.BytesIO):
    """The port of a board whose link starts again at the first `resets` connections."""

    timeout = None

    def __init__(self, resets):
        self.resets = resets
        self.link = SerialLink(super().write)
        self.link.on_channel = self.accept

    def accept(self, channel):
        self.link.must_reset, self.resets = self.resets > 0, self.resets - 1
        return Mock(feed=lambda _: channel.write(b"\x20\2\0\0", 4))

    def write(self, data):
        self.link.feed(data, ticks_ms())

    def read(self, _):
        self.link.tick(ticks_ms())
        data = self.getvalue()
        self.seek(self.truncate(0))
        return data


def test_the_broker_is_asked_again_if_its_link_resets():
    Console(RestlessBoard(resets=1)).check_broker_answers()
    with pytest.raises(CommandError, match="does not answer"):
        Console(RestlessBoard(resets=3)).check_broker_answers()
