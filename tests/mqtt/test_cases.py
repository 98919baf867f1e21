"""Runs the cases on CPython, and on the unix port from source and as a board gets Midge."""

import pytest

from tests.mqtt import (
    access_cases,
    bending_cases,
    full_cases,
    limit_cases,
    protocol_cases,
    room_cases,
    will_cases,
)
from tools.kit.processes import board_build, run_micropython
from tools.kit.rig import cases_in

MODULES = [
    protocol_cases,
    limit_cases,
    access_cases,
    room_cases,
    full_cases,
    will_cases,
    bending_cases,
]
CASES = [case for module in MODULES for case in cases_in(vars(module))]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__[len("case_") :])
def test_on_cpython(case):
    case()


@pytest.mark.parametrize("build", ["source", "shipped"])
@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_on_micropython(module, build):
    script = f"""
        from midge import Broker  # This comes first, as the cases nest their own imports.
        import {module.__name__} as module
        from tools.kit.rig import cases_in
        for case in cases_in(module.__dict__):
            case()
            print(case.__name__)
    """
    path = [board_build()] if build == "shipped" else []
    names = run_micropython(script, heap="16M", path=path).split()
    assert names == [case.__name__ for case in cases_in(vars(module))]


@pytest.mark.parametrize("connections", [2_000, pytest.param(100_000, marks=pytest.mark.long)])
def test_connections_leave_the_heap_where_it_was(connections):
    script = f"from tests.mqtt.limit_cases import heap_growth; print(heap_growth({connections}))"
    assert int(run_micropython(script, heap="2M", seconds=280)) < 1024


@pytest.mark.parametrize("seed", [1, 2])
def test_clients_that_ask_for_more_than_the_heap_holds_are_refused(tmp_path, seed):
    script = f"""
        import sys
        from tests.mqtt.limit_cases import crowd_the_heap
        print(*crowd_the_heap(sys.argv[-1], {seed}, 24_000))
    """
    refused, retained = map(int, run_micropython(script, tmp_path / "store", heap="2M").split())
    assert refused and retained


@pytest.mark.long
def test_nothing_crosses_between_vpns_in_many_more_runs():
    assert sum(access_cases.crossings(seed) for seed in range(12, 1000)) > 10_000
