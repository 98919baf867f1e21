"""The archive: a line that names its format, a SHA-256, and then compressed CBOR.

It is never unpacked on this computer. Its paths are a board's, and only those of Midge's own files.
"""

import hashlib
import json
import os
import re
import tempfile
import zlib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import cbor2
from pydantic import BaseModel, Field, field_validator

from midge.core.kinds import RESTORE
from midge.errors import MidgeError
from midge.settings import normalise
from midge_host.common.errors import CommandError
from midge_host.flashing import plan
from midge_host.settings import NodeSettings

_MAGIC = b"Midge backup "
_HEAD = _MAGIC + b"1\n"
_DIGEST_BYTES = 32
_PATH = re.compile(
    rf"{re.escape(plan.SETTINGS)}|({plan.APPLICATION}|{plan.CERTIFICATES})(/\w[\w.-]*)+"
)

Byte = Annotated[int, Field(ge=0, lt=1 << 8)]
Word = Annotated[int, Field(ge=0, lt=1 << 32)]
Number = Annotated[int, Field(ge=0, lt=1 << 48)]


class Row(NamedTuple):
    """A message, in the order of fields that board/contents.py has."""

    seq: Number  # its place in the store that it was read from
    number: Number  # the one that it was first stored under
    boot: Word
    uptime: Word
    date: Word
    topic: Annotated[bytes, Field(min_length=1)]
    qos: Annotated[int, Field(ge=0, le=2)]
    retain: bool
    is_kept: bool  # It sets or clears its topic's retained value.
    properties: bytes
    expiry: Annotated[int, Field(ge=-1, lt=1 << 32)]
    stamp: Annotated[bytes, Field(max_length=255)]
    targets: list[tuple[Word, Byte]]  # backlogs' ids, with the options for delivery
    size: Word
    payload: bytes


class Backlog(BaseModel):
    id: Word
    kind: Annotated[bytes, Field(min_length=1, max_length=1)]
    name: bytes
    settings: bytes
    marks: list[Number]
    filters: list[tuple[bytes, Byte, Word]]


class Contents(BaseModel):
    """What a store holds."""

    lineage: Word  # A parent that knows this boot id has known the board.
    last: Number
    backlogs: list[Backlog]
    rows: list[Row]

    def identity(self) -> bytes:
        """Return the name that the store got at its first backup, or nothing."""
        own = (each for each in self.backlogs if each.kind == RESTORE and not each.name)
        return next((each.settings for each in own), b"")

    def summary(self) -> str:
        retained = sum(row.is_kept and row.size > 0 for row in self.rows)
        waiting = sum(bool(row.targets) for row in self.rows)
        return f"retained values: {retained:,}, waiting messages: {waiting:,}"


class Archive(BaseModel):
    name: str
    machine: str
    mpy: int
    files: dict[str, bytes]
    contents: Contents

    @field_validator("files")
    @classmethod
    def _check_files(cls, files: dict[str, bytes]) -> dict[str, bytes]:
        if not all(map(_PATH.fullmatch, files)):
            raise ValueError("it names a file that is not one of Midge's")
        settings = json.loads(files.get(plan.SETTINGS, b"null"))
        if not isinstance(settings, dict):
            raise ValueError("it has no settings")
        return files

    def settings(self) -> NodeSettings:
        return normalise(json.loads(self.files[plan.SETTINGS]))


def write(path: Path, archive: Archive) -> None:
    """Only its owner can read the file. An earlier one stays until this one is whole."""
    body = zlib.compress(cbor2.dumps(archive.model_dump()))
    with tempfile.TemporaryDirectory(dir=path.absolute().parent) as folder:
        descriptor, draft = tempfile.mkstemp(dir=folder)
        with open(descriptor, "wb") as file:
            file.write(_HEAD + hashlib.sha256(body).digest() + body)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)


def is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def read(path: Path) -> Archive:
    if not is_archive(path):
        raise CommandError(f"{path} is not an archive that `midge backup` made")
    data = path.read_bytes()
    if not (data.startswith(_HEAD) or _HEAD.startswith(data)):
        raise CommandError(f"{path} comes from a later Midge; upgrade this one")
    digest, body = data[len(_HEAD) :][:_DIGEST_BYTES], data[len(_HEAD) + _DIGEST_BYTES :]
    if hashlib.sha256(body).digest() != digest:
        raise CommandError(f"{path} is damaged or incomplete, as its checksum is wrong")
    try:
        fields: Any = cbor2.loads(zlib.decompress(body))
        archive = Archive.model_validate(fields)
        if not (archive.settings() and archive.contents.identity()):
            raise ValueError
    except ValueError, zlib.error, cbor2.CBORError, MidgeError:
        raise CommandError(f"{path} has a right checksum, but holds no board's backup") from None
    return archive
