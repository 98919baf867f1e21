"""Heap budgets, on the 32-bit unix port. `make bench ARGS=memory` prints the current figures."""

from collections import Counter

import pytest

from midge_host.boards import all_boards
from tools.bench.memory import ROOMY, code_sizes
from tools.bench.site import Site, at_its_limits, exercise
from tools.bench.soak import soak

pytestmark = pytest.mark.bits32

# In kB, a little above what was measured. A Pico W has next to nothing to spare, so raise one
# only if the profiles below still fit.
CODE_BUDGETS = {
    "topics": 7,
    "store": 19,
    "routing": 9,
    "mqtt": 24,
    "link": 6,
    "mesh": 16.5,
    "io": 3.7,
    "health": 4.7,
    "other": 14,
    "names": 20,
}
JOINED_BUDGET = 108.5


def test_each_layer_of_code_stays_within_its_budget():
    layers = Counter()
    for module, size in code_sizes(joined=False).items():
        layer = module.removeprefix("midge.").split(".")[0]
        layers[layer if layer in CODE_BUDGETS else "other"] += size / 1000
    assert layers.keys() == CODE_BUDGETS.keys()
    assert {layer: size for layer, size in layers.items() if size > CODE_BUDGETS[layer]} == {}
    assert sum(code_sizes(joined=True).values()) / 1000 <= JOINED_BUDGET


@pytest.mark.parametrize(("frozen", "kibibytes"), [(False, 172), (True, 88)])
def test_the_reference_site_stays_within_its_budget(frozen, kibibytes):
    assert exercise(Site(frozen=frozen), ROOMY) <= kibibytes << 10


def test_the_reference_site_runs_in_a_small_heap_with_the_code_frozen():
    # It fits 96 KiB, but by so little that a test there would fail now and then.
    assert exercise(Site(frozen=True), 100 << 10) < 79 << 10


@pytest.mark.parametrize("name", all_boards())
def test_a_profile_fits_its_heap_with_every_table_full(name):
    site, heap = at_its_limits(all_boards()[name])
    assert exercise(site, heap) < heap


def test_a_frozen_esp32_has_room_for_the_larger_limits_that_its_page_gives():
    board = all_boards()["esp32"]
    limits = board.limits | {"sessions": 8, "subscriptions": 160, "retained": 1024}
    site, heap = at_its_limits(board.model_copy(update={"limits": limits}))
    assert exercise(site, heap) < heap


def test_churn_and_traffic_leave_the_heap_where_it_was():
    used = [used for _, used in soak(300_000, samples=4)]
    assert used[-1] - used[1] < 1000
