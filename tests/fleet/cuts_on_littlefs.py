"""Cuts the power at every program and erase of a change, under real littlefs on the unix port.

A cut tears the operation. Each start that follows one is itself cut, at each of its operations.
"""

import json
import os
import sys
from binascii import hexlify
from hashlib import sha256

from midge import launch
from midge.board import change, files
from tools.flash.littlefs import Board

port, ending, tears = sys.argv[1], sys.argv[2], int(sys.argv[3])
BLOCKS = 32
OTHERS = {"/main.py": b"boot()\n", "/midge-store/00000.seg": b"s" * 4096}
BEFORE = {
    "/midge.json": b"old settings " * 50,
    "/lib/midge_app/midge_app.mpy": b"old application " * 20,
    "/lib/midge_app/gone/__init__.mpy": b"old package",
}
AFTER = {
    "/midge.json": b"new settings " * 10,
    "/lib/midge_app/midge_app.mpy": b"new application " * 280,
    "/lib/midge_app/added/__init__.mpy": b"",
}


def digest(data):
    return hexlify(sha256(data).digest()).decode()


def contents(folder=""):
    """An empty folder counts, as it would be imported."""
    found = {}
    for name in os.listdir(folder or "/"):
        path = folder + "/" + name
        if files.size_of(path) >= 0:
            with open(path, "rb") as file:
                found[path] = file.read()
        elif name != "computer":
            found.update(contents(path) or {path: None})
    return found


def visible():
    ours = ("/midge-change.", "/midge-undone.")
    return {path: data for path, data in contents().items() if not path.startswith(ours)}


def deploy():
    rows = [[path, digest(AFTER[path])] for path in AFTER]
    rows += [[path, None] for path in BEFORE if path not in AFTER]
    plan = json.dumps({"files": rows}).encode()
    change.begin("")
    for number, data in enumerate([plan] + list(AFTER.values())):  # noqa: RUF005 (MicroPython)
        for offset in range(0, len(data) or 1, 1024):
            change.stage("", number, offset, data[offset : offset + 1024])
    change.schedule("", digest(plan))


def start():
    launch.swap_files(launch.Board())


def cut_each_operation(image, work, check, tears):
    """Return the number of cuts."""
    board, images = Board(port, BLOCKS, image), []
    with board:
        board.flash.watcher = lambda address, data: images.append(
            (board.flash.snapshot(), address, data)
        )
        work()
    for number, (before, address, data) in enumerate(images):
        if check is check_cut:  # A cut between two operations tears neither.
            states.append(check_start(before))
        for tear in range(tears):
            check(Board(port, BLOCKS, before).flash.torn(address, data, number * tears + tear))
    check(board.flash.snapshot())
    return len(images) * tears


def check_start(image):
    with Board(port, BLOCKS, image):
        start()
        found, is_on_trial = visible(), change.is_on_trial("")
        assert found in (old, new), sorted(found)
        state = "trial" if is_on_trial else "old" if found == old else "new"
        assert found == new or not is_on_trial
        start()
        assert visible() == (new if state == "new" else old), state
        assert not change.is_on_trial("")
        assert state != "new" or not any("midge-change" in path for path in contents())
    return state


def check_cut(image):
    global cuts
    states.append(check_start(image))
    cuts += cut_each_operation(image, start, check_start, 1)


def whole_change():
    deploy()
    start()
    if ending == "kept":
        change.keep("")
    else:
        start()


old, new = dict(OTHERS), dict(OTHERS)
old.update(BEFORE)
new.update(AFTER)
states, cuts = [], 0
first = Board(port, BLOCKS)
with first:
    for path, data in old.items():
        files.make_parents("", path)
        with open(path, "wb") as file:
            file.write(data)
more = cut_each_operation(first.flash.snapshot(), whole_change, check_cut, tears)
assert "trial" in states and states[-1] == ("new" if ending == "kept" else "old")
assert ending == "kept" or "new" not in states
print(cuts + more, "cuts")
