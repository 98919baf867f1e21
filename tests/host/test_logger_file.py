"""A logger's file: readable cells, times for what was recorded without one, and the chart."""

import csv
import json
from datetime import UTC, datetime, timedelta

import pytest

from midge.message import Message
from midge_host.cli.export.finishing import Finishing
from midge_host.cli.export.table import Table, read_rows
from midge_host.common.errors import CommandError
from tools.kit.processes import run_midge


def record(path, *rows):
    """Each row is a topic, a payload, a boot id, an uptime, and perhaps a time and an origin."""
    table = Table(path, path.suffix == ".csv")
    for topic, payload, boot, uptime, *rest in rows:
        stamp = {"origin": "shed", "boot": boot, "uptime": str(uptime), "seq": "1"}
        stamp |= dict(zip(("time", "origin"), rest, strict=False))
        table.append(Message(topic.encode(), payload.encode(), 1), stamp)
    table.close()
    return table.undated


def finish(path, ended=None, chart=None, undated=0):
    said = []
    Finishing(path, path.suffix == ".csv", ended, chart).run(undated, "again", said.append)
    return " ".join(said)


def times(path):
    rows = read_rows(path, path.suffix == ".csv")
    return [(row.time and f"{row.time:%d %H:%M}", row.is_estimated) for row in rows]


def cells_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize(
    ("payload", "cell"),
    [
        *[(text, text) for text in ("-3.5°C", "+12 V", "-40\xa0%", "50%", "👩\u200d🌾 kühl")],
        *[(text, text) for text in ("-3,5 °C", "-0.2 m/s²", "+4 µg/m³", "-2 %RH", "-7°", "--")],
        ("-1 m/A1", "%2D1 m/A1"),
        ("-1/B", "%2D1/B"),
        ("-3.5+A1", "%2D3.5+A1"),
        ("- 5°C, 50%", "%2D 5°C, 50%25"),
        ("kühl\nnass", "kühl%0Anass"),
        ("a;=b()", "a;%3Db()"),
    ],
)
def test_ordinary_text_stays_readable(tmp_path, payload, cell):
    record(tmp_path / "out.csv", ("t", payload, "a", 0))
    assert cells_of(tmp_path / "out.csv")[1][3] == cell
    assert [row.payload for row in read_rows(tmp_path / "out.csv", True)] == [payload]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_rows_are_dated_back_from_the_end_across_restarts(tmp_path, name):
    path = tmp_path / name
    rows = [("t", "=1", "a", 0), ("t", "2", "a", 600), ("t", "3", "b", 60), ("t", "4", "b", 3600)]
    undated = record(path, *rows, ("t", "5", "c", 5, "2026-03-02T18:00:05Z"))
    assert "4 rows have no time" in finish(path, undated=undated)

    assert "dated 4 rows" in (said := finish(path, "2026-03-02 13:00+01:00"))
    assert "1 restarts" in said and "no time, as" not in said
    estimates = [(f"02 {time}", True) for time in ("10:50", "11:00", "11:01", "12:00")]
    assert times(path) == [*estimates, ("02 18:00", False)]
    assert [row.payload for row in read_rows(path, name == "out.csv")] == ["=1", *"2345"]

    finish(path, "now")
    assert times(path)[3] == ("02 12:00", True)
    finish(path, "2026-03-03 09:00Z")  # This corrects it, but the board was up again by 18:00.
    assert times(path)[3:] == [("02 18:00", True), ("02 18:00", False)]


def test_a_file_without_the_last_column_and_with_a_torn_row_is_dated_too(tmp_path):
    path = tmp_path / "out.csv"
    header = "time,origin,topic,payload,encoding,qos,retain,boot,uptime,seq"
    path.write_text(f"{header}\n,shed,t,1,text,1,False,a,0,1\n,shed,t,2,te")
    record(path, ("t", "2", "a", 60))
    assert len(cells_of(path)[-1]) == 10
    finish(path, "2026-03-02 12:00Z")
    assert times(path) == [("02 11:59", True), ("02 12:00", True)]
    assert cells_of(path)[2] == ["", "shed", "t", "2", "te"]


@pytest.mark.parametrize("ended", ["yesterday", "1999-01-01", "9999-01-01"])
def test_a_wrong_end_is_refused(tmp_path, ended):
    with pytest.raises(CommandError, match="--ended"):
        finish(tmp_path / "out.csv", ended)


def test_the_chart_has_a_row_for_each_time_and_a_column_for_each_field(tmp_path):
    path, chart = tmp_path / "out.csv", tmp_path / "chart.csv"
    noon, later = "2026-03-02T12:00:00Z", "2026-03-02T12:10:00Z"
    air = json.dumps({"t": -3.5, "wind": {"gust": 7}, "wet": True, "note": "=A1", "no": None})
    record(
        path,
        ("level", "20.50", "b", 600, later),
        ("air", air, "b", 0, noon),
        ("level", "21", "b", 0, noon),
        ("level", "22", "b", 0, noon),
        ("level", "9", "c", 0, noon, "barn"),
        ("$SYS/mesh/gap/shed", "{}", "b", 0, noon),
        ("level", "1", "a", 0),
    )
    assert "without 1 undated rows" in finish(path, chart=chart)
    assert [",".join(row) for row in cells_of(chart)] == [
        "time (UTC),air.note,air.t,air.wet,air.wind.gust,barn: level,shed: level",
        "2026-03-02 12:00:00,%3DA1,-3.5,1,7,,21",
        "2026-03-02 12:00:00,,,,,9,22",
        "2026-03-02 12:10:00,,,,,,20.50",
    ]
    finish(path, chart=chart)
    with pytest.raises(CommandError, match="no chart of ours"):
        finish(chart, chart=path)


def test_a_logger_that_was_moved_to_a_laptop_is_dated_after_the_pull(start, connect, tmp_path):
    board = start("sim", "--board", "pico", "--serial", tmp_path / "usb")
    connect(board.port).publish("tank/level", "-3.5°C")
    board.power_cycle()
    out, chart = tmp_path / "out.csv", tmp_path / "chart.csv"
    pull = ["pull", "--out", out, "--store", tmp_path / "disk"]
    assert "1 rows have no time" in run_midge(*pull, "--device", tmp_path / "usb").stdout
    assert "dated 1" in run_midge(*pull, "--no-board", "--ended", "now", "--chart", chart).stdout
    headings, [time, *rest] = cells_of(chart)
    assert (headings, rest) == (["time (UTC)", "tank/level", "estimated"], ["-3.5°C", "yes"])
    assert abs(datetime.fromisoformat(time + "Z") - datetime.now(UTC)) < timedelta(minutes=5)
