"""The fuzz targets, on the same few changed inputs every time. `make fuzz` goes further."""

import pytest

from tools.fuzz.targets import SEEDS, TARGETS, mutations
from tools.kit.processes import run_micropython

COUNTS = {"mqtt": 60, "link": 300, "peer": 40, "cbor": 2000, "store": 30, "forgery": 30}


@pytest.mark.parametrize("name", TARGETS)
def test_no_input_finds_a_fault(name):
    for data in mutations(name, COUNTS[name] + 1):  # other inputs than the unix port gets
        TARGETS[name](data)
    script = f"""
        from tools.fuzz.targets import TARGETS, mutations
        print(len([TARGETS["{name}"](data) for data in mutations("{name}", {COUNTS[name]})]))
    """
    assert int(run_micropython(script).split()[-1]) == COUNTS[name] + len(SEEDS[name])


def test_forged_checksums_get_past_the_checks():
    assert all(TARGETS["forgery"](data) for data in [b"", *SEEDS["forgery"]])
