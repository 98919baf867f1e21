import pytest
from hypothesis import given
from hypothesis import strategies as st

from midge.link.caller import Caller
from midge.link.switchboard import Switchboard
from tests.link import storms
from tools.sim.wire import Talker

KEYS = {"shed": "the key of the shed", "barn": "the key of the barn"}


class Site:
    """A parent and one calling child, with every datagram recorded."""

    def __init__(self, name="shed", key=KEYS["shed"]):
        self.up, self.down, self.recorded, self.refused, links = [], [], [], [], []
        self.board = Switchboard(
            KEYS, lambda data, to: self.down.append((bytes(data), to)), links.append, self.refuse
        )
        self.line = links[0]
        self.child = Caller(name.encode(), key, lambda data: self.up.append(bytes(data)))
        self.listener = Talker()
        self.line.on_channel = lambda channel: self.listener
        self.address = "first"
        self.now = 0
        self.run(200)

    def refuse(self, name, address):
        self.refused.append(name)

    def run(self, ms):
        for _ in range(ms // 10):
            self.now += 10
            self.child.tick(self.now)
            while self.up:
                self.recorded.append(self.up.pop(0))
                self.board.receive(self.recorded[-1], self.address, self.now)
            self.line.tick(self.now)
            while self.down:
                datagram, address = self.down.pop(0)
                if address == self.address:
                    self.child.feed(datagram, self.now)

    def say(self, text):
        self.child.open(Talker()).write(text, len(text))
        self.run(50)


def test_primitives_match_published_vectors():
    storms.check_published_vectors()


def test_payloads_are_not_readable_on_the_network():
    site = Site()
    site.say(b"open the valve")
    assert site.listener.heard == b"open the valve"
    assert not any(b"valve" in datagram for datagram in site.recorded)


@pytest.mark.parametrize(
    ("name", "key"), [("shed", KEYS["barn"]), ("barn", KEYS["shed"]), ("loft", KEYS["shed"])]
)
def test_a_wrong_key_or_name_is_reported_and_gets_no_answer(name, key):
    site = Site(name, key)
    site.board.receive(site.recorded[0], "first", site.now)
    assert set(site.refused) == {name.encode()}
    assert not site.down and not site.child.up and not site.line.session


def test_a_short_key_is_refused():
    with pytest.raises(ValueError, match="16 characters"):
        Caller(b"shed", "secret", print)


def test_a_replay_neither_repeats_nor_disturbs_nor_redirects():
    site = Site()
    site.say(b"once")
    for datagram in list(site.recorded):
        site.board.receive(datagram, "elsewhere", site.now)
    assert site.line.datagrams_refused >= 2
    assert site.line.address == "first"
    site.say(b" more")
    assert (site.listener.heard, site.line.resets) == (b"once more", 0)


def test_a_recorded_session_does_not_open_a_restarted_parent():
    site = Site()
    site.say(b"once")
    restarted = Site(key="nobody has this key")
    for datagram in site.recorded:
        restarted.board.receive(datagram, "first", 0)
    assert not restarted.line.session and not restarted.listener.heard


def test_a_child_knocks_again_if_its_parent_had_no_heap_for_the_session():
    class FullTable(dict):
        def __setitem__(self, *_):
            raise MemoryError

    site = Site()
    site.board._by_session = FullTable()
    site.child = Caller(b"shed", KEYS["shed"], lambda data: site.up.append(bytes(data)))
    with pytest.raises(MemoryError):
        site.run(200)
    site.board._by_session = {}
    site.run(5000)
    assert site.child.up and site.line.up


def test_a_board_may_change_its_address():
    site = Site()
    site.address = "second"
    site.say(b"moved")
    assert (site.listener.heard, site.line.address, site.line.resets) == (b"moved", "second", 0)


def test_every_changed_bit_is_refused():
    site = Site()
    site.child.open(Talker()).write(b"x", 1)
    site.child.tick(site.now)
    datagram = site.up.pop()
    for bit in range(len(datagram) * 8):
        forged = (int.from_bytes(datagram) ^ 1 << bit).to_bytes(len(datagram))
        site.board.receive(forged, "first", site.now)
    assert not site.listener.heard
    site.board.receive(datagram, "first", site.now)
    assert site.listener.heard == b"x"


@given(st.permutations(range(20)), st.integers(0, 70))
def test_reordered_datagrams_open_exactly_once(order, skipped):
    site = Site()
    for _ in range(skipped + 20):
        site.child._seal(b"frame")
    datagrams = [site.up[skipped + index] for index in order]
    assert [site.line.unseal(datagram) for datagram in datagrams] == [b"frame"] * 20
    assert not any(site.line.unseal(datagram) for datagram in datagrams + site.recorded)
