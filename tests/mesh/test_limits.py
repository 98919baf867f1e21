"""Neighbours whose limits differ: nothing acknowledged is lost, and no link waits for ever."""

import json

import pytest

from midge.errors import MidgeError, StoreFull
from midge.forward.interest import is_anchored
from midge.mesh.peer import Peer
from midge.message import Message
from midge.store.records import read_message
from midge.topics.filters import matches
from tests.mesh.test_delivery import plug_in, unplug
from tests.mesh.test_interest import asked, texts

ROOMY = {"limits": {"topic_bytes": 999}}
TOO_LARGE = [("a/" + "x" * 300, 1), ("a/b", 9000)]


def dead_messages(site, address=b"$queue/dead"):
    """Take the topics and payloads from a queue, as messaging finds it after a restart."""
    site.settings["messaging"] = True
    site.boot()
    backlog, found = site.broker.messaging.queues.by_address[address].backlog, []
    while record := backlog.next(10_000):
        message = read_message(record).own()
        parts = site.broker.node.store.chunks(message)
        found.append((message.topic.decode(), message.payload + b"".join(map(bytes, parts))))
    return found


@pytest.mark.parametrize("messaging", [False, True])
@pytest.mark.parametrize(("topic", "size"), TOO_LARGE)
def test_what_a_child_cannot_take_moves_to_the_dead_queue(mesh, chain, topic, size, messaging):
    root, esp = chain(2, root=dict(ROOMY, messaging=messaging), limits={"packet_bytes": 4000})
    inbox, payload = esp.listen("a/#", durable=True), mesh.dice.data(size)
    mesh.run_until_quiet()
    for _ in range(2):
        root.publish(topic, payload)
        root.publish("a/b", b"next")
    mesh.run_until_quiet()
    assert inbox.payloads == [b"next"] * 2
    assert "beyond the limits of 'esp'" in root.log[0]
    assert dead_messages(root) == [(topic, payload)] * 2


@pytest.mark.parametrize("messaging", [False, True])
def test_a_vpns_dead_message_stays_in_that_vpn(mesh, chain, messaging):
    root, esp = chain(2, root={"messaging": messaging}, limits={"packet_bytes": 4000})
    esp.listen("$vpn/red/a", durable=True)
    mesh.run_until_quiet()
    root.publish("$vpn/red/a", bytes(5000))
    mesh.run_until_quiet()
    assert dead_messages(root, b"$vpn/red$/$queue/dead") == [("$vpn/red/a", bytes(5000))]


@pytest.mark.parametrize(("topic", "size"), TOO_LARGE)
def test_a_clean_subscriber_only_misses_what_its_node_cannot_take(mesh, chain, topic, size):
    root, esp = chain(2, root=ROOMY, limits={"packet_bytes": 4000})
    inbox = esp.listen("a/#")
    mesh.run_until_quiet()
    root.publish(topic, bytes(size))
    root.publish("a/b", b"next")
    mesh.run_until_quiet()
    assert inbox.payloads == [b"next"]
    assert root.broker.node.monitor.counters["dropped/too_large_for_link"] == 1


def test_a_full_dead_queue_does_not_stop_the_link(mesh, chain):
    root, esp = chain(2, root={"messaging": True}, limits={"packet_bytes": 4000})
    inbox, gaps = esp.listen("a", durable=True), esp.listen("$SYS/mesh/gap/+")
    mesh.run_until_quiet()
    for payload in bytes(20000), b"before", b"x" * 20000, b"after":
        root.publish("a", payload)
    mesh.run_until_quiet()
    assert inbox.payloads == [b"before", b"after"]
    assert [json.loads(gap)["count"] for gap in gaps.payloads] == [1]
    (loss,) = root.broker.node.router.losses.unseen()
    assert (loss["name"], loss["guaranteed"]) == ("esp", 1)
    assert dead_messages(root) == [("a", bytes(20000))]


def test_what_the_parent_cannot_take_stops_nothing_here(mesh, chain):
    root, esp = chain(2, root={"limits": {"buffer_bytes": 768, "packet_bytes": 4000}})
    above, local = root.listen("a"), esp.listen("a")
    wordy = Message(b"a", b"", 1)
    wordy.properties = b"\x03\x03\x20" + b"x" * 800
    for message in wordy, Message(b"a", bytes(4001), 1), Message(b"a", b"next", 1):
        esp.attempt(lambda message=message: esp.broker.node.application.route(message))
    mesh.run_until_quiet()
    assert (local.payloads, above.payloads) == ([b"", bytes(4001), b"next"], [b"next"])
    assert dead_messages(esp) == [("a", b""), ("a", bytes(4001))]


def test_a_middle_node_keeps_what_its_parent_cannot_take(mesh, chain):
    root, esp, pico = chain(3, root={"limits": {"packet_bytes": 4000}})
    inbox = root.listen("a")
    pico.publish("a", bytes(5000))
    pico.publish("a", b"next")
    mesh.run_until_quiet()
    assert (inbox.payloads, dead_messages(esp)) == ([b"next"], [("a", bytes(5000))])


def test_a_message_larger_than_a_childs_store_blocks_nothing(mesh, chain):
    root, esp = chain(2, blocks=16)
    inbox = esp.listen("a", durable=True)
    mesh.run_until_quiet()
    root.publish("a", bytes(66000))
    root.publish("a", b"next")
    mesh.run_until_quiet()
    assert (inbox.payloads, dead_messages(root)) == ([b"next"], [("a", bytes(66000))])


def test_a_message_larger_than_a_whole_quota_still_crosses(mesh, chain):
    root, esp, pico = chain(3)
    inbox, payloads = root.listen("a"), [b"first", bytes(3000), bytes(4000), b"last"]
    esp.spool().backlog.quota = 1000
    for payload in payloads:
        pico.publish("a", payload)
    mesh.run_until_quiet()
    assert inbox.payloads == payloads


def test_filters_that_do_not_fit_are_widened(mesh, chain):
    root, esp, pico = chain(3)
    esp.broker.node.limits.subscriptions = 12
    topics = [f"{stem}/{n}" for stem in ("room/a", "room/b", "$inbox/me") for n in range(30)]
    inbox = pico.listen(*topics, "lone", "$queue/a", "$queue/b", durable=True)
    mesh.run_until_quiet()
    wide = pico.listen("room/a/#", "$inbox/me/#", durable=True)
    mesh.run_until_quiet()
    wide.cancel()
    mesh.run_until_quiet()
    assert esp.broker.node.router.trie.count < 20
    held = [entry[0] for entry in esp.broker.node.router.trie.filters(esp.spool("pico").id)]
    assert sorted(f for f in held if f.startswith(b"$queue")) == [b"$queue/a", b"$queue/b"]
    for _ in range(2):
        inbox.received.clear()
        for topic in [*topics, "lone", "room/unwanted"]:
            root.publish(topic, topic.encode())
        plug_in(mesh, 1)
        assert inbox.payloads == [topic.encode() for topic in [*topics, "lone"]]
        unplug(mesh, 1)
    inbox.cancel()
    plug_in(mesh, 1)
    assert texts(esp, "pico") == texts(root, "esp") == []


def test_widening_makes_no_clean_filter_durable(mesh, chain):
    root, esp = chain(2, root={"limits": {"subscriptions": 8}})
    esp.listen("valve/a", durable=True)
    esp.listen(*(f"sensor{n}" for n in range(20)))
    mesh.run_until_quiet()
    assert [compiled for compiled, level in asked(root, "esp").items() if level == 3] == [
        b"valve/a"
    ]
    assert "#" in texts(root, "esp")


def test_widening_hides_no_filter_from_an_upstream_broker(mesh, chain):
    root, esp, pico = chain(3)
    esp.broker.node.limits.subscriptions = esp.broker.node.router.trie.count + 6
    topics = [f"room/{n}" for n in range(6)] + [f"{stem}/valve" for stem in "abcdefg"]
    pico.listen("#", *topics)
    mesh.run_until_quiet()
    anchored = [compiled for compiled in asked(root, "esp") if is_anchored(compiled)]
    assert all(any(matches(each, topic.encode()) for each in anchored) for topic in topics)


def test_a_filter_that_has_stood_in_still_brings_its_retained_values(mesh, chain):
    root, esp = chain(2, root={"limits": {"subscriptions": 8}})
    root.publish("room/x", b"value", retain=True)
    for number in range(20):
        esp.listen(f"room/{number}")
        mesh.run_until_quiet()
    inbox = esp.listen("room/#")
    mesh.run_until_quiet()
    assert inbox.payloads == [b"value"]


def test_a_filter_waits_for_room_in_the_store(mesh, chain, monkeypatch):
    def full(*_):
        raise StoreFull("the store is full")

    root, esp = chain(2)
    with monkeypatch.context() as patch:
        patch.setattr(root.broker.node.store, "subscribe", full)
        esp.listen("a")
        mesh.run_until_quiet()
        assert texts(root, "esp") == []
    mesh.run_until_quiet()
    assert texts(root, "esp") == ["a"]


@pytest.mark.parametrize("bounds", [[9000, 2000], [9000, 2000, 250, 1.5]])
def test_limits_that_are_nonsense_stop_only_that_link(mesh, chain, monkeypatch, bounds):
    root, esp = chain(2)
    root.listen("$inbox/a")
    esp.listen("a", durable=True)
    mesh.run_until_quiet()
    monkeypatch.setattr(Peer, "terms", lambda *_: [bounds, 8, [[], []], False])
    esp.boot()
    root.publish("a", b"")
    mesh.run(5000)
    assert not root.spool("esp").online and root.spool("esp").backlog.count == 1


class Request:
    def __init__(self, name):
        self.get = lambda *_: name


def test_a_spool_outlives_its_link_until_it_is_empty_or_forgotten(mesh, chain):
    root, esp = chain(2)
    inbox, cables = root.listen("a"), esp.upward

    def restart(upward, payload=None):
        if payload:
            unplug(mesh)
            esp.publish("a", payload)
        esp.upward = upward
        esp.boot()
        mesh.run(1000)
        return esp.broker.node.backlogs(b"U")

    assert restart([]) == []
    restart(cables)
    assert restart([], b"kept")
    assert "1 messages wait for 'uplink'" in esp.log[-1]
    esp.publish("a", b"local")
    restart(cables)
    plug_in(mesh)
    assert inbox.payloads == [b"kept"]
    restart([], b"forgotten")
    forget = esp.broker.node.hooks.commands["node/forget"]
    with pytest.raises(MidgeError, match="no unclaimed backlog"):
        forget(Request("other"))
    assert forget(Request("uplink")) == 1
    assert esp.broker.node.backlogs(b"U") == []
