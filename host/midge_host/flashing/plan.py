"""Works out which files a board should hold, and what has to change to get there.

The settings file goes first and returns last. A board that lost its cable halfway
therefore never starts a broker from a mixture of two versions.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from posixpath import dirname

from midge_host.build import firmware
from midge_host.build.application import compile_application
from midge_host.common.paths import FIRMWARE
from midge_host.flashing.modules import reachable
from midge_host.settings import NodeSettings
from midge_host.settings.certificates import with_certificates_moved

MAIN = "/main.py"
SETTINGS = "/midge.json"
APPLICATION = "/lib/midge_app"
CERTIFICATES = "/midge-tls"
_BLOCK_BYTES = 4096
_FOLDER_BLOCKS = 4  # A folder takes a pair of blocks, which statvfs counts twice.
FOLDERS = ("/lib/midge", APPLICATION, CERTIFICATES)
_DEPLOY = "/midge-change.plan"  # Left in place, it would have the next start undo this work.
MANAGED = (*FOLDERS, SETTINGS, MAIN, _DEPLOY)  # Nothing else on a board is ever touched.


@dataclass(frozen=True)
class Plan:
    remove: list[str]
    copy: dict[str, bytes]  # in the order of copying
    unchanged: int
    main_becomes: str | None  # the new name of the user's own main.py

    def growth_bytes(self, present: dict[str, str]) -> int:
        """Return the flash that new files and folders take, and a block for a file to grow by."""
        added = self.copy.keys() - present.keys()
        folders = set(map(dirname, added)) - set(map(dirname, present))
        blocks = sum(len(self.copy[path]) // _BLOCK_BYTES + 1 for path in added)
        staying = (present.keys() - self.remove) | self.copy.keys()
        emptied = set(map(dirname, present)) - set(map(dirname, staying))
        blocks += _FOLDER_BLOCKS * (len(folders) - len(emptied))
        return (blocks + bool(self.copy)) * _BLOCK_BYTES


def application_files(app: Path | None, architecture: str) -> dict[str, bytes]:
    modules = compile_application(app, architecture) if app else {}
    return {f"{APPLICATION}/{name}": code for name, code in modules.items()}


def package_files(
    architecture: str, settings: NodeSettings | None = None, application: Iterable[bytes] = ()
) -> dict[str, bytes]:
    """Return the modules that these settings and that application can load; without them, all."""
    folder = firmware.build(architecture)
    package = {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in sorted(folder.glob("midge/**/*.mpy"))
    }
    if settings:
        package = reachable(package, settings, application)
    return {f"/lib/{path}": code for path, code in package.items()}


def start_files(settings: NodeSettings) -> dict[str, bytes]:
    """Return main.py, the settings, and the certificates that they name."""
    files = {MAIN: (FIRMWARE / "main.py").read_bytes()}

    def put(name: str, content: bytes) -> str:
        files[f"{CERTIFICATES}/{name}"] = content
        return f"{CERTIFICATES}/{name}"

    files[SETTINGS] = settings_file(with_certificates_moved(settings, put))
    return files


def settings_file(settings: NodeSettings) -> bytes:
    return json.dumps(settings, separators=(",", ":"), ensure_ascii=False).encode()


def compare(
    wanted: dict[str, bytes],
    present: dict[str, str],
    keep_app: bool,
    main_becomes: str | None = None,
) -> Plan:
    """present holds the SHA-256 of each managed file on the board."""
    copy = {
        path: content
        for path, content in wanted.items()
        if present.get(path) != hashlib.sha256(content).hexdigest()
    }
    kept = (MAIN, APPLICATION) if keep_app else (MAIN,)
    # What is to be replaced goes first too, so that an upgrade needs no room for two copies.
    current = (wanted.keys() - copy.keys()) | {SETTINGS}
    remove = sorted(path for path in present if path not in current and not path.startswith(kept))
    if remove or copy.keys() - {SETTINGS}:
        copy.pop(SETTINGS, None)
        copy[SETTINGS] = wanted[SETTINGS]
        remove = [SETTINGS] * (SETTINGS in present) + remove
    return Plan(remove, copy, len(wanted) - len(copy), main_becomes)
