"""While the uplink is up, the parent's commit stands in for the board's, and bursts wait in RAM."""

import pytest

from tests.store.test_format_2 import fail_reads
from tools.sim.mesh import Sensor

PICO_W = {"send_bytes": 256, "window": 8, "topic_aliases": 4}


def readings(numbers, topic="tank"):
    return [(topic, b"%064d" % number) for number in numbers]


def payloads(numbers):
    return [payload for _, payload in readings(numbers)]


@pytest.fixture(params=[2048, 0], ids=["in runs", "singly"])
def site(mesh, chain, request):
    limits = PICO_W | {"burst_bytes": request.param}
    root, board = chain(2, limits=limits, uplink={"export": ["tank/#"]})
    root.listen("tank/#", durable=True)
    mesh.run_until_quiet(4000)
    acknowledged = []
    return root, board, Sensor(board, acknowledged.append), acknowledged


def received(root):
    return root.inboxes["inbox 0"].payloads


@pytest.mark.parametrize("burst", [1, 10])
def test_a_message_is_acknowledged_once_the_parent_has_it_with_no_write(mesh, site, burst):
    root, board, sensor, acknowledged = site
    programs = board.flash.programs
    for start in range(0, 60, burst):
        sensor.publish(readings(range(start, start + burst)))
        mesh.run(1)
        assert len(acknowledged) == start
        mesh.run(100 * burst)
    assert acknowledged == received(root) == payloads(range(60))
    assert board.flash.programs == programs


@pytest.mark.parametrize("lost", ["message", "answer"])
@pytest.mark.parametrize("power_fails", [False, True])
def test_without_an_answer_it_is_stored_in_a_moment_and_arrives_once(mesh, site, lost, power_fails):
    root, board, sensor, acknowledged = site
    end = mesh.cables[0].parent if lost == "message" else mesh.cables[0].child
    feed, end.feed = end.feed, None
    sensor.publish(readings(range(5)))
    mesh.run(600)
    assert acknowledged == payloads(range(5))
    end.feed = feed
    if power_fails:
        board.boot()
    mesh.run_until_quiet()
    assert received(root) == payloads(range(5))


@pytest.mark.parametrize("cut_ms", range(30, 170, 20))
def test_a_burst_whose_link_fails_part_way_arrives_once(mesh, site, cut_ms):
    root, board, sensor, acknowledged = site
    sensor.publish(readings(range(16)))
    mesh.run(cut_ms)
    mesh.cables[0].weather.cut = True
    mesh.run(600)
    assert acknowledged == payloads(range(16))
    mesh.cables[0].weather.cut = False
    if cut_ms % 40 > 10:
        board.boot()
    mesh.run_until_quiet()
    assert received(root) == acknowledged


@pytest.mark.parametrize("qos", [0, 1])
def test_the_forecast_of_an_outage_counts_what_was_not_stored(mesh, site, qos):
    _, board, sensor, _ = site
    sensor.publish(readings(range(8)), qos)
    traffic = board.broker.node.router.neighbours[0].traffic
    assert (traffic.count, traffic.payload_bytes, traffic.topic_bytes) == (8, 8 * 64, 8 * 4)


def test_what_has_to_be_stored_overtakes_nothing(mesh, site):
    root, board, sensor, acknowledged = site
    sensor.publish(readings([0, 1]))
    board.publish("tank", payloads([2])[0])
    mesh.run(1000)
    sensor.publish(readings([3]) + readings([4], "not/exported") + readings([5]))
    mesh.run_until_quiet()
    assert acknowledged == payloads([0, 1, 3, 4, 5])
    assert received(root) == payloads([0, 1, 2, 3, 5])


def test_a_message_that_a_local_session_needs_is_stored_first(mesh, site):
    _, board, sensor, acknowledged = site
    board.listen("tank", durable=True)
    mesh.run_until_quiet()
    mesh.cables[0].parent.feed = None
    sensor.publish(readings([0]))
    mesh.run(5)
    assert acknowledged == payloads([0])


def test_a_clean_stop_stores_and_acknowledges_what_was_sent_ahead(mesh, site):
    root, board, sensor, acknowledged = site
    mesh.cables[0].weather.cut = True
    sensor.publish(readings(range(3)))
    board.broker.close()
    assert acknowledged == payloads(range(3))
    mesh.cables[0].weather.cut = False
    board.boot()
    mesh.run_until_quiet()
    assert received(root) == acknowledged


def test_a_board_whose_boot_id_repeats_loses_nothing(mesh, site):
    root, board, sensor, _ = site
    boot = board.broker.node.clock.boot
    for number in range(40):
        sensor.publish(readings([number]))
        mesh.run(100)
    board.boot()
    board.broker.node.clock.boot = boot
    board.publish("tank", payloads([40])[0])
    mesh.run_until_quiet()
    assert received(root) == payloads(range(41))


def test_bursts_of_direct_messages_write_nothing(mesh, site):
    root, board, sensor, _ = site
    programs = board.flash.programs
    burst = [(f"tank/north/level/{number:03}", b"21.50") for number in range(100)]
    for _ in range(4):
        sensor.publish(burst, 0)
        mesh.run(1000)
    assert (len(received(root)), board.flash.programs) == (400, programs)


def test_a_burst_that_dies_with_the_link_is_counted(mesh, site):
    _, board, sensor, _ = site
    mesh.cables[0].weather.cut = True
    sensor.publish([("tank", b"%030d" % number) for number in range(100)], 0)
    mesh.run(8000)
    assert 20 < board.broker.node.monitor.counters["dropped/link_down"] < 100


@pytest.mark.parametrize("power_fails_early", [False, True])
def test_what_was_in_an_unreadable_segment_is_not_taken_for_a_repeat(mesh, site, power_fails_early):
    root, board, sensor, acknowledged = site
    mesh.cables[0].weather.cut = True
    sensor.publish(readings(range(3)))  # These are sent ahead, and then stored.
    mesh.run(8000)
    log = board.broker.node.store.log
    bad = {log.order[-1]}
    for number in range(3, 120):
        sensor.publish(readings([number]))
        mesh.run(10)
    fail_reads(board, bad)
    mesh.cables[0].weather.cut = False
    while len(received(root)) < (3 if power_fails_early else 60):
        mesh.run(5)
    bad.clear()
    board.boot()
    mesh.run_until_quiet()
    assert sorted(received(root)) == acknowledged == payloads(range(120))


def test_a_rescued_message_is_beyond_every_mark_and_undoes_no_newer_value(mesh, site):
    root, board, sensor, _ = site
    mesh.cables[0].weather.cut = True
    mesh.run(8000)
    board.publish("tank/valve", b"open", retain=True)
    bad = {board.broker.node.store.log.order[-1]}
    for payload in payloads(range(120)):
        board.publish("tank", payload)
    board.publish("tank/valve", b"shut", retain=True)
    fail_reads(board, bad)
    mesh.cables[0].weather.cut = False
    while len(received(root)) < 60:
        mesh.run(100)
    mesh.run(10_000)
    for number in range(120, 220):  # These raise the parent's mark, and leave no record.
        sensor.publish(readings([number]))
        mesh.run(30)
    bad.clear()
    board.boot()
    mesh.run_until_quiet()
    assert sorted(received(root)) == [*payloads(range(220)), b"open", b"shut"]
    assert root.retained("tank/valve") == board.retained("tank/valve") == b"shut"
