"""A board that starts from an old copy of its store undoes nothing that has happened since."""

import pytest

from midge.core.kinds import DOWNLINK, UPLINK
from midge.errors import StoreFull
from midge.mesh import history


def copy_of(site):
    site.broker.node.flush()
    return bytes(site.flash.memory)


def start_from(site, copy):
    site.flash.memory[:] = copy
    site.boot()


def set_link(mesh, is_up):
    mesh.cables[0].weather.cut = not is_up
    mesh.run_until_quiet(3000) if is_up else mesh.run(7000)


@pytest.mark.parametrize("qos", [0, 1])
@pytest.mark.parametrize("has_joined", [True, False])
def test_an_old_copy_repeats_nothing_and_takes_the_newer_values(mesh, qos, has_joined):
    root, esp = mesh.add("root"), mesh.add("esp")
    mesh.join(esp, root).weather.cut = not has_joined
    root.boot(), esp.boot(), mesh.run(3000)
    inbox = root.listen("#", durable=True)
    set_link(mesh, False)
    for topic, value in ("level", b"1.5"), ("gone", b"old"), ("same", b"kept"):
        esp.publish(topic, value, qos, retain=True)
    esp.publish("reading", b"first", qos)
    copy = copy_of(esp)
    for _ in range(3):
        esp.boot()
        set_link(mesh, True)
        esp.publish("reading", b"later", qos)
        mesh.run_until_quiet()
    esp.publish("level", b"2.5", qos, retain=True)
    esp.publish("gone", b"", qos, retain=True)
    mesh.run_until_quiet(4000)
    root.boot()
    set_link(mesh, False)
    inbox = root.listen("#", durable=True)
    mesh.run(100)
    inbox.received.clear()

    start_from(esp, copy)
    esp.publish("reading", b"under a used number", 1)
    esp.publish("fresh", b"new", 1, retain=True)
    esp.boot()
    set_link(mesh, True)
    for _ in range(2):
        assert inbox.payloads == [b"under a used number", b"new"]
        for site in root, esp:
            values = [site.retained(topic) for topic in ("level", "gone", "same", "fresh")]
            assert values == [b"2.5", None, b"kept", b"new"]
        mesh.run(4000), esp.boot(), mesh.run_until_quiet(3000)


def test_a_copy_of_a_running_store_rolls_no_value_back(mesh, chain):
    root, esp = chain(2)
    esp.publish("level", b"1.5", retain=True)
    copy = copy_of(esp)
    mesh.run_until_quiet()
    esp.publish("level", b"2.5", retain=True)
    mesh.run_until_quiet()
    start_from(esp, copy)
    mesh.run_until_quiet(3000)
    assert root.retained("level") == esp.retained("level") == b"2.5"


def test_an_undelivered_value_of_an_old_copy_does_not_replace_a_later_one(mesh, chain):
    root, esp = chain(2)
    set_link(mesh, False)
    esp.publish("level", b"1.5", retain=True)
    copy = copy_of(esp)
    esp.wipe()
    set_link(mesh, True)
    root.publish("level", b"2.5", retain=True)
    inbox = root.listen("level", durable=True)
    start_from(esp, copy)
    mesh.run_until_quiet(3000)
    assert inbox.payloads == [b"2.5", b"1.5"]
    assert root.retained("level") == esp.retained("level") == b"2.5"


def test_an_upgrade_of_both_ends_is_not_taken_for_an_old_copy(mesh, chain):
    root, esp = chain(2)
    esp.publish("reading", b"delivered", 1)
    set_link(mesh, True), set_link(mesh, False)
    esp.publish("reading", b"waiting", 1)
    for site, kind in (root, DOWNLINK), (esp, UPLINK):
        [spool] = site.broker.node.backlogs(kind)
        # The first release keeps only the neighbour's limits.
        site.broker.node.store.define(spool, kind, spool.name, spool.settings[:16])
        site.broker.node.flush()
        site.boot()
    set_link(mesh, True)
    [child] = root.broker.node.router.neighbours
    assert child.reconciler.age == history.CURRENT


def test_a_store_with_no_room_to_note_a_join_is_still_drained(mesh, chain, monkeypatch):
    def refuse(*_):
        raise StoreFull("the store is full")

    root, esp = chain(2)
    inbox = root.listen("reading", durable=True)
    set_link(mesh, False)
    esp.publish("reading", b"stored", 1)
    esp.boot()
    for site in root, esp:
        monkeypatch.setattr(site.broker.node.store, "define", refuse)
    set_link(mesh, True)
    assert inbox.payloads == [b"stored"]
