"""Going up: spools, the broker's limits and refusals, and what messages look like there."""

import json

import cbor2
import pytest

from midge_host.cli.client.options import Target
from midge_host.cli.client.reports import ask
from midge_host.health.findings import examine
from tests.bridge.relay import Relay
from tools.kit.processes import free_port, wait_until


def subscriber(connect, node, topic_filter):
    client = connect(node.port)
    client.subscribe(topic_filter)
    return client


def heard(client):
    return [(message.topic, message.payload) for message in client.messages]


def hub_with_queue(start, quota):
    """An upstream broker that answers "quota exceeded" once its queue of `t` is full."""
    settings = f'[[queues]]\nname = "q"\nfilters = ["t"]\nquota = "{quota}"'
    return start("bridge", settings=settings, store="broker")


def test_what_waited_for_an_upstream_reaches_each_by_its_own_filters(
    start, mosquitto_with, connect, keep
):
    with start("bridge") as alone:
        sensor = connect(alone.port)
        for topic in ("public/a", "private/b", "other/c"):
            assert sensor.publish(topic, "old") == 0
    home, cloud = mosquitto_with(), mosquitto_with()
    at_home, in_cloud = subscriber(connect, home, "+/+"), subscriber(connect, cloud, "site/+/+")
    to_cloud = keep(Relay(cloud))
    to_cloud.cut()
    settings = f"""
        [[upstreams]]
        name = "home"
        url = "{home.url}"
        export = ["#", "!other/>"]
        [[upstreams]]
        name = "cloud"
        url = "{to_cloud.url}"
        export = ["public/*"]
        prefix = "site"
    """
    bridge = start("bridge", settings=settings)
    connect(bridge.port).publish("public/a", "new")
    at_home.wait_for(3)  # One broker's outage does not hold up the other.
    assert heard(at_home) == [("public/a", b"old"), ("private/b", b"old"), ("public/a", b"new")]
    to_cloud.is_up = True
    in_cloud.wait_for(2)
    assert heard(in_cloud) == [("site/public/a", b"old"), ("site/public/a", b"new")]
    assert subscriber(connect, bridge, "$queue/dead").wait_for(1)[0].topic == "other/c"


def test_a_spool_is_kept_for_its_own_upstream(bridge_to, mosquitto, connect):
    with bridge_to(f"mqtt://127.0.0.1:{free_port()}", 'name = "a"', connects=False) as first:
        connect(first.port).publish("t", "for a")
    dashboard = subscriber(connect, mosquitto, "t")
    with bridge_to(mosquitto, 'name = "b"') as second:
        second.wait_for("1 messages wait for 'a'")
        connect(second.port).publish("t", "for b")
        dashboard.wait_for(1)
    bridge_to(mosquitto, 'name = "a"')
    wait_until(lambda: b"for a" in dashboard.payloads)
    assert list(dict.fromkeys(dashboard.payloads)) == [b"for b", b"for a"]


def test_no_more_than_the_receive_maximum_is_in_flight(bridge_to, mosquitto_with, keep, connect):
    broker = mosquitto_with("max_inflight_messages 3")
    relay, dashboard = keep(Relay(broker)), subscriber(connect, broker, "t")
    bridge = bridge_to(relay, "presence = false")
    relay.answers.clear()
    sensor = connect(bridge.port)
    for number in range(10):
        sensor.publish("t", f"reading-{number}")
    sensor.subscribe("fence")  # This goes up after whatever the window let through.
    wait_until(lambda: b"fence" in relay.sent)
    assert relay.sent.count(b"reading-") == 3
    relay.answers.set()
    dashboard.wait_for(10)


def test_a_broker_without_qos_or_retain_gets_neither(bridge_to, mosquitto_with, connect):
    broker = mosquitto_with("max_qos 0", "retain_available false")
    dashboard = subscriber(connect, broker, "t")
    bridge = bridge_to(broker)
    connect(bridge.port).publish("t", "x", retain=True)
    assert dashboard.wait_for(1)[0].payload == b"x"
    bridge.wait_for("it acknowledges nothing")


@pytest.mark.parametrize(
    ("protocol", "topic", "size", "cause"),
    [
        ("5", "t/big", 2000, "too_large"),
        ("5", "forbidden", 1, "not_authorized"),
        ("3.1.1", "t/big", 2000, "keeps_failing"),  # The broker just hangs up.
    ],
)
def test_a_message_refused_for_good_goes_to_dead_and_blocks_nothing(
    bridge_to, mosquitto_with, connect, tmp_path, protocol, topic, size, cause
):
    (tmp_path / "acl").write_text("topic t/#\n")
    broker = mosquitto_with("max_packet_size 1000", f"acl_file {tmp_path / 'acl'}")
    dashboard = subscriber(connect, broker, "t/#")
    bridge = bridge_to(broker, f'protocol = "{protocol}"')
    sensor = connect(bridge.port)
    for each in (("t/a", b"before"), (topic, bytes(size)), ("t/a", b"after")):
        sensor.paho.publish(*each, 1)
    wait_until(lambda: b"after" in dashboard.payloads)
    assert list(dict.fromkeys(dashboard.payloads)) == [b"before", b"after"]
    dead = subscriber(connect, bridge, "$queue/dead").wait_for(1)[0]
    assert (dead.topic, dead.payload) == (topic, bytes(size))
    assert cause in dict(dead.properties.UserProperty).values()


def test_a_retained_message_that_the_broker_hangs_up_on_blocks_nothing(
    bridge_to, mosquitto_with, connect
):
    with mosquitto_with() as lenient:
        dashboard = subscriber(connect, lenient, "+")
        bridge = bridge_to(lenient, 'protocol = "3.1.1"')
        sensor = connect(bridge.port)
        sensor.publish("big", bytes(2000), retain=True)
        sensor.publish("small", "1", retain=True)
        dashboard.wait_for(2)
    dashboard = subscriber(connect, mosquitto_with("max_packet_size 1000", port=lenient.port), "+")
    sensor.publish("t", "next")
    wait_until(lambda: b"next" in dashboard.payloads)
    assert {topic for topic, _ in heard(dashboard)} == {"small", "t"}


def test_a_broker_over_its_quota_is_tried_again(start, bridge_to, connect):
    broker = hub_with_queue(start, "2k")
    bridge = bridge_to(f"mqtt://127.0.0.1:{broker.port}")
    sensor, payloads = connect(bridge.port), [b"%0500d" % number for number in range(6)]
    for payload in payloads:
        sensor.publish("t", payload)
    bridge.wait_for("it refuses messages for now: Quota exceeded")
    consumer = subscriber(connect, broker, "$queue/q")
    consumer.wait_for(6)
    assert consumer.payloads == payloads


def test_a_broker_that_forgot_everything_gets_the_retained_messages_again(
    bridge_to, mosquitto, connect
):
    bridge = bridge_to(mosquitto, 'export = ["#", "!private"]', 'import = ["theirs"]')
    local = subscriber(connect, bridge, "theirs")
    bridge.wait_for("subscribed to theirs")
    connect(mosquitto.port).publish("theirs", "stale", retain=True)
    local.wait_for(1)
    before = subscriber(connect, mosquitto, "fence")
    for topic in ("ours", "private", "fence"):
        local.publish(topic, "1", retain=topic != "fence")
    before.wait_for(1)
    mosquitto.kill()
    mosquitto.start()
    after = subscriber(connect, mosquitto, "+")
    after.wait_for(1)
    local.publish("fence", "2")
    wait_until(lambda: b"2" in after.payloads)
    assert {topic for topic, _ in heard(after)} == {"ours", "fence"}


def test_cbor_is_json_upstream_and_properties_pass(bridge_to, mosquitto, connect):
    bridge = bridge_to(mosquitto, 'cbor = ["packed/#"]', 'import = ["packed/set"]')
    bridge.wait_for("subscribed to packed/set")
    dashboard, device = subscriber(connect, mosquitto, "+/t"), subscriber(connect, bridge, "+/set")
    described = {"ContentType": "application/cbor", "CorrelationData": b"7"}
    device.publish("packed/t", cbor2.dumps({"c": 21.5}), **described)
    device.publish("plain/t", "1", MessageExpiryInterval=600, **described)
    packed, plain = dashboard.wait_for(2)
    assert json.loads(packed.payload) == {"c": 21.5}
    assert packed.properties.CorrelationData == b"7"
    assert not hasattr(packed.properties, "ContentType")
    assert (plain.payload, plain.properties.ContentType) == (b"1", "application/cbor")
    assert 0 < plain.properties.MessageExpiryInterval <= 600
    dashboard.publish("packed/set", '{"open": true}', UserProperty=("by", "me"))
    command = device.wait_for(1)[0]
    assert cbor2.loads(command.payload) == {"open": True}
    assert command.properties.UserProperty == [("by", "me")]


@pytest.mark.parametrize("outage", ["cable", "upstream"])
def test_home_assistant_gets_only_the_newest_value_as_live(
    start, mosquitto, connect, tmp_path, outage
):
    board = start("sim", "--serial", tmp_path / "usb")
    sensor = connect(board.port)
    for value in ("1", "2", "3"):
        sensor.publish("temperature", value, retain=True)
    board.kill()  # It never learned the time, so these readings are of unknown age.
    board.start()
    board.wait_for("ready")
    if outage == "upstream":
        with start("bridge", "--device", tmp_path / "usb") as alone:
            witness = subscriber(connect, alone, "temperature")
            wait_until(lambda: b"3" in witness.payloads)
    assistant = connect(mosquitto.port)
    for topic_filter in ("temperature", "history/#"):
        assistant.subscribe(topic_filter, retainAsPublished=True)
    table = f'[[upstreams]]\nurl = "{mosquitto.url}"\npreset = "home-assistant"'
    start("bridge", "--device", tmp_path / "usb", settings=table)
    assistant.wait_for(4)
    connect(board.port).publish("temperature", "4")
    assistant.wait_for(5)
    newest = [("temperature", b"3")]
    history = [("history/temperature", value) for value in (b"1", b"2", b"3")]
    backlog = newest + history if outage == "upstream" else history + newest
    assert heard(assistant) == [*backlog, ("temperature", b"4")]
    assert [(m.topic, m.payload) for m in assistant.messages if m.retain] == newest


def test_what_overtook_a_refused_message_follows_it_again(start, bridge_to, connect, keep):
    broker = hub_with_queue(start, "2k")
    relay = keep(Relay(broker))
    relay.cut()
    bridge = bridge_to(relay, connects=False)
    sensor, payloads = connect(bridge.port), [b"a" * 1000, b"b" * 1000, b"newest"]
    for payload in payloads:
        sensor.publish("t", payload, retain=True)
    relay.is_up = True
    bridge.wait_for("it refuses messages for now")
    sensor.publish("t", "fence")
    consumer = subscriber(connect, broker, "$queue/q")
    wait_until(lambda: b"fence" in consumer.payloads)
    assert consumer.payloads[-3:] == [*payloads[1:], b"fence"]
    assert subscriber(connect, broker, "t").wait_for(1)[0].payload == b"newest"


def test_presence_that_is_refused_for_now_is_sent_again(start, bridge_to, connect):
    settings = 'name = "hub"\n[[queues]]\nname = "q"\nfilters = ["midge/#"]\nquota = "2k"'
    broker = start("bridge", settings=settings, store="broker")
    assert connect(broker.port).publish("midge/filler", bytes(1950)) == 0
    bridge_to(f"mqtt://127.0.0.1:{broker.port}").wait_for("it refuses messages for now")
    assert subscriber(connect, broker, "$queue/q").wait_for(2)[1].payload == b"online"


def test_the_newest_value_is_still_owed_after_a_crash(start, mosquitto, connect, tmp_path):
    board = start("sim", "--serial", tmp_path / "usb")
    for value in ("1", "2"):
        connect(board.port).publish("temperature", value)
    board.kill()  # It never learned the time, so these readings are of unknown age.
    board.start()
    board.wait_for("ready")
    history = subscriber(connect, mosquitto, "history/#")
    live = subscriber(connect, mosquitto, "temperature")
    table = f'[[upstreams]]\nurl = "{mosquitto.url}"\npreset = "home-assistant"'
    table += '\nstate = ["temperature"]'
    bridge = start("bridge", "--device", tmp_path / "usb", settings=table)
    history.wait_for(2)
    sensor = connect(bridge.port)
    for count in (3, 4):  # By the second, the spool has let go of the readings.
        history.subscribe("fence")
        sensor.publish("fence", "x")
        history.wait_for(count)
    bridge.kill()
    bridge.start()
    assert live.wait_for(1)[0].payload == b"2"


@pytest.mark.parametrize("prefix", ["", "site/"])
def test_bridges_that_are_each_others_upstream_make_no_loop(start, connect, prefix):
    ports, bridges = (free_port(), free_port()), []
    for name, port, other in zip("ab", ports, ports[::-1], strict=True):
        table = f'url = "mqtt://127.0.0.1:{other}"\nprefix = "{prefix}"'
        settings = f'name = "{name}"\n[[upstreams]]\n{table}'
        bridges.append(start("bridge", settings=settings, store=name, port=port))
    for bridge in bridges:
        bridge.wait_for("so remove the other")
    sensor, dashboard = connect(ports[0]), connect(ports[1])
    dashboard.subscribe("#")
    for payload in (b"once", b"fence 1", b"fence 2", b"fence 3"):
        sensor.publish("t", payload)
        wait_until(lambda payload=payload: payload in dashboard.payloads)
    assert dashboard.payloads.count(b"once") == 1


@pytest.mark.long
def test_after_a_refusal_nothing_overtakes_on_a_new_connection(start, bridge_to, connect, keep):
    broker = hub_with_queue(start, "2k")
    relay = keep(Relay(broker))
    bridge = bridge_to(relay)
    sensor, payloads = connect(bridge.port), [b"a" * 1000, b"b" * 1000, b"c" * 1000, b"small"]
    for payload in payloads[:2]:
        sensor.publish("t", payload)
    bridge.wait_for("it refuses messages for now")
    relay.cut()
    with subscriber(connect, broker, "$queue/q") as first:
        first.wait_for(1)
        first.publish("fence")  # This follows its acknowledgement.
    for payload in payloads[2:]:
        sensor.publish("t", payload)
    relay.is_up = True
    wait_until(lambda: bridge.output.count("it refuses messages for now") == 2)
    consumer = subscriber(connect, broker, "$queue/q")
    consumer.wait_for(3)
    assert consumer.payloads == payloads[1:]


def test_a_crash_during_a_drain_repeats_at_most_a_window(start, bridge_to, connect, keep):
    broker = hub_with_queue(start, "20k")
    relay = keep(Relay(broker))
    relay.cut()
    bridge = bridge_to(relay, "window = 5", connects=False)
    sensor, payloads = connect(bridge.port), [b"%0200d" % number for number in range(100)]
    for payload in payloads:
        sensor.publish("t", payload)
    relay.is_up = True
    bridge.wait_for("it refuses messages for now")  # which stops the drain part of the way
    bridge.kill()
    consumer = subscriber(connect, broker, "$queue/q")
    bridge.start()
    wait_until(lambda: set(consumer.payloads) == set(payloads))
    assert len(consumer.payloads) <= len(payloads) + 5


@pytest.mark.parametrize("when_full", ["refuse", "drop_oldest"])
@pytest.mark.long
def test_a_full_spool_holds_up_a_board_unless_it_may_drop(
    start, mosquitto_with, connect, keep, tmp_path, when_full
):
    home, cloud = mosquitto_with(), mosquitto_with()
    at_home, in_cloud = subscriber(connect, home, "t"), subscriber(connect, cloud, "t")
    to_cloud = keep(Relay(cloud))
    to_cloud.cut()
    settings = f"""upstreams = [
        {{ name = "home", url = "{home.url}" }},
        {{ name = "cloud", url = "{to_cloud.url}", quota = "4k", when_full = "{when_full}" }},
    ]"""
    sensor = connect(start("sim", "--serial", tmp_path / "usb").port)
    bridge = start("bridge", "--device", tmp_path / "usb", settings=settings)
    payloads = [b"%0500d" % number for number in range(12)]
    for payload in payloads:
        assert sensor.publish("t", payload) == 0
    if when_full == "refuse":
        with Target(port=bridge.port).connect() as connection:
            wait_until(lambda: "refused/backlog_full" in ask(connection)[0]["counters"])
            [full] = [each for each in examine(ask(connection)) if "full;" in each.text]
        assert len(at_home.messages) < len(payloads)
        assert "'cloud'" in full.text and "refuses its publishers" in full.text
        to_cloud.is_up = True
        in_cloud.wait_for(len(payloads))
        assert in_cloud.payloads == payloads
    at_home.wait_for(len(payloads))
    assert at_home.payloads == payloads
