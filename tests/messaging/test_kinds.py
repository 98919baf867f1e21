"""A feature can add a kind of backlog, and dead letters need no feature."""

import pytest

from midge import Broker
from midge.core import kinds
from midge.core.dead_letters import add_dead_letter
from midge.core.destination import Destination
from midge.message import Message, user_property
from tools.flash.nor import NorFlash, nor_medium


@pytest.fixture(autouse=True)
def _restore_the_kinds(monkeypatch):
    monkeypatch.setattr(kinds, "KINDS", dict(kinds.KINDS))


def start(flash, **settings):
    broker = Broker(settings, nor_medium(flash))
    broker.node.log = lambda _: None
    broker.poll()
    return broker


@pytest.mark.parametrize("letter", [b"S", b"Q", b"G", b"W", b"T", b"*", b"", b"XY"])
def test_a_letter_that_is_not_free_is_refused(letter):
    before = dict(kinds.KINDS)
    with pytest.raises(ValueError, match="not a free letter"):
        kinds.declare(letter, "mailbox")
    assert before == kinds.KINDS


@pytest.mark.parametrize("has_destinations", [True, False])
def test_only_a_kind_with_destinations_can_be_unclaimed(has_destinations):
    flash, kind = NorFlash(16), kinds.declare(b"X", "mailbox", has_destinations)
    broker = start(flash)
    broker.node.store.define(Destination(broker.node.router).backlog, kind, b"box", b"")
    broker.close()
    names = [backlog.name for backlog in start(flash).node.backlogs(kind)]
    assert names == ([] if has_destinations else [b"box"])  # An empty unclaimed one is removed.


def test_dead_letters_from_before_messaging_was_on_are_in_its_queue():
    flash = NorFlash(32)
    for payloads in ([b"1", b"2"], [b"3"]):
        broker = start(flash)
        for payload in payloads:
            assert add_dead_letter(broker.node.router, Message(b"a", payload), b"shed", b"why")
        broker.close()
    broker, heard = start(flash, messaging=True), []
    broker.subscribe("$queue/dead", heard.append)
    for _ in range(5):
        broker.poll()
    notes = user_property(b"midge-dead-cause", b"why") + user_property(b"midge-dead-from", b"shed")
    assert [(m.payload, m.properties) for m in heard] == [(n, notes) for n in (b"1", b"2", b"3")]


@pytest.mark.parametrize("messaging", [False, True])
def test_dead_letters_take_at_most_an_eighth_of_the_store(messaging):
    node = start(NorFlash(32), messaging=messaging).node
    kept = [add_dead_letter(node.router, Message(b"a", bytes(900)), b"s", b"c") for _ in range(30)]
    (queue,) = node.backlogs(kinds.QUEUE)
    assert kept == sorted(kept, reverse=True) and queue.count == sum(kept)
    assert 0 <= node.store.size // 8 - queue.size < 1000
