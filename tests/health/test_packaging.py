"""Installs the last commit as a user would, and uses it far from the checkout."""

import json
import subprocess
import sys
from urllib.request import urlopen

import pytest

from tools.kit.processes import ROOT, Process, free_port
from tools.pico import install
from tools.pico.emulator import Pico, flash_image

pytestmark = [pytest.mark.pico, pytest.mark.timeout(1800)]

A_USERS_TEST = """
def test_a_value_survives(midge_board):
    board = midge_board()
    board.connect().publish("level", "73", retain=True)
    board.power_cut()
    assert board.connect().wait_for("level") == [b"73"]
"""


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_midge_works(source, tmp_path, keep, monkeypatch):
    monkeypatch.chdir(tmp_path)
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":  # by way of the source archive, so that one is proved too
        run("git", "clone", ROOT, "clone")
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone")
        [requirement] = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--no-compile", requirement, "pytest")
    program = install.frozen_firmware().read_bytes()  # A Pico has no heap for Midge as files.
    midge, pico = tmp_path / "venv/bin/midge", keep(Pico(flash_image({}, program=program)))
    for variable in ("XDG_CACHE_HOME", "XDG_DATA_HOME"):  # so that it must fetch the unix port
        monkeypatch.setenv(variable, str(tmp_path / variable))

    run(midge, "demo")  # which runs sim and bridge
    (tmp_path / "test_mine.py").write_text(A_USERS_TEST)
    assert "1 passed" in run("venv/bin/pytest", "test_mine.py")

    run(midge, "init", "--board", "pico")
    assert "answers over the cable" in run(midge, "flash", "--device", pico.url)
    status = run(midge, "status", "--json", "--device", pico.url, "--timeout", 120)
    [board] = json.loads(status)["nodes"]
    assert (board["platform"], board["reset"][-6:]) == ("rp2", "_RESET")
    assert board["store"]["wear"] is not None

    web = free_port()
    keep(Process(midge, "bridge", "--port", free_port(), "--web", web)).wait_for("ready")
    with urlopen(f"http://127.0.0.1:{web}/main.js") as script:
        assert b"showMesh" in script.read()
