"""Damage, failing disks, a full store and changes of size, as MQTT clients see them."""

import random
import shutil
from binascii import crc32
from contextlib import contextmanager, suppress
from unittest.mock import Mock

import pytest

from midge.errors import StoreError
from midge.store.log import HEADER_BYTES, VERSION
from midge.store.records import MESSAGE, length_of, read_message
from tools.kit.packets import CONNACK, PUBLISH, PUBREL, Delivery
from tools.kit.rig import Rig, Wire

KIB = 1024


def on_files(folder, size=128 * KIB, **limits):
    return Rig(storage="files", store={"path": str(folder), "size": size}, limits=limits)


@contextmanager
def running(folder, *arguments, **limits):
    rig = on_files(folder, *arguments, **limits)
    try:
        yield rig
    finally:
        rig.broker.close()


def receive(rig, name, topic=None, durable=True):
    """Connect, subscribe if given a topic, and return the payloads that are waiting."""
    payloads = []

    def on_packet(kind, flags, body):
        if kind == PUBLISH:
            message = Delivery(5, flags, body)
            payloads.append(message.payload)
            wire.send(message.answer())

    wire = Wire(rig, on_packet)
    wire.connect(name, durable)
    if topic:
        wire.subscribe(topic, 1)
    rig.run_until_idle()
    wire.hang_up()
    rig.run_until_idle()
    return payloads


def payload(number):
    return b"%06d" % number + bytes(194)


def payloads(count):
    return [payload(number) for number in range(count)]


def publish(rig, count, topic="a"):
    for data in payloads(count):
        rig.broker.publish(topic, data)


def fill(rig, topic="a"):
    for number in range(100_000):
        if not rig.broker.publish(topic, payload(number)):
            return number
    raise AssertionError("the store never fills")


def churn(rig, rounds):
    """Go round the store, so that it compacts."""
    receive(rig, b"busy", b"churn")
    for _ in range(rounds):
        publish(rig, 40, "churn")
        assert receive(rig, b"busy") == payloads(40)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.seg")}


def flip(path, offset, bit=0):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A compacted store with 100 messages queued, and which of them each segment holds."""
    folder = tmp_path_factory.mktemp("original")
    with running(folder) as rig:
        receive(rig, b"away", b"a")
        publish(rig, 100)
        churn(rig, 10)
        log = rig.node.store.log
        assert rig.node.store.catalog.checkpoint_base
        found = {}
        for index in log.order:
            records = [(at, length_of(record), bytes(record)) for at, record in log.records(index)]
            messages = [read_message(memoryview(r)) for _, _, r in records if r[2] & MESSAGE]
            end = records[-1][0] + records[-1][1] if records else HEADER_BYTES
            found[index] = {bytes(m.payload) for m in messages if m.topic == b"a"}, end
    return folder, found


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "store")


def assert_costs_at_most(folder, at_risk):
    with running(folder) as rig:
        assert rig.counters.keys() & {"store/damaged", "store/torn"}
        rig.broker.publish("a", b"later")
    with running(folder) as rig:
        assert not rig.counters, "it is reported once"
        *received, last = receive(rig, b"away")
    assert last == b"later"
    assert received == sorted(received)
    assert set(payloads(100)) - at_risk <= set(received) <= set(payloads(100))


def test_a_missing_segment_costs_only_its_own_records(original, tmp_path):
    for index, (at_risk, _) in original[1].items():
        folder = shutil.copytree(original[0], tmp_path / str(index))
        (folder / f"{index:05d}.seg").unlink()
        assert_costs_at_most(folder, at_risk)


def test_a_flipped_bit_costs_only_its_segments_records(original, tmp_path):
    chance = random.Random(0)
    for index, (at_risk, end) in original[1].items():
        for offset in (chance.randrange(4, HEADER_BYTES), chance.randrange(4, end)):
            folder = shutil.copytree(original[0], tmp_path / f"{index}-{offset}")
            flip(folder / f"{index:05d}.seg", offset, chance.randrange(8))
            assert_costs_at_most(folder, at_risk)


def test_damage_that_appears_while_running_is_reported(original, folder):
    index, at_risk = next((i, found) for i, (found, _) in original[1].items() if len(found) > 9)
    with running(folder) as rig:
        churn(rig, 1)
        flip(folder / f"{index:05d}.seg", 2000)
        received = receive(rig, b"away")
        assert rig.counters["store/damaged"] == 1
        assert f"segment {index}" in rig.log[-1]
        churn(rig, 10)
    assert set(payloads(100)) - at_risk < set(received) < set(payloads(100))


@pytest.mark.parametrize("with_checksum", [True, False])
def test_a_newer_format_is_refused_untouched(folder, with_checksum):
    for name, data in contents(folder).items():
        header = bytearray(data[:HEADER_BYTES])
        if header[:4] == b"Midg":
            header[8] = VERSION + 1
            if with_checksum:
                header[4:8] = crc32(header[8:]).to_bytes(4, "little")
        (folder / name).write_bytes(header + data[HEADER_BYTES:])
    before = contents(folder)
    with pytest.raises(StoreError, match=f"format {VERSION + 1}.*upgrade Midge"):
        on_files(folder)
    assert contents(folder) == before


def test_raising_the_size_keeps_the_contents_and_adds_room(folder):
    with running(folder, 512 * KIB) as rig:
        more = fill(rig)
        assert more > 128 * KIB // 200
        assert receive(rig, b"away") == payloads(100) + payloads(more)


def test_lowering_the_size_keeps_the_contents_and_frees_the_disk(tmp_path):
    with running(tmp_path, 512 * KIB) as rig:
        receive(rig, b"filler", b"filler")
        publish(rig, 600, "filler")
        receive(rig, b"away", b"a")
        publish(rig, 50)
        rig.broker.publish("kept", b"value", retain=True)
        receive(rig, b"filler")
    assert len(contents(tmp_path)) > 32
    with running(tmp_path, 64 * KIB) as rig:
        assert len(contents(tmp_path)) == 16
        assert receive(rig, b"reader", b"kept", durable=False) == [b"value"]
    with running(tmp_path, 512 * KIB) as rig:
        assert not rig.counters
        assert receive(rig, b"away") == payloads(50)


@pytest.mark.parametrize("storage", ["disk", "nor"])
def test_a_store_that_is_too_small_is_refused(storage):
    with pytest.raises(StoreError, match="at least 65536 bytes"):
        Rig(15, storage)


def test_lowering_the_size_below_the_contents_is_refused(tmp_path):
    with running(tmp_path, 256 * KIB) as rig:
        receive(rig, b"away", b"a")
        publish(rig, 400)
    with pytest.raises(StoreError, match=r"needs a size of \d+ bytes"):
        on_files(tmp_path, 64 * KIB)
    with running(tmp_path, 256 * KIB) as rig:
        assert receive(rig, b"away") == payloads(400)


def test_lowering_the_size_survives_every_cut():
    rig = Rig(64, "disk")
    receive(rig, b"filler", b"filler")
    publish(rig, 300, "filler")
    receive(rig, b"away", b"a")
    publish(rig, 50)
    receive(rig, b"filler")
    images = []
    Rig(16, "disk", rig.disk.torn(0), lambda tear: images.append(tear(len(images))))
    assert len(images) > 20
    for place, image in enumerate(images):
        rig = Rig((16, 64)[place % 3 == 0], "disk", image)
        assert receive(rig, b"away") == payloads(50)


def test_lowered_limits_still_read_what_is_stored(tmp_path):
    topic = "level/" * 30 + "end"
    with running(tmp_path, buffer_bytes=3500) as rig:
        receive(rig, b"n" * 250, topic.encode())
        rig.broker.publish(topic, b"x" * 3000)
    with running(tmp_path, buffer_bytes=300) as rig:
        churn(rig, 10)
        assert receive(rig, b"n" * 250) == [b"x" * 3000]


def test_a_full_disk_skips_messages_and_recovers_by_draining():
    rig = Rig(1000, "disk")
    rig.disk.capacity = 16
    receive(rig, b"away", b"a")
    for _ in range(3):
        count = fill(rig)
        assert count > 100
        assert receive(rig, b"away") == payloads(count)


@pytest.mark.parametrize("storage", ["disk", "nor"])
def test_a_failed_write_refuses_the_publish_and_loses_nothing(storage):
    rig = Rig(16, storage)
    receive(rig, b"away", b"a")
    publish(rig, 3)
    rig.failures = 1000
    for _ in range(50):
        with pytest.raises(StoreError):
            rig.broker.publish("a", b"refused")
    assert rig.counters["store/failed"] == 1
    rig.failures = 0
    rig.broker.publish("a", b"later")
    received = receive(rig, b"away")
    assert received in (payloads(3) + [b"refused"] * doubtful + [b"later"] for doubtful in (0, 1))


@pytest.mark.parametrize("lack", [MemoryError, RuntimeError])
@pytest.mark.parametrize("where", ["compaction.seq_of", "catalog.pack_definition"])
def test_compaction_that_runs_out_of_heap_or_stack_is_finished_by_the_loop(
    monkeypatch, lack, where
):
    rig = Rig(16)
    receive(rig, b"away", b"a")
    publish(rig, 40)
    with monkeypatch.context() as patch, pytest.raises((StoreError, MemoryError)):
        patch.setattr("midge.store." + where, Mock(side_effect=lack))
        for data in payloads(200):
            rig.broker.publish("kept", data, retain=True)
    rig.run_until_idle()
    assert len(rig.node.store.log.order) < 8
    churn(rig, 10)
    assert receive(rig, b"away") == payloads(40)


def test_a_bit_that_flips_ahead_of_the_head_does_not_stop_the_store():
    rig = Rig(16)
    receive(rig, b"away", b"a")
    rig.broker.publish("kept", b"value", retain=True)
    publish(rig, 3)
    log = rig.node.store.log
    rig.flash.memory[log.order[-1] * 4096 + log.offset] = 0
    with pytest.raises(StoreError):
        rig.broker.publish("a", b"refused")
    for _ in range(3):
        rig.turn(100)
    rig.broker.publish("a", b"later")
    for life in (Rig(16, image=rig.flash.snapshot()), rig):
        assert receive(life, b"away") == [*payloads(3), b"refused", b"later"]
        assert receive(life, b"reader", b"kept", durable=False) == [b"value"]


@pytest.mark.parametrize("segments", [16, 40])
def test_a_full_store_takes_acknowledgements_and_deletions(segments):
    rig = Rig(segments, limits={"backlog_percent": 100})
    receive(rig, b"away", b"a")
    for number in range(20):
        rig.broker.publish(f"kept/{number}", payload(number), retain=True)
    first = fill(rig)
    for number in range(20):
        rig.broker.publish(f"kept/{number}", b"", retain=True)
    assert receive(rig, b"away") == payloads(first)
    second = fill(rig)
    assert second >= first
    wire = Wire(rig)
    wire.connect(b"away", durable=False, clean=True)
    rig.run_until_idle()
    wire.hang_up()
    receive(rig, b"other", b"a")
    assert fill(rig) >= first


def test_the_size_of_the_retained_values_is_known_before_and_after_a_restart():
    rig = Rig(16)
    for topic, size in (("a", 900), ("b", 5000), ("a", 100), ("c", 300), ("c", 0)):
        rig.broker.publish(topic, bytes(size), retain=True)
    size = rig.node.store.retained.size
    assert 5100 < size < 5200
    assert Rig(16, image=rig.flash.snapshot()).node.store.retained.size == size


def test_an_abandoned_session_neither_pins_the_log_nor_takes_all_of_it():
    rig = Rig(32)
    receive(rig, b"abandoned", b"a")
    count = fill(rig)
    churn(rig, 60)
    erases = rig.flash.erases
    assert min(erases) > 0 and max(erases) - min(erases) <= 20
    assert receive(rig, b"abandoned") == payloads(count)


@pytest.mark.parametrize("fault", ["erase", "program"])
def test_a_worn_out_block_is_taken_out_of_use(fault):
    rig = Rig(24)
    receive(rig, b"away", b"a")
    bad, perform = rig.node.store.log.free[0], rig.flash._perform
    rig.flash.memory[bad * 4096 + 100] = 0 if fault == "erase" else 0xFF

    def unless_worn(address, data):
        if address // 4096 != bad or (data is None) != (fault == "erase"):
            perform(address, data)

    rig.flash._perform = unless_worn
    for _ in range(60):
        accepted = []
        for data in payloads(40):
            with suppress(StoreError):
                rig.broker.publish("a", data)
                accepted.append(data)
        assert set(accepted) <= set(receive(rig, b"away"))
    assert max(rig.flash.erases) > 4
    assert (rig.counters["store/failed"], rig.counters["store/worn"]) == (2, 1)


def test_a_pubrel_outlives_failed_writes_and_then_a_cut():
    def acknowledge(kind, flags, body):
        if kind == PUBLISH:
            wire.send(Delivery(5, flags, body).answer())

    images = []
    rig = Rig(16, watcher=lambda tear: images.append(tear(0)))
    wire = Wire(rig, acknowledge)
    wire.connect(b"away", True)
    wire.subscribe(b"a", 2)
    rig.run_until_idle()
    receive(rig, b"ahead", b"still")
    publish(rig, 45, "still")
    store = rig.node.store
    store.log.close_head()
    rig.broker.publish("a", b"once", qos=2)
    rig.turn()
    store.log.close_head()
    while not store.compactor.is_running:
        store.compactor.step()
    rig.failures = 1
    with pytest.raises(StoreError):
        rig.broker.publish("still", b"refused")
    del store.log.free[3:]  # below the floor, so compaction has to come before the states
    wire.deliver()
    images.clear()
    store.commit()
    assert images
    for image in images:
        kinds = []
        life = Rig(16, image=image)
        Wire(life, lambda kind, *_, kinds=kinds: kinds.append(kind)).connect(b"away", True)
        life.run_until_idle()
        assert kinds in ([CONNACK, PUBLISH], [CONNACK, PUBREL])


def test_a_lost_deletion_leaves_one_session_of_that_name():
    rig = Rig(16)
    log = rig.node.store.log
    receive(rig, b"twice", b"old")
    rig.broker.server.table.remove(rig.broker.server.sessions[b"twice"])
    rig.broker.subscribe("takes/its/id", print)
    rig.run_until_idle()
    deletion_ends = log.order[-1] * 4096 + log.offset
    log.close_head()
    receive(rig, b"twice", b"new")
    rig.flash.memory[deletion_ends - 1] ^= 1
    for _ in range(2):
        rig = Rig(16, image=rig.flash.snapshot())
        assert len(rig.node.backlogs(b"S")) == 1
        rig.broker.publish("old", b"old")
        rig.broker.publish("new", b"new")
        assert receive(rig, b"twice") == [b"new"]


def test_sessions_that_come_and_go_leave_the_reserve_as_it_was():
    rig = Rig(16)
    store = rig.node.store
    before = store.reserve(), store.catalog.size
    wire = Wire(rig)
    wire.connect(b"hasty", True)
    wire.publish(b"a", b"never released", 2)
    rig.run_until_idle()
    wire.hang_up()
    Wire(rig).connect(b"hasty", durable=False, clean=True)
    rig.run_until_idle()
    assert (store.reserve(), store.catalog.size) == before


def test_a_full_store_lets_in_a_consumer_whose_settings_have_changed():
    rig = Rig(16, limits={"backlog_percent": 100})
    receive(rig, b"away", b"a")
    rig.broker.server.sessions[b"away"].set_expiry(3600)
    count = fill(rig)
    while rig.broker.publish("a", b""):
        pass
    assert receive(rig, b"away")[:count] == payloads(count)


def test_a_nearly_full_store_compacts_between_messages():
    rig = Rig(128, limits={"backlog_percent": 100})
    receive(rig, b"away", b"a")
    rig.broker.publish("kept", b"first", retain=True)
    publish(rig, 1950)
    steps = rig.node.store.progress = Mock()
    for number in range(400):
        before = steps.call_count
        rig.broker.publish("kept", payload(number), retain=True)
        assert steps.call_count == before
        for _ in range(10):
            rig.turn()
    assert steps.call_count > 30


def test_room_that_is_wasted_between_full_segments_is_won_back():
    rig, chance = Rig(64), random.Random(1)
    latest = {}
    for number in range(1000):
        topic = number if number < 410 else chance.randrange(410)
        latest[topic] = b"%420d" % number
        rig.broker.publish(f"r/{topic}", latest[topic], retain=True)
    assert sorted(receive(rig, b"reader", b"r/#", durable=False)) == sorted(latest.values())


def test_a_checkpoint_takes_a_definition_whose_state_has_outgrown_the_buffer():
    rig = Rig(16, limits={"buffer_bytes": 300})
    receive(rig, b"n" * 250, b"a")
    marks = list(range(1, 33)) + list(range(0x10001, 0x10021))
    rig.node.backlogs(b"S")[0].set_marks(marks)
    churn(rig, 10)
    assert rig.node.store.catalog.checkpoint_base
    assert Rig(16, image=rig.flash.snapshot()).node.backlogs(b"S")[0].marks == marks
