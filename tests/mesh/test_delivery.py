"""What crosses a link, and what becomes of it in an outage."""

import json

import pytest

from midge.clock import EPOCH
from midge.errors import StoreFull
from midge.forward import stamp
from midge.message import Message
from tools.sim.storm import storm


def numbers(count):
    return [b"%d" % number for number in range(count)]


def unplug(mesh, index=0):
    mesh.cables[index].weather.cut = True
    mesh.run(7000)


def plug_in(mesh, index=0):
    mesh.cables[index].weather.cut = False
    mesh.run_until_quiet()


@pytest.mark.parametrize("seed", range(12))
def test_random_meshes_keep_every_promise(seed):
    assert storm(seed, nodes_max=12)["deliveries"] > 0


@pytest.mark.parametrize("seed", [231, 720])
def test_storms_that_once_brought_back_an_old_retained_value(seed):
    assert storm(seed)["deliveries"] > 0


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_a_thousand_meshes_of_up_to_fifty_nodes():
    assert sum(storm(seed)["deliveries"] for seed in range(1000)) > 0


@pytest.mark.parametrize(
    ("part", "stand_in", "complaint"),
    [
        ("mesh.peer.Peer._find", lambda *_: 0, "repeated"),
        ("forward.forwarder.Forwarder.rewind", lambda self: self.wake(), "lost|quiet|late"),
        ("mesh.reconciler.Reconciler.work", lambda _: False, "differs"),
    ],
)
def test_the_storm_notices_a_missing_part(monkeypatch, part, stand_in, complaint):
    monkeypatch.setattr(f"midge.{part}", stand_in)
    # The receiver would drop what the sender repeats.
    monkeypatch.setattr("midge.mesh.spool.PeerSpool.has_taken", lambda *_: False)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(40):
            storm(seed, nodes_max=4)


def test_a_seed_repeats_exactly():
    assert storm(1, nodes_max=5) == storm(1, nodes_max=5)


def test_nothing_echoes_back(mesh, chain):
    sites = chain(3)
    inboxes = [site.listen("#") for site in sites]
    mesh.run_until_quiet()
    for site in sites:
        site.publish("a", site.name.encode())
    mesh.run_until_quiet()
    assert [sorted(inbox.payloads) for inbox in inboxes] == [[b"esp", b"pico", b"root"]] * 3


@pytest.mark.parametrize("qos", [0, 1, 2])
def test_readings_wait_through_an_outage_and_a_power_cut(mesh, chain, qos):
    root, esp = chain(2)
    inbox = root.listen("tank")
    unplug(mesh)
    for payload in numbers(100):
        esp.publish("tank", payload, qos)
    mesh.run(5000)
    esp.boot()
    plug_in(mesh)
    assert inbox.payloads == numbers(100)
    assert {message.qos for message in inbox.received} == {qos}


def test_a_pulled_cable_costs_only_the_first_direct_reading(mesh, chain):
    root, esp = chain(2)
    inbox = root.listen("tank")
    mesh.cables[0].weather.cut = True
    for payload in numbers(12):
        esp.publish("tank", payload, 0)
        mesh.run(1000)
    plug_in(mesh)
    assert inbox.payloads == numbers(12)[1:]


def test_direct_traffic_on_a_good_link_wears_no_flash(mesh, chain):
    root, esp = chain(2)
    inbox, before = root.listen("tank"), esp.flash.programs
    for payload in numbers(200):
        esp.publish("tank", payload, 0)
        mesh.run(50)
    assert (inbox.payloads, esp.flash.programs) == (numbers(200), before)


@pytest.mark.parametrize("restarted", [0, 1], ids=["receiver", "sender"])
def test_lost_acknowledgements_make_no_duplicates(mesh, chain, restarted):
    root, esp = sites = chain(2)
    root.listen("tank", durable=True)
    for payload in numbers(10):
        esp.publish("tank", payload)
    assert mesh.run(1000, lambda: root.inboxes["inbox 0"].received)
    mesh.cables[0].child.feed = None
    mesh.run(1000)
    assert esp.spool().backlog.count == 10
    esp.boot()
    sites[restarted].boot()
    mesh.run_until_quiet()
    assert root.inboxes["inbox 0"].payloads == numbers(10)


def test_a_wiped_board_with_an_old_name_is_not_taken_for_a_repeat(mesh, chain):
    root, esp = chain(2)
    inbox = root.listen("tank")
    for count in 5, 20:
        esp.wipe()
        for payload in numbers(count):
            esp.publish("tank", payload)
        mesh.run_until_quiet()
    assert inbox.payloads == numbers(5) + numbers(20)


@pytest.mark.parametrize(
    ("durable", "qos", "arrives"), [(True, 1, True), (True, 0, False), (False, 1, False)]
)
@pytest.mark.parametrize("noticed", [False, True], ids=["just-pulled", "long-down"])
def test_only_guaranteed_commands_for_durable_subscribers_are_saved(
    mesh, chain, durable, qos, arrives, noticed
):
    root, _, pico = chain(3)
    inbox = pico.listen("pump", durable=durable)
    mesh.run_until_quiet()
    mesh.cables[0].weather.cut = True
    mesh.run(7000 * noticed)
    root.publish("pump", b"noon", qos)
    mesh.run(60000)
    root.boot()
    plug_in(mesh)
    root.publish("pump", b"midnight", qos)
    mesh.run_until_quiet()
    assert inbox.payloads == [b"noon"] * arrives + [b"midnight"]


def test_a_full_destination_makes_the_link_wait_and_keeps_the_order(mesh, chain):
    root, esp, pico = chain(3)
    inbox = root.listen("tank")
    esp.spool().backlog.quota = 1000
    unplug(mesh)
    for payload in numbers(100):
        pico.publish("tank", payload)
    mesh.run(5000)
    assert 0 < esp.spool().backlog.count < 100
    assert esp.spool().backlog.count + pico.spool().backlog.count == 100
    plug_in(mesh)
    assert inbox.payloads == numbers(100)


def test_a_full_spool_stops_nothing_and_its_gap_follows_what_it_held(mesh, chain):
    root, _, pico = chain(3, uplink={"quota": 1000})
    above, local = root.listen("tank", "$SYS/mesh/gap/+"), pico.listen("tank")
    unplug(mesh, 1)
    stored = [payload for payload in numbers(100) if pico.broker.publish("tank", payload)]
    plug_in(mesh, 1)
    mesh.run_until_quiet()
    assert local.payloads == numbers(100)
    assert 5 < len(stored) < 100 and above.payloads[:-1] == stored
    assert above.received[-1].topic == b"$SYS/mesh/gap/pico"
    assert json.loads(above.payloads[-1])["count"] == 100 - len(stored)


def test_a_spool_can_be_set_to_refuse_its_publishers(mesh, chain):
    root, esp = chain(2, uplink={"quota": 1000, "when_full": "refuse"})
    above, local = root.listen("tank"), esp.listen("tank")
    unplug(mesh)
    with pytest.raises(StoreFull, match="uplink"):
        for payload in numbers(100):
            esp.publish("tank", payload)
    plug_in(mesh)
    assert 5 < len(above.payloads) == len(local.payloads) - 1


def test_drop_oldest_keeps_the_newest(mesh, chain):
    root, esp = chain(2, uplink={"quota": 1000, "when_full": "drop_oldest"})
    inbox = root.listen("tank")
    unplug(mesh)
    for payload in numbers(100):
        esp.publish("tank", payload)
    plug_in(mesh)
    assert 5 < len(inbox.payloads) < 100
    assert inbox.payloads == numbers(100)[-len(inbox.payloads) :]


def test_a_state_topic_sends_only_its_newest_value(mesh, chain):
    root, esp = chain(2, uplink={"state": ["level/+"]})
    levels, events = root.listen("level/+"), root.listen("event")
    unplug(mesh)
    for payload in numbers(50):
        for topic in "level/a", "level/b", "event":
            esp.publish(topic, payload)
    esp.boot()
    plug_in(mesh)
    assert (levels.payloads, events.payloads) == ([b"49", b"49"], numbers(50))


def test_the_largest_message_crosses_two_hops_both_ways(mesh, chain):
    root, _, pico = chain(3, root={"blocks": 128}, blocks=128)
    above, below = root.listen("up"), pico.listen("down")
    mesh.run_until_quiet()
    payload = mesh.dice.data(root.broker.node.limits.packet_bytes)
    pico.publish("up", payload)
    mesh.run_until_quiet()
    root.publish("down", payload)
    mesh.run_until_quiet()
    assert above.payloads == below.payloads == [payload]


def test_properties_cross_and_expiry_keeps_counting(mesh, chain):
    root, _, pico = chain(3)
    inbox = root.listen("a")
    unplug(mesh)
    for expiry in 5, 100:
        message = Message(b"a", b"%d" % expiry, 1)
        message.expiry, message.properties = expiry, b"\x03\0\4text"
        pico.attempt(lambda message=message: pico.broker.node.application.route(message))
    mesh.run(20000)
    plug_in(mesh)
    (message,) = inbox.received
    assert (message.payload, message.properties) == (b"100", b"\x03\0\4text")
    assert 75 <= message.expiry <= 81


def test_messages_from_before_the_time_was_known_are_dated_unless_a_restart_came_between(mesh):
    root, esp = mesh.add("root"), mesh.add("esp")
    mesh.join(esp, root)
    mesh.start()
    inbox = root.listen("a")
    unplug(mesh)
    esp.publish("a", b"earlier boot")
    esp.boot()
    mesh.run(10000)
    esp.publish("a", b"this boot")
    mesh.run(50000)
    root.broker.set_time(EPOCH + 86400 + 50)
    plug_in(mesh)
    old, new = (dict(stamp.describe(message, root.broker.node)) for message in inbox.received)
    assert "time" not in old and old["boot"] != new["boot"]
    assert (new["origin"], new["uptime"], new["time"][:18]) == ("esp", "10", "2020-01-02T00:00:0")


def test_each_hop_adds_its_sender_to_the_origin(mesh, chain):
    root, esp, pico = chain(3)
    inbox = root.listen("a")
    forged = Message(b"a", b"", 1)
    forged.stamp = stamp.make(1, 2, 0, 3, b"barn")
    esp.attempt(lambda: esp.broker.node.application.route(forged))
    pico.publish("a", b"")
    mesh.run_until_quiet()
    origins = [dict(stamp.describe(m, root.broker.node))["origin"] for m in inbox.received]
    assert origins == ["esp/barn", "esp/pico"]


def test_a_nodes_own_topics_and_its_exceptions_stay_at_home(mesh, chain):
    root, esp = chain(2, uplink={"export": ["#", "!secret/#", "$SYS/#", "$admin/#"]})
    inbox = root.listen("#", "secret/x", "$SYS/event/#", "$admin/#")
    mesh.run_until_quiet()
    for topic in "secret/x", "$SYS/event/x", "$admin/x", "public":
        esp.publish(topic, b"value", retain=True)
    esp.publish("secret/x", b"", retain=True)
    mesh.run_until_quiet()
    assert [message.topic for message in inbox.received if message.stamp] == [b"public"]


def test_a_power_cut_in_the_middle_of_a_long_drain_makes_no_duplicates(mesh, chain):
    root, esp = chain(2)
    inbox = root.listen("tank")
    unplug(mesh)
    for payload in numbers(1000):
        esp.publish("tank", payload)
    mesh.cables[0].weather.cut = False
    for count in 100, 400, 700:
        assert mesh.run(20000, lambda count=count: len(inbox.received) > count)
        esp.boot()
    mesh.run_until_quiet()
    assert inbox.payloads == numbers(1000)
