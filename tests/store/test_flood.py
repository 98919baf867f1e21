"""Compaction keeps up with a flood in short steps, and wears the flash little and evenly."""

from unittest.mock import Mock

from tests.store.test_format_2 import UPLINK
from tests.store.test_store import receive
from tools.kit import packets
from tools.kit.rig import Rig


def full_of_direct_messages(segments):
    rig = Rig(segments, uplink=UPLINK)
    while "dropped/gave_way" not in rig.counters:
        for _ in range(8):
            rig.broker.publish("reading", bytes(64), 0)
        rig.turn(1000)
    return rig


def test_a_guaranteed_flood_of_a_store_full_of_direct_messages_waits_for_no_pass():
    rig = full_of_direct_messages(317)
    sensor, compactor = rig.connect(), rig.node.store.compactor
    compactor.step = Mock(wraps=compactor.step)
    steps = []
    for _ in range(600):
        compactor.step.reset_mock()
        burst = [packets.publish(5, b"flood", bytes(64), 1, False, n) for n in range(1, 9)]
        sensor.connection.feed(b"".join(burst))
        rig.turn(50)
        assert [body[2:] for _, body in sensor.read()] == [b""] * 8
        steps.append(compactor.step.call_count)
    assert 0 < max(steps) <= 3


def test_no_more_gives_way_to_a_flood_than_it_needs():
    rig = full_of_direct_messages(64)
    for _ in range(27):
        for _ in range(40):
            assert rig.broker.publish("flood", bytes(64))
        rig.turn(50)
    assert rig.counters["dropped/gave_way"] < 1.25 * 27 * 40


def test_a_spool_that_turns_over_wears_its_blocks_evenly():
    rig = full_of_direct_messages(48)
    while sum(rig.flash.erases) < 48 * 60:
        for _ in range(4):
            rig.broker.publish("reading", bytes(900), 0)
        rig.turn(20_000)
        rig.run_until_idle()
    assert max(rig.flash.erases) < 60 * 1.25


def test_a_sparse_segment_between_full_ones_is_not_copied_again():
    rig = Rig(64)
    receive(rig, b"away", b"kept")
    receive(rig, b"busy", b"churn")
    for _ in range(4):
        for topic, count in ("kept", 110), ("churn", 80):
            for _ in range(count):
                rig.broker.publish(topic, bytes(100))
    receive(rig, b"busy")
    log = rig.node.store.log
    rig.node.store.compact()
    settled = log.order[:-4]
    rig.node.store.compact()
    assert log.order[: len(settled)] == settled and len(receive(rig, b"away")) == 440
