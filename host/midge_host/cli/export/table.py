"""A CSV or JSON Lines file of messages, which is only ever appended to.

Every topic and payload can be read back exactly, and no cell is one that a spreadsheet would run.
"""

import base64
import csv
import io
import json
import os
import re
from functools import partial
from pathlib import Path
from urllib.parse import quote

from midge.message import Message
from midge.store.folder import sync_folder
from midge_host.common.errors import CommandError

COLUMNS = (
    "time",
    "origin",
    "topic",
    "payload",
    "encoding",
    "qos",
    "retain",
    "boot",
    "uptime",
    "seq",
)

_HEADER = ",".join(COLUMNS).encode()
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
# Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
_FORMULA = re.compile(r"(^|;)[\s\"']*+[=+\-@\uff1d\uff0b\uff0d\uff20]")
_LEFT_ALONE = " !#$&()*,/:<>?[]^{|}"


def _is_plain(text: str) -> bool:
    return text.isprintable() and (not _FORMULA.search(text) or bool(_NUMBER.fullmatch(text)))


def _percent(data: bytes) -> str:
    return re.sub(r"^( *)-", r"\1%2D", quote(data, _LEFT_ALONE))


def _text(payload: bytes) -> str | None:
    try:
        return payload.decode()
    except UnicodeDecodeError:
        return None


def _csv_line(row: dict[str, object], payload: bytes) -> str:
    text, topic, origin = _text(payload), str(row["topic"]), str(row["origin"])
    if text is not None and all(map(_is_plain, (text, topic, origin))):
        row |= {"payload": text, "encoding": "text"}
    else:
        cells = {"payload": payload, "topic": topic.encode(), "origin": origin.encode()}
        row |= {name: _percent(data) for name, data in cells.items()} | {"encoding": "percent"}
    line = io.StringIO()
    csv.DictWriter(line, COLUMNS).writerow(row)
    return line.getvalue()


def _json_line(row: dict[str, object], payload: bytes) -> str:
    if (text := _text(payload)) is not None:
        row |= {"payload": text, "encoding": "text"}
    else:
        row |= {"payload": base64.b64encode(payload).decode(), "encoding": "base64"}
    return json.dumps({name: row.get(name) for name in COLUMNS}) + "\n"


class Table:
    def __init__(self, path: Path, is_csv: bool) -> None:
        self._is_csv = is_csv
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
            file.write(b"\xef\xbb\xbf" + _HEADER + b"\r\n" if self._is_csv else b"")
            self.sync()
            sync_folder(str(path.absolute().parent))
            return
        if not (first == _HEADER if self._is_csv else first.startswith(b"{")):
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
        line = _csv_line if self._is_csv else _json_line
        self._file.write(line(row, bytes(message.payload)).encode())

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
