"""Each service's documented limits, against its recipe in docs/upstream-recipes.md.

The real services are never contacted. Where a document does not say what a breach leads to,
the stand-in does the least helpful thing.
"""

import re
import tomllib
from dataclasses import replace

import pytest

from tests.services.site import expect, numbered, on, round_trip, send, wait_for_filter
from tests.services.stand_in import Rules
from tools.kit.processes import ROOT, wait_until

pytestmark = pytest.mark.services

SERVICES = {
    "AWS IoT Core": Rules(
        qos=1,
        has_subscription_ids=False,
        packet_bytes=128 << 10,
        in_flight=100,
        keepalive=1200,
        client_id_bytes=128,
        session_seconds=3600,
        topic_bytes=256,
        levels=8,
        retains_reserved=False,
        filters_in_packet=8,
        subscriptions=50,
        seconds_between_connects=1,
        publishes_a_second=100,
        beyond_rate="discard",
        heeds_options=False,
        wildcards_get_retained=False,
        acknowledges_in_order=False,
    ),
    "Azure Event Grid": Rules(
        qos=1,
        has_retain=False,
        has_subscription_ids=False,
        packet_bytes=512 << 10,
        keepalive=1160,
        session_seconds=3600,
        topic_bytes=256,
        levels=8,
        filters_in_packet=10,
        subscriptions=50,
        has_wills=False,
        takes_bad_news=False,
        publishes_a_second=100,
    ),
    "HiveMQ Cloud": Rules(in_flight=10),
    "EMQX": Rules(
        packet_bytes=1 << 20,
        session_seconds=7200,
        levels=10,
        subscriptions=10,
        refuses_subscriptions=True,
        client_id_bytes=23,
        publishes_a_second=10,
        beyond_rate="refuse",
    ),
    "Solace": Rules(qos=1, topic_bytes=250, levels=128, has_subscription_ids=False),
}
_NOT_RUN = ("fallbacks", "ca_file", "cert_file", "key_file", "password")


def recipe(service):
    manual = (ROOT / "docs/upstream-recipes.md").read_text()
    text = re.search(rf"## {service}\n.*?```toml\n(.*?)```", manual, re.S)[1]
    (table,) = tomllib.loads(text)["upstreams"]
    return {key: value for key, value in table.items() if key not in _NOT_RUN}


def with_limit(*fields):
    names = [name for name, rules in SERVICES.items() if _sets_any(rules, fields)]
    return pytest.mark.parametrize("service", names)


def _sets_any(rules, fields):
    return any(getattr(rules, field) != getattr(Rules(), field) for field in fields)


@pytest.mark.parametrize("kind", ["bridge", "board"])
@pytest.mark.parametrize("service", SERVICES)
def test_a_recipe_keeps_within_its_services_limits(site, stand_in, user, service, kind):
    stand_in.rules = SERVICES[service]
    stand_in.go_down()
    site, owner = site(kind, **recipe(service)), user("greenhouse/+")
    device = site.device("commands/greenhouse/vent", name="vent", persistent=True)
    readings = numbered(min(3 * stand_in.rules.publishes_a_second, 250))
    send(device, "greenhouse/temperature", readings[:-1])
    send(device, "greenhouse/temperature", readings[-1:], qos=2, retain=True)
    stand_in.come_up()
    expect(owner, "greenhouse/temperature", readings)
    wait_until(lambda: stand_in.filters)
    owner.publish("commands/greenhouse/vent", "open")
    expect(device, "commands/greenhouse/vent", [b"open"])
    stand_in.go_down()
    owner.publish("commands/greenhouse/vent", "close")
    stand_in.come_up()
    expect(device, "commands/greenhouse/vent", [b"open", b"close"])
    # One attempt that comes too soon after a cut costs only itself.
    assert site.dead() == [] and set(stand_in.breaches) <= {"seconds_between_connects"}


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
@pytest.mark.parametrize("service", SERVICES)
def test_with_only_a_url_nothing_is_lost_or_comes_back(site, stand_in, user, service, protocol):
    stand_in.rules = SERVICES[service]
    stand_in.go_down()
    site, owner = site(protocol=protocol), user("reading", "state", "fence/up")
    device = site.device("reading", "fence/down")
    readings = numbered(min(3 * stand_in.rules.publishes_a_second, 250))
    device.publish("state", "on", retain=True)
    send(device, "reading", readings)
    stand_in.come_up()
    wait_until(lambda: set(on(owner, "reading")) == set(readings), lambda: stand_in.breaches, 90)
    round_trip(stand_in, device, owner)
    assert on(owner, "reading")[-1] == readings[-1] and on(device, "reading") == readings
    if stand_in.rules.has_retain or protocol == "5":
        assert set(on(owner, "state")) == {b"on"} and site.dead() == []
    else:  # Nothing tells the client that it is the retain flag that the broker hangs up on.
        assert site.dead() == ["state"]


@with_limit("topic_bytes", "levels", "packet_bytes")
def test_what_is_too_long_deep_or_large_is_set_aside(site, stand_in, user, service):
    # A packet's limit is lowered to one that a node takes by default.
    rules = stand_in.rules = replace(SERVICES[service], packet_bytes=20_000)
    site, owner = site(**recipe(service) | {"follow_subscriptions": True}), user("greenhouse/+")
    longest = "greenhouse/".ljust(min(rules.topic_bytes, 300), "x")
    too_deep = "greenhouse" + "/" * rules.levels  # A bridge itself takes 64 levels.
    bad = [too_deep] * (rules.levels < 64) + [longest + "x"] * (rules.topic_bytes < 300)
    device = site.device(*bad)
    for topic in bad:
        device.publish(topic, "x")
    device.publish("greenhouse/photo", bytes(20_000))
    device.publish("greenhouse/photo", "small")
    device.publish(longest, "fits")
    expect(owner, longest, [b"fits"])
    expect(owner, "greenhouse/photo", [b"small"])
    wait_until(lambda: sorted(site.dead()) == sorted([*bad, "greenhouse/photo"]), site.dead)


@with_limit("subscriptions")
def test_subscriptions_beyond_the_limit_cost_the_others_nothing(site, stand_in, user, service):
    rules = stand_in.rules = SERVICES[service]
    stand_in.go_down()
    site = site(**recipe(service) | {"follow_subscriptions": True})
    wanted = [f"valve/{number}" for number in range(rules.subscriptions + 3)]
    owner, valves = user("greenhouse/+"), site.device(*wanted)
    stand_in.come_up()
    wait_until(lambda: stand_in.breaches["subscriptions"])
    send(valves, "greenhouse/temperature", numbered(10))
    expect(owner, "greenhouse/temperature", numbered(10))
    assert len(stand_in.filters) == rules.subscriptions
    granted = next(topic for topic in wanted if topic.encode() in stand_in.filters)
    owner.publish(granted, "open")
    expect(valves, granted, [b"open"])
    site.root.wait_for("valve/")
    assert site.dead() == [] and "filters_in_packet" not in stand_in.breaches


def test_a_value_on_a_reserved_topic_goes_up_unretained(site, stand_in, user):
    stand_in.rules, topic = SERVICES["AWS IoT Core"], "$aws/things/greenhouse/shadow/update"
    site, owner = site(**recipe("AWS IoT Core")), user(topic)
    site.device().publish(topic, "{}", retain=True)
    expect(owner, topic, [b"{}"])


def test_a_copy_is_kept_though_a_wildcard_brings_no_retained_values(site, stand_in, user):
    stand_in.change(wildcards_get_retained=False, has_subscription_ids=False)
    site, owner = site(), user("fence/up")
    device = site.device("setting/+", "fence/down", name="device", persistent=True)
    wait_for_filter(stand_in, "setting/+")
    stand_in.change(wildcards_get_retained=True)  # Else the stand-in would hold back a live one.
    owner.publish("setting/limit", "30", retain=True)
    expect(device, "setting/limit", [b"30"])
    stand_in.go_down()
    stand_in.change(wildcards_get_retained=False, is_up=True)
    round_trip(stand_in, device, owner)
    with pytest.raises(TimeoutError):
        wait_until(lambda: b"" in on(device, "setting/limit"), seconds=15)


def test_a_broker_may_shorten_the_keepalive(site, stand_in, broker):
    stand_in.change(keepalive=2)
    site(keepalive=600)
    wait_until(lambda: stand_in.pings >= 2)
    assert len(stand_in.connected_at) == 1


@pytest.mark.parametrize("kind", ["bridge", "board"])
def test_a_session_that_has_expired_is_built_again(site, stand_in, broker, user, connect, kind):
    site = site(kind, client_id="greenhouse")
    owner, device = user("fence/up"), site.device("fence/down")
    round_trip(stand_in, device, owner)
    stand_in.go_down()
    connect(broker.port, "greenhouse").close()  # A clean start ends the session, as expiry does.
    stand_in.filters.clear()
    stand_in.come_up()
    round_trip(stand_in, device, owner)
