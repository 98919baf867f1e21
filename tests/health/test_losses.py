"""No loss is silent: each is a finding until it has been seen, wherever the owner looks."""

import json
import time

import cbor2
import pytest

from midge import Broker
from midge.clock import Clock
from midge.mqtt.session import Session
from midge_host.common.errors import Exit
from midge_host.health.collector import Collector
from midge_host.health.findings import examine
from midge_host.health.ledger import Ledger
from midge_host.web import metrics
from tools.kit.processes import wait_until

SMALL = 'name = "shed"\nlimits.backlog_percent = 1\nstore.size = "256k"\n'
NO_EXPORT = 'uplink = { via = [{ type = "console" }], export = [] }'


@pytest.fixture
def doctor(midge):
    """Returns the exit code, and each finding on a line."""

    def run(*flags):
        result = midge("doctor", "--json", *flags)
        findings = json.loads(result.stdout)["findings"]
        return result.exit_code, "\n".join(" | ".join(finding.values()) for finding in findings)

    return run


def overfill(connect, port, count):
    """Have an absent session miss so many messages, and empty it again."""
    with connect(port, "gone", persistent=True) as absent:
        absent.subscribe("a")
    with connect(port, "sensor") as sensor:
        while count:
            count -= sensor.publish("a", "x" * 400) == 0x97
    connect(port, "gone").close()


def test_a_loss_says_how_many_whose_and_when_until_it_is_seen(start, connect, midge, doctor):
    board = start("sim", settings=SMALL)
    at = ("--port", board.port)
    overfill(connect, board.port, 7)
    code, said = doctor(*at)
    assert code == Exit.UNWELL
    assert "problem | shed | session 'gone' missed 7 messages, " in said
    assert time.strftime("%Y-") in said and "`midge seen`" in said
    assert "from 'sensor', on 'a'" in said
    assert midge("sub", "$SYS/midge/loss/S/gone", "--count", 1, *at).stdout.endswith(" 7\n")

    board.power_cycle()
    assert "missed 7 messages" in doctor(*at)[1]
    assert "shed: session 'gone' missed 7 messages" in midge("seen", *at).stdout
    assert doctor(*at) == (0, "")
    board.power_cycle()
    assert doctor(*at) == (0, "")
    assert midge("seen", *at).stdout == "There is no loss to see.\n"


def test_a_bridge_shows_a_boards_loss_through_restarts(start, connect, midge, doctor, tmp_path):
    cable = tmp_path / "cable"
    board = start("sim", "--serial", cable, settings=SMALL + NO_EXPORT)
    overfill(connect, board.port, 7)
    bridge = start("bridge", "--device", cable)
    at = ("--port", bridge.port)
    wait_until(lambda: "shed | session 'gone' missed 7" in doctor(*at)[1], "the board's report")

    board.kill()
    bridge.power_cycle()
    code, said = doctor(*at)
    assert code == Exit.UNWELL and "missed 7" in said
    assert "missed 7" in midge("seen", *at).stdout
    assert doctor(*at)[0] == 0

    bridge.kill()
    board.power_cycle()
    overfill(connect, board.port, 2)
    bridge.power_cycle()
    wait_until(lambda: "missed 2 messages" in doctor(*at)[1], "only what has not been seen")
    assert "missed 9 messages" in doctor("--port", board.port)[1]
    assert "missed 2" in midge("seen", *at).stdout
    assert "missed" not in doctor(*at)[1] + doctor("--port", board.port)[1]


@pytest.fixture
def open_node(tmp_path):
    """open_node(**settings) returns a broker whose `reports()` a bridge would hear."""
    now, brokers = [0], []

    def start(**settings):
        for earlier in brokers:
            earlier.close()
        store = {"path": str(tmp_path / "store"), "size": 256 << 10}
        broker = Broker({"name": "shed", "store": store, **settings}, None, Clock(lambda: now[0]))
        brokers[:] = [broker]

        def pages():
            heard = []
            listener = broker.subscribe("$SYS/node/#", heard.append)
            for _ in range(100):
                now[0] += 50
                broker.poll()
            listener.cancel()
            return [(page.topic, page.payload) for page in heard]

        broker.pages = pages
        return broker

    yield start
    brokers[0].close()


@pytest.fixture
def hear(tmp_path):
    """hear(pages) returns the report that a bridge makes of them."""
    bridge = Broker({"name": "bridge", "store": {"path": str(tmp_path / "bridge")}})
    collector = Collector(bridge, list, Ledger(tmp_path / "losses.json"))

    def run(pages):
        for topic, payload in pages:
            bridge.publish(topic, payload, qos=0)
        return collector.reports()[1]

    yield run
    bridge.close()


def texts(report):
    return "\n".join(f"{finding.level}: {finding.text}" for finding in examine([report]))


def test_direct_messages_count_towards_the_fill_and_their_loss_is_a_problem(open_node, hear):
    node = open_node(uplink={"via": [], "quota": 20_000})
    for number in range(1000):
        node.publish("level", b"%064d" % number, qos=0)
    report = hear(node.pages())
    [spool] = report["backlogs"]
    assert spool["size"] == spool["direct"] > 19_000
    assert f"problem: uplink 'uplink' missed {1000 - spool['count']} messages at QoS 0" in texts(
        report
    )
    assert "100% full; it drops its oldest QoS 0 messages" in texts(report)
    assert f'node="shed"}} {spool["size"]}.0' in metrics.render([report]).decode()


def test_a_full_drop_oldest_queue_and_an_unclaimed_one_are_findings(open_node, hear):
    queue = {"name": "jobs", "filters": ["job"], "quota": 5000, "when_full": "drop_oldest"}
    node = open_node(queues=[queue])
    for _ in range(100):
        node.publish("job", bytes(100))
    report = hear(node.pages())
    held = report["queued"]
    assert "% full; it drops its oldest messages" in texts(report)
    assert f"problem: queue '$queue/jobs' missed {100 - held} messages" in texts(report)
    unclaimed = f"queue '$queue/jobs' is not in the settings, and holds {held} messages"
    assert unclaimed in texts(hear(open_node().pages()))


def test_a_long_report_comes_in_pages_that_hide_no_loss(open_node, hear):
    node = open_node(limits={"sessions": 32, "backlog_percent": 1})
    for number in range(32):
        session = Session(node.node.router, ("%02d" % number + "é" * 100).encode())
        session.set_expiry(0xFFFFFFFF)
        session.subscribe(b"a", 1)
        node.node.monitor.blame(f"refused/cause_{number}", b"\xff" * 100, b"t" * 3 * number)
    for _ in range(10):
        node.publish("a", bytes(400))
    pages = node.pages()
    assert max(len(payload) for _, payload in pages) < 900

    report = hear(pages)
    assert len(report["backlogs"]) == 32 < len(report["blamed"])
    assert report["lost"] == sum(loss["count"] for loss in report["losses"])
    assert report["lost"] == 32 * 10 - report["queued"] > 0
    assert "did not come" not in texts(report)
    assert "problem: it has lost" in texts(hear(pages[:1] + pages[2:]))


def test_the_report_of_a_board_with_the_first_release_is_read(hear):
    report = {
        "name": "shed", "version": "0.1.0", "platform": "rp2", "reset": "PWRON_RESET", "boot": 7,
        "uptime": 900, "heap": {"size": 160_000, "free": 30_000, "lowest": 20_000}, "delay_ms": 9,
        "clients": 1, "sessions": 1, "subscriptions": 2, "retained": 0, "received": 4000,
        "received_bytes": 90_000, "sent": 0, "store": {"size": 1 << 19, "used": 9000, "wear": 2},
        "outage_hours": 0.0, "queued": 80, "links": [], "events": [],
        "counters": {"dropped/gave_way": 1717, "refused/backlog_full": 3},
        "backlogs": [
            {"name": "uplink", "kind": "U", "count": 80, "size": 9000, "quota": 9100,
             "drops": False, "age": 800},
        ],
    }  # fmt: skip
    heard = hear([("$SYS/node/shed", cbor2.dumps(report))])
    assert "problem: uplink 'uplink' is 99% full; it refuses its publishers" in texts(heard)
    assert "discarded 1,717 messages" in texts(heard)
    assert b'midge_up{node="shed"} 1.0' in metrics.render([heard])
