"""Linking must not change what a program does, nor where a traceback says that it failed."""

import ast
import re
import subprocess

import pytest

from midge_host.build import bytecode, firmware, linker
from midge_host.build.interpreter import Interpreter, int_object
from midge_host.common.paths import FIRMWARE
from tools.bench.frozen import with_modules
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
    def below(self):
        return super().step()
''',
    "midge.plain": '''"""Has all that the freezer can put in flash, and some that it cannot."""

from midge.low import Thing


def defaults(a=-17, b=100000, c="text", d=b"bytes", e=(1, None), f=True, g=2.5):
    return a, b, c, d, e, f, g


def counting(limit=3):
    yield from (lambda: range(limit))()


def listing(items=[], *, end=0):
    items.append(end)
    return items


BY_FUNCTION = {defaults: "found"}


class Constant(Thing):
    low = high = -1
    text = "a text that is too long to have a number"

    def step(self, times=2):
        return super().step() * times

    def steps(self):
        if self.low:
            yield super().step()


class Mixed:
    def method(self):
        return "method"

    same = [method]

    @property
    def size(self):
        return 3


class Changed:
    count = 0

    def add(self):
        Changed.count += 1
        return self.count


class Made:
    def __new__(cls):
        return "made"
''',
    "midge.optional": '''"""Imports late."""

def run():
    from midge.parts.high import Thing

    Thing().step()
''',
}
USE = """
import sys
class Number: real = 2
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
import gc
from midge.plain import *
gc.collect()
print(defaults(), list(counting()), listing(), listing(end=1), BY_FUNCTION[defaults])
class Own(Constant):
    low = 1
print(Own().step(), list(Own().steps()), Own.high, Own.text, high.Thing().below())
print(Mixed().method(), Mixed.same[0] is Mixed.method, Mixed().size, Changed().add(), Made())
"""


def run(modules, folder):
    for name, text in modules.items():
        path = folder.joinpath(*name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return run_micropython(USE, path=[folder]).replace(f"{folder}/", "")


@pytest.mark.parametrize("names_in_a_table", [1, 200])
def test_a_linked_program_does_and_says_the_same(tmp_path, monkeypatch, names_in_a_table):
    monkeypatch.setattr(linker, "_NAMES_IN_A_TABLE", names_in_a_table)
    linked = linker.link({name: text.encode() for name, text in PROGRAM.items()}, LOADER)
    assert "__join__" in linked["midge.parts.high"] and "WIDTH" not in linked["midge.parts.high"]
    expected = run(PROGRAM, tmp_path / "source")
    assert 'File "midge/parts/high.py", line 30, in step' in expected
    assert run(linked, tmp_path / "linked") == expected


def run_frozen(script):
    linked = linker.link({name: text.encode() for name, text in PROGRAM.items()}, LOADER)
    paths = {name.replace(".", "/") + ".py": text.encode() for name, text in linked.items()}
    modules = {path: firmware.compile_module(path, text, "") for path, text in paths.items()}
    return subprocess.check_output(
        [with_modules(modules), "-c", script], text=True, cwd="/"
    ).strip()


IN_FLASH = """
from midge.plain import *
things = defaults, counting, Constant.step, Constant.__dict__["text"], listing, Mixed.method
print([id(each) < 1 << 28 for each in things])
"""


@pytest.mark.bits32
def test_a_frozen_program_does_the_same_with_its_constant_parts_in_flash(tmp_path):
    assert run_frozen(USE) == run(PROGRAM, tmp_path)
    assert run_frozen(IN_FLASH) == "[True, True, True, True, False, False]"


@pytest.mark.bits32
@pytest.mark.parametrize("mistake", ["type", "default"])
def test_a_twin_that_differs_is_not_used(tmp_path, monkeypatch, mistake):
    if mistake == "type":
        types = Interpreter._function_types
        monkeypatch.setattr(Interpreter, "_function_types", lambda self: types(self)[::-1])
    else:
        wrong = {opcode: int_object(7) for opcode in range(0x70, 0xB0)} | {0x52: int_object(7)}
        monkeypatch.setattr(bytecode, "_PLAIN_LOADS", bytecode._PLAIN_LOADS | wrong)
    monkeypatch.setitem(PROGRAM, "midge.mistake", f"KIND = {mistake!r}")  # Builds are cached.
    assert run_frozen(USE) == run(PROGRAM, tmp_path)
    assert run_frozen(IN_FLASH) == "[False, False, False, True, False, False]"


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
