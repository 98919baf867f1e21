"""Commands that are run against real simulated boards and bridges."""

import os

import pytest
from click.testing import CliRunner

from midge_host.cli import main


@pytest.fixture(autouse=True)
def _no_ambient_target(monkeypatch):
    for name in [name for name in os.environ if name.startswith("MIDGE_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def midge():
    """Runs a command in this process, which spares an interpreter's start."""

    def run(*words, **options):
        return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False, **options)

    return run
