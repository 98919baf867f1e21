"""Helpers that tests of every layer share."""

from midge_host.common.waiting import is_listening, wait_until
from midge_host.sim.processes import Midge, Mosquitto, Process, free_port
from tests.support.client import Client
from tests.support.commands import run_micropython, run_midge, start_micropython

__all__ = [
    "Client",
    "Midge",
    "Mosquitto",
    "Process",
    "free_port",
    "is_listening",
    "run_micropython",
    "run_midge",
    "start_micropython",
    "wait_until",
]
