"""The emulator's own short cut, against the emulator that it shortens."""

import subprocess
from pathlib import Path

import pytest

from tools.pico import install


@pytest.mark.pico
def test_the_fast_instructions_agree_with_rp2040js():
    check = Path(install.__file__).with_name("check_sprint.mjs")
    assert int(subprocess.check_output(["node", check, install.rp2040js()])) > 100_000
