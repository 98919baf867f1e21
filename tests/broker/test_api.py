from pathlib import Path

import pytest

from tests.broker import api_cases
from tools.kit.processes import run_micropython

CASES = [name for name in vars(api_cases) if name.startswith("case_")]


@pytest.mark.parametrize("case", CASES)
def test_on_cpython(case):
    getattr(api_cases, case)()


@pytest.mark.parametrize("case", CASES)
def test_on_micropython(case):
    run_micropython(Path(api_cases.__file__), case)


def test_micropython_imports_a_module_from_the_package():
    assert "midge.cbor" in run_micropython("from midge import cbor; print(cbor.__name__)")


@pytest.mark.parametrize(("spare", "buffer_bytes"), [(80 << 10, 1024), (200 << 10, 2048)])
def test_buffers_are_sized_by_the_free_heap_however_much_garbage_there_is(spare, buffer_bytes):
    script = """
        import sys
        from midge import Broker
        import midge.features.admin, midge.features.snapshot  # Compiling them needs more heap.
        from tools.kit.rig import fill_the_heap
        from tools.flash.nor import NorFlash, nor_medium

        medium, spare = nor_medium(NorFlash(16)), int(sys.argv[-1])
        ballast = fill_the_heap(spare)
        for _ in range(spare * 3 // 4 // 1024):
            bytearray(1024)
        broker = Broker({"health": False, "limits": {"subscriptions": 8, "burst_bytes": 0}}, medium)
        print(broker.node.limits.buffer_bytes)
    """
    assert int(run_micropython(script, spare, heap="2M")) == buffer_bytes
