"""A persistent session that keeps up is sent messages from RAM, but never ahead of the store."""

import pytest

from tools.kit import packets
from tools.kit.processes import board_build, run_micropython
from tools.kit.rig import Rig

VALUES = [b"%064d" % number for number in range(12)]  # They fill the outbox several times.
BURST = b"".join(packets.publish(5, b"a/b", value, 1) for value in VALUES)


def site(storage):
    rig = Rig(32, storage, limits={"send_bytes": 256})
    sensor, logger = rig.connect(b"sensor"), rig.connect(b"logger", durable=True)
    logger.subscribe(b"a/+")
    return rig, sensor, logger


@pytest.mark.parametrize("storage", ["nor", "disk"])
def test_what_has_been_sent_is_committed_and_comes_again_until_it_is_acknowledged(storage):
    rig, sensor, logger = site(storage)
    write, is_committed = logger.write, []

    def watch(buffer, count):
        is_committed.append(rig.is_committed())
        return write(buffer, count)

    logger.write, logger.acknowledges = watch, False
    sensor.send(BURST)
    assert [message.payload for message in logger.take()] == VALUES
    assert len(is_committed) > 2 and all(is_committed)
    rig.power_cycle()
    assert [message.payload for message in rig.connect(b"logger", durable=True).take()] == VALUES
    rig.power_cycle()
    assert not rig.connect(b"logger", durable=True).take()


@pytest.mark.parametrize("storage", ["nor", "disk"])
def test_nothing_is_sent_while_the_commit_fails(storage):
    rig, sensor, logger = site(storage)
    rig.failures = 1000
    sensor.connection.feed(packets.publish(5, b"a/b", b"late", 1))
    rig.turn()
    assert not [first for first, _ in logger.read() if first >> 4 == packets.PUBLISH]
    rig.failures = 0
    rig.wait(1)
    assert [message.payload for message in rig.connect(b"logger", durable=True).take()] == [b"late"]


def test_a_burst_takes_one_sync_of_a_disk():
    rig, sensor, logger = site("disk")
    syncs, logger.acknowledges = [], False
    rig.disk.watcher = lambda: syncs.append(1)
    sensor.send(BURST)
    assert len(logger.take()) == len(VALUES) and len(syncs) == 1


def test_no_frame_on_the_way_of_a_stored_message_is_on_the_heap():
    output = run_micropython(
        """
        import micropython
        from midge import Broker
        from midge.clock import Clock
        from midge.message import Message
        from tools.flash.nor import NorFlash, nor_medium
        from tools.kit import packets

        class Sink:
            def write(self, buffer, count):
                return count

        broker = Broker({"listeners": []}, nor_medium(NorFlash(32)), Clock(lambda: 0))
        client = broker.server.accept(Sink(), {})
        client.feed(packets.connect(b"logger", 4, clean=False))
        client.feed(packets.subscribe(4, [b"a/+"], 1))
        broker.poll()
        router, session = broker.node.router, client.session

        def exchange():  # returns the bytes that were freed at once, as a frame is
            message = Message(b"a/b", b"21.5", 1)
            message.seq = message.weight = 0  # or its table would grow, and free the old one
            before = micropython.mem_total() - micropython.mem_current()
            router.route(message)
            session.acknowledged(message.seq + 1)
            return micropython.mem_total() - micropython.mem_current() - before

        for _ in range(3):
            freed = exchange()
            broker.poll()
        print(freed, session.backlog.count)
        """,
        path=[board_build()],
    )
    assert output == "0 0"
