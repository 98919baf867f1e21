"""The in-process API. Plain Python, so that test_api.py can run it on both interpreters."""

import asyncio
import sys

from midge import Broker, LimitError, MidgeError, StoreFull
from midge.clock import EPOCH
from midge.core.destination import Destination
from midge.store.records import read_message
from tools.flash.nor import NorFlash, nor_medium
from tools.kit.rig import Rig


class Board(Rig):
    def __init__(self, **limits):
        super().__init__(32, limits=limits)

    def listen(self, filters, **options):
        heard = []
        self.broker.subscribe(filters, heard.append, **options)
        self.run_until_idle()
        return heard

    def spool(self, quota=0):
        """Return a durable backlog that takes everything, as an uplink's does."""
        node = self.broker.node
        found = node.backlogs(b"T")
        spool = Destination(node.router, found[0] if found else None)
        node.store.define(spool.backlog, b"T", b"spool", b"")
        spool.subscribe(b"\xfd", 1)
        spool.backlog.quota = quota or spool.backlog.quota
        return spool.backlog

    def drain(self, backlog):
        messages = []
        while record := backlog.next(10000):
            messages.append(read_message(record, self.broker.node.clock).own())
            backlog.release(messages[-1].seq)
        return messages


def payloads(messages):
    return [message.payload for message in messages]


def error_of(kind, action, *arguments, **options):
    try:
        action(*arguments, **options)
    except kind as error:
        return str(error)
    raise AssertionError("%s was not raised" % kind)


def case_both_spellings_of_a_filter_and_exceptions():
    board = Board()
    heard = board.listen(["valve/*/set", "tank/#", "!tank/secret*"])
    for topic in ("valve/1/set", "valve/1/state", "tank", "tank/secrets", "tank/level"):
        board.broker.publish(topic)
    assert [message.topic for message in heard] == ["valve/1/set", "tank", "tank/level"]


def case_payloads_are_bytes_text_or_json():
    board = Board()
    heard = board.listen("a")
    for payload in (b"\xff", bytearray(b"b"), "\u00b0C", 21.5, True, {"on": 1}):
        board.broker.publish("a", payload)
    assert payloads(heard) == [b"\xff", b"b", b"\xc2\xb0C", b"21.5", b"true", b'{"on": 1}']


def case_publish_returns_only_once_stored():
    board = Board()
    large = bytes(range(256)) * 40
    board.broker.publish("small", "1", retain=True)
    board.broker.publish("large", large, retain=True)
    board.broker.publish("cleared", "1", retain=True)
    board.broker.publish("cleared", retain=True)
    board.power_cycle()
    heard = {m.topic: (m.payload, m.retained) for m in board.listen("#")}
    assert heard == {"small": (b"1", True), "large": (large, True)}
    assert board.listen("#", retained=False) == []


def case_many_filters_at_once_bring_each_retained_value_once():
    board = Board()
    for number in range(50):
        board.broker.publish("t/%d/x" % number, number, retain=True)
    heard = board.listen(["t/%d/+" % number for number in range(40)] + ["t/3*/x", "!t/7/#"])
    assert sorted(int(message.payload) for message in heard) == [n for n in range(40) if n != 7]


def case_an_unchanged_retained_value_is_never_rewritten():
    board = Board()
    for qos in (0, 1):
        board.broker.publish("state/%d" % qos, "on", qos, True)
    board.wait(5)
    programs = board.flash.programs
    for qos in (0, 1) * 10:
        board.broker.publish("state/%d" % qos, "on", qos, True)
        board.wait(1)
    assert board.flash.programs == programs


def case_a_direct_retained_value_is_visible_at_once_and_stored_soon():
    board = Board()
    programs = board.flash.programs
    for number in range(500):
        board.broker.publish("level", number, 0, True)
    assert board.flash.programs == programs
    assert payloads(board.listen("level")) == [b"499"]
    board.broker.publish("level", 500, 0, True)
    board.wait(4)
    board.power_cycle()
    assert payloads(board.listen("level")) == [b"500"]


def case_a_live_value_is_never_followed_by_an_older_retained_one():
    board = Board(turn_records=4)
    for number in range(100):
        board.broker.publish("t/%d" % number, "old", retain=True)
    heard = []
    board.broker.subscribe("t/+", heard.append)
    for number in range(100):
        board.broker.poll()
        board.broker.publish("t/%d" % number, "new", number % 2)
    board.run_until_idle()
    assert len(heard) == 200
    assert set({message.topic: message.payload for message in heard}.values()) == {b"new"}


def case_direct_messages_are_spooled_and_give_way_to_guaranteed_ones():
    board = Board()
    board.spool(quota=800)
    for number in range(100):
        board.broker.publish("d", "d%d" % number, 0)
    for number in range(30):
        board.broker.publish("g", "g%d" % number)
    assert board.broker.node.monitor.counters["dropped/gave_way"] > 70
    board.power_cycle()
    kept = payloads(board.drain(board.spool()))
    direct = len(kept) - 30
    assert direct > 10
    assert kept[:direct] == [b"d%d" % number for number in range(100 - direct, 100)]
    assert kept[direct:] == [b"g%d" % number for number in range(30)]


def case_a_full_destination_is_named_and_the_others_are_served():
    board = Board()
    spool = board.spool(quota=100)
    heard = board.listen("a")
    assert [board.broker.publish("a", "x" * 100, qos) for qos in (1, 2)] == [False, False]
    assert len(heard) == 2 and board.broker.publish("a", "x")
    heard.clear()
    spool.when_full = "refuse"
    assert "spool" in error_of(StoreFull, board.broker.publish, "a", "x" * 100)
    assert len(heard) == 1
    error_of(StoreFull, board.broker.publish, "a", "x" * 100, qos=2)
    assert len(heard) == 1


def case_messages_stored_before_the_time_was_known_are_dated_later():
    board = Board()
    board.spool()
    board.broker.publish("earlier boot")
    board.power_cycle()
    spool = board.spool()
    board.wait(10)
    board.broker.publish("this boot")
    board.wait(20)
    board.broker.set_time(EPOCH + 1000)
    assert [message.date for message in board.drain(spool)] == [0, 980]


def case_a_callback_that_raises_or_feeds_itself_harms_nobody():
    board = Board()
    broker = board.broker
    broker.subscribe("a", lambda message: 1 / 0)
    loop = broker.subscribe("a", lambda message: broker.publish("a", "again", 0))
    heard = []
    broker.subscribe("a", heard.append)
    broker.publish("a", "first")
    broker.poll()
    loop.cancel()
    board.run_until_idle()
    assert payloads(heard[:2]) == [b"first", b"again"]
    assert "ZeroDivisionError" in board.log[0]


def case_a_callback_may_publish_a_burst():
    board = Board()
    broker = board.broker
    heard = board.listen("out")
    broker.subscribe("in", lambda m: [broker.publish("out", n, int(m.payload)) for n in range(100)])
    for qos in (0, 1):
        broker.publish("in", qos)
        board.run_until_idle()
    assert payloads(heard) == [b"%d" % number for number in range(100)] * 2


def case_large_payloads_reach_a_callback_one_at_a_time():
    board, heard = Board(), []
    for topic in "abc":
        board.broker.publish(topic, bytes(5000), retain=True)
    board.broker.subscribe("#", heard.append)
    for _ in range(20):
        board.broker.poll()
        assert len(board.broker.node.agenda.actions) <= 1
    assert payloads(heard) == [bytes(5000)] * 3


def case_timers_keep_the_beat_and_skip_what_they_missed():
    board = Board()
    calls = []
    timer = board.broker.every(2, lambda: calls.append(board.now))
    board.wait(5)
    board.now = 60500
    board.wait(2)
    timer.cancel()
    board.wait(5)
    assert calls == [2000, 4000, 60500, 62000]


def case_a_timer_may_cancel_and_start_others():
    board = Board()
    broker, calls = board.broker, []

    def start_again():
        first.cancel()
        second.cancel()
        broker.every(0.01, lambda: calls.append("third"))

    first = broker.every(1, start_again)
    second = broker.every(1, lambda: calls.append("second"))
    board.now = 1000
    assert broker.poll() <= 10 and calls == []
    board.now = 1010
    broker.poll()
    assert calls == ["third"]


def case_a_turn_that_is_interrupted_releases_the_ports_and_the_store():
    def interrupt():
        raise KeyboardInterrupt

    board, closed = Board(), []
    board.broker.node.hooks.on_close.append(lambda: closed.append(True))
    board.broker.every(1, interrupt)
    board.now = 1000
    try:
        board.broker.poll()
    except KeyboardInterrupt:
        board.broker.close()
    assert closed


def case_serve_stops_when_cancelled_just_as_it_is_woken():
    broker = Board().broker

    async def main():
        task = asyncio.create_task(broker.serve())
        await asyncio.sleep(0.05)
        broker.wake()
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.sleep(0.05)
        assert not broker.is_open

    asyncio.run(main())


def case_mistakes_name_their_cause():
    broker = Board(subscriptions=1, retained=1).broker
    assert "+ or #" in error_of(ValueError, broker.publish, "a/#")
    assert "qos" in error_of(ValueError, broker.publish, "a", qos=3)
    assert "packet_bytes" in error_of(ValueError, broker.publish, "a", bytes(70000))
    assert "must come last" in error_of(ValueError, broker.subscribe, "#/a", print)
    assert "limits.subscriptions" in error_of(LimitError, broker.subscribe, ["a", "b"], print)
    broker.subscribe("c", print)
    broker.publish("one", "1", retain=True)
    assert broker.publish("two", "2", retain=True) is False
    broker.close()
    assert "closed" in error_of(MidgeError, broker.publish, "a")

    def start(settings):
        Broker(settings, nor_medium(NorFlash(32)))

    assert "client" in error_of(MidgeError, start, {"limits": {"client": 1}})
    assert "anonymous" in error_of(MidgeError, start, {"listeners": [{"host": "0.0.0.0"}]})
    assert "TLS" in error_of(MidgeError, start, {"listeners": [{"tls": {"key": "key.pem"}}]})


if __name__ == "__main__":
    globals()[sys.argv[1]]()
