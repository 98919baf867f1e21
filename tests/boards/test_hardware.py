"""The firmware on fakes of what cannot be emulated. The scenarios are in on_fake_board.py."""

import json
from pathlib import Path

import pytest

from midge_host.common.boards import load_board
from tools.kit.processes import run_micropython

HERE = Path(__file__).parent
ON_BOTH = [
    "a_wrong_password_is_named_once_and_not_shown",
    "an_access_point_runs_beside_the_station",
    "the_date_is_unknown_until_a_clock_supplies_it",
    "the_watchdog_is_armed_only_while_running",
    "a_hang_fires_the_watchdog",
]
CASES = [(name, scenario) for scenario in ON_BOTH for name in ("pico-w", "esp32")] + [
    ("pico-w", "the_time_server_is_not_looked_up_while_wifi_is_down"),
    ("pico-w", "an_interrupt_handler_publishes_without_allocating"),
    ("pico-w", "uart_bytes_lost_during_an_erase_are_sent_again"),
    ("esp32", "a_vanished_subscriber_does_not_stall_the_others"),
    ("esp32", "a_pause_of_every_subscriber_leaves_the_network_room_to_resume"),
    ("esp32", "a_flood_does_not_keep_others_waiting"),
    ("esp32", "a_full_house_refuses_strangers_and_admits_a_takeover"),
    ("esp32", "health_reports_the_system_heap"),
    ("esp32", "wifi_returns_with_its_listeners"),
    ("esp32", "a_radio_that_is_still_connecting_has_its_power_saving_turned_off_later"),
    ("esp32", "timers_and_keepalive_cross_the_wrap_of_ticks"),
    ("esp32", "the_console_ring_never_overflows"),
    ("esp32", "running_out_of_sockets_is_survived"),
]


@pytest.mark.parametrize(("name", "scenario"), CASES)
def test_on_a_fake_board(name, scenario, tmp_path):
    board = load_board(name)
    limits = json.dumps({"clients": board.tcp_connections - 2})
    run_micropython(HERE / "on_fake_board.py", scenario, board.port, limits, tmp_path, path=[HERE])
