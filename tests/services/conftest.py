import pytest

from tests.services.site import Site, listening
from tests.services.stand_in import Rules, StandIn


@pytest.fixture
def broker(mosquitto_with):
    return mosquitto_with("max_inflight_messages 0", "persistence true")


@pytest.fixture
def stand_in(keep, broker):
    return keep(StandIn(broker, Rules()))


@pytest.fixture
def user(connect, broker):
    """user(*filters) returns somebody on the upstream broker, whom no rule binds."""
    return lambda *filters: listening(connect(broker.port), *filters)


@pytest.fixture
def site(start, connect, tmp_path, stand_in):
    """site(kind, **keys of [[upstreams]]) returns a Site whose upstream is the stand-in."""
    return lambda kind="bridge", **table: Site(
        kind, table | {"url": stand_in.url}, start, connect, tmp_path
    )
