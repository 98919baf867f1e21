"""A bad month in a greenhouse, on the 32-bit port, with the settings that `midge init` writes.

The seed fixes the order of the troubles, the traffic, and after which message the power fails.
To look into a failure, name the troubles to keep: TROUBLES="watchers crowd" make test-month
"""

import os
import time
from random import Random

import pytest

from midge_host.common.boards import all_boards
from tests.month import troubles
from tests.month.greenhouse import Greenhouse
from tests.month.site import Site

PROFILES = sorted(board.name for board in all_boards().values() if board.has_wifi)
MONTHS = [
    pytest.param(profile, seed, marks=pytest.mark.long if round else pytest.mark.month)
    for round in range(5)
    for seed, profile in enumerate(PROFILES, round * len(PROFILES))
]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("profile", "seed"), MONTHS)
def test_a_bad_month(profile, seed, tmp_path, monkeypatch):
    monkeypatch.setenv("MIDGE_WIFI_PASSWORD", "not used here")
    random = Random(seed)
    month = [
        *random.sample(troubles.SHUFFLED, len(troubles.SHUFFLED)),
        troubles.full_retained_table,
    ]
    if wanted := os.environ.get("TROUBLES"):
        month = [getattr(troubles, name) for name in wanted.split()]
    with Site() as site:
        site.open(tmp_path, profile)
        house = Greenhouse(site, random)
        troubles.prepare(house)
        for trouble in month:
            print(f"{time.strftime('%X')} day {house.books.now // 86400:.0f}: {trouble.__name__}")
            trouble(house)
            house.pass_days(3)
            house.drain()
            house.routine()
            house.log()
        troubles.close(house)
        print(f"{len(house.books.published)} messages; gaps: {dict(house.books.recorded)}")
