"""`midge store`, on folders that a real broker wrote."""

import csv
import json

import pytest
from click.testing import CliRunner

from midge import Broker
from midge.clock import Clock
from midge.mqtt.session import Session
from midge_host.cli.commands.store import command
from tools.kit.processes import run_midge

LARGE = "0123456789" * 900


@pytest.fixture
def folder(tmp_path):
    """A session is owed 100 readings, taken a minute apart, and a large message."""
    now = 0
    settings = {"store": {"path": str(tmp_path / "shed"), "size": 128 * 1024}}
    broker = Broker(settings, clock=Clock(lambda: now))
    broker.set_time(1_800_000_000)
    session = Session(broker.node.router, b"logger\x1b[2J")
    session.set_expiry(0xFFFFFFFF)
    session.subscribe(b"level", 1)
    for number in range(100):
        broker.publish("level", f"{number:064}")
        now += 60_000
    broker.publish("level", LARGE)
    for topic, value in (("mode", "old"), ("mode", "=1+1"), ("gone", "x"), ("gone", "")):
        broker.publish(topic, value, retain=True)
    broker.close()
    return tmp_path / "shed"


def store(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)))


def test_list_shows_fill_wear_and_life(folder):
    facts = json.loads(store("list", folder, "--json").stdout)
    assert 100 * 64 + len(LARGE) < facts["used"] < 100 * 120 + len(LARGE) < facts["size"]
    assert (facts["retained"], facts["erases_most"], facts["problems"]) == (1, 1, [])
    assert [(row["messages"], row["filters"]) for row in facts["backlogs"]] == [(101, ["level"])]
    assert facts["erases_per_day"] == pytest.approx(5 / 100 * 1440, rel=0.25)
    days = 99_999 * facts["segments"] / facts["erases_per_day"]
    assert facts["life_seconds"] == pytest.approx(days * 86400)
    text = run_midge("store", "list", folder).stdout
    assert "years more" in text
    assert "logger\\x1b[2J" in text


def test_export_writes_what_is_live_in_order(folder, tmp_path):
    assert store("export", folder, "--out", tmp_path / "all.jsonl").exit_code == 0
    rows = [json.loads(line) for line in (tmp_path / "all.jsonl").read_text().splitlines()]
    assert [row["payload"] for row in rows] == [f"{n:064}" for n in range(100)] + [LARGE, "=1+1"]
    assert rows[1]["time"] == "2027-01-15T08:01:00Z"
    store("export", folder, "--out", tmp_path / "some.csv", "--retained")
    with (tmp_path / "some.csv").open(encoding="utf-8-sig") as file:
        assert [(row["topic"], row["payload"]) for row in csv.DictReader(file)] == [
            ("mode", "%3D1+1")
        ]
    chosen = store("export", folder, "--out", tmp_path / "one", "--backlog", "logger\x1b[2J")
    assert "wrote 101 messages" in chosen.stdout
    assert "exists" in store("export", folder, "--out", tmp_path / "one").stderr
    assert "no backlog" in store("export", folder, "--out", tmp_path / "x", "--backlog", "y").stderr


def test_check_finds_damage_and_changes_nothing(folder):
    assert store("check", folder).stdout == "102 messages are intact\n"
    data = bytearray((folder / "00001.seg").read_bytes())
    data[3000] ^= 1
    (folder / "00001.seg").write_bytes(data)
    (folder / "00003.seg").unlink()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = store("check", folder)
    assert result.exit_code == 7
    for story in ("damaged record in segment 1", "segment 3 is missing", "part of a large message"):
        assert story in result.stderr
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_folder_that_cannot_be_read_gets_one_line(folder, tmp_path):
    assert "not a store" in store("list", tmp_path).stderr
    broker = Broker({"store": {"path": str(folder)}})
    assert "is in use" in store("list", folder).stderr
    broker.close()


def test_a_loss_is_listed_and_its_record_is_no_backlog(folder):
    broker = Broker({"store": {"path": str(folder)}})
    broker.node.router.losses.note(b"S", b"lamp", 3, True)
    broker.node.router.losses.save()
    broker.close()
    assert "lost      session 'lamp' missed 3 messages, 20" in store("list", folder).stdout
    assert len(json.loads(store("list", folder, "--json").stdout)["backlogs"]) == 1
    assert store("check", folder).stdout == "102 messages are intact\n"


def test_a_will_is_counted_but_not_exported(start, connect, tmp_path):
    board = start("sim")
    port, folder = board.port, tmp_path / "sim"
    connect(port, prepare=lambda paho: paho.will_set("lamp", "offline")).publish("a", "1", 1, True)
    board.kill()
    facts = json.loads(store("list", folder, "--json").stdout)
    assert (facts["wills"], facts["backlogs"]) == (1, [])
    assert "wrote 1 messages" in store("export", folder, "--out", tmp_path / "all.jsonl").stdout
