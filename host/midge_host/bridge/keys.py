"""Lets a board in with the key that it last used, until it has been given its new one.

So a key can be changed in the bridge's settings first, and the board is not cut off meanwhile. A
name that has left the settings is let in with no key.
"""

import json
import logging
import os
import time
from pathlib import Path

from midge.core.node import Node
from midge.errors import MidgeError
from midge.link.switchboard import Line
from midge_host.bridge.udp import UdpPort

# A board that has had its link for this long has kept its change, and will not go back.
_PROVEN_SECONDS = 60

log = logging.getLogger("midge")


class Keyring:
    def __init__(self, path: Path, node: Node, ports: list[UdpPort]) -> None:
        self._path = path
        self._lines = [
            (name, port.switchboard.lines[name.encode()], key)
            for port in ports
            for name, key in port.keys.items()
        ]
        self._saved = self._load()
        # Each board may have any of these keys.
        self._used = {name: self._saved.get(name, []) for name, _, _ in self._lines}
        self._new_since: dict[Line, float] = {}
        for name, line, key in self._lines:
            for old in set(self._used[name]) - {key}:
                line.accept_also(old)
            if len(line.keys) > 1:
                text = "%s has a new key. Its old one works until `midge deploy` gives it the new"
                log.warning(text, name)
        node.hooks.chores.append(self.note_keys)
        node.hooks.commands["key/retire"] = lambda request: self.retire(request.get("name", str))

    def retire(self, name: str) -> bool:
        """Refuse a board's old keys from now on, and return whether it had any."""
        for each, line, key in self._lines:
            if each == name and len(line.keys) > 1:
                if not _uses_newest(line):
                    raise MidgeError(f"{name} has not come with the bridge's new key yet")
                self._drop_old(name, [key])
                return True
        return False

    def forget(self, name: str) -> None:
        self._drop_old(name, [])

    def _drop_old(self, name: str, kept: list[str]) -> None:
        for each, line, _ in self._lines:
            if each == name:
                del line.keys[1:]
                self._used[name] = kept
        self._save()

    def note_keys(self) -> None:
        """Save which keys the boards are using, and drop the old ones that they have outgrown."""
        now = time.monotonic()
        for name, line, key in self._lines:
            if not _uses_newest(line):
                self._new_since.pop(line, None)
            elif key not in self._used[name]:
                self._used[name] = [*self._used[name], key]
            elif (
                len(line.keys) > 1 and now - self._new_since.setdefault(line, now) > _PROVEN_SECONDS
            ):
                self._drop_old(name, [key])
        self._save()

    def _load(self) -> dict[str, list[str]]:
        try:
            return dict(json.loads(self._path.read_bytes())) if self._path.exists() else {}
        except OSError, ValueError, TypeError:
            log.warning("cannot read %s; only the keys in the settings work", self._path)
            return {}

    def _save(self) -> None:
        used = {name: keys for name, keys in self._used.items() if keys}
        if used == self._saved or not self._lines:  # `midge pull` may run with no links at all.
            return
        self._saved, fresh = used, self._path.with_suffix(".new")
        try:
            with open(fresh, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                json.dump(used, file)
                file.flush()
                os.fsync(file.fileno())
            fresh.replace(self._path)
        except OSError as error:
            log.warning("cannot write %s: %s", self._path, error.strerror)


def _uses_newest(line: Line) -> bool:
    return line.up and line.secret == line.keys[0][0]
