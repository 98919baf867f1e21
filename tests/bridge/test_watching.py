"""A board, a bridge and a broker: whoever merely watches changes nothing for anybody else."""

import pytest

from midge_host.settings.passwords import hash_password
from midge_host.sim.cable import PullableCable
from tests.bridge.test_upstream_receiving import until_fence
from tools.kit.processes import free_port, wait_until


@pytest.fixture
def site(start, mosquitto, tmp_path):
    """site(the board's settings, the bridge's) returns both, once they have met."""

    def start_site(below="", above="", broker=mosquitto, upstream=""):
        board = start("sim", "--serial", tmp_path / "usb", settings=below)
        table = f'[[upstreams]]\nurl = "{broker.url}"\n{upstream}'
        bridge = start("bridge", "--device", tmp_path / "usb", settings=f"{above}\n{table}")
        bridge.wait_for("is connected")
        bridge.wait_for("connected to")
        return board, bridge

    return start_site


def users(*names):
    hashed = hash_password("secret")
    return "".join(f'[[users]]\nname = "{name}"\npassword = "{hashed}"\n' for name in names)


def login(name):
    return {"login": (name, "secret")}


def test_watchers_neither_hide_nor_repeat_a_command(site, mosquitto, connect):
    board, bridge = site()
    valve, dashboard = connect(board.port), connect(mosquitto.port)
    dashboard.publish("cmd/valve", "retained", retain=True)
    valve.subscribe("cmd/valve")
    valve.wait_for(1)
    valve.messages.clear()
    for number, wide in enumerate(["#", "+/valve", "$smf/c*/valve", "cmd/#"]):
        for node in board, bridge:
            watcher = connect(node.port)
            watcher.subscribe(wide)
            watcher.subscribe(f"fence/{number}/{node.port}")
            bridge.wait_for(f"subscribed to fence/{number}/{node.port}")
        dashboard.publish("cmd/valve", wide)
        assert until_fence(dashboard, valve, "cmd/valve") == [wide.encode()]


def test_a_filter_that_the_broker_refuses_hides_no_other(site, start, connect):
    broker = start("sim", settings="limits.subscriptions = 1", store="broker")
    broker.url = f"mqtt://127.0.0.1:{broker.port}"
    board, bridge = site(broker=broker)
    valve, dashboard = connect(board.port), connect(broker.port)
    valve.subscribe("cmd/valve")
    bridge.wait_for("subscribed to cmd/valve")
    connect(board.port).subscribe("cmd/#")
    bridge.wait_for("may not subscribe to cmd/#")
    dashboard.publish("cmd/valve", "open")
    assert until_fence(dashboard, valve, "cmd/valve") == [b"open"]


def test_copies_of_a_brokers_values_are_a_cache(site, mosquitto, connect):
    board, bridge = site("[limits]\nretained = 40")
    dashboard, values = connect(mosquitto.port), {f"zig/{n}": b"%d" % n for n in range(100)}
    for topic, value in values.items():
        dashboard.publish(topic, value, retain=True)
    dashboard.subscribe("zig/#", retainHandling=2, noLocal=True)
    dashboard.subscribe("own/#")
    watchers = [connect(board.port), connect(board.port)]
    for watcher in watchers:
        watcher.subscribe("zig/#")
        assert {each.topic: each.payload for each in watcher.wait_for(100)} == values
    sensor = connect(board.port, version=4)
    for number in range(35):
        sensor.publish(f"own/{number}", "on", retain=True)
    for watcher in watchers:
        watcher.close()
    bridge.wait_for("unsubscribed from zig/#")
    for number in range(100):
        dashboard.publish(f"zig/{number}", "new" * (number & 1), retain=True)
    late = connect(board.port)
    late.subscribe("zig/#")
    late.wait_for(50)
    assert until_fence(dashboard, late, "zig/fence") == [b"new"] * 50
    assert until_fence(sensor, dashboard, "own/fence") == [b"on"] * 35


@pytest.mark.long
def test_a_replaced_value_does_not_return_from_the_board(site, mosquitto, connect):
    board, bridge = site()
    dashboard, watcher = connect(mosquitto.port), connect(bridge.port)
    dashboard.subscribe("set/#", noLocal=True)
    connect(board.port).publish("set/heat", "old", retain=True)
    dashboard.wait_for(1)
    watcher.subscribe("set/#")
    bridge.wait_for("subscribed to set/#")
    dashboard.publish("set/heat", "new", retain=True)
    wait_until(lambda: b"new" in watcher.payloads)
    watcher.close()
    bridge.wait_for("unsubscribed from set/#")
    board.stop()
    board.start()
    board.wait_for("ready")
    device = connect(board.port)
    device.subscribe("set/heat")
    wait_until(lambda: b"new" in device.payloads)
    assert until_fence(device, dashboard, "set/fence") == [b"old"]


def test_an_inbox_is_private_across_the_mesh(site, mosquitto, connect):
    exports = 'export = ["#", "$inbox/#"]'
    board, bridge = site(users("ann", "bob"), users("ann", "bob"), upstream=exports)
    outsider = connect(mosquitto.port)
    outsider.subscribe("$inbox/#")
    ann, responder = (
        connect(board.port, "app", **login("ann")),
        connect(bridge.port, **login("bob")),
    )
    assert ann.subscribe("$inbox/app/#") == 1
    ann.subscribe("fence")
    bridge.wait_for("subscribed to fence")
    with connect(bridge.port, "app", **login("bob")) as bob:
        assert bob.subscribe("$inbox/app/#") == 0x87
    responder.publish("$inbox/app/1", "secret")
    assert ann.wait_for(1)[0].payload == b"secret"
    assert until_fence(responder, outsider, "$inbox/nobody") == []
    assert connect(bridge.port, "app", **login("ann")).subscribe("$inbox/app/#") == 1


@pytest.mark.long
def test_an_inbox_that_two_users_took_during_an_outage_gets_nothing(start, connect):
    port, key = free_port(), '"a key that is long enough"'
    carrier = f'type = "udp", host = "127.0.0.1", port = {port}'
    up = f'name = "esp"\nuplink.via = [{{{carrier}, key = {key}}}]\n'
    down = f"downlinks = [{{{carrier}, keys.esp = {key}}}]\n"
    bridge = start("bridge", settings=down + users("ann", "bob"))
    with connect(bridge.port, "app", persistent=True, **login("bob")) as bob:
        assert bob.subscribe("$inbox/app/#") == 1
    bridge.stop()
    ann = connect(start("sim", settings=up + users("ann")).port, "app", **login("ann"))
    assert ann.subscribe("$inbox/app/#") == 1
    ann.subscribe("fence")
    bridge.start()
    bridge.wait_for("is connected")
    bob = connect(bridge.port, "app", persistent=True, **login("bob"))
    bob.subscribe("fence")
    responder = connect(bridge.port, **login("ann"))
    wait_until(lambda: responder.publish("fence", "probe") >= 0 and ann.messages)
    responder.publish("$inbox/app/1", "secret")
    assert b"secret" not in until_fence(responder, bob, "fence")


@pytest.mark.long
def test_a_copy_is_deleted_on_a_board_that_was_away(start, keep, mosquitto, connect, tmp_path):
    board = start("sim", "--serial", tmp_path / "board")
    cable = keep(PullableCable(tmp_path / "board", tmp_path / "usb"))
    bridge = start("bridge", "--device", cable.device, "--upstream", mosquitto.url)
    device, dashboard = connect(board.port), connect(mosquitto.port)
    dashboard.publish("set/heat", "18", retain=True)
    dashboard.subscribe("set/#", retainHandling=2, noLocal=True)
    device.subscribe("set/#", noLocal=True)
    device.wait_for(1)
    cable.pull()
    bridge.wait_for("unsubscribed from set/#")
    dashboard.publish("set/heat", "", retain=True)
    cable.plug()
    assert [each.payload for each in device.wait_for(2)] == [b"18", b""]
    assert until_fence(device, dashboard, "set/fence") == []


def test_get_lists_the_values_that_do_not_fit(site, mosquitto, connect):
    dashboard = connect(mosquitto.port)
    for number in range(60):
        dashboard.publish(f"zig/{number}", "on", retain=True)
    board, _ = site("[limits]\nretained = 20")
    dashboard.subscribe("joined")  # The bridge knows of the link a moment before the board does.
    connect(board.port).publish("joined", "yes")
    dashboard.wait_for(1)
    for _ in range(2):
        reader = connect(board.port)
        reader.subscribe("$end")
        reader.subscribe("$get/zig/#")
        wait_until(lambda reader=reader: any(each.topic == "$end" for each in reader.messages))
        assert reader.payloads == [b"on"] * 60 + [b"60"]
