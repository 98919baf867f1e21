"""The store's sweep runs the queue workload. This shows that the workload can fail."""

import os
import shutil
import subprocess
import sys

import pytest

from midge_host.common.paths import FIRMWARE
from tools.kit.processes import ROOT

SAFEGUARDS = [
    ("queue.py", "address, (backlog, marks))", "address)", "is there 2 times"),
    ("queue.py", "self.router.store.commit()", "pass", "seems new|too often"),
    (
        "replay.py",
        "self._is_guaranteed = message.qos > 0",
        "pass",
        "missing from the replay log",
    ),
]


@pytest.mark.parametrize(("file", "safeguard", "instead", "complaint"), SAFEGUARDS)
def test_the_sweep_notices_a_missing_safeguard(tmp_path, file, safeguard, instead, complaint):
    shutil.copytree(FIRMWARE / "midge", tmp_path / "midge")
    path = tmp_path / "midge" / "features" / "messaging" / file
    assert safeguard in path.read_text()
    path.write_text(path.read_text().replace(safeguard, instead))
    failure = subprocess.run(
        [sys.executable, "-m", "tools.flash.cuts", "queue", "nor", "0", "3000"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        cwd=ROOT,
        capture_output=True,
        text=True,
    ).stdout
    assert any(words in failure for words in complaint.split("|")), failure
