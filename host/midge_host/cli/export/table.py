"""A CSV or JSON Lines file of messages, from which every topic and payload reads back exactly."""

import base64
import csv
import io
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import unquote

from midge.message import Message
from midge.store.folder import sync_folder
from midge_host.cli.export import cells
from midge_host.common.errors import CommandError

_HEADER = "time,origin,topic,payload,encoding,qos,retain,boot,uptime,seq,estimated"
COLUMNS = _HEADER.split(",")
_ESCAPABLE = "origin", "topic", "payload"


class Row:
    """A row that has been read back."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        decode = unquote if fields.get("encoding") == "percent" else str
        self.origin, self.topic, self.payload = (decode(fields.get(k) or "") for k in _ESCAPABLE)
        self.boot = str(fields.get("boot"))
        uptime = str(fields.get("uptime"))
        self.uptime = int(uptime) if uptime.isdecimal() else None
        self.time = datetime.fromisoformat(fields["time"]) if fields.get("time") else None
        if self.time and not self.time.tzinfo:
            raise ValueError
        self.is_estimated = str(fields.get("estimated")).lower() == "true"

    def set_estimate(self, time: datetime) -> None:
        self.fields |= {"time": f"{time:%Y-%m-%dT%H:%M:%SZ}", "estimated": True}


def read_rows(path: Path, is_csv: bool) -> Iterator[Row]:
    """Yield the rows, except for those that a crash cut short, which the file has again."""
    for entry in _entries(path, is_csv):
        if isinstance(entry, Row):
            yield entry


def rewrite_rows(path: Path, is_csv: bool, change: Callable[[Row], Row]) -> None:
    """Pass every row through a function. A crash leaves the old file or the new one."""
    with replacing(path, "utf-8-sig" if is_csv else "utf-8") as file:
        writer = csv.writer(file)
        writer.writerows([COLUMNS] * is_csv)
        for entry in _entries(path, is_csv):
            if not isinstance(entry, Row):
                writer.writerow(entry) if is_csv else file.writelines(entry)
            elif is_csv:
                writer.writerow(map(change(entry).fields.get, COLUMNS))
            else:
                file.write(json.dumps(change(entry).fields) + "\n")


@contextmanager
def replacing(path: Path, encoding: str) -> Iterator[TextIO]:
    path = path.resolve()
    draft = path.with_name(path.name + ".new")
    try:
        with draft.open("w", encoding=encoding, newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
        sync_folder(str(path.parent))
    finally:
        draft.unlink(missing_ok=True)


def _entries(path: Path, is_csv: bool) -> Iterator[Row | list[str]]:
    """Yield each whole row, and anything else as its cells or its line."""
    csv.field_size_limit(1 << 30)
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines: Iterator[list[str]] = csv.reader(file) if is_csv else ([line] for line in file)
        for number, parts in enumerate(lines, 1):
            if is_csv and number == 1:
                continue
            fields = _fields_of(parts, is_csv)
            try:
                yield Row(fields) if fields else parts
            except ValueError:
                text = f"{path}, row {number}: a program has changed the form of the time"
                raise CommandError(text + "; it must be like 2027-01-04T16:30:00Z") from None


def _fields_of(parts: list[str], is_csv: bool) -> dict[str, Any] | None:
    if is_csv:
        return dict(zip(COLUMNS, parts, strict=False)) if len(parts) >= len(COLUMNS) - 1 else None
    try:
        fields = json.loads(parts[0])
    except ValueError, RecursionError:
        return None
    return fields if isinstance(fields, dict) else None


def _csv_line(row: dict[str, object], payload: bytes, columns: list[str]) -> str:
    row |= {"payload": payload.decode(errors="surrogateescape"), "encoding": "text"}
    if not all(cells.is_plain(str(row[name])) for name in _ESCAPABLE):
        row |= {name: cells.escaped(str(row[name])) for name in _ESCAPABLE} | {
            "encoding": "percent"
        }
    line = io.StringIO()
    csv.DictWriter(line, columns).writerow(row)
    return line.getvalue()


def _json_line(row: dict[str, object], payload: bytes) -> str:
    try:
        row |= {"payload": payload.decode(), "encoding": "text"}
    except UnicodeDecodeError:
        row |= {"payload": base64.b64encode(payload).decode(), "encoding": "base64"}
    return json.dumps({name: row.get(name) for name in COLUMNS}) + "\n"


class Table:
    """Appends to the file."""

    def __init__(self, path: Path, is_csv: bool) -> None:
        self.undated = 0
        self._is_csv = is_csv
        self._columns = COLUMNS
        self._file = path.open("a+b")
        try:
            self._prepare(path)
        except BaseException:
            self._file.close()
            raise

    def _prepare(self, path: Path) -> None:
        file = self._file
        file.seek(0)
        first = file.readline(1024).removeprefix(b"\xef\xbb\xbf").rstrip()
        if not file.tell():
            # Without the byte order mark, Excel takes UTF-8 for the local code page.
            file.write(b"\xef\xbb\xbf" + _HEADER.encode() + b"\r\n" if self._is_csv else b"")
            self.sync()
            sync_folder(str(path.absolute().parent))
            return
        # A file may lack the last column, which stays empty until its rows are dated.
        self._columns = first.decode(errors="replace").split(",")
        if not (self._columns in (COLUMNS, COLUMNS[:-1]) if self._is_csv else first[:1] == b"{"):
            kind = "CSV with our columns" if self._is_csv else "JSON Lines"
            raise CommandError(f"{path} exists and is not {kind}; choose another file")
        # A row that a crash cut short was not acknowledged, and comes again. It must not swallow
        # the next one.
        file.seek(-1, os.SEEK_END)
        if file.read(1) != b"\n":
            file.seek(0)
            quotes = sum(block.count(b'"') for block in iter(partial(file.read, 1 << 20), b""))
            file.write(b'"' * (quotes % 2) + b"\r\n" if self._is_csv else b"\n")

    def append(self, message: Message, stamp: dict[str, str]) -> None:
        row: dict[str, object] = {
            name: int(value) if name in ("uptime", "seq") else value
            for name, value in stamp.items()
        }
        row |= {"topic": message.topic.decode(), "qos": message.qos, "retain": message.retain}
        payload = bytes(message.payload)
        line = _csv_line(row, payload, self._columns) if self._is_csv else _json_line(row, payload)
        self._file.write(line.encode())
        self.undated += "time" not in row

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
