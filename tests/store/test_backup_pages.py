"""What a backup reads of a store on flash, which keeps its dead records for a long time."""

from midge.board import contents
from midge.core.commands import Request
from midge.store.records import KEPT, read_message
from tools.kit.rig import Rig


def read_pages(rig):
    """Return each record's topic, payload and whether it is kept, and the number of pages."""
    node, found, pages, page = rig.node, [], 0, {"after": 0, "more": True}
    while page["more"]:
        request = Request(None, None, node.router.trie, node.limits.buffer_bytes)
        request.name = "board/store/messages"
        request.arguments = {"after": page["after"], "held_to": 1 << 47}
        page, pages = contents.answer(request, node), pages + 1
        for record in page["records"]:
            message = read_message(memoryview(record + bytes(4)))
            found.append((message.topic, bytes(message.payload), bool(record[2] & KEPT)))
    return found, pages


def test_dead_segments_are_passed_over_and_no_live_message_is():
    rig = Rig(256)
    sensor, valve = rig.connect(), rig.connect(b"valve", durable=True)
    valve.subscribe(b"job")
    for number in range(4000):
        if number == 1000:
            sensor.publish(b"mode", b"eco", 1, True)
        elif number == 2000:
            sensor.publish(b"gone", b"soon", 1, True)
        elif number == 3000:
            sensor.publish(b"gone", b"", 1, True)
        elif number == 3500:
            valve.hang_up()
            sensor.publish(b"job", b"waiting")
        elif number == 500:
            assert len(valve.take()) == 500
        elif number < 500:
            sensor.publish(b"job", b"done")
        sensor.publish(b"level", b"%0100d" % number, 1, True)

    found, pages = read_pages(rig)
    assert found == [
        (b"mode", b"eco", True),
        (b"gone", b"", True),
        (b"job", b"waiting", False),
        (b"level", b"%0100d" % 3999, True),
    ]
    assert pages < 25  # Reading every record would take 36.


def half_dead_store(rig, jobs):
    """Queue jobs among readings that die, have compaction pack them, and return their payloads."""
    sensor, valve = rig.connect(), rig.connect(b"valve", durable=True)
    valve.subscribe(b"job")
    valve.hang_up()
    payloads = [b"%0300d" % number for number in range(jobs)]
    for payload in payloads:
        sensor.publish(b"job", payload)
        sensor.publish(b"level", payload, 1, True)
    rig.node.store.compact()
    return payloads


def jobs_in(rig):
    return [payload for topic, payload, _ in read_pages(rig)[0] if topic == b"job"]


def test_a_packed_segment_that_follows_a_dead_one_keeps_its_first_message():
    rig = Rig(256)
    payloads = half_dead_store(rig, 60)
    backlog = rig.broker.server.sessions[b"valve"].backlog
    while payloads:
        assert jobs_in(rig) == payloads
        backlog.next(1000)
        backlog.release(backlog.cursor.seq)
        rig.node.store.commit()
        del payloads[0]


def test_a_segment_that_cannot_be_read_costs_only_its_own_messages(monkeypatch):
    rig = Rig(256)
    payloads, log = half_dead_store(rig, 60), rig.node.store.log
    bad, read = log.order[0], log.medium.read
    lost = [bytes(read_message(record).payload) for _, record in log.records(bad)]

    def fail(index, offset, view):
        if index == bad:
            raise OSError(5)
        read(index, offset, view)

    monkeypatch.setattr(log.medium, "read", fail)
    assert lost and jobs_in(rig) == [payload for payload in payloads if payload not in lost]
