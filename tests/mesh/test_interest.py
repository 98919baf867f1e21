import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from midge.topics.covers import covers
from midge.topics.filters import filter_text
from tools.sim.mesh import Mesh

SILENT = {"export": []}


def asked(site, child="uplink"):
    """The filters that a neighbour has asked for, with their levels."""
    filters = site.broker.node.router.trie.filters(site.spool(child).id)
    return {compiled: level for compiled, _, level in filters if level and compiled[:1] != b"$"}


def texts(site, child="uplink"):
    return sorted(filter_text(compiled).decode() for compiled in asked(site, child))


def test_a_message_uses_only_the_links_towards_its_subscribers(mesh):
    root = mesh.add("root")
    left, right, idle = (mesh.add(name, uplink=SILENT) for name in ("left", "right", "idle"))
    cables = [mesh.join(site, root) for site in (left, right, idle)]
    mesh.start()
    inbox = right.listen("wanted/*")
    mesh.run_until_quiet()
    left.publish("wanted/x", bytes(1500))
    left.publish("unwanted", bytes(1500))
    mesh.run_until_quiet()
    assert inbox.payloads == [bytes(1500)]
    sent = [(c.child.wire.bytes_sent // 1500, c.parent.wire.bytes_sent // 1500) for c in cables]
    assert sent == [(1, 0), (0, 1), (0, 0)]


def test_interest_is_merged_on_the_way_down_and_withdrawn_with_its_last_subscriber(mesh, chain):
    root, esp, pico = chain(3, uplink=SILENT)
    narrow, again = root.listen("a/b", "a/+/c", "z"), esp.listen("z")
    mesh.run_until_quiet()
    assert texts(pico) == ["a/+/c", "a/b", "z"]
    wide = esp.listen("a/#")
    mesh.run_until_quiet()
    assert texts(pico) == ["a/#", "z"]
    for inbox, left in (wide, ["a/+/c", "a/b", "z"]), (narrow, ["z"]), (again, []):
        inbox.cancel()
        mesh.run_until_quiet()
        assert texts(pico) == left


@pytest.mark.parametrize("wide", ["#", "+/valve", "c*/valve", "cmd/#"])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_watcher_hides_no_filter_from_the_root(mesh, chain, wide, depth):
    sites = chain(3)
    sites[2].listen("cmd/valve")
    sites[depth].listen(wide, durable=True)
    mesh.run_until_quiet()
    assert texts(sites[0], "esp") == sorted([wide, "cmd/valve"])


def test_a_clean_filter_does_not_hide_a_durable_one(mesh, chain):
    root, esp = chain(2, uplink=SILENT)
    root.listen("a/#")
    root.listen("a/b", durable=True)
    mesh.run_until_quiet()
    assert texts(esp) == ["a/#", "a/b"]
    mesh.cables[0].weather.cut = True
    esp.boot()
    assert texts(esp) == ["a/b"]


@pytest.mark.parametrize("newest_leaves_first", [False, True])
def test_a_crowded_filter_has_the_level_of_its_keenest_subscriber(mesh, chain, newest_leaves_first):
    root, esp = chain(2, uplink=SILENT)
    crowd = []

    def check():
        mesh.run_until_quiet()
        assert asked(esp).get(b"alarm", 0) == max((level for _, level in crowd), default=0)

    for level in [1] * 40 + [2, 1, 2, 3, 3, 2] + [1] * 40:
        crowd.append((root.listen("alarm", durable=level == 3, qos=int(level > 1)), level))
        check()
    while crowd:
        crowd.pop(-1 if newest_leaves_first else 0)[0].cancel()
        check()


def test_a_subscriber_may_lower_the_level_of_a_crowded_filter(mesh, chain):
    root, esp = chain(2, uplink=SILENT)
    inbox, *_ = [root.listen("alarm", qos=0) for _ in range(40)]
    for qos, level in (0, 1), (1, 2), (0, 1):
        inbox.subscribe(b"alarm", qos)
        mesh.run_until_quiet()
        assert asked(esp) == {b"alarm": level}


def test_a_durable_filter_that_ended_during_an_outage_is_withdrawn(mesh, chain):
    root, esp = chain(2)
    inbox = esp.listen("a", durable=True)
    mesh.run_until_quiet()
    root.cut_power()
    inbox.cancel()
    root.boot()
    mesh.run_until_quiet()
    assert texts(root, "esp") == []


def test_no_message_is_missed_while_a_wide_filter_comes_and_goes(mesh, chain):
    root, esp = chain(2, uplink=SILENT)
    inbox = root.listen("a/b")
    mesh.run_until_quiet()
    for number in range(600):
        if number % 200 == 0:
            wide = root.listen("a/#")
        elif number % 200 == 100:
            wide.cancel()
        esp.publish("a/b", b"%d" % number)
        mesh.run(1)
    mesh.run_until_quiet()
    assert inbox.payloads == [b"%d" % number for number in range(600)]


def test_a_new_filter_precedes_a_direct_request_at_every_hop(mesh, chain):
    root, _, pico = chain(3)
    root.broker.subscribe("ask", lambda _: root.broker.publish("$inbox/me/1", b"reply", 0))
    inbox = pico.listen("$inbox/me/#")
    pico.publish("ask", b"", 0)
    mesh.run_until_quiet()
    assert inbox.payloads == [b"reply"]


def test_two_hundred_filters_at_once_all_arrive(mesh, chain):
    root, esp = chain(2)
    filters = sorted(f"room/{number}/+" for number in range(200))
    esp.listen(*filters)
    mesh.run_until_quiet()
    assert texts(root, "esp") == filters


filters = st.builds(
    lambda levels, last: "/".join([*levels, last]),
    st.lists(st.sampled_from(["a", "ab", "a*", "+"]), max_size=2),
    st.sampled_from(["a", "ab", "a*", "+", "#", ">"]),
)


@settings(max_examples=60)
@given(st.lists(st.tuples(filters, st.integers(1, 3), st.booleans()) | st.integers(0), max_size=14))
def test_a_child_always_holds_a_smallest_cover_of_its_parents_filters(changes):
    mesh = Mesh()
    root, esp = mesh.add("root"), mesh.add("esp", uplink=SILENT)
    mesh.join(esp, root)
    mesh.start()
    inboxes = []
    for change in changes:
        if isinstance(change, tuple):
            text, level, pause = change
            inboxes.append((root.listen(text, durable=level == 3, qos=int(level > 1)), level))
            mesh.run(100 * pause)
        elif inboxes:
            inboxes.pop(change % len(inboxes))[0].cancel()
    mesh.run_until_quiet()
    trie, told = root.broker.node.router.trie, asked(esp).items()
    wanted = {(entry[0], level) for inbox, level in inboxes for entry in trie.filters(inbox.id)}
    assert set(told) <= wanted
    for narrow, level in wanted:
        assert any(covers(wide, narrow) and held >= level for wide, held in told)
    for narrow, level in told:
        wider = [wide for wide, held in told if held >= level and not covers(narrow, wide)]
        assert not any(covers(wide, narrow) for wide in wider)
