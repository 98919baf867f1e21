"""Replaces several of a board's files at once: after any power cut it has all or none of them.

The new files are staged beside the old ones, and the next start swaps them. They are then on trial.
Any start after that swaps them back, unless the change has been kept. So a crash, a hang and a
power cut need no handling of their own. Each step is one rename, which littlefs makes atomic.

    midge-change.new.N  The Nth file of the change. Number 0 is the draft of the plan.
    midge-change.plan   The change is due. Removing this file keeps it.
    midge-change.tried  The swap has begun. The file holds the reason, once the trial has failed.
    midge-change.old.N  What the Nth file has replaced.
    midge-change.none.N It has replaced nothing.
"""

import json
import os

from midge.board import files
from midge.compat import Any, const
from midge.errors import MidgeError

_PREFIX = const("/midge-change.")
_PLAN = const("/midge-change.plan")  # launch.py looks for this name and the next.
_TRIED = const("/midge-change.tried")
_UNDONE = const("/midge-undone.txt")  # why the last change was rolled back
# A cut rename hides the next name in its folder (see launch.py), which must never be main.py.
_OURS = const(("/midge", "/lib/midge"))
_CUT_SHORT = const("the board hung, restarted or lost power before the change was kept")


def begin(root: str) -> None:
    """Drop whatever an earlier change has staged."""
    if is_on_trial(root):
        raise MidgeError("an earlier change is still on trial; try again when that has ended")
    for name in (_PLAN, _UNDONE):
        if files.exists(root + name):
            os.remove(root + name)
    _clear(root)


def stage(root: str, number: int, offset: int, data: bytes) -> int:
    """Add a piece if it is the next one of that file, and return the file's size."""
    if files.exists(root + _PLAN):
        raise MidgeError("another change is under way")
    path = _name(root, "new", number)
    size = (files.size_of(path) or 0) if offset else 0
    if size == offset:
        with open(path, "ab" if offset else "wb") as file:
            size += file.write(data)
    return size


def schedule(root: str, digest: str) -> None:
    """Check the plan and each staged file by its SHA-256, and make the change due."""
    draft = _name(root, "new", 0)
    _check(draft, digest)
    for number, (path, expected) in enumerate(_load(draft)["files"], 1):
        is_ours = any(map(check_path(path).startswith, _OURS)) and not path.startswith(_PREFIX)
        if not is_ours or files.size_of(root + path) == -1:
            raise MidgeError("%r cannot be replaced" % path)
        if expected:
            _check(_name(root, "new", number), expected)
    os.rename(draft, root + _PLAN)


def check_path(path: str) -> str:
    if not path.startswith("/") or ".." in path.split("/"):
        raise MidgeError("%r is not a path on the board" % path)
    return path


def at_start(root: str) -> None:
    """Swap in a change that is due, or roll back one that has had its trial."""
    if not files.exists(root + _PLAN):
        return _clear(root)  # The power failed just after the change was kept.
    rows = plan(root)["files"]
    if not is_on_trial(root):
        try:
            files.write_text(root + _TRIED, "")
            return _swap(root, rows)
        except OSError as error:
            fail(root, "its files could not be put in place: %s" % error)
    _swap_back(root, rows)
    reason = files.read_text(root + _TRIED) or files.read_text(root + "/midge-crash.new")
    try:
        files.write_text(root + _UNDONE, reason or _CUT_SHORT)
    except OSError:
        pass  # A full flash must not keep the board from starting.
    keep(root)


def plan(root: str) -> dict[str, Any]:
    return _load(root + _PLAN)


def is_on_trial(root: str) -> bool:
    return files.exists(root + _TRIED) and files.exists(root + _PLAN)


def why_undone(root: str) -> str:
    return files.read_text(root + _UNDONE)


def keep(root: str) -> None:
    """Keep the files as they are now."""
    os.remove(root + _PLAN)
    _clear(root)


def fail(root: str, reason: str) -> None:
    """Note why the next start will roll the change back."""
    try:
        files.write_text(root + _TRIED, reason)
    except OSError:
        pass


def _swap(root: str, rows: list[Any]) -> None:
    for number, (path, digest) in enumerate(rows, 1):
        if files.exists(root + path):
            os.rename(root + path, _name(root, "old", number))
        else:
            files.write_text(_name(root, "none", number), "")
        if digest:
            files.make_parents(root, path)
            os.rename(_name(root, "new", number), root + path)
        files.remove_empty_parents(root, path)


def _swap_back(root: str, rows: list[Any]) -> None:
    """Undo as much as has been done. This is safe to repeat."""
    for number, (path, _) in enumerate(rows, 1):
        if files.exists(_name(root, "old", number)):
            files.make_parents(root, path)
            os.rename(_name(root, "old", number), root + path)
        elif files.exists(_name(root, "none", number)) and files.exists(root + path):
            os.remove(root + path)
        files.remove_empty_parents(root, path)


def _clear(root: str) -> None:
    """The file that makes a start come here goes last."""
    names = ["/" + name for name in os.listdir(root or "/")]
    for name in sorted(names, key=lambda name: name == _TRIED):
        if name.startswith(_PREFIX):
            os.remove(root + name)


def _check(path: str, digest: str) -> None:
    if not files.exists(path) or files.digest_of(path) != digest:
        raise MidgeError("a file did not arrive whole; is another deploy running?")


def _load(path: str) -> dict[str, Any]:
    with open(path) as file:
        content: dict[str, Any] = json.load(file)
    return content


def _name(root: str, age: str, number: int) -> str:
    return "%s%s%s.%d" % (root, _PREFIX, age, number)
