import pytest

from tools.unix32 import micropython32


@pytest.fixture(autouse=True)
def on_the_right_port(request, monkeypatch):
    """`make test-long` names no port, and these heaps are sized for a board's words."""
    if request.node.get_closest_marker("bits32"):
        monkeypatch.setenv("MIDGE_MICROPYTHON", str(micropython32()))
