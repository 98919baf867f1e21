"""Small operations on a board's files, each of which takes little heap."""

import os
from binascii import hexlify
from hashlib import sha256

from midge.compat import const

_FOLDER_MODE = const(0x4000)
_PIECE_BYTES = const(256)


def size_of(path: str) -> int | None:
    """Return a file's size, -1 for a folder, or None if there is neither."""
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return -1 if facts[0] & _FOLDER_MODE else facts[6]


def exists(path: str) -> bool:
    return size_of(path) is not None


def read_text(path: str) -> str:
    """Return "" if there is no such file."""
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""


def write_text(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def digest_of(path: str) -> str:
    digest = sha256()
    with open(path, "rb") as file:
        while piece := file.read(_PIECE_BYTES):
            digest.update(piece)
    return hexlify(digest.digest()).decode()


def make_parents(root: str, path: str) -> None:
    for name in path.split("/")[1:-1]:
        root += "/" + name
        if not exists(root):
            os.mkdir(root)


def remove_empty_parents(root: str, path: str) -> None:
    """An empty folder takes two blocks, and would be imported as a package."""
    while path := path.rpartition("/")[0]:
        try:
            os.rmdir(root + path)
        except OSError:
            return
