"""Each usual failure is brought about, and `midge doctor` must name it."""

import json
import os
import pty
import subprocess
import tty
from contextlib import closing

import pytest
import serial
from serial.tools import list_ports
from serial.tools.list_ports_common import ListPortInfo

from midge_host.cli.client import carriers
from midge_host.common.errors import Exit
from midge_host.sim import runtimes
from tools.kit.processes import free_port, wait_until


@pytest.fixture
def doctor(midge):
    def run(*flags):
        result = midge("doctor", "--json", *flags)
        report = json.loads(result.stdout)
        assert result.exit_code == (0 if report["well"] else Exit.UNWELL)
        return "\n".join(" | ".join(finding.values()) for finding in report["findings"])

    return run


@pytest.fixture
def line():
    """A pseudo-terminal: its far end, and the path of the near one."""
    far, near = pty.openpty()
    tty.setraw(near)
    yield far, os.ttyname(near)
    os.close(far)
    os.close(near)


def test_a_missing_device(doctor, tmp_path):
    assert "no such device | Plug the board in" in doctor("--device", tmp_path / "gone")
    assert "invalid URL" in doctor("--device", "sockit://x")


def test_a_port_without_permission(doctor, line, monkeypatch):
    def refuse(_):  # root may open anything, so the system's answer is supplied
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(serial.Serial, "open", refuse)
    assert "may not open this port | Run `sudo usermod -aG " in doctor("--device", line[1])


def test_no_firmware(doctor, line):
    assert "it has no firmware" in doctor("--device", line[1], "--timeout", 0.2)


def test_micropython_without_midge(doctor, line, keep):
    board = keep(subprocess.Popen([runtimes.micropython()], stdin=line[0], stdout=line[0]))
    try:
        assert "MicroPython is at its prompt" in doctor("--device", line[1], "--timeout", 0.5)
    finally:
        board.kill()


def test_ports_and_the_general_check_name_who_holds_a_port(midge, doctor, line, monkeypatch):
    plugged = []
    monkeypatch.setattr(list_ports, "comports", lambda: plugged)
    monkeypatch.setattr(carriers, "LOCAL_PORTS", (free_port(),))
    assert midge("ports").exit_code == Exit.NOTHING
    plugged.append(ListPortInfo(line[1]))
    plugged[0].vid, plugged[0].serial_number = 0x2E8A, "e66\x1b[2J"
    with closing(serial.Serial(line[1], exclusive=True)):
        [row] = json.loads(midge("ports", "--json").stdout)
        assert (row["device"], row["kind"], row["permitted"]) == (line[1], "Pico", True)
        assert f"(process {os.getpid()})" in row["used_by"]
        assert r"e66\x1b[2J" in midge("ports").stdout
        assert f"(process {os.getpid()}) is using this port" in doctor()


def test_an_unreachable_upstream_and_a_wrong_key(doctor, start):
    udp = free_port()
    down = (
        f'[[downlinks]]\ntype = "udp"\nhost = "127.0.0.1"\nport = {udp}\nkeys.shed = "{"a" * 32}"'
    )
    up = f'type = "udp", host = "127.0.0.1", port = {udp}, key = "{"b" * 32}"'
    bridge = start("bridge", "--upstream", f"mqtt://127.0.0.1:{free_port()}", settings=down)
    start("sim", settings=f'name = "shed"\nuplink.via = [{{ {up} }}]')
    wait_until(lambda: "the same key" in doctor("--port", bridge.port), "the wrong key")
    assert "problem | bridge | upstream " in doctor("--port", bridge.port)
