"""The `midge` command itself."""

import subprocess
import sys

from tools.kit.processes import run_midge


def test_a_wrong_flag_or_command_is_one_line():
    for arguments, cause in ((["--prot"], "--prot"), (["brige"], "brige")):
        result = run_midge(*arguments)
        assert result.returncode == 2
        assert cause in result.stderr
        assert result.stderr.count("\n") == 1


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "midge_host", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"pydantic", "rattler", "aiohttp", "zmq", "mpremote", "esptool"}
