"""No traffic within the limits stops the broker, wherever in a turn the heap runs out."""

from pathlib import Path

import pytest

from tools.kit.processes import run_micropython

pytestmark = pytest.mark.bits32
SEEDS = [*range(1, 5), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(5, 105))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_failed_allocation_loses_nothing_and_leaves_nothing_behind(seed):
    output = run_micropython(Path(__file__).with_name("short_heap.py"), seed, 200, heap="1400K")
    promised, shortages, erases = map(int, output.split()[-3:])
    assert promised > 100 and shortages > 50
    assert erases > 96  # Compaction has been round the store twice.


def test_an_import_that_found_no_heap_can_be_tried_again(tmp_path):
    (tmp_path / "late.py").write_text("VALUE = 7")
    script = """
        import sys
        from midge.errors import mend_imports
        from tests.faults.heap import with_only

        def load():
            try:
                from late import VALUE
            except MemoryError:
                mend_imports()

        for blocks in range(40):
            with_only(blocks, False, load)
            from late import VALUE
            del sys.modules["late"]
        print(VALUE)
    """
    assert run_micropython(script, heap="300K", path=[tmp_path]).strip() == "7"
