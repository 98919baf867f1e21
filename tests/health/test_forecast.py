"""What a node says of the outage that it can ride out, of its flash's life, and of a full disk."""

import json
import shutil
from collections import namedtuple

import pytest
from click.testing import CliRunner

from midge_host.cli.commands.store import command
from midge_host.health.findings import examine
from midge_host.health.outlook import describe_store
from tools.kit.rig import Rig
from tools.sim.mesh import Mesh

AWAY = {"via": []}


def report_of(broker):
    first, *more = filter(None, broker.reporter.pages())
    for page in more:
        for table in page.keys() - {"uptime", "more"}:
            rows = first.setdefault(table, type(page[table])())
            rows.update(page[table]) if isinstance(rows, dict) else rows.extend(page[table])
    return first


def publish(rig, count, period_ms, size=100):
    for _ in range(count):
        rig.now += period_ms
        if not rig.broker.publish("tank/level", bytes(size)):
            return False
        rig.turn()
    return True


@pytest.mark.parametrize(("before_ms", "now_ms"), [(10_000, 500), (100, 20_000)])
def test_during_an_outage_the_estimate_follows_the_recent_growth(before_ms, now_ms):
    rig = Rig(40, uplink=AWAY)
    publish(rig, 300, before_ms)
    publish(rig, 50, now_ms)
    seconds, started = report_of(rig.broker)["outage_hours"] * 3600, rig.now
    assert not publish(rig, 9999, now_ms)
    assert seconds == pytest.approx((rig.now - started) / 1000, rel=0.15)


@pytest.mark.parametrize("topics", [3, 100])
def test_with_the_uplink_up_the_estimate_is_near_what_an_outage_then_takes(topics):
    mesh = Mesh()
    root, board = mesh.add("root"), mesh.add("board", 20)
    cable = mesh.join(board, root)
    mesh.start()

    def read(number):
        return board.broker.publish(f"greenhouse/north/{number % topics:03}", b"21.50")

    for number in range(300):
        read(number)
        mesh.run(200)
    seconds, count = report_of(board.broker)["outage_hours"] * 3600, 0
    cable.weather.cut = True
    while read(count):
        count += 1
    assert seconds == pytest.approx(count * 0.2, rel=0.25)


def test_the_years_left_follow_the_erases():
    rig = Rig(16)
    before = sum(rig.flash.erases)
    for number in range(300):
        rig.now += 15_000
        rig.broker.publish("setting", b"%01900d" % number, retain=True)
    report = report_of(rig.broker)
    years = 100_000 * 16 / (sum(rig.flash.erases) - before) * 4500 / (365 * 86400)
    assert report["store"]["years"] == pytest.approx(years, rel=0.02)
    assert any("the flash will last" in finding.text for finding in examine([report]))


def test_beyond_the_wear_budget_health_says_so_and_still_promises_ten_years():
    rig = Rig(16)
    while not rig.node.router.wear.is_over:
        rig.broker.publish("level", b"%01900d" % rig.now, 0, True)
        rig.turn(1000)
    report = report_of(rig.broker)
    assert 10 < report["store"]["years"] < 15
    assert any("wear budget" in finding.text for finding in examine([report]))


def test_midge_flash_states_the_outage_that_a_store_then_rides_out():
    rig, count = Rig(30, uplink=AWAY), 0
    while rig.broker.publish(f"greenhouse/north/level/{count % 4}", bytes(100)):
        count += 1
    outage, life = describe_store(30 * 4096, 50_000)
    stated = int(outage.split(", or ")[1].split()[0].replace(",", ""))
    assert stated == pytest.approx(count, rel=0.03)
    assert "has 6 years left" in life


def test_a_full_disk_is_named_with_true_figures_and_no_advice_to_raise_the_size():
    rig = Rig(1000, "disk", uplink=AWAY)
    rig.disk.capacity = 16
    assert not publish(rig, 9999, 1000)
    report = report_of(rig.broker)
    assert (report["store"]["size"], report["outage_hours"]) == (16 * 4096, 0)
    findings = examine([report])
    assert any(f.level == "problem" and "the disk is full" in f.text for f in findings)
    assert not any("store.size" in finding.remedy for finding in findings)
    rig.disk.capacity = 1000
    assert publish(rig, 500, 1000)
    assert "allowed" not in report_of(rig.broker)["store"]


@pytest.mark.parametrize("free", [1 << 40, 1 << 18])
def test_status_and_store_list_agree_on_the_fill(tmp_path, monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(free))
    rig = Rig(storage="files", store={"path": str(tmp_path), "size": 1 << 20}, uplink=AWAY)
    publish(rig, 200, 1000)
    rig.broker.publish("mode", "automatic", retain=True)
    live = report_of(rig.broker)["store"]
    rig.broker.close()
    listed = json.loads(CliRunner().invoke(command, ["list", str(tmp_path), "--json"]).stdout)
    assert (listed["used"], listed["size"]) == (pytest.approx(live["used"], 0.01), live["size"])
    assert (live["size"] < 1 << 20) == (free < 1 << 20)
