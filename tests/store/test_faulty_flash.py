"""Segments that are misplaced, partly blank or partly unreadable, and lost erase counts."""

from struct import pack
from unittest.mock import DEFAULT, patch

import pytest

from midge.errors import StoreError
from midge.store.log import HEADER_BYTES
from midge.store.rows import place_in
from tests.store.test_format_2 import TOPICS, UPLINK, block, fail_reads, readings, with_backlog
from tests.store.test_store import receive
from tools.flash.nor import BLOCK_BYTES, ERASED_BLOCK
from tools.kit.packets import FOREVER, PUBACK, connect, publish
from tools.kit.rig import Rig


def put(rig, index, data, offset=0):
    at = index * BLOCK_BYTES + offset
    rig.flash.memory[at : at + len(data)] = data


def churn(rig, rounds):
    receive(rig, b"busy", b"churn")
    for _ in range(rounds):
        for _ in range(20):
            rig.broker.publish("churn", bytes(900))
        assert len(receive(rig, b"busy")) == 20


def test_an_erase_count_that_a_cut_has_taken_does_not_become_a_debt():
    rig = Rig(24, uplink=UPLINK)
    for index in rig.node.store.log.free:
        put(rig, index, pack("<ii", 5000, ~5000), 16)

    def report(count):
        rig.power_cycle()
        for value in readings(count, 100):
            rig.turn(1000)
            rig.broker.publish(TOPICS[0], value, 0)
        rig.wait(5)

    report(100)
    put(rig, rig.node.store.log.free[0], ERASED_BLOCK)
    report(100)
    report(10)
    assert rig.node.backlogs(b"U")[0].count == 210


@pytest.mark.parametrize("place", [0, 4, -1])
@pytest.mark.parametrize("copied", [0, 1, -2, -1])
def test_a_segment_that_is_overwritten_with_another_is_reported_once(place, copied):
    values = readings(300, 100)
    rig = with_backlog(values)
    order = rig.node.store.log.order
    put(rig, order[place], block(rig, order[copied]))
    rig.power_cycle()
    assert rig.counters == ({} if place == copied else {"store/damaged": 1})
    rig.broker.publish(TOPICS[0], b"later")
    rig.power_cycle()
    *received, last = receive(rig, b"away")
    assert received == sorted(set(received)) and len(received) > 300 - 36 and last == b"later"
    assert not rig.counters


def test_segments_may_change_places_or_be_there_twice():
    values = readings(300, 100)
    rig = with_backlog(values)
    log = rig.node.store.log
    first, middle, head = log.order[0], log.order[4], log.order[-1]
    for index, data in (first, block(rig, head)), (head, block(rig, first)):
        put(rig, index, data)
    put(rig, log.free[0], block(rig, middle))
    rig.power_cycle()
    assert rig.node.backlogs(b"S")[0].count == 300
    assert receive(rig, b"away") == values and not rig.counters


@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
@pytest.mark.parametrize("count", [300, 1500])  # Then a start checks it only later.
def test_a_blank_page_that_starts_where_a_record_does_is_reported(filler, count):
    rig = with_backlog(readings(count, 100), 100)
    log = rig.node.store.log
    put(rig, log.order[4], filler * 256, [at for at, _ in log.records(log.order[4])][9])
    for expected in {"store/damaged": 1}, {}:
        rig.power_cycle()
        rig.run_until_idle()
        assert rig.counters == expected
    assert count - 36 < rig.node.backlogs(b"S")[0].count == len(receive(rig, b"away")) < count


@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
def test_a_finished_segment_that_has_lost_its_end_is_not_taken_for_a_power_cut(filler):
    rig = with_backlog(readings(300, 100))
    put(rig, rig.node.store.log.order[4], filler * 2048, 2048)
    rig.power_cycle()
    assert rig.counters == {"store/damaged": 1}


@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
@pytest.mark.parametrize("place", [1, 4, -2])
@pytest.mark.parametrize("record", [0, 9, -1])
def test_a_segment_that_is_blank_from_the_end_of_a_record_on_is_reported_once(
    filler, place, record
):
    rig = with_backlog(readings(300, 100))
    log = rig.node.store.log
    start = [at for at, _ in log.records(log.order[place])][record]
    put(rig, log.order[place], filler * (BLOCK_BYTES - start), start)
    for expected in {"store/damaged": 1}, {}:
        rig.power_cycle()
        rig.run_until_idle()
        assert rig.counters == expected
    assert 300 - 40 < rig.node.backlogs(b"S")[0].count == len(receive(rig, b"away")) < 300


@pytest.mark.parametrize("failing", range(1, 14))
def test_a_checkpoint_that_is_given_up_is_not_taken_for_a_loss(failing):
    rig = with_backlog(readings(100, 100))
    for number in range(3):
        receive(rig, b"absent%d" % number, b"other")
    store = rig.node.store
    with patch.object(store.log, "append", wraps=store.log.append) as append:
        append.side_effect = [DEFAULT] * failing + [MemoryError]
        with pytest.raises(MemoryError):
            store.catalog.checkpoint()
    rig.broker.publish(TOPICS[0], b"later")
    rig.power_cycle()
    assert not rig.counters and len(receive(rig, b"away")) == 101


def test_an_unfinished_checkpoint_that_an_earlier_start_kept_is_not_missed():
    rig = with_backlog(readings(100, 100))
    log = rig.node.store.log
    log.close_head()
    log.reserve(0, checkpointing=True)
    log.mark_followed(log.order[-2])
    for _ in range(2):
        rig.power_cycle()
        assert not rig.counters


def test_a_segment_that_has_gone_back_to_an_earlier_version_is_reported():
    rig = with_backlog(readings(100, 100))
    index = rig.node.store.log.order[-1]
    earlier = block(rig, index)
    for value in readings(100, 100):
        rig.broker.publish(TOPICS[0], value)
    put(rig, index, earlier)
    rig.power_cycle()
    assert rig.counters == {"store/damaged": 1}


@pytest.mark.parametrize("place", [4, -1])
def test_a_segment_of_which_only_the_header_reads_costs_only_itself(place):
    values = readings(300, 100)
    rig = with_backlog(values)
    read, bad = rig.flash.readblocks, rig.node.store.log.order[place]

    def header_only(index, buffer, offset=0):
        if index == bad and offset + len(buffer) > HEADER_BYTES:
            raise OSError(5, "injected failure")
        read(index, buffer, offset)

    rig.flash.readblocks = header_only
    rig.power_cycle()
    assert rig.counters == {"store/unreadable": 1}
    rig.broker.publish(TOPICS[0], b"later")
    first = receive(rig, b"away")
    rig.flash.readblocks = read
    rig.power_cycle()
    assert sorted(first + receive(rig, b"away")) == [*values, b"later"]


def test_an_unreadable_segment_that_holds_nothing_stops_nothing():
    values = readings(300, 100)
    rig = with_backlog(values)
    fail_reads(rig, {rig.node.store.log.free[-1]})
    churn(rig, 6)
    assert receive(rig, b"away") == values and rig.counters == {"store/unreadable": 1}


def test_a_segment_that_fails_to_read_as_it_is_retired_holds_up_writes_only_meanwhile():
    rig, bad = with_backlog(readings(100)), set()
    log = rig.node.store.log
    log.doomed.append(log.free.pop())
    fail_reads(rig, bad)
    bad.update(log.doomed)
    with pytest.raises(StoreError):
        rig.broker.publish(TOPICS[0], b"refused")
    bad.clear()
    assert rig.broker.publish(TOPICS[0], b"later")


def test_a_window_in_flight_in_an_unreadable_segment_holds_up_nothing():
    values, bad = readings(300, 100), set()
    rig = with_backlog(values)
    rig.power_cycle(limits={"window": 8})
    peer = rig.connect(b"away", durable=True)
    first = peer.payloads()
    peer.hang_up()
    for value in values:
        rig.broker.publish(TOPICS[0], value)
    peer = rig.open()
    peer.acknowledges = False
    peer.send(connect(b"away", 5, False, 0, FOREVER))
    peer.hang_up()
    log, (backlog,) = rig.node.store.log, rig.node.backlogs(b"S")
    assert first == values and len(backlog.flight) == 8
    fail_reads(rig, bad)
    bad.update(log.order[place_in(log.bases, seq) - 1] for seq in backlog.flight)
    log.peek(log.order[0], 0, 8)  # The window of bytes read ahead forgets them.
    first = receive(rig, b"away")
    assert len(first) > 300 - 72
    bad.clear()
    rig.power_cycle()
    assert sorted(first + receive(rig, b"away")) == values


def test_a_segment_that_returns_to_a_closed_gap_brings_its_newest_values():
    rig, bad = Rig(32), set()
    receive(rig, b"away", b"a")
    receive(rig, b"busy", b"churn")
    for number in range(12):
        rig.broker.publish("a", b"%d" % number)
        if number == 0:
            rig.broker.publish("kept/changed", b"old", retain=True)
            rig.broker.publish("kept/deleted", b"old", retain=True)
        if number == 6:
            for topic, value in ("twice", b"old"), ("twice", b"new"), ("changed", b"new"):
                rig.broker.publish("kept/" + topic, value, retain=True)
            rig.broker.publish("kept/deleted", b"", retain=True)
            bad.add(rig.node.store.log.order[-1])
        rig.broker.publish("churn", bytes(1900))
    receive(rig, b"busy")
    fail_reads(rig, bad)
    rig.power_cycle()
    rig.node.store.compact()
    bad.clear()
    rig.power_cycle()
    assert receive(rig, b"reader", b"kept/#", durable=False) == [b"new", b"new"]


def test_a_value_can_be_deleted_while_its_segment_is_unreadable():
    rig, bad = with_backlog(readings(100, 100)), set()
    rig.broker.publish("pump", b"on", retain=True)
    bad.add(rig.node.store.log.order[-1])
    churn(rig, 1)
    fail_reads(rig, bad)
    rig.power_cycle()
    rig.broker.publish("pump", b"", retain=True)
    churn(rig, 8)
    bad.clear()
    rig.power_cycle()
    assert receive(rig, b"reader", b"pump", durable=False) == []


def test_a_qos_2_message_that_an_unreadable_head_refused_is_taken_when_it_comes_again():
    rig = with_backlog(readings(100, 100))
    sensor = rig.connect(b"sensor", durable=True)
    fail_reads(rig, {rig.node.store.log.order[-1]})
    assert sensor.publish(TOPICS[0].encode(), b"once", 2) is None
    rig.wait(1)
    assert rig.connect(b"sensor", durable=True).publish(TOPICS[0].encode(), b"once", 2) == 0
    assert receive(rig, b"away").count(b"once") == 1


def test_nothing_that_an_unreadable_head_refused_is_acknowledged():
    rig = with_backlog(readings(100, 100))
    sensors = [rig.connect() for _ in range(6)]
    fail_reads(rig, {rig.node.store.log.order[-1]})
    for sensor in sensors:
        sensor.connection.feed(publish(5, b"greenhouse/door", b"open", 1, False, 1))
    rig.wait(1)
    answers = [first >> 4 for sensor in sensors for first, _ in sensor.read()]
    assert answers.count(PUBACK) == receive(rig, b"away").count(b"open")


def test_a_head_that_returns_after_many_starts_loses_nothing():
    rig, bad, values = Rig(32, uplink=UPLINK), set(), readings(160, 100)
    receive(rig, b"away", b"greenhouse/#")
    for number, value in enumerate(values):
        if 45 <= number < 55:  # Each start skips some thousands of numbers.
            rig.power_cycle()
        if number == 55:
            bad.add(rig.node.store.log.order[-1])
            fail_reads(rig, bad)
            rig.power_cycle()
        rig.broker.publish(TOPICS[0], value)
    bad.clear()
    rig.power_cycle()
    assert sorted(receive(rig, b"away")) == values
