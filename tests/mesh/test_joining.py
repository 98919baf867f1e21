"""The hello: carriers, names, cycles, presence, and a peer that talks nonsense."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from midge.cbor import dumps
from midge.errors import MidgeError
from tools.kit.packets import frame
from tools.sim.mesh import Mesh


def test_a_child_falls_back_to_its_second_carrier_and_returns_to_its_first(mesh):
    root, esp = mesh.add("root"), mesh.add("esp")
    serial, udp = mesh.join(esp, root), mesh.join(esp, root, udp=True)
    mesh.start()
    inbox, used = root.listen("a"), []
    for number in range(300):
        serial.weather.cut = 50 <= number < 200
        esp.publish("a", b"%d" % number)
        mesh.run(100)
        if esp.spool().link not in [None, *used[-1:]]:
            used.append(esp.spool().link)
    assert used == [serial.child.link, udp.child.link, serial.child.link]
    assert inbox.payloads == [b"%d" % number for number in range(300)]


@pytest.mark.parametrize("count", [1, 2, 3, 5])
@pytest.mark.parametrize("seed", range(3))
def test_a_cycle_is_reported_and_broken_in_one_place(count, seed):
    mesh = Mesh(seed)
    sites = [mesh.add(f"n{number}") for number in range(count)]
    for number, site in enumerate(sites):
        mesh.join(site, sites[number - 1])
    for site in sites:
        site.boot()
    mesh.run(120000)
    assert any("cycle" in line for site in sites for line in site.log)
    assert sum(not site.spool().online for site in sites) == 1
    inboxes = [site.listen("a") for site in sites]
    mesh.run(1000)
    sites[0].publish("a", b"once")
    mesh.run(20000)
    assert [inbox.payloads for inbox in inboxes] == [[b"once"]] * count


def test_a_second_board_of_the_same_name_is_refused_once_and_keeps_its_messages(mesh):
    root, first, second = mesh.add("root"), mesh.add("shed"), mesh.add("shed")
    mesh.join(first, root)
    mesh.join(second, root, delay_ms=50)
    for site in mesh.sites:
        site.boot()
    inbox = root.listen("a")
    second.publish("a", b"kept")
    mesh.run(60000)
    assert [len(root.log), len(second.log), inbox.payloads] == [1, 1, []]
    assert "another board of that name" in root.log[0] and "rename" in second.log[0]
    first.cut_power()
    assert mesh.run(20000, lambda: inbox.payloads == [b"kept"])


def test_a_key_lets_a_board_use_only_its_own_name(mesh):
    root, shed = mesh.add("root"), mesh.add("shed")
    mesh.join(shed, root, udp=True)
    root.boot()
    shed.boot()
    shed.broker.node.name = "barn"
    mesh.run(5000)
    assert "its key belongs to another name" in root.log[0]
    assert root.spool("barn") is None


def test_the_root_knows_who_is_online_and_can_forget_a_child(mesh, chain):
    root, esp, pico = chain(3)
    assert root.retained("$SYS/mesh/presence/pico") == b"online esp"
    downlinks = esp.spool("pico").connection._owner
    with pytest.raises(MidgeError, match="connected"):
        downlinks.forget(b"pico")
    pico.cut_power()
    mesh.run(8000)
    assert root.retained("$SYS/mesh/presence/pico") == b"offline esp"
    esp.attempt(lambda: downlinks.forget(b"pico"))
    mesh.run(1000)
    assert root.retained("$SYS/mesh/presence/pico") is esp.spool("pico") is None


def test_a_parent_learns_when_a_child_has_handed_over_its_backlog(mesh, chain):
    root, esp = chain(2)
    root.cut_power()
    for _ in range(500):
        esp.publish("a", bytes(64))
    root.boot()
    assert mesh.run(
        20000, lambda: root.spool("esp").connection and root.spool("esp").connection.is_drained
    )
    assert esp.spool().backlog.count == 0


values = st.recursive(
    st.integers(-1, 2**64 - 1) | st.binary(max_size=4) | st.sampled_from([None, "x", 1.5, b"a"]),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=8,
)
kinds = "hello", "join", "welcome", "news", "refused", "filter", "sweep", "offer", "ask", "drained"
controls = st.builds(
    lambda kind, fields: frame(0xF0, dumps([kind, *fields])),
    st.sampled_from(kinds),
    st.lists(values, max_size=3),
)
publishes = st.builds(
    lambda stamp: frame(0x32, b"\0\1z\0\1%c\x7f\0%c%s" % (len(stamp) + 3, len(stamp), stamp)),
    st.binary(max_size=4) | st.binary(min_size=28, max_size=32),
)


@settings(max_examples=150)
@given(controls | publishes | st.builds(frame, st.integers(0, 255), st.binary()), st.booleans())
def test_nonsense_from_a_peer_costs_at_most_the_connection(nonsense, upward):
    mesh = Mesh()
    root, esp = mesh.add("root", 16), mesh.add("esp", 16)
    mesh.join(esp, root)
    mesh.start()
    inbox = root.listen("a")
    sender, peer = (esp, esp.spool().connection) if upward else (root, root.spool("esp").connection)
    sender.attempt(lambda: peer.send(nonsense))
    mesh.run(100)
    esp.publish("a", b"after")
    mesh.run_until_quiet()
    assert inbox.payloads == [b"after"]
