import pytest


@pytest.fixture
def bridge_to(start):
    """bridge_to(broker, *lines of its [[upstreams]] table): a bridge that has connected to it."""

    def start_bridge(broker, *lines, connects=True):
        table = "\n".join(["[[upstreams]]", f'url = "{getattr(broker, "url", broker)}"', *lines])
        bridge = start("bridge", settings=table)
        bridge.wait_for("connected to" if connects else "waiting for")
        return bridge

    return start_bridge
