"""Deploys to real Pico firmware in the emulator, through a bridge on its cable."""

import json

import pytest

from midge_host.common.boards import load_board
from midge_host.common.paths import FIRMWARE
from midge_host.settings.for_board import for_board
from midge_host.settings.load import load_settings
from tools.kit.processes import Midge, run_midge, wait_until
from tools.pico.emulator import Pico, flash_image, frozen_program

pytestmark = [pytest.mark.pico, pytest.mark.timeout(1800)]

GOOD = """
import machine
timer = machine.Timer()
def setup(broker):
    print("version", 1)
    broker.subscribe("in", lambda message: 1 // 0)
    timer.init(mode=timer.ONE_SHOT, period=50, callback=lambda _: print("timer"))
"""


def test_a_pico_keeps_a_good_change_and_rolls_back_a_crash_a_hang_and_a_cut(keep, start, tmp_path):
    run_midge("init", "--board", "pico", "--name", "shed", cwd=tmp_path, check=True)
    file, app = tmp_path / "midge.toml", tmp_path / "app.py"
    file.write_text(file.read_text() + '[store]\nsize = "128k"\n')
    settings = for_board(load_settings(file).for_broker(), load_board("pico"))
    files = {"midge.json": json.dumps(settings).encode(), "main.py": FIRMWARE / "main.py"}
    pico = keep(Pico(flash_image(files, program=frozen_program(messaging=True))))
    bridge = start("bridge", "--device", pico.url)
    bridge.wait_for("shed is connected", 240)

    def midge(*arguments):
        return keep(Midge(*arguments, "--port", bridge.port, "--node", "shed", "--timeout", 60))

    def output_of(command):
        command.wait(600)
        return command.output

    def deploy(code):
        app.write_text(code)
        return midge("deploy", file, "--app", app, "--patience", 10)

    file.write_text("messaging = true\n" + file.read_text())
    assert "shed has kept the change" in output_of(deploy(GOOD))
    assert "there are no queues" in output_of(midge("queue", "list"))
    output_of(midge("pub", "in", "x"))
    logs = output_of(midge("logs"))
    assert "version 1\n" in logs and "timer\n" in logs and 'File "app.py", line 6' in logs

    assert "back: KeyError: 2" in output_of(deploy("def setup(broker):\n    {}[2]"))
    hang = "import time\ndef setup(broker):\n    while True: time.sleep(1)"
    assert "back: The watchdog fired" in output_of(deploy(hang))

    boots, command = pico.state().boots, deploy(GOOD.replace("1)", "2)"))
    wait_until(lambda: pico.state().boots > boots, "the restart", 240)
    pico.cut_during_write(after=1)
    pico.wait_for_cut()
    pico.power_on()
    assert "lost power before the change was kept" in output_of(command)

    assert "shed has restarted" in output_of(midge("restart"))
    logs = output_of(midge("logs"))
    assert "version 1\n" in logs and "the loop stood still" in logs
