"""Heap budgets, on the 32-bit unix port. `make bench ARGS=memory` prints the current figures."""

from dataclasses import replace

import pytest

from midge_host.common.boards import load_board
from tools.bench import DEVICE
from tools.bench.site import exercise, limits_of, measured_limits, on_board, with_tables
from tools.bench.soak import soak
from tools.kit.processes import Node

pytestmark = pytest.mark.bits32

TABLES = "clients", "subscriptions", "retained", "sessions"
LEAST_ADMITTED = {
    "pico": (24, 750, 1000, 60),
    "pico-w": (24, 400, 1000, 32),
    "esp32": (7, 115, 880, 9),
    "esp32-c3": (7, 250, 1000, 20),
    "pico2-w": (4, 320, 1000, 26),
}


@pytest.mark.parametrize("name", LEAST_ADMITTED)
def test_a_small_board_serves_all_that_it_admits(name):
    site, heap = on_board(load_board(name))
    limits = measured_limits(site, heap)
    assert shortfalls(limits, dict(zip(TABLES, LEAST_ADMITTED[name], strict=True))) == {}
    assert heap - exercise(with_tables(site, limits), heap) > limits["application_bytes"]


def test_a_board_with_psram_serves_a_large_site():
    wanted = dict(zip(TABLES, (7, 1000, 4000, 64), strict=True))
    site, heap = on_board(load_board("esp32-s3"))
    limits = measured_limits(site, heap)
    assert shortfalls(limits, wanted) == {}
    assert heap - exercise(with_tables(site, limits | wanted), heap) > limits["application_bytes"]


def shortfalls(limits, wanted):
    return {table: limits[table] for table in TABLES if limits[table] < wanted[table]}


def test_a_limit_in_the_settings_only_lowers_the_measured_one():
    site, heap = on_board(load_board("esp32"))
    usual = measured_limits(site, heap)
    wishes = site.settings["limits"] | {"subscriptions": 5000, "sessions": 2}
    limits = measured_limits(replace(site, settings=site.settings | {"limits": wishes}), heap)
    assert limits["sessions"] == 2 and abs(limits["subscriptions"] - usual["subscriptions"]) < 10


@pytest.mark.parametrize("has_messaging", [False, True])
def test_the_simulator_finds_about_the_limits_that_frozen_code_does(tmp_path, has_messaging):
    site, heap = on_board(load_board("pico-w"))
    site = replace(site, settings=site.settings | {"messaging": has_messaging})
    flags = ["--board", "pico-w", "--store-size", site.store_bytes, "--serial", tmp_path / "cable"]
    flags += ["--app", DEVICE / "probe.py"]
    with Node("sim", tmp_path / "board", *flags, settings=site.settings) as board:
        simulated = limits_of(board, site)
    frozen = measured_limits(site, heap)
    for table in TABLES:
        assert simulated[table] == pytest.approx(frozen[table], rel=0.1), table


def test_churn_and_traffic_leave_the_heap_where_it_was():
    used = [used for _, used in soak(300_000, samples=4)]
    assert used[-1] - used[1] < 1000
