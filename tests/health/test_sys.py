"""$SYS and $admin, as stock clients see them."""

import asyncio

import cbor2
import pytest

from midge import Broker
from midge.clock import Clock
from midge.forward import stamp
from midge.message import Message
from midge.settings import normalise
from midge_host.cli.client.options import Target
from midge_host.common.errors import CommandError
from midge_host.common.paths import DATA
from midge_host.health.collector import Collector
from midge_host.health.findings import examine
from midge_host.health.ledger import Ledger
from midge_host.health.roster import Roster
from midge_host.settings.local_admin import USER, add_local_admin, password_for
from tools.kit import packets
from tools.kit.processes import free_port, run_micropython, run_midge, wait_until
from tools.sim.mesh import Mesh


def test_mosquittos_names_and_midges_own(start, connect):
    port = start("sim").port
    with connect(port, "a/+#", persistent=True) as absent:
        absent.subscribe("a")
    client = connect(port)
    client.publish("a", b"1234", retain=True)
    client.subscribe("$SYS/#")

    def figures():
        return {message.topic.removeprefix("$SYS/"): message.payload for message in client.messages}

    expected = {
        "broker/version": b"midge version 0.1.0",
        "broker/clients/total": b"2",
        "broker/subscriptions/count": b"2",
        "broker/retained messages/count": b"1",
        "broker/publish/messages/received": b"1",
        "midge/backlog/a___/count": b"1",
    }
    wait_until(lambda: figures().keys() >= expected.keys(), "the figures")
    assert {name: figures()[name] for name in expected} == expected
    assert 0 < int(figures()["midge/heap/lowest"]) < int(figures()["midge/heap/size"])
    connect(port, "newcomer")
    wait_until(lambda: b"newcomer" in figures().get("event/client/connected", b""), "the event")


def test_nothing_is_loaded_or_published_until_somebody_listens(tmp_path):
    script = """
        import sys
        from midge import Broker
        from midge.clock import Clock

        now = 0
        broker = Broker({"store": {"path": sys.argv[1]}}, None, Clock(lambda: now))
        heard = []

        def run(seconds):
            global now
            for _ in range(seconds * 2):
                now += 500
                broker.poll()
            print(len(heard), sorted(name[22:] for name in sys.modules if "health." in name))

        broker.subscribe(["#", "$SYS/event/#"], heard.append)
        run(120)
        listener = broker.subscribe("$SYS/node/+", heard.append)
        run(25)
        listener.cancel()
        run(120)
    """
    assert run_micropython(script, tmp_path / "store").splitlines() == [
        "0 ['reporter']",
        "3 ['forecast', 'report', 'reporter']",
        "3 ['forecast', 'report', 'reporter']",
    ]


@pytest.fixture
def node(tmp_path):
    """A broker with an uplink that is down, and a clock that its `advance` moves."""
    now = [0]
    settings = {"store": {"path": str(tmp_path / "store"), "size": 1 << 20}, "uplink": {"via": []}}
    broker = Broker(settings, None, Clock(lambda: now[0]))

    def advance(seconds):
        now[0] += seconds * 1000
        for _ in range(10):  # A report takes several turns.
            broker.poll()

    broker.advance = advance
    broker.collect = lambda: Collector(broker, list, Ledger(tmp_path / "losses"))
    yield broker
    broker.close()


def test_the_hours_of_outage_are_those_until_a_loss(node):
    collector = node.collect()
    for _ in range(100):
        node.publish("tank/level", b"x" * 940)
        node.advance(60)
    [report] = collector.reports()
    assert report["backlogs"][0]["age"] == 6000
    assert [finding.text for finding in examine([report])] == ["uplink 'uplink' is down"]

    minutes = 0
    while node.publish("tank/level", b"x" * 940):
        minutes += 1
    assert report["outage_hours"] * 60 == pytest.approx(minutes, rel=0.03)


def test_a_retained_message_counts_as_used_after_its_backlog_lets_go(node):
    for number in range(20):
        node.publish(f"level/{number}", b"x" * 1000, retain=True)
    spool = node.node.backlogs(b"U")[0]
    while spool.next(64):
        spool.release(spool.cursor.seq)
    assert 20_000 < node.collect().reports()[0]["store"]["used"] < 22_000


def test_the_collector_takes_only_whole_reports_under_their_own_name(node):
    collector = node.collect()
    good = {**collector.reports()[0], "name": "shed"}
    for name, report in [("shed", good), ("barn", good), ("coop", {"name": "coop"}), ("pen", 1)]:
        node.publish(f"$SYS/node/{name}", cbor2.dumps(report), qos=0)
    node.advance(1)
    own, *others = collector.reports()
    assert [report["name"] for report in others] == ["shed"]
    assert own["counters"]["dropped/unreadable_report"] == 3


def test_admin_requests(tmp_path, connect):
    port = free_port()
    store = {"path": str(tmp_path / "store")}
    settings = normalise({"store": store, "listeners": [{"port": port}]})
    add_local_admin(settings)
    broker = Broker(settings)
    broker.node.hooks.commands["double"] = lambda request: request.get("number", int) * 2

    def ask():
        with Target(port=port).connect() as connection:
            assert connection.admin("double", number=21) == 42
            with pytest.raises(CommandError, match="'number' must be of type int"):
                connection.admin("double", number="21")
            with pytest.raises(CommandError, match="has no command 'triple'"):
                connection.admin("triple")
            with pytest.raises(CommandError, match="put messaging = true"):
                connection.admin("queue/list")
            with pytest.raises(CommandError, match="is not a bridge"):
                connection.admin("node/forget", name="shed")

        login = USER, password_for("localhost", port)
        stock = connect(port, login=login)
        stranger = connect(port, login=("DVES_USER", "x"))
        impostor = connect(port, login=(USER, "x"))
        assert impostor.connack.is_failure
        assert not stranger.connack.is_failure
        stranger.subscribe("answers")
        request = cbor2.dumps({"number": 2})
        assert stranger.publish("$admin/double", request) == 0x87
        stock.publish("$admin/double", request, ResponseTopic="answers", CorrelationData=b"7")
        for malformed in (b"\xff", cbor2.dumps([1]), bytes(5000)):
            stock.publish("$admin/double", malformed)
        good, *bad = stock.wait_for(4)
        assert (good.topic, good.properties.CorrelationData) == ("answers", b"7")
        assert cbor2.loads(good.payload) == {"result": 4}
        assert [list(cbor2.loads(reply.payload)) for reply in bad] == [["error"]] * 3
        stranger.publish("answers", b"last")
        assert [message.payload for message in stranger.wait_for(1)] == [b"last"]

    async def main():
        serving = asyncio.create_task(broker.serve())
        try:
            await asyncio.to_thread(ask)
        finally:
            broker.close()
            await serving

    asyncio.run(main())


def test_the_local_admin_is_private_and_opens_no_listener(start, midge, tmp_path):
    (tmp_path / "exposed.toml").write_text('listeners = [{ host = "192.0.2.1" }]')
    assert "open to the network" in run_midge("bridge", tmp_path / "exposed.toml").stderr

    sim = start("sim")
    assert (DATA / "admin" / str(sim.port)).stat().st_mode & 0o077 == 0
    assert password_for("192.0.2.1", sim.port) is None
    assert run_midge("sim", "--port", sim.port, "--store", tmp_path / "second").returncode == 1
    assert midge("pub", "$admin/x", "--port", sim.port).exit_code == 0
    sim.kill()
    assert password_for("localhost", sim.port) is None


def test_reports_cross_two_links_and_overtake_a_backlog():
    mesh = Mesh()
    root, middle, leaf = (mesh.add(name, 256, health=True) for name in ("root", "middle", "leaf"))
    mesh.join(middle, root)
    cable = mesh.join(leaf, middle, baud=115200)
    mesh.start()
    cable.weather.cut = True
    mesh.run(8000)
    reports = root.listen("$SYS/node/leaf", qos=0)
    for number in range(400):
        assert leaf.publish("reading", b"%1000d" % number)
    cable.weather.cut = False
    mesh.run(15_000)
    queued = [cbor2.loads(payload)["queued"] for payload in reports.payloads]
    assert len(queued) == 2
    assert queued[0] > queued[1] > 0


class Trickle:
    """An MQTT 3.1.1 subscriber on a stream that takes only so many bytes a millisecond."""

    def __init__(self, broker, text, rate):
        self.rate, self.room, self.taken = rate, 100, b""
        self.connection = broker.server.accept(self, {"anonymous": True})
        self.connection.feed(packets.connect(version=4))
        size = len(text)
        self.connection.feed(bytes([0x82, size + 5, 0, 1, 0, size]) + text + b"\0")

    def write(self, buffer, count):
        count = min(count, self.room)
        self.room -= count
        self.taken += bytes(buffer[:count])
        return count

    def close(self):
        pass

    def pass_time(self, milliseconds):
        self.room = self.rate * milliseconds
        self.connection.writable()


@pytest.mark.parametrize("has_stuck_neighbour", [False, True])
@pytest.mark.parametrize("send_bytes", [256, 512])
def test_every_figure_reaches_a_subscriber_at_115200_baud(
    tmp_path, send_bytes, has_stuck_neighbour
):
    now = 0
    settings = {"store": {"path": str(tmp_path / "store")}, "limits": {"send_bytes": send_bytes}}
    broker = Broker(settings, None, Clock(lambda: now))
    for number in range(30):
        broker.node.monitor.count(f"cause/{number}")
    heard = []
    broker.subscribe("$SYS/#", heard.append)
    slow = Trickle(broker, b"$SYS/#", 0 if has_stuck_neighbour else 11)
    seq = broker.node.store.last_seq()
    for now in range(0, 5000, 10):  # noqa: B007
        slow.pass_time(10)
        broker.poll()
    topics = [publication.topic for publication in heard]
    assert {"$SYS/status", "$SYS/broker/uptime", "$SYS/midge/count/cause/29"} <= set(topics)
    missed = [topic for topic in topics if topic.encode() not in slow.taken]
    assert bool(missed) == has_stuck_neighbour
    assert has_stuck_neighbour or broker.node.store.last_seq() == seq, "figures wore the flash"
    broker.close()


def test_a_figure_is_published_when_it_comes_to_exist(node):
    heard = []
    node.subscribe("$SYS/midge/count/refused/clients", heard.append)
    node.advance(1)
    node.node.monitor.count("refused/clients")
    node.advance(10)
    assert [publication.payload for publication in heard] == [b"1"]


def test_a_node_reports_only_as_itself(tmp_path):
    mesh = Mesh()
    names = ("root", "shed", "barn", "coop")
    root, shed, barn, coop = (mesh.add(name, 256, health=True) for name in names)
    for child, parent in [(shed, root), (barn, root), (coop, barn)]:
        mesh.join(child, parent)
    mesh.start()
    Roster(root.broker.node)
    collector = Collector(root.broker, list, Ledger(tmp_path / "losses"))
    mesh.run(5000)
    assert [report["name"] for report in collector.reports()] == ["root", "barn", "coop", "shed"]

    false = {**collector.reports()[0], "clients": 99}
    for name, route in [("coop", b"coop"), ("barn", b"barn"), ("root", b"root"), ("pen", b"")]:
        message = Message(b"$SYS/node/" + name.encode(), cbor2.dumps({**false, "name": name}))
        message.stamp = stamp.make(1, 1, 0, 0, route)
        shed.broker.node.application.route(message)
        mesh.run(300)
    own, *others = collector.reports()
    assert [(r["name"], r["clients"]) for r in others] == [("barn", 0), ("coop", 0), ("shed", 0)]
    assert own["counters"]["dropped/misnamed_report"] == 4
    assert "'shed/coop'" in examine([own])[0].text
