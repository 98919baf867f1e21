"""What a backup reads of a store on flash, which keeps its dead records for a long time."""

from midge.board import contents
from midge.core.commands import Request
from midge.store.records import KEPT, read_message
from tools.kit.rig import Rig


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

    node, found, pages, page = rig.broker.node, [], 0, {"after": 0, "more": True}
    while page["more"]:
        request = Request(None, None, node.router.trie, node.limits.buffer_bytes)
        request.name = "board/store/messages"
        request.arguments = {"after": page["after"], "held_to": 1 << 47}
        page, pages = contents.answer(request, node), pages + 1
        for record in page["records"]:
            message = read_message(memoryview(record + bytes(4)))
            found.append((message.topic, bytes(message.payload), bool(record[2] & KEPT)))
    assert found == [
        (b"mode", b"eco", True),
        (b"gone", b"", True),
        (b"job", b"waiting", False),
        (b"level", b"%0100d" % 3999, True),
    ]
    assert pages < 25  # Reading every record would take 36.
