"""Lets whoever started a simulator or bridge that has no users administer it, and nobody else.

The node gets one admin user with a fresh random password. That goes into a file which only its
owner can read, named after the port, where the commands find it.
"""

import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from midge_host.common.paths import DATA
from midge_host.settings import NodeSettings
from midge_host.settings.passwords import hash_password

USER = "local-admin"
_FOLDER = DATA / "admin"
_THIS_COMPUTER = ("127.0.0.1", "localhost")
_EVERY_ADDRESS = "0.0.0.0"


def add_local_admin(settings: NodeSettings) -> None:
    """Add the user if there is none. Normalised settings have no listener that this would open."""
    from filelock import FileLock

    listeners = settings["listeners"]
    if settings.get("users"):
        return
    password = secrets.token_hex(32)
    with suppress(OSError):  # With no home folder there is no local admin.
        _FOLDER.mkdir(0o700, parents=True, exist_ok=True)
        # Without the lock, one node could remove the file that another has just written again.
        with FileLock(_FOLDER.with_suffix(".lock")):
            _publish(password, listeners)
    # One round is enough for a password that cannot be guessed.
    settings["users"] = [{"name": USER, "password": hash_password(password, 1), "admin": True}]
    settings["listeners"] = [{**one, "anonymous": True} for one in listeners]


def password_for(host: str, port: int) -> str | None:
    """Return the password of this user's node on that port, if there is one and it still runs."""
    return _read_if_running(_FOLDER / str(port)) if host in _THIS_COMPUTER else None


def _publish(password: str, listeners: list[dict[str, Any]]) -> None:
    from midge_host.common.waiting import is_listening

    for file in _FOLDER.iterdir():
        if _read_if_running(file) is None:
            file.unlink()
    for one in listeners:
        is_local = one["host"] in (*_THIS_COMPUTER, _EVERY_ADDRESS) and not one.get("vpn")
        file = _FOLDER / str(one["port"])
        # A node that is about to fail on a busy port must not lock the first one's owner out.
        if is_local and not (file.exists() and is_listening(one["port"])):
            with open(file, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as out:
                json.dump({"process": os.getpid(), "password": password}, out)


def _read_if_running(file: Path) -> str | None:
    with suppress(OSError, ValueError):  # There is none, or another process is writing it.
        entry = json.loads(file.read_text())
        from psutil import pid_exists

        if pid_exists(entry["process"]):
            return str(entry["password"])
    return None
