"""Stock MQTT clients against the firmware on the unix port."""

import subprocess

import pytest
from paho.mqtt.packettypes import PacketTypes

from midge_host.settings.passwords import hash_password
from midge_host.sim import runtimes
from tools.kit.client import properties
from tools.kit.processes import wait_until

QUEUE = '[[queues]]\nname = "q"\nfilters = ["job/>"]\n'


def manual(paho):
    paho.manual_ack_set(True)


def notes(message):
    return dict(getattr(message.properties, "UserProperty", ()))


def ack(client, message):
    client.paho.ack(message.mid, message.qos)


def flush(client):
    """Return once the broker has dealt with all that the client sent, and sent what that led to."""
    for _ in range(3):
        client.publish("flush")


@pytest.mark.parametrize("version", [4, 5])
def test_what_was_not_acknowledged_comes_again_after_a_kill(start, connect, version):
    sim = start(QUEUE)
    worker = connect(sim.port, version=version, prepare=manual)
    assert worker.subscribe("$queue/q", 2) == 1
    for n in range(4):
        worker.publish(f"job/{n}", n)
    for message in worker.wait_for(4)[::2]:
        ack(worker, message)
    flush(worker)
    sim.kill()
    sim.start()
    sim.wait_for("ready")
    worker = connect(sim.port)
    worker.subscribe("$queue/q")
    seen = [(m.topic, notes(m)["midge-redeliveries"]) for m in worker.wait_for(2)]
    assert seen == [("job/1", "1"), ("job/3", "1")]


def test_a_persistent_session_stays_bound(start, connect):
    sim = start(QUEUE)
    with connect(sim.port, "worker", persistent=True) as worker:
        worker.subscribe("$queue/q")
    sim.kill()
    sim.start()
    sim.wait_for("ready")
    worker = connect(sim.port, "worker", persistent=True, prepare=manual)
    worker.publish("job/1", "1")
    worker.wait_for(1)
    worker.subscribe("$queue/q")  # as most clients do anyway
    flush(worker)
    assert worker.payloads == [b"1"]
    worker.unsubscribe("$queue/q")
    worker.close()
    worker, other = connect(sim.port, "worker", persistent=True), connect(sim.port)
    other.subscribe("$queue/q")
    assert other.wait_for(1) and not worker.messages


def test_a_client_may_change_its_endpoints_filter(start, connect):
    client = connect(start("").port, "me", persistent=True)
    assert [client.subscribe(f"$endpoint/e/{text}") for text in ("a", "b", "$inbox/x")] == [
        1,
        1,
        0x87,
    ]
    client.publish("a", "1")
    client.publish("b", "2")
    assert client.wait_for(1)[0].topic == "b"


@pytest.mark.parametrize("version", [4, 5])
def test_a_stock_client_retries_and_rejects_by_publishing(start, connect, version):
    sim = start(QUEUE + '[replay]\nfilters = ["$queue/>"]')  # which must not swallow the verbs
    worker, other = connect(sim.port, version=version, prepare=manual), connect(sim.port)
    worker.subscribe("$queue/q")
    other.publish("job/1", "poison")
    first = worker.wait_for(1)[0]
    assert other.publish("$queue/q/reject") == 0x90  # not its to reject
    worker.publish("$queue/q/retry")
    second = worker.wait_for(2)[1]
    ack(worker, first)  # which must not count for the second delivery
    worker.publish("$queue/q/reject", notes(second)["midge-id"] if version == 5 else "")
    wait_until(lambda: other.subscribe("$queue/dead") == 1)
    (dead,) = other.wait_for(1)
    assert (dead.topic, dead.payload) == ("job/1", b"poison")
    assert (notes(dead)["midge-dead-cause"], notes(dead)["midge-dead-from"]) == ("rejected", "q")


def test_a_pipeline_is_fair_and_pushes_back(start, connect):
    sim = start(QUEUE + "exclusive = false\nquota = 2000\n")
    pusher, pushed = connect(sim.port), 0
    while pusher.publish("$queue/q", pushed) == 0:
        pushed += 1
    assert pusher.publish("$queue/q") == 0x97 and pushed > 20
    pullers = [connect(sim.port, prepare=manual) for _ in range(3)]
    for puller in pullers:
        puller.subscribe("$queue/q")
    assert [len(puller.wait_for(4)) for puller in pullers] == [4, 4, 4]
    pullers.pop().close()
    for puller in pullers:
        puller.paho.on_message = lambda _, __, m, p=puller: (p.messages.append(m), ack(p, m))
        for message in puller.messages[:4]:
            ack(puller, message)
    wait_until(lambda: sum(len(puller.messages) for puller in pullers) == pushed)
    assert sorted(int(p) for puller in pullers for p in puller.payloads) == list(range(pushed))


def test_a_message_larger_than_the_buffer_and_a_client_that_takes_one_at_a_time(start, connect):
    sim, payloads = start(QUEUE), [bytes([n]) * 60_000 for n in range(3)] + [b"small"]
    sender = connect(sim.port)
    for payload in payloads:
        sender.publish("job/big", payload)
    command = [runtimes.mosquitto("mosquitto_sub"), "-p", str(sim.port), "-V", "5", "-q", "1"]
    command += ["-t", "$queue/q", "-C", "4", "-N", "-D", "connect", "receive-maximum", "1"]
    assert subprocess.run(command, capture_output=True, timeout=60).stdout == b"".join(payloads)


def test_mistakes_are_refused(start, connect):
    sim = start("[limits]\nconsumers = 2\n")
    client, other = connect(sim.port), connect(sim.port)
    for text in ("$queue/typo", "$queue", "$queue/#", "$endpoint/e", "$get", "$replay/all/#"):
        assert client.subscribe(text) == 0x8F, text
    assert client.publish("$queue/typo") == 0x90
    assert client.subscribe("$queue/~mine") == 1
    assert other.subscribe("$queue/~mine") == 0x8F
    assert other.subscribe("$latest/$inbox/#") == 0x87
    assert [other.subscribe(f"$latest/{n}") for n in "ab"] == [1, 0x97]
    with pytest.raises(ConnectionError):
        connect(sim.port, version=4).publish("$queue/typo")


def test_no_client_gets_round_a_queue(start, connect):
    client = connect(start(QUEUE).port)
    for text in ("$smf/$queue/>", "$share/g/$queue/q", "$new/$queue/~theirs", "$lend/#"):
        assert client.subscribe(text) == 0x87, text
    assert client.publish("$lend/from/q") == 0x87


def test_a_refused_qos_2_message_frees_its_packet_id(start, connect):
    # paho sends PUBREL even after a refusal, and so learns whether the id is still held.
    assert connect(start("").port).publish("$queue/typo", qos=2) == 0x92


def test_get_new_and_end(start, connect):
    sim = start("")
    writer, getter, fresh = connect(sim.port), connect(sim.port, version=4), connect(sim.port)
    writer.publish("s/1", "old", retain=True)
    fresh.subscribe("$new/$smf/s/*")
    getter.subscribe("$get/s/+")
    getter.wait_for(1)
    writer.publish("s/1", "new", retain=True)
    getter.subscribe("$end")
    for count, text in ((3, "$get/s/+"), (4, "$get/none")):
        getter.subscribe(text)
        getter.wait_for(count)
    assert [(m.topic, m.payload, m.retain) for m in getter.messages] == [
        ("s/1", b"old", True),
        ("s/1", b"new", True),
        ("$end", b"1", False),
        ("$end", b"0", False),
    ]
    assert [(m.payload, m.retain) for m in fresh.wait_for(1)] == [(b"new", False)]


def test_a_second_retaining_publisher_is_reported(start, connect):
    sim = start("")
    one, two = connect(sim.port, "one"), connect(sim.port, "two")
    one.subscribe("$SYS/event/retained/#")
    for client, topic in ((one, "a"), (one, "a"), (two, "b"), (two, "a")):
        client.publish(topic, "x", retain=True)
    flush(one)
    assert len(one.wait_for(1)) == 1 and b"'two'" in one.payloads[0] and b"'a'" in one.payloads[0]


def test_eliding(start, connect):
    sim = start("")
    slow, writer = connect(sim.port, prepare=manual), connect(sim.port)
    slow.paho.subscribe(
        "$latest/t", 1, properties=properties(PacketTypes.SUBSCRIBE, SubscriptionIdentifier=7)
    )
    flush(slow)
    for n in range(50):
        writer.publish("t", n)
    ack(slow, slow.wait_for(1)[0])
    assert slow.wait_for(2)[1].properties.SubscriptionIdentifier == [7]
    assert slow.payloads == [b"0", b"49"]


def test_rules_and_vpns_cover_every_prefix(start, connect):
    password = hash_password("secret", 1)
    sim = start(f"""
        [[vpns]]
        name = "guests"
        [[users]]
        name = "owner"
        password = "{password}"
        [[users]]
        name = "limited"
        password = "{password}"
        subscribe = ["public/#", "$queue/mine"]
        [[users]]
        name = "guest"
        password = "{password}"
        vpn = "guests"
        [[queues]]
        name = "q"
        filters = ["#"]
        [[queues]]
        name = "q"
        vpn = "guests"
        filters = ["#"]
        [replay]
        filters = ["#"]
    """)
    owner, limited, guest = (
        connect(sim.port, name, login=(name, "secret")) for name in ("owner", "limited", "guest")
    )
    owner.publish("private", "owner's", retain=True)
    for text in ("$queue/q", "$get/#", "$latest/#", "$replay/all/#", "$endpoint/mine/#"):
        assert limited.subscribe(text) == 0x87, text
    assert limited.subscribe("$endpoint/other/public/#") == 0x87
    assert limited.subscribe("$endpoint/mine/public/#") == 1

    for text in ("$get/#", "$replay/all/#", "$queue/q"):
        assert guest.subscribe(text) == 1
    assert guest.publish("$queue/mine") == 0x90
    guest.publish("hello", "guest's")
    assert [(m.topic, m.payload) for m in guest.wait_for(1)] == [("hello", b"guest's")]
    owner.subscribe("$queue/q")
    owner.publish("last")
    assert [m.topic for m in owner.wait_for(2)] == ["private", "last"]
