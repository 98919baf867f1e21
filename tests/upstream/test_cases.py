"""Runs the cases on CPython, and on the unix port."""

import pytest

from tests.upstream import cases
from tools.kit.processes import run_micropython
from tools.kit.rig import cases_in

CASES = cases_in(vars(cases))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__[len("case_") :])
def test_on_cpython(case):
    case()


def test_on_micropython():
    script = """
        import midge.store.retained, midge.store.log, midge.store.store, midge.core.node
        import midge.broker, midge.io.dialer  # From the cases, these would nest too deep.
        import tests.upstream.cases as cases
        from tools.kit.rig import cases_in
        for case in cases_in(cases.__dict__):
            case()
            print(case.__name__)
    """
    assert run_micropython(script, heap="16M").split() == [case.__name__ for case in CASES]
