"""The upstream client on a board, against a scripted broker. These run on both interpreters."""

import random

from midge import Broker as Broker  # It loads the layers in an order that spares a small stack.
from midge.upstream.notes import Notes
from tests.upstream.remote import Site
from tools.kit import packets
from tools.kit.rig import Rig


def numbers(count):
    return [str(number).encode() for number in range(count)]


def listen(site, text, name=b"device", durable=False):
    device = site.rig.connect(name, durable=durable)
    device.subscribe(text, 1)
    return device


def said(site, text):
    return any(text in line for line in site.events)


def case_a_filter_that_the_broker_hangs_up_on_costs_others_nothing():
    for version in 4, 5:
        site = Site(version)
        site.hangs_up_on = lambda topic, payload: topic.startswith(b"secret/")
        valve = listen(site, b"valve", b"valve")
        site.run(1)
        listen(site, b"secret/#")
        listen(site, b"relay/\tset", b"other")
        for payload in numbers(60):
            site.publish("direct", payload, 0)
            site.publish("guaranteed", payload)
            site.command(b"valve", payload)
            site.run(0.05)
        site.run(30)
        assert site.payloads(b"direct") == site.payloads(b"guaranteed") == numbers(60)
        heard = []
        while more := valve.payloads():
            heard += more
        assert set(heard) == set(numbers(60))
        assert said(site, "secret/#") and said(site, "relay/\\tset")
        assert (site.hang_ups, site.dead()) == (3, 0)
        site.hangs_up_on = lambda topic, payload: False
        site.run(40)
        assert b"secret/#" in site.filters


def case_a_topic_that_the_broker_hangs_up_on_costs_others_nothing():
    for bad_qos in 0, 1:
        for good_qos in 0, 1:
            site = Site()
            site.hangs_up_on = lambda topic, payload: topic == b"secret"
            site.run(1)
            for payload in numbers(100):
                site.publish("secret", payload, bad_qos)
                site.publish("good", payload, good_qos)
                site.run(0.1)
            site.run(2)
            assert site.payloads(b"good") == numbers(100)
            assert said(site, "'secret'") and site.hang_ups <= 7
            assert site.dead() == 100 * bad_qos


def case_several_bad_topics_ahead_of_a_good_one_do_not_block_it():
    site = Site()
    site.hangs_up_on = lambda topic, payload: topic.startswith(b"site/secret/")
    site.cut()
    for number in range(60):
        site.publish("site/secret/%d" % (number % 6), "x")
    for payload in numbers(30):
        site.publish("site/good", payload)
    site.is_up = True
    site.run(15)
    assert site.payloads(b"site/good") == numbers(30) and site.dead() == 60


def case_a_witness_that_is_refused_gives_way_to_the_next():
    site = Site()
    site.hangs_up_on, site.refuses = lambda topic, payload: topic == b"secret", b"refused"
    for topic in "secret", "refused", "refused", "good":
        site.publish(topic, "x")
    site.run(3)
    assert site.payloads(b"good") and not site.upstream.forwarder.backlog.count


def case_a_spool_that_a_bad_topic_has_filled_lets_others_through():
    site = Site(quota=8000)
    site.hangs_up_on = lambda topic, payload: topic == b"secret"
    site.run(1)
    while site.rig.broker.publish("secret", "x"):
        pass
    site.run(5)
    for payload in numbers(5):
        site.publish("good", payload)
        site.run(2)
    assert site.payloads(b"good") == numbers(5) and not site.upstream.forwarder.backlog.count


def case_direct_retained_values_from_the_broker_write_no_notes():
    site = Site(export=[], **{"import": ["price"]})
    site.run(1)
    notes, positions = site.rig.node.backlogs(b"N")[0], set()
    for payload in numbers(50):
        site.command(b"price", payload, 0, True)
        site.run(0.1)
        positions.add(notes.newest)
    assert len(positions) == 1
    site.publish("price", "ours", retain=True)
    site.power_cycle()
    site.run(2)
    assert listen(site, b"price").payloads() == [b"ours"]


def case_random_troubles_lose_nothing_and_keep_each_topics_order():
    for seed in range(6):
        random.seed(seed)
        site, sent = Site(4 + seed % 2, window=(1, 5, 100)[seed % 3]), {}
        site.hangs_up_on = lambda topic, payload: topic == b"bad"
        for payload in numbers(120):
            topic, trouble = (
                ("direct", "a", "b", "bad")[random.getrandbits(2)],
                random.getrandbits(5),
            )
            site.publish(topic, payload, int(topic != "direct"))
            sent.setdefault(topic.encode(), []).append(payload)
            if trouble == 0:
                site.cut()
            elif trouble < 8:
                site.is_up = True
            site.run((0, 0, 0.05, 0.5)[random.getrandbits(2)])
        site.is_up = True
        site.run(10)
        for topic in b"direct", b"a":
            assert site.payloads(topic) == sent[topic], seed


def case_a_message_that_is_too_large_leaves_its_topic_open():
    site = Site(4)
    site.hangs_up_on = lambda topic, payload: len(payload) > 1000
    for payload in numbers(10):
        site.publish("t", bytes(3000))
        site.publish("t", payload)
    site.run(10)
    assert site.payloads(b"t") == numbers(10) and site.dead() == 10


def case_a_full_broker_kills_no_message():
    for topic in "t", "t/%d":
        for takes_presence in False, True:
            site = Site(4)
            site.run(1)
            site.hangs_up_on = lambda each, _, takes=takes_presence: each[:1] == b"t" or not takes
            for number in range(20):
                site.publish(topic.replace("%d", str(number)), str(number))
            site.run(30)
            site.hangs_up_on = lambda topic, payload: False
            site.run(10)
            assert site.payloads(b"t") == numbers(20) and not site.dead()
            assert not said(site, "set aside")


def case_a_full_broker_that_drains_slowly_kills_no_message():
    for period_ms, topics, seconds in (500, 3, 10), (500, 20, 10), (90_000, 1, 190):
        site = Site(4, presence=False)

        def is_full(topic, payload, site=site, period_ms=period_ms):
            return bool(site.taken) and site.rig.now - site.taken[-1][2] < period_ms

        site.hangs_up_on = is_full
        for number in range(20):
            site.publish("t/%d" % (number % topics), str(number))
        site.run(seconds)
        site.hangs_up_on = lambda topic, payload: False
        site.run(35)
        assert set(site.payloads(b"t")) == set(numbers(20)) and not site.dead()
        assert site.hang_ups < 50


def case_topics_that_stay_over_quota_do_not_block_the_others():
    for topics in 1, 4:
        site = Site()
        site.is_over_quota = lambda topic: topic.startswith(b"full/")
        for number, payload in enumerate(numbers(20)):
            site.publish("full/%d" % (number % topics), payload)
            site.publish("good", payload)
        site.run(50)
        assert site.upstream.forwarder.backlog.count == 40 and not site.dead()
        site.run(30 + 65 * topics)
        assert site.payloads(b"good") == numbers(20) and site.dead() == 20
        assert not site.upstream.forwarder.backlog.count and said(site, "'full/0'")


def case_a_whole_broker_that_is_over_quota_kills_no_message():
    for topics in 1, 3, 20:
        site = Site()
        site.is_over_quota = lambda topic: True
        for number, payload in enumerate(numbers(20)):
            site.publish("t/%d" % (number % topics), payload)
        site.run(150)

        def is_too_soon(topic, site=site):
            return bool(site.taken) and site.rig.now - site.taken[-1][2] < 1500

        site.is_over_quota = is_too_soon
        site.run(100)
        assert set(site.payloads(b"t")) == set(numbers(20)) and not site.dead()


def case_a_broker_that_refuses_most_messages_by_chance_kills_none():
    for seed in range(3):
        random.seed(seed)
        site = Site()
        site.is_over_quota = lambda _, site=site: site.rig.now < 90_000 or random.getrandbits(2)
        for number, payload in enumerate(numbers(30)):
            site.publish("t/%d" % (number % 3), payload)
        site.run(300)
        assert set(site.payloads(b"t")) == set(numbers(30)) and not site.dead()


def case_a_forbidden_presence_topic_blocks_nothing():
    site = Site()
    site.hangs_up_on = lambda topic, payload: topic.startswith(b"midge/")
    for payload in numbers(40):
        site.publish("t", payload)
        site.run(0.25)
    assert site.payloads(b"t") == numbers(40) and said(site, "midge/midge/status")
    assert site.hang_ups <= 6


def case_a_connection_that_is_cut_again_and_again_keeps_its_short_pause():
    site = Site()
    site.cut_every = 5000
    payloads = [number + bytes(400) for number in numbers(150)]
    for payload in payloads:
        site.publish("t", payload)
    site.run(6)
    assert site.payloads(b"t") == payloads and site.hang_ups > 10 and not site.dead()


def case_a_backlog_keeps_its_pace_and_live_messages_come_on_top():
    site = Site(drain_rate=50)
    site.cut()
    for payload in numbers(200):
        site.publish("old", payload)
    site.is_up = True
    while not site.upstream.connected:
        site.run(0.05)
    site.run(2)
    assert 90 <= len(site.payloads(b"old")) <= 110
    for payload in numbers(300):
        site.publish("live", payload)
    site.run(2.5)
    assert site.payloads(b"live") == numbers(300)


def case_what_a_broker_drops_in_silence_goes_again_in_order():
    site = Site()
    site.run(1)
    turns = iter(range(1000))
    site.ignores = lambda: next(turns) == 3
    for payload in numbers(10):
        site.publish("t", payload)
    site.run(12)
    assert [payload for topic, payload, _ in site.taken if topic == b"t"][-7:] == numbers(10)[3:]


def case_an_old_retained_command_comes_once():
    for version in 4, 5:
        for local_change in b"newer", b"":
            site = Site(version, export=["sensors/#"])
            site.command(b"valve/set", b"old", retain=True)
            valve = listen(site, b"valve/#", durable=True)
            site.run(1)
            site.publish("valve/set", local_change, retain=True)
            assert valve.payloads() == [b"old", local_change]
            site.cut()
            site.is_up = True
            site.run(5)
            assert valve.payloads() == []
            site.power_cycle()
            site.run(5)
            valve = site.rig.connect(b"device", durable=True)
            assert valve.payloads() == []
            site.command(b"valve/set", b"old", retain=True)
            site.run(1)
            assert valve.payloads()[:1] == [b"old"]


def case_old_retained_commands_on_many_topics_come_once():
    # Beyond some hundreds of topics a board notes no more, and then keeps its own values.
    for version, count, local_change in (5, 80, b"newer"), (4, 80, b""), (5, 900, b"newer"):
        site = Site(version, 512, export=[], **{"import": ["set/#"]})
        topics = [b"set/" + number for number in numbers(count)]
        for topic in topics:
            site.command(topic, b"old", retain=True)
        site.run(1)
        for topic in topics:
            site.publish(topic.decode(), local_change, retain=True)
            site.rig.run_until_idle()
        site.power_cycle()
        site.retained[topics[70]] = b"changed"
        site.run(2)
        get = site.rig.node.router.retainer.get
        values = [bytes(get(topic).payload) if get(topic) else b"" for topic in topics]
        assert values.pop(70) == b"changed" and set(values) == {local_change}


def case_with_the_preset_only_state_arrives_late():
    for has_power_cut in False, True:
        site = Site(preset="home-assistant", state=["heat"], history_after=5, presence=False)
        site.cut()
        site.publish("bell", "old")
        site.publish("knock", "old", 0)
        site.publish("heat", "old")
        site.publish("door", "old", retain=True)
        site.run(1 if has_power_cut else 7)
        if has_power_cut:
            site.rig.node.store.commit()
            site.power_cycle()
        site.publish("bell", "new")
        site.is_up = True
        site.run(3)
        site.publish("knock", "new", 0)
        site.run(1)
        topics = b"history/bell history/knock heat door bell knock".split()
        assert [each[0] for each in site.taken] == topics


def case_over_tls_there_is_at_most_one_connect_a_second():
    site = Site(url="mqtts://broker", ca_file="ca.pem")
    site.hangs_up_on = lambda topic, payload: topic == b"secret"
    for topic in "secret", "good":
        site.publish(topic, "x")
    site.run(10)
    times = site.connects
    assert len(times) > 3 and min([times[n + 1] - times[n] for n in range(len(times) - 1)]) > 1000
    assert site.payloads(b"good") and site.dead() == 1


def case_a_filter_that_the_broker_never_answers_blocks_nothing_for_long():
    site = Site(**{"import": ["secret", "valve"]})
    site.overlooks = b"secret"
    site.publish("t", "x")
    site.run(35)
    assert site.payloads(b"t") and b"valve" in site.filters and said(site, "to secret")


def case_refused_filters_that_nobody_wants_any_more_are_forgotten():
    site = Site()
    for number in numbers(6):
        device = listen(site, b"reply/\t" + number)
        site.run(1)
        device.send(b"\xe0\0")
        site.rig.now += 100_000
        site.run(1)
    assert 0 < len(site.upstream.forwarder.filter_suspects.known) <= 2


def case_a_clients_messages_survive_a_refusal_and_cuts_while_they_are_sent_ahead():
    site = Site()
    site.refuses = b"secret"
    sensor = site.rig.connect(b"sensor")
    for number, payload in enumerate(numbers(80)):
        topic = b"secret" if number == 30 else b"t"
        sensor.send(packets.publish(5, topic, payload, 1, False, number + 1))
        if number % 25 == 24:
            site.cut()
            site.is_up = True
        site.run(0.7 if number % 10 else 0.05)
    site.run(3)
    assert site.payloads(b"t") == numbers(30) + numbers(80)[31:]
    assert site.rig.counters["dead/not_authorized"] == 1
    assert not site.upstream.forwarder.backlog.count


def case_a_lack_of_heap_while_a_message_is_sent_ahead_does_not_stall_the_spool():
    site = Site()
    sensor = site.rig.connect(b"sensor")
    site.run(1)
    spool = site.upstream.forwarder
    spool.sparing = spool.connection  # Otherwise only a board would send ahead.
    upward = spool.translator.upward

    def fail_once(message, is_state):
        spool.translator.upward = upward
        raise MemoryError

    spool.translator.upward = fail_once
    sensor.send(packets.publish(5, b"t", b"0", 1))
    site.run(1)
    site.publish("t", "1")
    site.run(5)
    assert site.payloads(b"t") == numbers(2)


def case_prefixes_are_rewritten_both_ways():
    rules = [
        {"local": "sensors", "remote": "telemetry/a"},
        {"local": "sensors/raw", "remote": "$aws/rules/raw"},
        {"local": "set/", "remote": "commands/a/"},
    ]
    site = Site(
        prefix="site", rewrite=rules, export=["#", "$aws/things/#"], **{"import": ["+/pump"]}
    )
    device = listen(site, b"#")
    for topic in "sensors/t", "sensors/raw/t", "sensorsx", "$aws/things/a":
        site.publish(topic, "x")
    site.run(1)
    remote = [b"telemetry/a/t", b"$aws/rules/raw/t", b"site/sensorsx", b"$aws/things/a"]
    assert [each[0] for each in site.taken[1:]] == remote
    assert sorted(site.filters) == [b"commands/a/pump", b"site/+/pump", b"telemetry/a/pump"]
    device.take()
    for topic in b"commands/a/pump", b"site/set/pump", b"site/b/pump":
        site.command(topic, b"on")
    site.run(1)
    assert device.topics() == [b"set/pump", b"b/pump"]


def case_large_messages_pass_both_ways_and_do_not_echo():
    for version in 4, 5:
        site = Site(version)
        device = listen(site, b"big/#")
        site.run(1)
        site.publish("big/up", b"u" * 9000)
        site.run(1)
        site.command(b"big/down", b"d" * 9000, retain=True)
        site.run(1)
        assert site.payloads(b"big/") == [b"u" * 9000]
        assert device.payloads() == [b"u" * 9000, b"d" * 9000]


def case_what_is_beyond_the_limits_is_skipped_and_the_connection_stays():
    site = Site()
    device = listen(site, b"in/#")
    site.run(1)
    site.command(b"in/" + b"x" * 5000, b"long topic")
    site.command(b"in/a", bytes(site.rig.node.limits.packet_bytes + 1))
    site.command(b"in/a", b"properties", properties=b"\x09\x10\0" + bytes(4096))
    site.command(b"in/a", b"fine")
    site.run(1)
    assert device.payloads() == [b"fine"] and not site.unacknowledged
    assert site.rig.counters["dropped/upstream_limits"] == 3 and not said(site, "waiting for")


def case_a_full_queue_makes_the_broker_wait_beyond_what_ram_holds():
    site = Site(**{"import": ["price"]})
    site.rig.settings["queues"] = [{"name": "q", "filters": ["job"], "quota": 2000}]
    site.power_cycle()
    site.run(1)
    jobs = [number + bytes(500) for number in numbers(12)]
    for job in jobs:
        site.command(b"job", job)
    site.run(1)
    assert len(site.unacknowledged) > 6
    worker, done = listen(site, b"$queue/q"), []
    for _ in range(40):
        done += worker.payloads()
        site.command(b"price", b"1", 0, True)  # This must not put off the broker's next try.
        site.run(0.5)
    assert done == jobs and not site.unacknowledged


def case_notes_outlive_power_cuts_and_stay_small():
    rig, expected = Rig(32), {}
    for start in range(0, 1200, 300):
        table = Notes(rig.node, b"a").table("t")
        assert table.values == expected
        for number in range(start, start + 300):
            key = b"once" if number == 0 else str(number % 7).encode()
            table.put(key, number % 5 or (number == 0))
            rig.run_until_idle()
        expected = dict(table.values)
        assert b"once" in expected and rig.node.backlogs(b"N")[0].count < 40
        rig.power_cycle()
