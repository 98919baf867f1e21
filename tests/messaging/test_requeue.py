"""Requeuing dead messages. tests/services has those of an upstream broker."""

import pytest

from midge import cbor
from midge.features.messaging.requeue import requeue
from midge.message import user_property
from tools.kit import packets
from tools.kit.processes import wait_until
from tools.kit.rig import Rig
from tools.sim.mesh import Mesh

LARGE = bytes(range(256)) * 24
QUEUES = [{"name": name, "filters": [name + "/#"], "max_redeliveries": 0} for name in "ab"]


class Board(Rig):
    def __init__(self, queues=QUEUES, **options):
        super().__init__(64, queues=queues, **options)

    def kill(self, name, *payloads, properties=b""):
        """Have messages die in a queue: each is given to a consumer that never acknowledges."""
        for payload in payloads:
            consumer = self.connect()
            consumer.subscribe(b"$queue/" + name)
            consumer.acknowledges = False
            consumer.publish(name + b"/t", payload, properties=properties)
            consumer.hang_up()

    def admin(self, command, **arguments):
        cable = self.connect(listener={"admin": True})
        cable.publish(b"$admin/" + command, cbor.dumps(arguments), 0)
        reply = cbor.loads(cable.payloads()[0])
        cable.hang_up()
        return reply.get("result", reply)

    def requeue(self, name="dead"):
        pages = [self.admin(b"queue/requeue", name=name)]
        while pages[-1].get("next"):
            pages.append(self.admin(b"queue/requeue", name=name, last=pages[0]["last"]))
        return pages[-1]

    def take(self, name):
        consumer = self.connect()
        consumer.subscribe(b"$queue/" + name)
        messages = consumer.take()
        consumer.hang_up()
        return messages

    def payloads(self, name):
        return [message.payload for message in self.take(name)]


def test_each_goes_back_to_its_own_queue_as_it_was_published():
    board, mine = Board(), b"\x01\x01\x09" + packets.text(b"\x26\0") + user_property(b"by", b"me")
    board.kill(b"a", b"1", properties=mine)
    board.kill(b"b", LARGE)
    board.kill(b"a", b"2")
    bystander = board.connect()
    bystander.publish(b"a/t", b"waiting")
    bystander.subscribe(b"#")
    board.requeue()
    again = board.take(b"a")
    assert [message.payload for message in again] == [b"waiting", b"1", b"2"]
    assert mine in again[1].properties and b"midge-dead" not in again[1].properties
    assert b"midge-redeliveries" not in again[1].properties
    assert (board.payloads(b"b"), board.payloads(b"dead"), bystander.take()) == ([LARGE], [], [])


def test_a_publisher_cannot_choose_where_its_message_is_requeued():
    board = Board()
    notes = user_property(b"midge-dead-cause", b"rejected") + user_property(
        b"midge-dead-from", b"b"
    )
    board.kill(b"a", b"1", properties=notes)
    board.requeue()
    assert (board.payloads(b"a"), board.payloads(b"b")) == ([b"1"], [])


def test_those_with_no_queue_stay_in_order_and_hold_up_no_other():
    board, orphans = Board(limits={"window": 4}), [b"%d" % number for number in range(12)]
    board.kill(b"a", *orphans)
    board.kill(b"b", b"last")
    board.admin(b"queue/delete", name="a")
    board.requeue()
    assert board.payloads(b"b") == [b"last"]
    board.power_cycle()  # The settings bring the queue back.
    board.requeue()
    assert board.payloads(b"a") == orphans


def test_a_full_queue_stops_it_and_nothing_overtakes():
    board = Board([QUEUES[0] | {"quota": 1000}])
    payloads = [b"1" * 600, b"2" * 600, b"3"]
    board.kill(b"a", *payloads)
    assert board.requeue()["full"] == "a"
    assert board.payloads(b"a") == payloads[:1]
    assert not board.requeue()["full"]
    assert board.payloads(b"a") == payloads[1:]


@pytest.mark.parametrize("storage", ["nor", "disk"])
def test_a_power_cut_at_any_moment_loses_and_repeats_nothing(storage):
    images, payloads = [], [b"1", LARGE, *(b"%0900d" % number for number in range(6))]
    is_cutting = False

    def cut(tear):
        if is_cutting:
            images.extend(tear(seed) for seed in range(3))

    board = Board(storage=storage, watcher=cut)
    board.kill(b"a", *payloads)
    is_cutting = True
    board.requeue()
    moved = set()
    for number, image in enumerate(images):
        board = Board(storage=storage, image=image)
        moved.add(board.broker.messaging.queues.find(b"$queue/a").backlog.count)
        if number % 2:  # The queue may notice the mark first.
            board.wait(2)
        board.requeue()
        assert (board.payloads(b"a"), board.payloads(b"dead")) == (payloads, []), f"cut {number}"
    assert moved - {0, len(payloads)}, "no cut came in the middle"


def test_what_was_too_large_for_a_child_follows_once_it_fits():
    mesh = Mesh()
    root, child = mesh.add("root", messaging=True), mesh.add("esp", limits={"packet_bytes": 4000})
    mesh.join(child, root)
    mesh.start()
    inbox = child.listen("a", durable=True)
    mesh.run_until_quiet()
    root.publish("a", LARGE)
    mesh.run_until_quiet()
    assert inbox.payloads == []
    child.settings["limits"] = {}
    child.boot()
    mesh.run_until_quiet()
    queues = root.broker.messaging.queues
    dead = queues.find(b"$queue/dead")
    assert requeue(queues, dead, dead.backlog.newest)["moved"] == {"esp": 1}
    mesh.run_until_quiet()
    assert inbox.payloads == [LARGE]


def test_the_command_on_a_board(start, connect, midge):
    sim = start('[[queues]]\nname = "jobs"\nttl = 1\n[[queues]]\nname = "gone"\nttl = 1')
    client, payloads = connect(sim.port), [b"%d" % number for number in range(70)]
    client.publish("$queue/gone", "orphan")
    for payload in payloads:
        client.publish("$queue/jobs", payload)
    wait_until(lambda: len(midge(sim, "queue", "browse", "dead").output.splitlines()) == 71)
    midge(sim, "queue", "delete", "gone")
    midge(sim, "queue", "create", "jobs", "--replace")
    assert "not a queue of dead messages" in midge(sim, "queue", "requeue", "jobs").output
    result = midge(sim, "queue", "requeue")
    assert result.exit_code == 1 and "requeued 70 messages from jobs" in result.output
    assert "1 messages stay, as gone is gone" in result.output
    client.subscribe("$queue/jobs")
    assert [message.payload for message in client.wait_for(70)] == payloads
    client.subscribe("$queue/dead")
    assert "stop them first" in midge(sim, "queue", "requeue").output
