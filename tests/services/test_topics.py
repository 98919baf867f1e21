"""Topics that are reserved or rewritten upstream, and the pace of a drain."""

import time

import pytest

from tests.services.site import expect, listening, numbered, send, wait_for_filter
from tools.kit.processes import free_port, wait_until

pytestmark = pytest.mark.services


def topics(client):
    return [message.topic for message in client.messages]


@pytest.mark.parametrize("kind", ["mesh", "board"])
def test_reserved_topics_cross_if_the_root_names_them(site, stand_in, user, kind):
    shadow = "$aws/things/shed/shadow/update"
    keys = {"export": ["#", "$aws/things/+/shadow/update"], "import": [shadow + "/delta"]}
    stand_in.go_down()
    site, cloud = site(kind, prefix="site/", **keys), user("$aws/#", "site/fence")
    device, witness = site.device(shadow + "/delta"), site.device("$SYS/#")
    witness.wait_for(1)
    device.publish("$aws/other", "private")
    send(device, shadow, numbered(3))
    device.publish("fence")
    stand_in.come_up()
    expect(cloud, "site/fence", [b""])
    assert topics(cloud) == [shadow] * 3 + ["site/fence"]
    wait_for_filter(stand_in, shadow + "/delta")
    cloud.publish(shadow + "/delta", "open")
    expect(device, shadow + "/delta", [b"open"])


def test_a_board_keeps_what_its_parent_exports_while_the_parent_is_away(site, user):
    site, cloud = site("mesh", export=["#", "$aws/rules/>"]), user("$aws/#")
    device = site.device()
    wait_until(lambda: device.publish("$aws/rules/first", "x") == 0)
    site.root.kill()
    send(device, "$aws/rules/store", numbered(5))
    site.board.power_cycle()
    site.root.start()
    expect(cloud, "$aws/rules/store", numbered(5))


@pytest.mark.parametrize(("kind", "protocol"), [("mesh", "5"), ("board", "3.1.1")])
def test_several_rewrites_work_in_both_directions(site, stand_in, user, kind, protocol):
    rules = {"sensors/": "dt/farm/", "sensors/soil/": "soil/", "shadow/": "$aws/things/farm/"}
    rewrite = [{"local": local, "remote": remote} for local, remote in rules.items()]
    site = site(kind, protocol=protocol, prefix="rest/", rewrite=rewrite, presence=False)
    pairs = {
        "sensors/air/1": "dt/farm/air/1",
        "sensors/soil/1": "soil/1",
        "shadow/1": "$aws/things/farm/1",
        "sensorsx/1": "rest/sensorsx/1",
    }
    cloud, device = user("#", "$aws/#"), site.device("sensors/#", "shadow/+", "sensorsx/1")
    for text in ("dt/farm/#", "soil/#", "$aws/things/farm/+", "rest/sensorsx/1"):
        wait_for_filter(stand_in, text)
    for local in pairs:
        device.publish(local, "up")
    assert [message.topic for message in cloud.wait_for(4)] == list(pairs.values())
    for remote in pairs.values():
        cloud.publish(remote, "down")
    expect(device, "sensorsx/1", [b"up", b"down"])
    heard = [(message.topic, message.payload) for message in device.messages]
    assert heard == [(local, payload) for payload in (b"up", b"down") for local in pairs]


def test_the_default_drain_does_not_overrun_a_stock_mosquitto(start, mosquitto_with, connect):
    port, payloads = free_port(), numbered(5000)
    with start("bridge") as alone:
        send(connect(alone.port), "reading", payloads)
    broker = mosquitto_with("max_queued_messages 1000", port=port)  # its default
    consumer = listening(connect(port), "reading")

    def take(_, __, message):
        """Take 2 ms a message on average, however late a loaded machine wakes this thread."""
        consumer.messages.append(message)
        done_at = consumer.messages[0].timestamp + 0.002 * len(consumer.messages)
        if (rest := done_at - time.monotonic()) > 0:
            time.sleep(rest)

    consumer.paho.on_message = take
    start("bridge", "--upstream", broker.url)
    wait_until(lambda: len(consumer.messages) >= 5000 or "being dropped" in broker.output)
    seconds = consumer.messages[-1].timestamp - consumer.messages[0].timestamp
    assert "being dropped" not in broker.output, f"{len(consumer.messages)} came in {seconds} s"
    assert consumer.payloads == payloads


@pytest.mark.parametrize("kind", ["mesh", "board"])
def test_a_drain_keeps_to_its_rate(site, stand_in, user, connect, kind):
    stand_in.change(publishes_a_second=40)
    stand_in.go_down()
    site, dashboard = site(kind, drain_rate=20), user("reading")
    at_root = listening(connect(site.root.port), "reading")
    send(site.device(), "reading", numbered(100))
    expect(at_root, "reading", numbered(100))  # One that came after the broker would be live.
    stand_in.come_up()
    expect(dashboard, "reading", numbered(100))
    assert not stand_in.breaches


def test_a_backlog_that_waited_on_a_board_is_paced_too(site, stand_in, user):
    stand_in.change(publishes_a_second=40)
    site, dashboard = site("mesh", drain_rate=20), user("reading")
    site.root.stop()
    send(site.device(), "reading", numbered(100))
    time.sleep(4)  # Younger ones count as live.
    site.root.start()
    expect(dashboard, "reading", numbered(100))
    assert not stand_in.breaches
