from pathlib import Path
from unittest.mock import Mock

import pytest

from midge.mqtt.session import Session
from tests.messaging import cases
from tools.kit.packets import connect, subscribe
from tools.kit.processes import run_micropython

CASES = [name for name in vars(cases) if name.startswith("case_")]


@pytest.mark.parametrize("case", CASES)
def test_on_cpython(case):
    getattr(cases, case)()


def test_on_micropython():
    assert CASES[-1] in run_micropython(Path(cases.__file__), *CASES)


def test_a_consumer_that_there_is_no_ram_for_goes_alone(monkeypatch):
    board = cases.Board(queues=[{"name": "q"}])
    board.publish("$queue/q", 1)
    monkeypatch.setattr(Session, "send_external", Mock(side_effect=MemoryError))
    peer = board.open(4)
    peer.send(connect(b"c", 4) + subscribe(4, [b"$queue/q"], 0))
    board.wait(2)
    assert not peer.is_open and board.counters["refused/memory"] == 1
    assert cases.numbers(board.take("$queue/q")) == [1]


def test_it_costs_nothing_unless_configured():
    script = """
        import sys
        from midge import Broker
        from tools.flash.nor import NorFlash, nor_medium
        Broker({}, nor_medium(NorFlash(16)))
        print([name for name in sys.modules if "messaging" in name])
        Broker({"queues": [{"name": "q"}]}, nor_medium(NorFlash(16)))
        print([name for name in ("queue", "remote")
               if "midge.features.messaging." + name in sys.modules])
    """
    assert run_micropython(script).splitlines() == ["[]", "['queue']"]
