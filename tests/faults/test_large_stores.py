"""Whatever a board accepted, it starts with. A smaller one starts too, and loses none of it."""

from itertools import count

import pytest

from tools.kit.sockets import RawClient

pytestmark = pytest.mark.bits32

_STORE_BYTES = 1000 << 10
_ROOMY = "--heap", "4M"


def resume(port, name):
    return RawClient(port, name.decode(), persistent=True, may_be_refused=True)


class Hoard:
    """Takes all that a broker gives, and knows what it is owed."""

    def __init__(self):
        self.filters = {}  # by client id
        self.queued = {}  # likewise
        self.retained = {}

    def add_session(self, port, name, filters):
        """Return whether the session and all its filters were granted."""
        with resume(port, name) as client:
            if not client.is_kept:
                return False
            granted = self.filters[name] = []
            granted += (text for text in filters if client.try_subscribe(text))
        if not granted:
            del self.filters[name]  # With nothing to lose, it may give way.
            return False
        with RawClient(port) as sender:  # A session with a message never gives way.
            assert sender.try_publish(granted[0], name)
        self.queued[name] = [(granted[0], name)]
        return len(granted) == len(filters)

    def take_long_filters(self, port):
        for number in count():
            filters = [(b"%d-%d-" % (number, n)).ljust(127, b"x") for n in range(40)]
            if not self.add_session(port, b"long %d" % number, filters):
                return

    def take_sessions(self, port, id_bytes=0):
        for number in count():
            name = (b"device %d" % number).ljust(id_bytes, b".")
            if not self.add_session(port, name, [b"to/%d" % number]):
                return

    def take_long_ids(self, port):
        self.take_sessions(port, 250)

    def take_retained(self, port):
        with RawClient(port) as client:
            for number in count():
                if not client.try_publish(topic := b"r/%d" % number, b"%d" % number, True):
                    return
                self.retained[topic] = b"%d" % number

    def take_everything(self, port):
        self.take_retained(port)
        for number in range(12):
            filters = [(b"%d-%d-" % (number, n)).ljust(127, b"x") for n in range(20)]
            self.add_session(port, b"long %d" % number, filters)
        self.take_sessions(port)

    def visit(self, port, names):
        """Collect the messages of those sessions that this start has loaded."""
        for name in names:
            with resume(port, name) as client:
                assert client.is_present or not client.is_kept, "a session on flash was replaced"
                if client.is_present:
                    assert client.drain(len(self.queued[name])) == self.queued[name]
                    self.queued[name] = []

    def check(self, port):
        with RawClient(port) as sender:
            assert sender.try_subscribe(b"r/#")
            assert dict(sender.drain(len(self.retained))) == self.retained
            for name, filters in self.filters.items():
                assert all(sender.try_publish(text, b"probe") for text in filters)
                owed = self.queued[name] + [(text, b"probe") for text in filters]
                with resume(port, name) as client:
                    # One that had collected its messages may have given way to another's filter.
                    if client.is_present or self.queued[name]:
                        assert client.is_present and client.drain(len(owed)) == owed


@pytest.fixture
def boot(start):
    """boot(*options) cuts the power of the simulator before, and returns the new one's port."""

    def boot(*options):
        if boot.node:
            assert boot.node.popen.poll() is None, boot.node.output
            boot.node.kill()
        boot.node = start("sim", "--store-size", _STORE_BYTES, *options)
        return boot.node.port

    boot.node = None
    return boot


def churn(port, store_bytes):
    """Pass so much through the store. A session that is not kept gets it in chunks all the same."""
    with RawClient(port) as reader, RawClient(port) as sender:
        assert reader.try_subscribe(b"churn")
        for number in range(store_bytes // 12_000):
            payload = b"%5d" % number * 2400
            assert sender.try_publish(b"churn", payload)
            assert reader.drain(1) == [(b"churn", payload)]
            reader.messages.clear()


@pytest.mark.parametrize(
    "fill",
    [
        Hoard.take_long_filters,
        *(
            pytest.param(fill, marks=pytest.mark.long)
            for fill in (
                Hoard.take_sessions,
                Hoard.take_long_ids,
                Hoard.take_retained,
                Hoard.take_everything,
            )
        ),
    ],
)
def test_a_store_that_a_pico_2_w_has_filled_opens_in_any_heap_and_loses_nothing(boot, fill):
    hoard = Hoard()
    fill(hoard, boot("--board", "pico2-w"))
    assert hoard.filters or hoard.retained
    churn(boot("--board", "pico2-w"), 24_000)
    assert "stay on flash" not in boot.node.output

    for place, board in enumerate(("pico-w", "esp32")):
        port = boot("--board", board)
        hoard.visit(port, list(hoard.filters)[place::3])
        churn(port, 2 * _STORE_BYTES)
        assert "store/" not in boot.node.output
    print(len(hoard.filters), sum(map(len, hoard.filters.values())), len(hoard.retained))
    hoard.check(boot(*_ROOMY))
