"""Folders that are built once for each user, and appear whole or not at all."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from midge_host.common.paths import CACHE


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """Return the cache folder `name`. If it is missing, `build` first fills an empty folder.

    That folder is then renamed, so nothing in it may depend on its own path.
    """
    folder = CACHE / name
    if not folder.exists():
        from filelock import FileLock  # It is slow to import.

        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            if not folder.exists():
                draft = Path(scratch, "draft")
                draft.mkdir()
                build(draft)
                draft.rename(folder)
    return folder
