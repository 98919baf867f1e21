"""Messaging through the Python API, on model flash and a fake clock, for both interpreters."""

import sys

from midge import LimitError, MidgeError, StoreFull
from tests.broker.api_cases import error_of, payloads
from tools.kit.rig import Rig

LARGE = bytes(range(256)) * 24


class Board(Rig):
    def __init__(self, **settings):
        super().__init__(48, messaging=True, **settings)

    def power_cycle(self):
        broker = super().power_cycle()
        broker.on_error = lambda _: None
        self.messaging, self.publish = broker.messaging, broker.publish

    def listen(self, text, **options):
        heard = []
        self.binding = self.messaging.subscribe(text, heard.append, **options)
        self.run_until_idle()
        return heard

    def take(self, text):
        heard = self.listen(text)
        self.binding.cancel()
        return heard

    def send(self, topic, *values, **options):
        for value in values:
            self.publish(topic, value, **options)
        self.run_until_idle()


def numbers(messages):
    return [int(message.payload) for message in messages]


def case_a_callback_that_serves_a_request_can_close_the_broker():
    board, closed = Board(), []
    board.broker.node.hooks.on_close.append(lambda: closed.append(True))
    board.broker.subscribe("stop", lambda _: board.broker.close())
    board.messaging.request("stop", b"", print)
    assert closed


def case_a_queue_takes_matches_and_what_is_sent_to_it_by_name():
    board = Board(queues=[{"name": "q", "filters": ["a/>", "b/*", "!a/secret/#"]}])
    for topic in ("a/1", "a/secret/x", "b/2", "c", "$queue/q"):
        board.publish(topic, topic)
    board.publish("a/direct", "direct", qos=0)
    board.wait(4)
    board.power_cycle()
    assert payloads(board.take("$queue/q")) == [b"a/1", b"b/2", b"$queue/q", b"direct"]
    board.power_cycle()
    assert board.take("$queue/q") == []


def case_a_missing_queue_is_an_error():
    board = Board()
    assert "no queue" in error_of(MidgeError, board.publish, "$queue/typo", 1)
    assert "no queue" in error_of(MidgeError, board.broker.subscribe, "$queue/typo", print)
    board.publish("not/$queue/typo", 1)


def case_an_onlooker_hides_no_mistake_and_nothing_is_retained_at_an_address():
    board = Board(queues=[{"name": "q"}], replay={"filters": ["$queue/>"]})
    for topic in ("$queue/typo", "$queue/q/reject", "$queue/q/more"):
        assert "no queue" in error_of(MidgeError, board.publish, topic, 1)
    assert "no queue" in error_of(MidgeError, board.publish, "$queue/typo", 1, retain=True)
    board.publish("$queue/q", 2, retain=True)
    assert numbers(board.take("$queue/q")) == numbers(board.take("$replay/all/$queue/q")) == [2]
    assert board.take("$get/$queue/>") == []


def case_bad_declarations_change_nothing():
    board = Board(limits={"queues": 1, "subscriptions": 3})
    queue = board.messaging.queue
    for name in ("", "a/b", "a+", "a*", "x" * 65):
        assert "name" in error_of(ValueError, queue, name)
    for options in ({"ttl": 0}, {"exclusive": 1}, {"owner": b""}, {"when_full": "drop"}):
        assert "cannot have" in error_of(ValueError, queue, "q", **options)
    assert "subscriptions" in error_of(LimitError, queue, "q", ["a", "b", "c"])
    queue("q", "a")
    assert "subscriptions" in error_of(LimitError, queue, "q", ["b", "c", "d"], last_value=True)
    assert "limits.queues" in error_of(LimitError, queue, "other")
    board.send("a", 1, 2)
    board.send("b", 3)
    assert numbers(board.take("$queue/q")) == [1, 2]


def case_the_settings_replace_filters_and_keep_messages():
    board = Board(queues=[{"name": "q", "filters": ["a"]}])
    board.send("a", 1)
    board.settings["queues"] = [{"name": "q", "filters": ["b"]}]
    board.power_cycle()
    board.send("a", 2)
    board.send("b", 3)
    assert numbers(board.take("$queue/q")) == [1, 3]


def case_a_standby_takes_over_in_order():
    board = Board(queues=[{"name": "q", "window": 2}])
    first, active = board.listen("$queue/q", auto_ack=False), board.binding
    second = board.listen("$queue/q")
    board.send("$queue/q", *range(5))
    assert (numbers(first), second) == ([0, 1], [])
    first[1].ack()
    board.run_until_idle()
    active.cancel()
    board.run_until_idle()
    assert [(int(m.payload), m.redeliveries) for m in second] == [(0, 1), (2, 1), (3, 0), (4, 0)]


def case_consumers_with_room_take_turns():
    board = Board(queues=[{"name": "q", "exclusive": False, "window": 2}])
    stuck = board.listen("$queue/q", auto_ack=False)
    one, two = board.listen("$queue/q"), board.listen("$queue/q")
    board.send("$queue/q", *range(42))
    assert numbers(stuck) == [0, 3] and len(one) == len(two) == 20
    board.power_cycle()
    assert numbers(board.take("$queue/q")) == [0, 3]


def case_a_callback_that_raises_gets_the_message_again_and_first():
    board, seen = Board(queues=[{"name": "q"}]), []

    def fail_once(message):
        seen.append((int(message.payload), message.redeliveries))
        assert len(seen) > 1

    board.send("$queue/q", 0, 1, 2)
    board.broker.subscribe("$queue/q", fail_once)
    board.wait(2)
    assert seen == [(0, 0), (0, 1), (1, 0), (2, 0)]


def case_a_callback_may_cancel_itself():
    board = Board(queues=[{"name": "q"}])
    board.send("$queue/q", 0, 1, 2)
    binding = board.broker.subscribe("$queue/q", lambda _: binding.cancel())
    board.run_until_idle()
    assert numbers(board.take("$queue/q")) == [1, 2]


def case_redeliveries_are_counted_through_power_cuts():
    board = Board(queues=[{"name": "q", "max_redeliveries": 2}])
    board.send("$queue/q", 0, 1)
    for count in range(3):
        heard = board.listen("$queue/q", auto_ack=False)
        assert [(m.payload, m.redeliveries) for m in heard] == [(b"0", count)]
        board.power_cycle()
    assert numbers(board.take("$queue/q")) == [1]
    (dead,) = board.take("$queue/dead")
    assert dead.payload == b"0" and b"redeliveries" in dead.properties


def case_messages_expire_with_no_consumer():
    board = Board(queues=[{"name": "q", "ttl": 10, "dead": "late"}])
    board.publish("$queue/q", 0, expiry=2)
    board.send("$queue/q", 1)
    board.wait(5)
    board.send("$queue/q", 2)
    assert numbers(board.take("$queue/late")) == [0]
    board.wait(7)
    assert numbers(board.take("$queue/late")) == [1]
    assert numbers(board.take("$queue/q")) == [2]


def case_a_large_rejected_message_outlives_its_first_copy():
    board = Board(queues=[{"name": "q"}])
    board.publish("$queue/q", LARGE)
    board.broker.subscribe("$queue/q", lambda m: m.payload == LARGE and m.reject())
    for _ in range(200):  # round the store twice
        board.send("$queue/q", bytes(1800))
    board.power_cycle()
    assert payloads(board.take("$queue/dead")) == [LARGE]


def case_a_full_dead_message_queue_loses_nothing():
    board = Board(queues=[{"name": "q"}, {"name": "dead", "quota": 200}])
    board.broker.subscribe("$queue/q", lambda message: message.reject())
    board.send("$queue/q", *range(12))
    assert 0 < board.counters["dead/rejected"] < 12
    board.power_cycle()
    again, dead = board.listen("$queue/q"), board.listen("$queue/dead")
    board.wait(15)
    assert again == [] and numbers(dead) == list(range(12))


def case_expired_messages_never_clog_a_queue():
    board = Board(queues=[{"name": "q", "ttl": 1}, {"name": "dead", "quota": 200}])
    board.send("$queue/q", *range(40))
    board.wait(3)
    board.broker.subscribe("$queue/q", lambda message: message.reject())
    board.send("$queue/q", 40, 41)
    dead = numbers(board.take("$queue/dead"))
    assert 2 <= len(dead) < 20 and dead == list(range(42))[-len(dead) :]


def case_dead_messages_may_be_discarded():
    board = Board(queues=[{"name": "q", "dead": ""}])
    board.broker.subscribe("$queue/q", lambda message: message.reject())
    board.send("$queue/q", 1)
    assert board.counters["dropped/rejected"] == 1 and len(board.messaging.queues.by_address) == 1


def case_a_full_queue_refuses_or_drops_as_told():
    board = Board(queues=[{"name": "q", "quota": 115}])
    board.messaging.queue("ring", quota=55, when_full="drop_oldest")
    board.send("$queue/q", *range(4))
    assert "$queue/q" in error_of(StoreFull, board.publish, "$queue/q", 4)
    board.send("$queue/ring", *range(9))
    assert numbers(board.take("$queue/ring")) == [5, 6, 7, 8]
    assert numbers(board.take("$queue/q")) == [0, 1, 2, 3]


def case_a_last_value_queue_keeps_one_message():
    board = Board(queues=[{"name": "q", "filters": ["t/+"], "last_value": True}])
    board.broker.subscribe("go", lambda _: [board.publish(f"t/{n}", n) for n in range(5)])
    board.send("go", 1)
    board.power_cycle()
    assert numbers(board.take("$queue/q")) == [4]


def case_a_temporary_queue_lingers_for_a_minute():
    board = Board()
    board.take("$queue/~mine")
    board.wait(50)
    board.send("$queue/~mine", 1)
    assert numbers(board.take("$queue/~mine")) == [1]
    board.wait(62)
    assert "no queue" in error_of(MidgeError, board.publish, "$queue/~mine", 2)


def case_an_endpoint_is_emptied_by_another_filter():
    board = Board(queues=[{"name": "q"}])
    board.take("$endpoint/e/a/>")
    board.send("a/1", 1)
    board.power_cycle()
    assert numbers(board.listen("$endpoint/e/a/>")) == [1]
    assert "in use" in error_of(MidgeError, board.listen, "$endpoint/e/b")
    assert "in use" in error_of(MidgeError, board.listen, "$endpoint/q/b")
    board.binding.cancel()
    board.send("a/2", 2)
    heard = board.listen("$endpoint/e/b")
    board.send("a/3", 3)
    board.send("b", 4)
    assert numbers(heard) == [4]


def case_a_queue_in_use_is_not_deleted():
    board = Board()
    board.messaging.queue("q")
    board.listen("$queue/q")
    assert "consumers" in error_of(MidgeError, board.messaging.delete_queue, "q")
    board.binding.cancel()
    board.messaging.delete_queue("q")
    board.power_cycle()
    assert "no queue" in error_of(MidgeError, board.publish, "$queue/q", 1)


def case_get_gives_the_retained_and_new_gives_the_rest():
    board, ends = Board(limits={"consumers": 1}), []
    for n in range(40):
        board.publish(f"s/{n}", n, retain=True, expiry=2 if n == 7 else None)
    board.publish("s/8", b"", retain=True)
    board.wait(4)
    got, new = board.listen("$get/s/*", on_end=ends.append), board.listen("$new/s/*")
    board.listen("$get/nothing", on_end=ends.append)
    board.send("s/0", 99, retain=True)
    assert sorted(numbers(got)) == [n for n in range(40) if n not in (7, 8)]
    assert all(message.retained for message in got)
    assert (ends, numbers(new), new[0].retained) == ([38, 0], [99], False)
    assert board.broker.node.router.trie.count == 1


def case_get_misses_no_topic_that_changes_meanwhile():
    board = Board()
    for n in range(50):
        board.publish(f"s/{n}", 0, retain=True)
    heard = board.listen("$get/s/*", auto_ack=False)
    for n in range(50):
        board.publish(f"s/{n}", 1, qos=n % 2, retain=True)
    for message in heard:
        message.ack()
        board.wait(1)
    assert sorted(int(message.topic[2:]) for message in heard) == list(range(50))


def case_a_slow_consumer_gets_the_newest_values():
    board = Board()
    board.send("a", 0, retain=True)
    heard, erases = board.listen("$latest/*", auto_ack=False), board.flash.programs
    for n in range(1, 100):
        board.send("ab"[n % 2], n, qos=0)
    for n in range(3):
        heard[n].ack()
        board.wait(4)
    assert numbers(heard) == [0, 99, 98] and board.flash.programs == erases


def case_eliding_more_topics_than_fit_in_ram_still_ends_with_the_newest():
    board = Board()
    heard = board.listen("$latest/t/*", auto_ack=False)
    for n in range(300):
        board.send(f"t/{n % 100}", n, qos=0)
    board.send("t/1", LARGE)
    board.send("t/1", 301)
    for message in heard:
        message.ack()
        board.run_until_idle()
    newest = {message.topic: message.payload for message in heard}
    assert newest == {f"t/{n}": b"%d" % (301 if n == 1 else 200 + n) for n in range(100)}


def case_replay_starts_where_asked_and_continues_live():
    board = Board(replay={"filters": ["t/#"]})
    for n in range(6):
        board.broker.set_time(1_800_000_000 + 100 * n)
        board.send(f"t/{n % 2}", n, qos=1 if n else 0)
    board.send("other", 9)
    board.power_cycle()
    assert "the time" in error_of(MidgeError, board.listen, "$replay/since:1800000250/t/1")
    board.broker.set_time(1_800_001_000)
    everything = board.listen("$replay/all/#")
    after = board.listen(f"$replay/after:{everything[3].id}/#")
    since = board.listen("$replay/since:1800000250/t/1")
    last = board.listen("$replay/last:2/t/*")
    board.send("t/1", 6)
    assert numbers(everything) == list(range(7))
    assert (numbers(after), numbers(since), numbers(last)) == (
        [4, 5, 6],
        [3, 5, 6],
        [2, 3, 4, 5, 6],
    )


def case_replay_has_no_seam_while_messages_keep_coming():
    board, heard = Board(replay={"filters": ["t"]}), []
    board.send("t", *range(150))
    board.broker.subscribe("$replay/all/t", heard.append)
    for n in range(150, 300):
        board.publish("t", n, qos=n % 2)
        board.broker.poll()
    board.run_until_idle()
    assert numbers(heard) == list(range(300))


def case_the_last_messages_of_more_topics_than_one_batch():
    board = Board(replay={"filters": ["#"]}, limits={"retained": 64})
    for n in range(90):
        board.publish(f"t/{n * 7 % 30}", n, qos=0)
    assert sorted(numbers(board.take("$replay/last:2/#"))) == list(range(30, 90))


def case_the_last_messages_come_although_a_full_log_moves_on():
    board, heard = Board(replay={"filters": ["#"], "quota": 10_000}), []
    for n in range(400):
        board.publish("ab"[n % 2], n, qos=0)
    board.broker.subscribe("$replay/last:2/#", heard.append)
    for n in range(400, 420):
        board.publish("ab"[n % 2], n)
        board.broker.poll()
    board.run_until_idle()
    assert numbers(heard) == list(range(396, 420))
    assert "limits.retained" in error_of(MidgeError, board.listen, "$replay/last:200001/#")


def case_replay_says_what_it_no_longer_has():
    board = Board(replay={"filters": ["t"], "quota": 400})
    board.send("t", 0)
    slow = board.listen("$replay/all/t", auto_ack=False)
    for n in range(1, 60):
        board.send("t", n)
    assert "reach" in error_of(MidgeError, board.listen, f"$replay/after:{slow[0].id}/t")
    assert "starts at" in error_of(ValueError, board.listen, "$replay/t")
    slow[0].ack()
    board.run_until_idle()
    assert numbers(slow[:16]) == list(range(16)) and numbers(slow[16:])[0] > 16
    assert [b"midge-gap" in message.properties for message in slow] == [False] * 16 + [True]


def case_the_replay_log_gives_way_before_anything_is_refused():
    def capacity(logged):
        board = Board(queues=[{"name": "q"}], limits={"backlog_percent": 100})
        board.messaging.record("t", 10**6)
        for _ in range(logged):
            board.publish("t", bytes(500))
        for count in range(1000):
            try:
                board.publish("$queue/q", bytes(500))
            except StoreFull:
                board.publish("t", "the log is never why a message is refused")
                return count

    assert capacity(400) >= capacity(0) - 8 > 200


def case_request_and_reply():
    board, answers = Board(), []
    messaging = board.messaging
    board.broker.subscribe("double", lambda m: messaging.reply(m, 2 * int(m.payload)))
    for n in (1, 2):
        messaging.request("double", n, lambda reply, n=n: answers.append((n, reply.payload)))
    board.wait(10)
    assert answers == [(1, b"2"), (2, b"4")]
    assert "nobody serves" in error_of(MidgeError, messaging.request, "triple", 1, print)
    board.broker.subscribe("plain", answers.append)
    board.send("plain", 1)
    assert "response topic" in error_of(MidgeError, messaging.reply, answers[-1], 1)


def case_a_request_is_resent_and_then_times_out():
    board, answers, requests = Board(limits={"consumers": 1}), [], []
    board.broker.subscribe("deaf", requests.append)
    board.messaging.request("deaf", 1, answers.append, timeout=2, resends=2)
    assert "consumers" in error_of(LimitError, board.messaging.request, "deaf", 1, print)
    board.wait(5)
    assert (len(requests), answers) == (3, [])
    board.wait(2)
    board.messaging.reply(requests[0], "too late")
    board.wait(5)
    assert (len(requests), answers) == (3, [None])


def case_a_survey_gathers_until_its_deadline():
    board, answers = Board(), []
    for name in "ab":
        board.broker.subscribe("who", lambda m, name=name: board.messaging.reply(m, name))
    board.messaging.survey("who", b"", answers.append, seconds=2)
    board.wait(1)
    assert sorted(payloads(answers)) == [b"a", b"b"]
    board.wait(2)
    assert answers[2:] == [None]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name)
        globals()[name]()
