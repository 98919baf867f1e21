"""`midge pull` moves a backlog into a file that reads back exactly and is safe to open."""

import csv
import json
import re
from urllib.parse import unquote_to_bytes

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from midge.message import Message
from midge_host.cli.export.table import Table
from midge_host.common.errors import CommandError
from tools.kit.processes import run_midge


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def append(path, topic, payload):
    table = Table(path, path.suffix == ".csv")
    table.append(Message(topic, payload, 1), {"origin": "shed"})
    table.close()


def test_each_pull_appends_what_is_new(start, connect, tmp_path):
    board = start("sim", "--serial", tmp_path / "usb")
    sensor = connect(board.port, prepare=lambda paho: paho.max_inflight_messages_set(0))
    out = tmp_path / "readings.csv"
    pull = ["pull", "--out", out, "--device", tmp_path / "usb", "--store", tmp_path / "disk"]
    for batch in (range(300), range(300, 303)):
        for number in batch:
            last = sensor.paho.publish("tank/level", -number, number % 2).mid
        sensor.answer(last)
        sensor.publish("tank/note", "=1+1")
        result = run_midge(*pull)
        assert result.returncode == 0, result.stderr
        assert "everything from sim is in the file; it is safe to unplug" in result.stdout
        assert f"added {len(batch) + 1} messages" in result.stdout
    rows = rows_of(out)
    levels = [row["payload"] for row in rows if row["topic"] == "tank/level"]
    assert levels == [str(-number) for number in range(303)]
    assert (rows[-1]["payload"], rows[-1]["origin"]) == ("%3D1+1", "sim")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}Z", rows[0]["time"])


def test_what_a_bridge_kept_is_collected_and_a_bad_file_loses_none(start, connect, tmp_path):
    with start("bridge") as bridge:
        connect(bridge.port).publish("image", b"\xff" * 100_000)
    pull = ["pull", "--no-board", "--store", tmp_path / "bridge", "--out"]
    refused = run_midge(*pull, tmp_path / "missing" / "out.jsonl")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert run_midge(*pull, tmp_path / "out.jsonl").returncode == 0
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert (row["topic"], row["encoding"], row["payload"][:4]) == ("image", "base64", "////")
    assert len(row["payload"]) == 133_336


RISKY = st.text("=+-@;,\"' \t\r\n%1a\u00e9", max_size=8).map(str.encode)


@given(RISKY.filter(bool), RISKY | st.binary(max_size=8))
@example(b"t", b"-2+3+cmd|' /C calc'!A0")
def test_csv_cells_are_inert_and_exact(tmp_path_factory, topic, payload):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    path.write_text("time,origin,topic,payload,encoding,qos,retain,boot,uptime,seq\n")
    append(path, topic, payload)
    [row] = rows_of(path)
    decode = unquote_to_bytes if row["encoding"] == "percent" else str.encode
    assert (decode(row["topic"]), decode(row["payload"])) == (topic, payload)
    for cell in (row["topic"], row["payload"]):
        for part in cell.split(";"):
            if part.lstrip(' "\t\r\n').startswith(tuple("=+-@")):
                assert re.fullmatch(r"[+-]?[\d.,]+\s?%?\w*|-+", cell)


def test_a_torn_row_does_not_swallow_the_next(tmp_path):
    path = tmp_path / "out.csv"
    append(path, b"t", b"one, two")
    path.write_bytes(path.read_bytes().partition(b"two")[0])
    append(path, b"t", b"three")
    assert rows_of(path)[-1]["payload"] == "three"


@pytest.mark.parametrize("name", ["mine.csv", "mine.jsonl"])
def test_somebody_elses_file_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("a,b")
    with pytest.raises(CommandError, match="choose another file"):
        append(tmp_path / name, b"t", b"1")
    assert (tmp_path / name).read_text() == "a,b"
