"""Linking must not change what a program does, nor where a traceback says that it failed."""

import ast
import re

import pytest

from midge_host.build import firmware, linker
from midge_host.common.paths import FIRMWARE
from tools.kit.processes import board_build, run_micropython

LOADER = (FIRMWARE / "loader.py").read_bytes()
PROGRAM = {
    "midge.__init__": "",
    "midge.compat": "TYPE_CHECKING = False\ndef const(value): return value",
    "midge.low": '''"""Has the names that high has too."""

from struct import pack
from midge.compat import TYPE_CHECKING, const
if TYPE_CHECKING:
    from typing import Any
WIDTH = const(3)
_SECRET = const(-WIDTH)
_ROWS = const(("a", (_SECRET, b"b")))
KIND = ["low"]
_calls = 0
def helper():
    global _calls
    _calls += 1
    return "low", _calls, _SECRET ** 2, pack("B", WIDTH), _ROWS
def sum(values):
    return "not the builtin"
class Thing:
    def __init__(self, topic=None):
        self._topic = topic
    def step(self):
        return "base"
''',
    "midge.counter": "count = 0\ndef add():\n    global count\n    count += 1",
    "midge.dial": "level = 1\ndef read():\n    return level",
    "midge.named": "def name():\n    return __name__",
    "midge.parts.__init__": '"""A package with code."""\n\nclass Part: pass',
    "midge.parts.high": '''"""Shadows its globals in every kind of scope."""

from midge import counter, dial, low
from midge.compat import const
from midge.counter import count
from midge.low import WIDTH as W
from midge.low import Thing as Base
from midge.low import helper as other
from midge.parts import Part as Part

_SECRET = const(6)
KIND = ["high"]
try:
    from nowhere import pack
except ImportError as _calls:
    pack = None
def helper(size=W):
    counter.add()
    dial.level = 5
    return "high", size, other(), sum([_SECRET, low.WIDTH]), count, counter.count, dial.read()
def shadow(low):
    return low.real, [W for W in range(W)], (lambda KIND: KIND)(1), low.imag if not low else pack
class Thing(Base):
    KIND = KIND
    W = W + 1
    twice = W * 2
    def step(self):
        raise NotImplementedError
    def run(self):
        return W, self.W, self.twice, self.KIND, low.KIND, self._topic, self.step.__name__
''',
    "midge.optional": '''"""Imports late."""

def run():
    from midge.parts.high import Thing

    Thing().step()
''',
}
USE = """
import sys
from midge import low, named, optional, parts
try:
    optional.run()
except NotImplementedError as error:
    sys.print_exception(error)
from midge.parts import high
print(high.helper(size=1), high.Thing(topic="t").run(), high.Part is parts.Part, named.name())
print(low.WIDTH, low.KIND, high.KIND, low.sum([]), hasattr(low, "shadow"), high.shadow(Number))
for each in low.Thing, high.Thing, low.helper, high.helper:
    print(each.__name__)
"""


def run(modules, folder):
    for name, text in modules.items():
        path = folder.joinpath(*name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    script = f"class Number: real = 2\n{USE}"
    return run_micropython(script, path=[folder]).replace(f"{folder}/", "")


@pytest.mark.parametrize("names_in_a_table", [1, 200])
def test_a_linked_program_does_and_says_the_same(tmp_path, monkeypatch, names_in_a_table):
    monkeypatch.setattr(linker, "_NAMES_IN_A_TABLE", names_in_a_table)
    linked = linker.link({name: text.encode() for name, text in PROGRAM.items()}, LOADER)
    assert "__join__" in linked["midge.parts.high"] and "WIDTH" not in linked["midge.parts.high"]
    expected = run(PROGRAM, tmp_path / "source")
    assert 'File "midge/parts/high.py", line 28, in step' in expected
    assert run(linked, tmp_path / "linked") == expected


def test_every_module_that_needs_no_board_imports_by_its_own_name():
    names = [name.removesuffix(".__init__") for name in firmware.sources("midge")]
    names = [
        name for name in names if not re.match(r"midge\.(board\.|io\.cpython|store\.medium)", name)
    ]
    script = f"print(len([__import__(name) for name in {names}]))"
    assert run_micropython(script, path=[board_build()]) == str(len(names))


def test_a_traceback_of_the_board_build_names_the_real_file_and_line(tmp_path):
    script = f"""
        import sys
        from midge import Broker
        broker = Broker({{"store": {{"path": "{tmp_path}/store", "size": 65536}}}})
        broker.on_error = sys.print_exception
        broker.subscribe("door", lambda message: broker.publish(None))
        broker.publish("door")
        broker.poll()
    """
    source, shipped = (
        re.findall(r'(midge/[\w/]+\.py)", line (\d+), in (\w+)', run_micropython(script, path=path))
        for path in ([], [board_build()])
    )
    assert shipped == source and len({file for file, *_ in source}) > 1


def test_every_statement_of_every_function_keeps_its_line():
    def lines(tree):
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        inside = [n for f in functions if f.name != "__define__" for n in ast.walk(f)]
        return {n.lineno for n in inside if isinstance(n, ast.stmt) and type(n) is not ast.Pass}

    sources = firmware.sources("midge")
    linked = linker.link(sources, LOADER)
    for name, source in sources.items():
        assert lines(ast.parse(linked[name])) == lines(linker.pruned(source)), name
