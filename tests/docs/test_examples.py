"""Checks the examples in the README and the manual. docs/contributing.md gives the rules."""

import ast
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
import tomllib
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path

import click
import pytest

from midge_host.cli import main
from midge_host.settings.load import check_settings
from midge_host.sim import runtimes
from tools.kit.processes import Node, free_port

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
OPERATORS = ("|", "||", "&", "&&", ";", "<", "<<", ">", ">>")
SECRET = "0123456789abcdef" * 2


@dataclass
class Block:
    page: Path
    line: int
    kind: str
    text: str
    following: "Block | None" = None

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def read_blocks(page):
    source = page.read_text()
    found = [
        Block(page, source.count("\n", 0, m.start()) + 1, m[2].strip(), textwrap.dedent(m[3]))
        for m in FENCE.finditer(source)
    ]
    for block, following in pairwise(found):
        block.following = following
    return found


BLOCKS = [block for page in PAGES for block in read_blocks(page)]


def each(*kinds):
    return pytest.mark.parametrize("block", [b for b in BLOCKS if b.kind in kinds], ids=str)


def variables_of(text):
    return dict.fromkeys(re.findall(r'env *= *"(\w+)"', text), SECRET)


def assert_shows(output, expected, where):
    """Each expected line must be in the output, in order. `...` stands for anything."""
    remaining = iter(output.splitlines())
    for line in filter(str.strip, expected.splitlines()):
        pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
        found = pattern == ".*" or any(
            re.fullmatch(pattern, " ".join(actual.split())) for actual in remaining
        )
        assert found, f"{where}: expected {line!r} in:\n{output}"


def check_command_lines(text):
    """Every `midge` command and option in shell text must exist, with the right arguments."""
    for line in text.replace("\\\n", " ").splitlines():
        for match in re.finditer(
            r"(?:^|[|;&] *)(?:\w+=\S+ +)*(?:\S*/bin/)?midge +(.*)", line.strip()
        ):
            lexer = shlex.shlex(match[1], posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            check_words(main, [*takewhile(lambda word: word not in OPERATORS, lexer)], line)


def check_words(command, words, line):
    context = click.Context(command, help_option_names=["-h", "--help"])
    _, rest, _ = command.make_parser(context).parse_args(words)
    if isinstance(command, click.Group) and rest:
        inner = command.get_command(context, rest[0])
        assert inner, f"there is no command {rest[0]}: {line}"
        check_words(inner, rest[1:], line)
    else:
        assert not rest, f"too many arguments: {line}"


@each("toml", "toml run")
def test_settings_are_valid(block, monkeypatch):
    for name, value in variables_of(block.text).items():
        monkeypatch.setenv(name, value)
    check_settings(tomllib.loads(block.text), str(block))


@each("python")
def test_python_compiles(block):
    compile(block.text, str(block), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


@each("python run")
def test_python_runs_on_the_unix_port(block, tmp_path):
    result = subprocess.run(
        [runtimes.micropython(), "-X", "heapsize=2M", "-c", block.text],
        env=runtimes.micropython_environment(),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    if block.following and block.following.kind == "text":
        assert_shows(result.stdout, block.following.text, block)


@each("sh")
def test_command_lines_parse(block):
    check_command_lines(block.text)


@pytest.mark.parametrize("name", main.list_commands(click.Context(main)))
def test_help_has_examples_that_parse(name):
    text = main.get_command(click.Context(main), name).help
    examples = text.partition("\b")[2]
    assert f"midge {name}" in examples
    check_command_lines(examples)


def test_the_checks_can_fail():
    for wrong in ("midge nothing", "x | midge pub a --nothing", "midge status extra"):
        with pytest.raises((AssertionError, click.UsageError)):
            check_command_lines(wrong)
    with pytest.raises(AssertionError):
        assert_shows("one\ntwo", "t...\none", "order")


class Terminal:
    """Runs a page's commands in bash, in one folder. What is still running ends with it."""

    def __init__(self, folder, environment, stack):
        self._folder, self._environment, self._stack = folder, environment, stack

    def enter(self, command, expected, where):
        process = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", command.removesuffix(" &")],
            cwd=self._folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(self._end, process)
        if not command.endswith(" &"):
            output = process.communicate(timeout=60)[0]
            may_fail = expected.startswith("midge: ")
            assert may_fail or process.returncode == 0, f"{where}: {command}\n{output}"
            assert_shows(output, expected, where)

    @staticmethod
    def _end(process):
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "page",
    sorted({block.page for block in BLOCKS if block.kind == "console"}),
    ids=lambda p: p.name,
)
def test_transcripts_run(page, keep, tmp_path):
    blocks = [block for block in BLOCKS if block.page == page]
    settings = "\n".join(block.text for block in blocks if block.kind == "toml run")
    config, port = tmp_path / "settings-of-the-page.toml", free_port()
    config.write_text(settings)
    tools = [Path(sys.executable).parent, runtimes.mosquitto("mosquitto_pub").parent]
    environment = {name: value for name, value in os.environ.items() if name[:6] != "MIDGE_"}
    environment |= variables_of(settings) | {"MIDGE_PORT": str(port)}
    environment["PATH"] = os.pathsep.join([*map(str, tools), os.environ["PATH"]])
    keep(Node("sim", tmp_path / "midge-store", settings=config, port=port, env=environment))
    terminal = Terminal(tmp_path, environment, keep(ExitStack()))
    for block in blocks:
        if block.kind == "console":
            for step in re.split(r"^\$ ", block.text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                terminal.enter(*step.split("\n", 1), block)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^):]+)\)", FENCE.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link
