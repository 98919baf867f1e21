"""Linking and shortening must not change what a program does."""

import ast

from midge_host.build import linker, shortener
from midge_host.common.paths import FIRMWARE
from tools.kit.processes import board_build, run_micropython

PROGRAM = {
    "app.__init__": "",
    "app.low": """
from struct import pack
from midge.compat import TYPE_CHECKING, const
if TYPE_CHECKING:
    from typing import Any
WIDTH = const(3)
_SECRET = const(-WIDTH)
calls = 0
def helper():
    global calls
    calls += 1
    return "low", calls, _SECRET ** 2, pack("B", WIDTH)
def sum(values):
    return "not the builtin"
def size():
    return WIDTH
""",
    "app.high": """
from app import low
from app.low import WIDTH as W
from app.low import helper as other
_SECRET = const(6)
calls = "high's own"
def helper(size=W):
    return "high", size, low.size(), calls, other(), sum([_SECRET, low.WIDTH])
class Thing:
    helper = 5
    twice = helper * 2
    def run(self, calls):
        inner = lambda: (calls, [helper() for other in range(1)])
        return inner(), self.helper, self.twice
""",
    "app.optional": """
from app.low import WIDTH, helper
def run():
    from app.high import W, Thing
    return WIDTH, W, helper(), Thing().run("argument")
""",
    "app.private": """
class Base:
    _count = 1
    _double = 2 * _count
    def __init__(self, first, keyword=0):
        self._first = first
        self._shared = keyword
    def _method(self, error, total):
        def add(first):
            nonlocal total
            total += first
        add(self._double)
        try:
            1 / 0
        except ZeroDivisionError as error:
            return total, type(error).__name__, getattr(self, "_by_name")
class Child(Base):
    _by_name = "found"
    def run(self, other):
        self._second = "second"
        return self._first, self._second, self._count, other._shared, self._method(0, 5)
def run():
    return Child("first").run(Base(0, keyword="keyword"))
""",
    "midge.compat": "TYPE_CHECKING = False\nconst = lambda value: value",
}
USE = """
from app import optional, private
from app.high import helper
from app.low import WIDTH, sum
print(optional.run(), helper(size=1), WIDTH, sum([]), private.run())
"""


def run(modules, folder):
    for name, text in modules.items():
        path = folder.joinpath(*name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return run_micropython(USE, path=[folder])


def test_clashing_shadowed_and_renamed_globals_keep_their_meaning(tmp_path):
    sources = {name: text.encode() for name, text in PROGRAM.items()}
    linked = linker.link(shortener.shorten(sources, ("app.high",)), {"app.bundle": ["app.high"]})
    assert "def " not in linked["app.low"] + linked["app.high"]
    assert "WIDTH" not in linked["app.bundle"] + linked["app.optional"]
    assert "_first" not in linked["app.private"]
    expected = run(PROGRAM, tmp_path / "source")
    assert "high's own" in expected
    assert run(linked, tmp_path / "linked") == expected


def test_the_stub_of_every_joined_module_imports():
    names = [
        ".".join(path.relative_to(FIRMWARE).with_suffix("").parts)
        for layer in ("link", "mesh", "messaging", "mqtt", "routing", "store", "topics")
        for path in (FIRMWARE / "midge" / layer).glob("[a-z]*.py")
    ]
    names.remove("midge.store.medium")  # only for type checkers
    script = f"print(len([__import__(name) for name in {names}]))"
    assert run_micropython(script, path=[board_build()]) == str(len(names))


def test_every_module_of_the_core_can_still_be_imported_by_its_own_name():
    script = """
        from midge.core.destination import ECHO, Destination
        from midge.topics.filters import MQTT, compile_filter
        from midge import base as core
        print(ECHO, Destination is core.Destination, compile_filter(b"+", MQTT))
    """
    assert run_micropython(script, path=[board_build()]) == r"4 True b'\xfc'"


def functions(source):
    """Yield each function's name, and the last three digits of the line of its last return."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef) and isinstance(node.body[-1], ast.Return):
            yield node.name.rstrip("_"), node.body[-1].lineno % 1000


def test_a_linked_statement_keeps_the_line_that_it_has_in_its_source():
    sources = {
        ".".join(path.relative_to(FIRMWARE).with_suffix("").parts): path.read_bytes()
        for path in (FIRMWARE / "midge").rglob("*.py")
    }
    # A function's last return may be what is left of a choice between runtimes.
    written = {
        (function.name.rstrip("_"), node.lineno)
        for source in sources.values()
        for function in ast.walk(ast.parse(source))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Return)
    }
    linked = {
        each for text in linker.link(sources, linker.BUNDLES).values() for each in functions(text)
    }
    assert len(linked) > 200 and linked - written == set()
