"""Repeats, summaries, segments that vanish or cannot be read, and the way from format 1."""

import random
import shutil
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from midge.errors import StoreError
from midge.store.room import readings_that_fit
from midge_host.cli.commands.store import command
from tests.store.test_store import receive, running
from tools.flash.nor import BLOCK_BYTES, ERASED_BLOCK
from tools.kit.rig import Rig

UPLINK = {"via": [], "export": ["#"]}
TOPICS = [f"greenhouse/bed{number}/moisture" for number in range(4)]


def readings(count, size=5):
    return [b"%*d" % (size, number) for number in range(count)]


def publish(rig, values, **options):
    for number, value in enumerate(values):
        rig.turn(60_000)
        if not rig.broker.publish(TOPICS[number % 4], value, **options):
            return number
    return len(values)


def with_backlog(values, blocks=32, **options):
    rig = Rig(blocks)
    receive(rig, b"away", b"greenhouse/#")
    assert publish(rig, values, **options) == len(values)
    rig.run_until_idle()
    return rig


def spooled(rig):
    (spool,) = rig.node.backlogs(b"U")
    cursor = rig.node.store.cursor(0)
    while record := cursor.read(spool.newest):
        if spool.options_in(record, cursor.seq) >= 0:
            yield rig.node.store.message_at(cursor.seq).own()


def fail_reads(rig, bad):
    """Make the blocks in a set unreadable for as long as they are in it."""
    read = rig.flash.readblocks

    def unless_bad(block, buffer, offset=0):
        if block in bad:
            raise OSError(5, "injected failure")
        read(block, buffer, offset)

    rig.flash.readblocks = unless_bad


def block(rig, index):
    return rig.flash.memory[index * BLOCK_BYTES : (index + 1) * BLOCK_BYTES]


@pytest.mark.parametrize(("segments", "size", "least"), [(32, 5, 4500), (187, 100, 5500)])
def test_a_spool_keeps_as_many_readings_as_is_estimated(segments, size, least):
    rig = Rig(segments, uplink=UPLINK)
    count = publish(rig, readings(9000, size))
    assert least < count == pytest.approx(readings_that_fit(segments, size), rel=0.02)
    rig.broker.publish("mode", "auto", retain=True)
    assert receive(rig, b"reader", b"mode", durable=False) == [b"auto"]


@pytest.mark.parametrize("quota", [{}, {"quota": 1 << 20}])
def test_a_full_spool_of_direct_messages_keeps_the_newest(quota):
    rig, values = Rig(64, uplink=UPLINK | quota), readings(6000, 100)
    publish(rig, values, qos=0)
    kept = [message.payload for message in spooled(rig)]
    assert len(kept) > 1400 and kept == values[-len(kept) :]


def test_a_repeat_keeps_its_own_time_number_and_flags():
    rig, chance, sent = Rig(64, uplink=UPLINK), random.Random(0), []
    for number in range(1500):
        rig.turn(chance.choice((0, 1000, 60_000, 70_000_000 * (number % 50 == 0))))
        if number in (400, 900):
            rig.broker.set_time(1_800_000_000 + number)
        rig.node.store.log.seq += chance.choice((0, 0, 0, 0, 300))
        topic, value = chance.choice(TOPICS), b"%d" % number * chance.choice((0, 1, 1, 90))
        qos, retain = chance.choice((1, 1, 1, 2)), bool(value) and number % 7 == 0
        rig.broker.publish(topic, value, qos=qos, retain=retain)
        moment = rig.node.store.last_seq(), rig.node.clock.uptime, rig.node.clock.date()
        sent.append((topic.encode(), value, qos, retain, *moment))
    for _ in range(2):
        found = [
            (m.topic, m.payload, m.qos, m.retain, m.seq, m.uptime, m.date) for m in spooled(rig)
        ]
        assert found == sent
        rig.node.store.compact()
        rig.power_cycle()


@pytest.mark.parametrize("size", [256 << 10, 64 << 20])  # The second has segments of 256 KiB.
def test_repeats_outlive_their_templates(tmp_path, size):
    values = readings(3000)
    with running(tmp_path, size) as rig:
        peer = rig.connect(b"picky", durable=True)
        peer.subscribe(b"greenhouse/#")
        peer.hang_up()
        publish(rig, values)
        (backlog,) = rig.node.backlogs(b"S")
        for number in range(2500):
            assert backlog.next(1)
            if number % 250 != 99:
                backlog.release(backlog.cursor.seq)
        weight = backlog.size
        rig.node.store.compact()
    with running(tmp_path, size) as rig:
        assert rig.node.backlogs(b"S")[0].size == weight
        assert receive(rig, b"picky") == values[99:2500:250] + values[2500:]
        assert not rig.counters


@pytest.mark.parametrize("retain", [False, True])
def test_a_start_reads_few_records_and_finds_the_same_totals(retain):
    values = readings(9000)
    rig = with_backlog(values, 100, retain=retain)
    (before,), size = rig.node.backlogs(b"S"), rig.node.store.retained.size
    with pytest.MonkeyPatch.context() as patch:
        log = type(rig.node.store.log)
        reads = Mock(wraps=log.read)
        patch.setattr(log, "read", lambda *arguments: reads(*arguments))
        rig.power_cycle()
    (after,) = rig.node.backlogs(b"S")
    assert reads.call_count < 1200
    assert (after.count, after.size, rig.node.store.retained.size) == (9000, before.size, size)
    assert sorted(receive(rig, b"reader", b"#", durable=False)) == values[-4:] * retain
    assert receive(rig, b"away") == values


def test_damage_that_a_start_passes_over_is_reported_soon_after():
    rig = with_backlog(readings(1500, 100), 100)
    rig.flash.memory[rig.node.store.log.order[5] * BLOCK_BYTES + 2000] ^= 1
    rig.power_cycle()
    rig.run_until_idle()
    assert rig.counters == {"store/damaged": 1}


def test_a_deleted_value_stays_deleted_while_a_backlog_holds_the_old_one():
    rig = with_backlog(readings(1000), retain=True)
    rig.connect(b"away", durable=True).connection.close()
    for topic in TOPICS:
        rig.broker.publish(topic, b"", qos=0, retain=True)
    rig.wait(5)
    rig.node.store.compact()
    for index in rig.node.store.log.order:  # Without summaries, every old value is read again.
        rig.flash.memory[(index + 1) * BLOCK_BYTES - 9] ^= 1
    rig.power_cycle()
    assert receive(rig, b"reader", b"#", durable=False) == []


@pytest.mark.parametrize("filler", [bytes(BLOCK_BYTES), ERASED_BLOCK, bytes(range(256)) * 16])
@pytest.mark.parametrize("rounds", [0, 3, 12])
def test_any_segment_that_is_overwritten_is_reported_once(filler, rounds):
    rig = with_backlog(readings(10 + 25 * rounds, 100))
    receive(rig, b"busy", b"churn")
    for _ in range(rounds):
        for _ in range(20):
            rig.broker.publish("churn", bytes(900))
        receive(rig, b"busy")
    for index in rig.node.store.log.order:
        image = bytearray(rig.flash.snapshot())
        image[index * BLOCK_BYTES : (index + 1) * BLOCK_BYTES] = filler
        life = Rig(32, image=bytes(image))
        assert life.counters == {"store/damaged": 1}, index
        life.power_cycle()
        assert not life.counters


def test_check_reports_a_zeroed_segment(tmp_path):
    with running(tmp_path / "store") as rig:
        receive(rig, b"away", b"greenhouse/#")
        publish(rig, readings(300, 100))
        order = list(rig.node.store.log.order)
    for index in order:
        folder = shutil.copytree(tmp_path / "store", tmp_path / str(index))
        (folder / f"{index:05d}.seg").write_bytes(bytes(BLOCK_BYTES))
        result = CliRunner().invoke(command, ["check", str(folder)])
        assert result.exit_code == 7 and "overwritten" in result.stderr


@pytest.mark.parametrize("at_start", [False, True])
@pytest.mark.parametrize("place", range(1, 10))
def test_an_unreadable_segment_costs_only_itself_and_only_until_it_reads_again(at_start, place):
    values, bad = readings(300, 100), set()
    rig = with_backlog(values)
    fail_reads(rig, bad)
    index = rig.node.store.log.order[place]
    bad.add(index)
    before = block(rig, index)
    if at_start:
        rig.power_cycle()
    first = receive(rig, b"away")
    assert rig.counters["store/unreadable"] == 1 and "store/damaged" not in rig.counters
    assert first == sorted(first) and 300 - 36 < len(first) < 300
    receive(rig, b"busy", b"churn")
    for _ in range(12):  # The store goes round twice.
        for _ in range(20):
            rig.broker.publish("churn", bytes(900))
        assert len(receive(rig, b"busy")) == 20
    rig.power_cycle()
    assert receive(rig, b"away") == [] and block(rig, index) == before
    bad.clear()
    rig.power_cycle()
    assert sorted(first + receive(rig, b"away")) == values
    rig.power_cycle()
    assert receive(rig, b"away") == [] and not rig.counters


def test_a_segment_that_reads_again_before_it_is_needed_is_delivered_in_order():
    values, bad = readings(300, 100), set()
    rig = with_backlog(values)
    fail_reads(rig, bad)
    bad.add(rig.node.store.log.order[4])
    rig.power_cycle()
    rig.broker.publish(TOPICS[0], b"later")
    bad.clear()
    rig.power_cycle()
    assert receive(rig, b"away") == [*values, b"later"]


def test_a_segment_whose_gap_has_been_closed_displaces_nothing_when_it_returns():
    rig, bad = Rig(32), set()
    receive(rig, b"away", b"a")
    receive(rig, b"busy", b"churn")
    values = readings(12)
    for value in values:
        rig.broker.publish("a", value)
        rig.broker.publish("kept/" + value.decode(), value, retain=True)
        rig.broker.publish("churn", bytes(1900))
    receive(rig, b"busy")
    fail_reads(rig, bad)
    bad.add(rig.node.store.log.order[3])
    rig.power_cycle()
    rig.node.store.compact()
    bad.clear()
    for _ in range(2):
        rig.power_cycle()
        assert not rig.counters
    assert sorted(receive(rig, b"away")) == values
    assert sorted(receive(rig, b"reader", b"kept/#", durable=False)) == values


def test_a_head_that_cannot_be_read_or_written_is_left_behind():
    values = readings(100, 100)
    rig = with_backlog(values)
    fail_reads(rig, {rig.node.store.log.order[-1]})
    with pytest.raises(StoreError):
        rig.broker.publish(TOPICS[0], b"refused")
    rig.wait(1)
    rig.broker.publish(TOPICS[0], b"later")
    *received, last = receive(rig, b"away")
    assert last == b"later" and received == values[: len(received)] and len(received) > 60


def test_a_read_that_fails_once_costs_nothing():
    values = readings(100, 100)
    rig = with_backlog(values)
    read, calls = rig.flash.readblocks, iter(range(10**6))

    def flaky(*arguments):
        if next(calls) % 2:
            raise OSError(5, "injected failure")
        read(*arguments)

    rig.flash.readblocks = flaky
    rig.power_cycle()
    assert not rig.counters and rig.node.backlogs(b"S")[0].count == 100


def test_a_store_that_cannot_be_read_at_all_is_refused_untouched():
    rig = with_backlog(readings(100))
    before = rig.flash.snapshot()
    fail_reads(rig, set(range(32)))
    with pytest.raises(StoreError, match="cannot be read"):
        rig.power_cycle()
    assert rig.flash.snapshot() == before
