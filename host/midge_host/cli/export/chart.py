"""A table that a spreadsheet can chart: a row for each time, a column for each topic or field."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path

from midge_host.cli.export import cells
from midge_host.cli.export.table import Row, replacing
from midge_host.common.errors import CommandError

_TIME = "time (UTC)"
_COLUMNS_MAX = 16_382  # With the time and its mark, this fills a spreadsheet.
_DEPTH_MAX = 8  # Deeper JSON stays whole in one cell.

Column = tuple[str, str]  # It is an origin, and a topic with the path of a field.


def check_replaceable(path: Path) -> None:
    if path.exists():
        with path.open("rb") as file:
            if _TIME.encode() not in file.read(len(_TIME) + 4):
                raise CommandError(f"{path} exists and is no chart of ours; choose another file")


def write_chart(rows: Iterable[Row], path: Path) -> int:
    """Replace the file, and return how many rows were left out because they have no time."""
    moments: dict[tuple[datetime, bool], list[dict[Column, str]]] = {}
    columns: dict[Column, None] = {}
    undated = 0
    for row in rows:
        if row.topic.startswith("$"):
            continue
        if not row.time:
            undated += 1
            continue
        values = {(row.origin, name): text for name, text in _values(row.topic, row.payload)}
        columns |= dict.fromkeys(values)
        if len(columns) > _COLUMNS_MAX:
            raise CommandError(f"{path} would have more columns than a spreadsheet's 16,384")
        lines = moments.setdefault((row.time, row.is_estimated), [{}])
        if not lines[-1].keys().isdisjoint(values):  # A second value within one second.
            lines.append({})
        lines[-1] |= values

    order = sorted(columns, key=lambda column: column[::-1])
    has_estimates = any(is_estimated for _, is_estimated in moments)
    with replacing(path, "utf-8-sig") as file:
        writer = csv.writer(file)
        writer.writerow([_TIME, *_headings(order), *["estimated"] * has_estimates])
        for (time, is_estimated), lines in sorted(moments.items(), key=lambda item: item[0]):
            for line in lines:
                texts = [_cell(line[column]) if column in line else "" for column in order]
                mark = ["yes" if is_estimated else ""] * has_estimates
                writer.writerow([f"{time:%Y-%m-%d %H:%M:%S}", *texts, *mark])
    return undated


def _values(topic: str, payload: str) -> Iterator[tuple[str, str]]:
    try:
        # Numbers stay as they were written, so that 21.50 loses nothing.
        value = json.loads(payload, parse_int=str, parse_float=str, parse_constant=str)
    except ValueError, RecursionError:
        value = payload
    return _fields(topic, value, _DEPTH_MAX)


def _fields(name: str, value: object, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list) and depth:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _fields(f"{name}.{key}", item, depth - 1)
    elif isinstance(value, bool):
        yield name, str(int(value))
    elif value is not None:
        yield name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _headings(columns: list[Column]) -> list[str]:
    """Name the origin only where several have the same topic."""
    uses = Counter(name for _, name in columns)
    return [_cell(f"{origin}: {name}" if uses[name] > 1 else name) for origin, name in columns]


def _cell(text: str) -> str:
    text = text.encode(errors="replace").decode().strip()  # JSON can hold half a character.
    return text if cells.is_plain(text) else cells.escaped(text)
