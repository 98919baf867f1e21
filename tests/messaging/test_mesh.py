"""Messaging across links: three whole nodes in simulated time, two of them two hops apart."""

import pytest

from midge import MidgeError
from tools.sim.mesh import Mesh

LARGE = bytes(range(256)) * 24


@pytest.fixture
def mesh():
    mesh = Mesh()
    mesh.root = mesh.add("root", messaging=True)
    mesh.left = mesh.add("left", queues=[{"name": "jobs", "exclusive": False, "window": 2}])
    mesh.right = mesh.add("right", messaging=True)
    mesh.join(mesh.left, mesh.root)
    mesh.cable = mesh.join(mesh.right, mesh.root)
    mesh.start()
    return mesh


def consume(site, text, callback=None, **options):
    heard = []

    def take(message):
        heard.append(message)
        if callback:
            callback(message)

    site.attempt(lambda: site.broker.messaging.subscribe(text, take, **options))
    site.mesh.run(3000)
    return heard


def numbers(messages):
    return [int(message.payload) for message in messages]


def depth(mesh):
    return mesh.left.broker.messaging.queues.find(b"$queue/jobs").backlog.count


def test_a_message_for_a_queue_elsewhere_waits_out_an_outage(mesh):
    mesh.cable.weather.cut = True
    mesh.run(20_000)
    mesh.right.publish("$queue/jobs", b"1")
    with pytest.raises(MidgeError, match="no queue"):
        mesh.right.publish("$queue/typo", b"2")
    mesh.right.boot()
    mesh.cable.weather.cut = False
    mesh.run_until_quiet()
    assert numbers(consume(mesh.left, "$queue/jobs")) == [1]


def test_requests_from_any_node_are_shared_among_responders_on_all(mesh):
    def serve(site):
        return consume(site, "$queue/jobs", lambda m: site.broker.messaging.reply(m, m.payload))

    served, answers = [serve(site) for site in mesh.sites], []
    for n in range(30):
        site = mesh.sites[n % 2 * 2]
        site.broker.messaging.request(
            "$queue/jobs", n, lambda m, n=n: answers.append((n, m.payload))
        )
        site.wake()
        mesh.run(400)
    mesh.run_until_quiet()
    assert answers == [(n, b"%d" % n) for n in range(30)]
    assert [len(heard) for heard in served] == [10, 10, 10]
    assert depth(mesh) == 0


def test_what_a_lost_consumer_held_goes_to_another(mesh):
    lost = consume(mesh.right, "$queue/jobs", auto_ack=False)
    for n in range(2):
        mesh.root.publish("$queue/jobs", b"%d" % n)
    mesh.run(1000)
    other = consume(mesh.root, "$queue/jobs")
    mesh.run(60_000)
    assert (numbers(lost), other) == ([0, 1], [])  # slow is not lost
    mesh.right.cut_power()
    mesh.run(30_000)
    assert [(m.topic, m.payload, m.redeliveries) for m in other] == [
        ("$queue/jobs", b"0", 1),
        ("$queue/jobs", b"1", 1),
    ]
    assert depth(mesh) == 0


@pytest.mark.parametrize("outage_ms", [300, 8000, 40_000])
def test_a_consumer_carries_on_after_an_outage(mesh, outage_ms):
    heard = consume(mesh.right, "$queue/jobs")
    for n in range(20):
        mesh.left.publish("$queue/jobs", b"%d" % n)
    mesh.run(1000, lambda: len(heard) > 5)
    mesh.cable.weather.cut = True
    mesh.run(outage_ms)
    mesh.cable.weather.cut = False
    mesh.run(60_000)
    assert set(numbers(heard)) == set(range(20)) and depth(mesh) == 0


def test_a_large_message_is_lent_rejected_and_read_from_afar(mesh):
    mesh.root.publish("$queue/jobs", LARGE)
    rejected = consume(mesh.right, "$queue/jobs", lambda message: message.reject())
    dead = consume(mesh.root, "$queue/dead")
    mesh.run(5000)
    assert [m.payload for m in rejected] == [m.payload for m in dead] == [LARGE]


def test_state_surveys_endpoints_and_replay_reach_other_nodes(mesh):
    mesh.left.publish("tank/level", b"7", retain=True)
    mesh.right.attempt(lambda: mesh.right.broker.messaging.record("door"))
    mesh.run_until_quiet()
    assert numbers(consume(mesh.right, "$get/tank/+")) == [7]
    latest, endpoint = consume(mesh.right, "$latest/door"), consume(mesh.right, "$endpoint/e/door")
    mesh.left.publish("door", b"1")
    mesh.run_until_quiet()
    replayed = consume(mesh.right, "$replay/all/door")
    assert numbers(latest) == numbers(endpoint) == numbers(replayed) == [1]

    for site in mesh.sites:
        consume(site, "$new/who", lambda m, site=site: site.broker.messaging.reply(m, site.name))
    answers = []
    mesh.right.attempt(lambda: mesh.right.broker.messaging.survey("who", b"", answers.append))
    mesh.run(2000)
    assert answers.pop() is None
    assert sorted(m.payload for m in answers) == [b"left", b"right", b"root"]


def chain(**weather):
    """Return the two ends of a chain of three nodes."""
    mesh = Mesh()
    top, middle, bottom = mesh.add("top"), mesh.add("middle"), mesh.add("bottom", messaging=True)
    mesh.join(middle, top, **weather)
    mesh.cable = mesh.join(bottom, middle, **weather)
    mesh.start()
    return top, bottom


def get(site, text, within_ms):
    values, ends = {}, []
    site.attempt(
        lambda: site.broker.messaging.subscribe(
            f"$get/{text}", lambda m: values.update({m.topic: m.payload}), on_end=ends.append
        )
    )
    site.mesh.run(within_ms, lambda: ends)
    assert ends == [len(values)]
    return values


@pytest.mark.parametrize(("weather", "within_ms"), [({}, 900), ({"baud": 9600}, 29_000)])
def test_get_waits_as_long_as_the_links_need(weather, within_ms):
    top, bottom = chain(**weather)
    services = [len(site.broker.node.hooks.services) for site in top.mesh.sites]
    for fill in b"ab":  # the second time, there are stale copies below
        values = {f"s/{n}": bytes([fill]) * 100 for n in range(40)}
        for topic, value in values.items():
            top.publish(topic, value, retain=True)
        assert get(bottom, "s/+", within_ms) == values
        top.mesh.run_until_quiet()
    assert get(bottom, "none", within_ms) == {}
    assert [len(site.broker.node.hooks.services) for site in top.mesh.sites] == services


def test_get_says_so_when_it_stops_waiting():
    top, bottom = chain(baud=9600)
    for n in range(60):
        top.publish(f"s/{n}", b"x" * 800, retain=True)
    assert 0 < len(get(bottom, "s/+", 32_000)) < 60
    assert any("too busy" in line for line in bottom.log)


def test_get_answers_from_its_own_node_when_the_link_fails():
    top, bottom = chain()
    bottom.publish("s/1", b"here", retain=True)
    top.mesh.cable.weather.cut = True
    assert get(bottom, "s/+", 29_000) == get(bottom, "s/+", 100) == {"s/1": b"here"}


def test_a_log_elsewhere_may_record_what_is_sent_to_a_queue(mesh):
    mesh.root.attempt(lambda: mesh.root.broker.messaging.record("$queue/>"))
    mesh.run_until_quiet()
    mesh.left.publish("$queue/jobs", b"1")
    mesh.run_until_quiet()
    assert numbers(consume(mesh.root, "$replay/all/$queue/jobs")) == [1]
