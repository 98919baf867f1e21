"""A MemoryError anywhere in the mesh's code costs a reconnection, and no acknowledged message."""

import random
import sys
from collections import Counter
from contextlib import contextmanager
from dis import get_instructions
from functools import cache

import pytest

from tools.sim.mesh import Mesh

ALLOCATING = ("BUILD_", "CALL", "BINARY_OP", "BINARY_SLICE", "MAKE_FUNCTION", "STORE_SUBSCR")
# These need no heap, and are what the rest relies on when there is none.
HEAPLESS = ("starve", "wake")


@cache
def allocating_lines(code):
    steps = get_instructions(code)
    return {step.positions.lineno for step in steps if step.opname.startswith(ALLOCATING)}


@contextmanager
def failing_once(chance, tried):
    """Fail at one line of mesh/, forward/ or link/, preferring those that have failed least."""

    def on_line(frame, event, _):
        place = frame.f_code, frame.f_lineno
        is_due = event == "line" and frame.f_lineno in allocating_lines(frame.f_code)
        if is_due and chance.random() < 0.02 / (1 + 50 * tried[place]):
            tried[place] += 1
            raise MemoryError  # which also ends the tracing
        return on_line

    def on_call(frame, *_):
        code = frame.f_code
        is_ours = any(f"midge/{part}/" in code.co_filename for part in ("mesh", "forward", "link"))
        return on_line if is_ours and code.co_name not in HEAPLESS else None

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)


def make_fail(site, chance, tried, is_on):
    """Have failures strike in a site's turns, and in what its carriers feed it."""

    def failing(action, survives):
        def run(*arguments):
            if not is_on:
                return action(*arguments)
            try:
                with failing_once(chance, tried):
                    return action(*arguments)
            except survives:  # as the loop does, which a carrier runs in on a board
                return None

        return run

    site.broker.poll = failing(site.broker.poll, ())
    for end in site.upward + [end for end, _ in site.downward]:
        end.feed = failing(end.feed, MemoryError)


@pytest.mark.parametrize("seed", range(3))
def test_nothing_acknowledged_is_lost_or_repeated(seed, monkeypatch):
    monkeypatch.setattr("os.urandom", random.Random(seed).randbytes)
    chance, tried, is_on, mesh = random.Random(seed), Counter(), [True], Mesh(seed)
    sites = root, esp, pico = [mesh.add(name) for name in ("root", "esp", "pico")]
    mesh.join(esp, root, udp=True)
    mesh.join(pico, esp, baud=115200)
    mesh.start()
    above, below = root.listen("up", durable=True), pico.listen("down", durable=True)
    mesh.run_until_quiet()
    for site in sites:
        make_fail(site, chance, tried, is_on)
    payloads = [b"%d" % n + bytes(3000 * (n % 40 == 7)) for n in range(150)]
    for number, payload in enumerate(payloads):
        pico.publish("up", payload)
        root.publish("down", payload)
        sites[number % 3].publish(f"state/{number % 3}", payload[:3], number & 1, True)
        visitor = chance.choice(sites).listen("state/#", f"other/{number}")
        mesh.run(chance.choice([20, 500, 3000]))
        visitor.cancel()
    is_on.clear()
    for site in sites:
        site.listen("state/#")
    mesh.run_until_quiet(8000)
    assert len(tried) > 100
    assert above.payloads == below.payloads == payloads
    states = [[site.retained(f"state/{n}") for n in range(3)] for site in sites]
    assert states == [[b"147", b"148", b"149"]] * 3
    assert root.retained("$SYS/mesh/presence/pico") == b"online esp"
    assert not any("refused/protocol" in site.broker.node.monitor.counters for site in sites)
