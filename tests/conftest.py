"""Fixtures for every layer. Whatever they start ends with the test."""

import os
import re
from contextlib import ExitStack
from itertools import count

import pytest
from hypothesis import HealthCheck, settings

from midge.monitor import Monitor
from tools.kit.client import Client
from tools.kit.processes import Mosquitto, Node, Process

# The tests start Python hundreds of times, and without bytecode each start costs twice as much.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A loaded machine must not fail a property test.
settings.register_profile("midge", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("midge")


@pytest.fixture(autouse=True)
def events_are_plain_text(monkeypatch):
    """No event of any node in this process shows a name as Python spells bytes."""
    event, leaks = Monitor.event, []

    def checked(self, name, text, serious=False):
        if re.search(r"(^|[ (])b['\"]", text):
            leaks.append(text)
        event(self, name, text, serious)

    monkeypatch.setattr(Monitor, "event", checked)
    yield
    assert not leaks


@pytest.fixture
def keep():
    """keep(thing) returns a Process or any context manager, and ends it after the test."""
    with ExitStack() as stack:

        def enter(thing):
            if isinstance(thing, Process):  # pytest shows this when the test fails
                stack.callback(lambda: print(f"--- {' '.join(thing.command)}\n{thing.output}"))
            return stack.enter_context(thing)

        yield enter


@pytest.fixture
def start(keep, tmp_path):
    """start("sim" or "bridge", *flags, settings=TOML, store=NAME) returns a Node that serves.

    Its store is named after the command unless told, so that a later one carries on from it.
    """
    return lambda command, *flags, store=None, **options: keep(
        Node(command, tmp_path / (store or command), *flags, **options)
    )


@pytest.fixture
def mosquitto_with(keep, tmp_path):
    """mosquitto_with(*lines of its configuration) returns one that runs, with `port` and `url`."""
    folders = (tmp_path / f"mosquitto-{number}" for number in count())
    return lambda *lines, **options: keep(Mosquitto(next(folders), *lines, **options))


@pytest.fixture
def mosquitto(mosquitto_with):
    return mosquitto_with()


@pytest.fixture
def connect(keep):
    """connect(port, ...) returns a connected paho Client."""
    return lambda *arguments, **options: keep(Client(*arguments, **options))
