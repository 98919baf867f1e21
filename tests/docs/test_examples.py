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
from collections import defaultdict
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
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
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

    def __post_init__(self):
        language, _, rest = self.kind.partition(" ")
        self.file = rest if "." in rest else None
        if self.file:
            self.kind = language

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
    return {name: SECRET + name for name in re.findall(r'env *= *"(\w+)"', text)}


def is_shown(actual, expected):
    """Whether a line of output is the expected one, in which `...` stands for anything."""
    pattern = ".*".join(map(re.escape, " ".join(expected.split()).split("...")))
    return re.fullmatch(pattern, " ".join(actual.split())) is not None


def assert_shows(output, expected, where):
    """Each expected line must be in the output, in order."""
    remaining = iter(output.splitlines())
    for line in filter(str.strip, expected.splitlines()):
        found = line.strip() == "..." or any(is_shown(actual, line) for actual in remaining)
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
    """Runs a page's commands in bash, in one folder. What is still running ends with it.

    Each command has a shell of its own, so the terminal keeps the variables and the jobs.
    """

    def __init__(self, folder, stack, **variables):
        tools = [Path(sys.executable).parent]
        tools += [runtimes.mosquitto(name).parent for name in ("mosquitto", "mosquitto_pub")]
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("MIDGE_")}
        self.environment |= variables | {"XDG_DATA_HOME": str(folder / "data")}
        self.environment["PATH"] = os.pathsep.join([*map(str, tools), os.environ["PATH"]])
        self._folder, self._stack, self._jobs = folder, stack, []

    def follow(self, transcript, where):
        for step in re.split(r"^\$ ", transcript.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, expected = step.split("\n", 1)
            if command.startswith("export "):
                self._export(command)
            elif command.startswith("kill "):
                self._kill(command)
            elif command.endswith(" &"):
                self._start_job(command.removesuffix(" &"), expected.strip(), where)
            else:
                self._run(command, expected, where)

    def _run(self, command, expected, where):
        process = self._start(command)
        output = process.communicate(timeout=60)[0]
        may_fail = expected.startswith("midge: ")
        assert may_fail or process.returncode == 0, f"{where}: {command}\n{output}"
        assert_shows(output, expected, where)

    def _export(self, command):
        listing = self._start(f"{command} && env -0").communicate(timeout=60)[0]
        self.environment = dict(entry.split("=", 1) for entry in listing.split("\0")[:-1])

    def _start_job(self, command, expected, where):
        """Start a background job, and wait until it has printed the expected line."""
        self._jobs.append(self._start(command))
        output = ""
        for line in self._jobs[-1].stdout if expected else ():
            output += line
            if is_shown(line, expected):
                break
        assert_shows(output, expected, where)

    def _kill(self, command):
        number, count = {
            "kill %%": (signal.SIGTERM, 1),
            "kill -9 %%": (signal.SIGKILL, 1),
            "kill $(jobs -p)": (signal.SIGTERM, len(self._jobs)),
        }[command]
        for _ in range(count):
            job = self._jobs.pop()
            assert job.poll() is None, f"{job.args[-1]} has ended:\n{job.stdout.read()}"
            os.killpg(job.pid, number)
            job.communicate(timeout=60)

    def _start(self, command):
        process = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=self._folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(self._end, process)
        return process

    @staticmethod
    def _end(process):
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "page",
    sorted({block.page for block in BLOCKS if block.kind == "console"} - {*GUIDES}),
    ids=lambda page: page.name,
)
def test_transcripts_run(page, keep, tmp_path):
    blocks = [block for block in BLOCKS if block.page == page]
    settings = "\n".join(block.text for block in blocks if block.kind == "toml run")
    config, port = tmp_path / "settings-of-the-page.toml", free_port()
    config.write_text(settings)
    terminal = Terminal(tmp_path, keep(ExitStack()), MIDGE_PORT=str(port), **variables_of(settings))
    keep(
        Node("sim", tmp_path / "midge-store", settings=config, port=port, env=terminal.environment)
    )
    for block in blocks:
        if block.kind == "console":
            terminal.follow(block.text, block)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_a_guide_can_be_followed(page, keep, tmp_path):
    """A reader saves each named file and types each command. Only the ports are changed."""
    terminal, ports = Terminal(tmp_path, keep(ExitStack())), defaultdict(free_port)
    for block in (block for block in BLOCKS if block.page == page):
        text = re.sub(r"\b18[89]\d\b", lambda port: str(ports[port[0]]), block.text)
        if block.file:
            (tmp_path / block.file).parent.mkdir(exist_ok=True)
            (tmp_path / block.file).write_text(text)
        elif block.kind == "console":
            terminal.follow(text, block)
    assert ports, "the guide starts no node"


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


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES if f"({page.relative_to(ROOT)})" not in readme] == [
        ROOT / "README.md"
    ]


def test_the_pages_that_the_source_names_exist():
    sources = [
        path for top in ("firmware", "host", "tools") for path in ROOT.glob(f"{top}/**/*.py")
    ]
    named = {name for path in sources for name in re.findall(r"docs/\S+\.md", path.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    roots = [ROOT / top for top in ("", "firmware", "firmware/midge", "host", "host/midge_host")]
    named = re.findall(r"`(\w+/[\w/]+\.py)`", FENCE.sub("", page.read_text()))
    saved = {block.file for block in BLOCKS}
    missing = {name for name in named if not any((root / name).exists() for root in roots)}
    assert missing <= saved
