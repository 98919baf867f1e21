"""A simulated board's files, which lie in the folder `board` of its store."""

import hashlib
import json
import shutil
from pathlib import Path

from midge.store.mount import try_lock
from midge_host.common.errors import CommandError
from midge_host.flashing import plan
from midge_host.settings import NodeSettings


def install(store: Path, settings: NodeSettings, app: Path | None, architecture: str) -> Path:
    """Return the folder, with the files in it as `midge flash` would leave them.

    The same settings and application as last time stand for a power cut. They change nothing, so
    what `midge deploy` has put there since stays.
    """
    files = plan.application_files(app, architecture) | plan.start_files(settings)
    del files[plan.MAIN]
    digest = hashlib.sha256(json.dumps({path: files[path].hex() for path in files}).encode())
    root = store / "board"
    stamp = root / "installed"
    try:
        store.mkdir(0o700, parents=True, exist_ok=True)
        root.mkdir(0o700, exist_ok=True)  # The settings hold secrets.
    except OSError as error:
        cause = "it is not a folder" if store.is_file() else error.strerror
        raise CommandError(f"cannot open the store {store}: {cause}") from None
    with (store / "lock").open("ab") as lock:
        if not try_lock(lock.fileno()):
            raise CommandError(f"the store {store} is already in use by another broker")
        if not (stamp.exists() and stamp.read_bytes() == digest.digest()):
            shutil.rmtree(root)
            root.mkdir(0o700)
            for path, content in files.items():
                (file := root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
            stamp.write_bytes(digest.digest())
    return root
