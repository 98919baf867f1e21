import pytest
from click.testing import CliRunner

from midge_host.cli import main


@pytest.fixture
def start(start):
    """start(TOML) returns a `midge sim`, or another command, that has messaging on."""
    return lambda settings, command="sim", *flags: start(
        command, *flags, settings="messaging = true\n" + settings
    )


@pytest.fixture
def midge():
    """Runs a command against a node, in this process."""
    return lambda node, *words: CliRunner().invoke(
        main, [*map(str, words), "--port", str(node.port)], catch_exceptions=False
    )
