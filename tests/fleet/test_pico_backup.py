"""Restores to real Pico firmware in the emulator, whose stack and heap are the tightest."""

import json

import pytest

from midge_host.cli.backup import archive
from midge_host.common.boards import load_board
from midge_host.common.paths import FIRMWARE
from midge_host.flashing import plan
from midge_host.settings.for_board import for_board
from tools.kit.processes import Midge, run_midge
from tools.pico.emulator import Pico, flash_image, frozen_program

pytestmark = [pytest.mark.pico, pytest.mark.timeout(1800)]


def test_a_pico_takes_a_backup_that_makes_it_compact_and_gives_it_back(
    keep, start, connect, tmp_path
):
    given = {"name": "shed", "store": {"size": 65536}}
    settings = json.dumps(for_board(given, load_board("pico"))).encode()
    files = {"midge.json": settings, "main.py": FIRMWARE / "main.py"}
    pico = keep(Pico(flash_image(files, program=frozen_program(messaging=True))))

    old, file = start("sim"), tmp_path / "a.midge"
    with connect(old.port, "valve", persistent=True) as valve:
        valve.subscribe("reading")
    sensor, payloads = connect(old.port), [b"%030d" % n for n in range(600)] + [bytes(3000)]
    for payload in payloads:
        sensor.publish("reading", payload)
    run_midge("backup", file, "--port", old.port, check=True)
    saved = archive.read(file)
    archive.write(file, saved.model_copy(update={"files": {plan.SETTINGS: settings}}))

    bridge = start("bridge", "--device", pico.url)
    bridge.wait_for("shed is connected", 240)
    for command in "restore", "backup":
        way = "--port", bridge.port, "--node", "shed", "--timeout", 60
        process = keep(Midge(command, file, *way))
        assert process.wait(900) == 0, process.output
    rows = archive.read(file).contents.rows
    assert [row.payload for row in rows if row.topic == b"reading"] == payloads
