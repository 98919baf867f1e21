import pytest

SILENT = {"export": []}


def outage(mesh, changes):
    mesh.cables[0].weather.cut = True
    mesh.run(7000)
    changes()
    mesh.run(4000)
    mesh.cables[0].weather.cut = False
    mesh.run_until_quiet(3000)


@pytest.mark.parametrize("value", [b"21", bytes(range(250)) * 20], ids=["small", "large"])
def test_a_new_subscriber_anywhere_gets_the_current_value(mesh, value):
    root = mesh.add("root")
    left, right = mesh.add("left", uplink=SILENT), mesh.add("right", uplink=SILENT)
    mesh.join(left, root)
    mesh.join(right, root)
    mesh.start()
    left.publish("room/heat", value, retain=True)
    left.publish("other", b"1", retain=True)
    inbox = right.listen("room/#")
    mesh.run_until_quiet()
    assert inbox.payloads == [value]
    assert root.retained("other") is None


def test_an_outage_is_made_good_without_resending_what_has_not_changed(mesh, chain):
    root, esp = chain(2)
    inbox = esp.listen("config/#")
    for number in range(100):
        root.publish(f"config/{number}", bytes(200), retain=True)
    mesh.run_until_quiet(3000)
    inbox.received.clear()
    before = mesh.cables[0].parent.wire.bytes_sent

    def changes():
        for topic, value in ("config/1", b"new"), ("config/2", b""), ("config/100", b"added"):
            root.publish(topic, value, retain=True)

    outage(mesh, changes)
    assert sorted(inbox.payloads) == [b"", b"added", b"new"]
    assert esp.retained("config/2") is None
    assert mesh.cables[0].parent.wire.bytes_sent - before < 100 * 50


def test_a_deletion_reaches_a_copy_that_nobody_subscribes_to_any_more(mesh, chain):
    root, _, pico = chain(3)
    root.publish("a", b"1", retain=True)
    inbox = pico.listen("a")
    mesh.run_until_quiet()
    inbox.cancel()
    outage(mesh, lambda: (root.publish("a", b"", 0, True), mesh.run(10), root.boot()))
    assert pico.listen("a").payloads == []
    mesh.run_until_quiet()
    assert pico.retained("a") is root.retained("a") is None


def test_after_an_outage_the_last_value_to_reach_the_root_wins(mesh, chain):
    root, esp = sites = chain(2)
    esp.listen("a", durable=True)
    mesh.run_until_quiet()
    outage(mesh, lambda: [site.publish("a", site.name.encode(), 1, True) for site in sites[::-1]])
    assert root.retained("a") == esp.retained("a") == b"esp"


@pytest.mark.parametrize("qos", [0, 1])
@pytest.mark.parametrize("below, above", [(b"1", b"2"), (b"", b"2"), (b"1", b"")])
def test_values_that_cross_on_the_wire_end_the_same(mesh, chain, qos, below, above):
    root, esp = chain(2)
    esp.listen("a")
    root.publish("a", b"0", retain=True)
    mesh.run_until_quiet()
    esp.publish("a", below, qos, True)
    root.publish("a", above, qos, True)
    mesh.run_until_quiet()
    assert root.retained("a") == esp.retained("a") == (below or None)


@pytest.mark.parametrize("wiped", [0, 1], ids=["parent", "child"])
def test_a_wiped_peer_gets_everything_again(mesh, chain, wiped):
    sites = chain(2)
    sites[1].listen("#")
    mesh.run_until_quiet()
    for number in range(60):
        sites[number & 1].publish(f"t/{number}", b"%d" % number, retain=True)
    mesh.run_until_quiet()
    sites[wiped].wipe()
    sites[1].listen("#")
    mesh.run_until_quiet(3000)
    assert [sites[wiped].retained(f"t/{n}") for n in range(60)] == [b"%d" % n for n in range(60)]


def test_a_value_that_a_full_spool_dropped_still_arrives(mesh, chain):
    root, esp = chain(2, uplink={"quota": 2000, "when_full": "drop_oldest"})
    for number in range(100):
        esp.publish(f"t/{number}", b"on", retain=True)
    mesh.run_until_quiet(3000)
    assert all(root.retained(f"t/{number}") == b"on" for number in range(100))


def test_a_board_with_no_room_to_retain_still_gets_its_messages(mesh, chain):
    root, esp = chain(2, limits={"retained": 2})
    inbox = esp.listen("t/+", durable=True)
    mesh.run_until_quiet()
    for number in range(5):
        root.publish(f"t/{number}", b"%d" % number, retain=True)
    mesh.run_until_quiet()
    assert inbox.payloads == [b"0", b"1", b"2", b"3", b"4"]


@pytest.mark.parametrize("first_back", [0, 1], ids=["owner", "copy"])
def test_an_old_copy_handed_back_to_a_wiped_parent_does_not_beat_the_owners_value(mesh, first_back):
    root, owner, reader = sites = [mesh.add(name) for name in ("root", "owner", "reader")]
    cables = [mesh.join(owner, root), mesh.join(reader, root)]
    mesh.start()
    owner.listen("a")
    inbox = reader.listen("a")
    owner.publish("a", b"old", retain=True)
    mesh.run_until_quiet()
    inbox.cancel()
    mesh.run_until_quiet()
    owner.publish("a", b"new", retain=True)
    mesh.run_until_quiet()
    cables[1 - first_back].weather.cut = True
    root.wipe()
    mesh.run(3000)
    cables[1 - first_back].weather.cut = False
    mesh.run_until_quiet()
    reader.listen("a")
    mesh.run_until_quiet()
    assert [site.retained("a") for site in sites] == [b"new"] * 3


@pytest.mark.parametrize("delay_ms", range(0, 400, 20))
def test_a_copy_on_its_way_to_a_wiped_parent_does_not_undo_a_deletion(mesh, delay_ms):
    root, esp = mesh.add("root"), mesh.add("esp")
    mesh.join(esp, root, delay_ms=50)
    mesh.start()
    esp.listen("a")
    root.publish("a", b"old", retain=True)
    mesh.run_until_quiet()
    root.wipe()
    mesh.run(5000, lambda: root.spool("esp"))
    mesh.run(delay_ms)
    root.publish("a", b"", retain=True)
    mesh.run_until_quiet()
    assert root.retained("a") is esp.retained("a") is None
