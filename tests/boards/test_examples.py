"""The examples, run through the fixture that users have for their own applications."""

import subprocess
import sys

from midge_host.common.paths import FIRMWARE

EXAMPLES = FIRMWARE / "examples"
DAY = 24 * 3600


def test_the_logger_keeps_a_week_of_readings_through_a_power_cut(midge_board):
    board = midge_board(EXAMPLES / "logger.py", board="pico", cable=True)
    board.unplug()
    board.advance_time(3 * DAY)
    board.power_cut()
    board.advance_time(4 * DAY)
    assert board.host.payloads("shed/#") == []
    board.plug_in()
    readings = board.host.wait_for("shed/temperature", 7 * 144)
    assert len(readings) == 7 * 144
    assert readings[0] == readings[3 * 144] == b"27.5"  # each boot's first


def test_the_thermostat_remembers_its_target_and_fails_safe(midge_board):
    board = midge_board(EXAMPLES / "thermostat.py", board="pico2-w")
    client = board.connect("room/heater")
    client.publish("room/target", 22, retain=True)
    board.power_cut()
    client.publish("room/temperature", 20.5)
    assert client.wait_for("room/heater", 3) == [b"off", b"off", b"on"]
    board.advance_time(9 * 60)
    assert board.output.count("pin 15") == 5 and "pin 15 is 1" in board.output
    board.advance_time(60)
    assert client.wait_for("room/heater", 4)[-1] == b"off"


def test_the_alarm_notices_warmth_and_silence(midge_board):
    board = midge_board(EXAMPLES / "alarm.py")
    client = board.connect("alarm/#")
    for degrees in (-18, -18, -9):
        client.publish("freezer/kitchen/temperature", degrees)
        board.advance_time(150)
    assert client.wait_for("alarm/cellar") == [b"silent"]
    assert client.wait_for("alarm/kitchen", 2) == [b"ok", b"warm"]


def test_time_passes_for_asyncio_too(midge_board, tmp_path):
    (tmp_path / "app.py").write_text(
        "import asyncio, time\n"
        "async def chime(broker):\n"
        "    while True:\n"
        "        await asyncio.sleep(600)\n"
        "        broker.publish('chime', time.time())\n"
        "def setup(broker):\n"
        "    asyncio.create_task(chime(broker))\n"
        "    asyncio.run(broker.serve())\n"
    )
    board = midge_board(tmp_path / "app.py")
    client = board.connect()
    board.advance_time(1900)
    first, _, third = map(int, client.wait_for("chime", 3))
    assert 1199 <= third - first < 1260


def test_an_exception_in_the_application_fails_the_users_test(tmp_path):
    (tmp_path / "app.py").write_text(
        "def setup(broker):\n    broker.subscribe('n', lambda message: 1 // int(message.payload))"
    )
    (tmp_path / "test_app.py").write_text(
        "def test_one(midge_board): midge_board('app.py').connect().publish('n', 1)\n"
        "def test_zero(midge_board): midge_board('app.py').connect().publish('n', 0)\n"
    )
    command = [sys.executable, "-m", "pytest", "-q"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in report and "FAILED test_app.py::test_zero" in report
    assert 'File "app.py", line 2' in report and "ZeroDivisionError" in report


def test_the_fixture_takes_a_flag_as_a_keyword(midge_board):
    for frozen in (True, False):
        client = midge_board(frozen=frozen).connect("ping")
        client.publish("ping", "pong")
        assert client.wait_for("ping") == [b"pong"]
