"""A node's copies of other nodes' retained values are a cache."""

import pytest

from tests.mesh.test_delivery import plug_in, unplug

SILENT = {"export": []}
VALUES = {f"zig/{number}": b"%d" % number for number in range(40)}


def heard(inbox):
    return sorted((message.topic.decode(), message.payload) for message in inbox.received)


def fill(site):
    for topic, value in VALUES.items():
        site.publish(topic, value, retain=True)


@pytest.mark.parametrize("wanted", ["zig/#", "zig/1"])
@pytest.mark.parametrize(("owner", "reader"), [(0, 2), (2, 0)], ids=["down", "up"])
def test_a_copy_goes_with_its_last_subscriber(mesh, chain, wanted, owner, reader):
    sites = chain(3, uplink=SILENT)
    fill(sites[owner])
    inbox = sites[reader].listen(wanted)
    mesh.run_until_quiet()
    assert sites[1].retained("zig/1") == b"1"
    inbox.cancel()
    mesh.run_until_quiet()
    assert [site.retained("zig/1") for site in sites].count(None) == 2
    sites[owner].publish("zig/1", b"new", retain=True)
    inbox = sites[reader].listen("zig/1")
    mesh.run_until_quiet()
    assert inbox.payloads == [b"new"]


def test_copies_serve_through_an_outage_and_a_power_cut(mesh, chain):
    root, esp = chain(2)
    fill(root)
    esp.listen("zig/#")
    mesh.run_until_quiet(6000)
    unplug(mesh)
    esp.boot()
    inbox = esp.listen("zig/#")
    mesh.run(1000)
    assert heard(inbox) == sorted(VALUES.items())


@pytest.mark.parametrize("small", [[2], [1], [1, 2]])
@pytest.mark.parametrize(("owner", "reader"), [(0, 2), (2, 0)], ids=["down", "up"])
def test_each_subscriber_gets_every_value_once_though_they_do_not_fit(
    mesh, chain, small, owner, reader
):
    sites = chain(3, uplink=SILENT)
    for place in small:
        sites[abs(owner - place)].broker.node.limits.retained = 10
    fill(sites[owner])
    inboxes = []
    for wanted in "zig/#", "zig/#", "zig/+", "zig/39", "zig/39":
        inboxes.append(sites[reader].listen(wanted))
        mesh.run_until_quiet(6000)
    everything, last = sorted(VALUES.items()), [("zig/39", b"39")]
    assert [heard(inbox) for inbox in inboxes] == [everything] * 3 + [last] * 2
    assert all(message.retain for inbox in inboxes for message in inbox.received)


def test_copies_give_way_and_nothing_is_deleted_or_offered_for_ever(mesh, chain):
    root, esp, pico = chain(3)
    esp.broker.node.limits.retained = 10
    fill(root)
    inbox = pico.listen("zig/#")
    mesh.run_until_quiet()
    for number in range(8):
        assert esp.broker.publish(f"own/{number}", b"on", retain=True)
        pico.publish(f"deep/{number}", b"on", retain=True)
    for topic in VALUES:
        root.publish(topic, b"again", retain=True)
    mesh.run_until_quiet(6000)
    assert all(site.retained(topic) == b"again" for topic in VALUES for site in (root, pico))
    assert all(root.retained(f"{stem}/{n}") for stem in ("own", "deep") for n in range(8))
    assert len(inbox.payloads) == 2 * len(VALUES) and all(inbox.payloads)
    sent = esp.broker.node.monitor.sent
    mesh.run(20_000)
    assert esp.broker.node.monitor.sent - sent < 5  # health reports


def test_an_old_value_does_not_come_up_through_a_node_that_dropped_its_copy(mesh, chain):
    root, esp, pico = chain(3)
    pico.publish("a", b"old", retain=True)
    watcher = esp.listen("a")
    mesh.run_until_quiet()
    root.publish("a", b"new", retain=True)
    mesh.run_until_quiet()
    watcher.cancel()
    mesh.run_until_quiet()
    pico.boot()
    mesh.run_until_quiet(3000)
    assert root.retained("a") == b"new"


def test_values_and_deletions_that_a_full_spool_skipped_are_right_afterwards(mesh, chain):
    root, esp = chain(2, uplink={"quota": 2000})
    fill(esp)
    mesh.run_until_quiet(3000)
    unplug(mesh)
    while esp.broker.publish("reading", bytes(20)):
        pass
    wanted = {topic: b"new" if len(value) == 1 else None for topic, value in VALUES.items()}
    for topic, value in wanted.items():
        esp.publish(topic, value or b"", retain=True)
    esp.boot()
    plug_in(mesh)
    mesh.run_until_quiet(3000)
    assert {topic: root.retained(topic) for topic in VALUES} == wanted
