"""Estimates the times of rows that a board recorded before it lost power, and its clock with it.

Such a row has its boot id and uptime. So the time at which the recording ended dates all of them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import dropwhile, takewhile

from midge_host.cli.export.table import Row


@dataclass
class _Boot:
    last_uptime: int = 0
    started: datetime | None = None
    is_estimated: bool = False


class Dating:
    """For each origin, dates the newest boots in a row that have no time."""

    def __init__(self, rows: Iterable[Row], ended: datetime, corrects: bool) -> None:
        """With `corrects`, an origin that has no undated boot gets its newest estimate redone."""
        self.count = 0
        self.restarts = 0  # These are taken to have lasted no time.
        self._starts: dict[tuple[str, str], datetime] = {}
        for origin, boots in _boots_by_origin(rows).items():
            redoes = corrects and all(boot.started for boot in boots.values())
            self._estimate(origin, boots, ended, redoes)

    def apply(self, row: Row) -> Row:
        started = self._starts.get((row.origin, row.boot))
        if started and row.uptime is not None and (row.is_estimated or not row.time):
            row.set_estimate(started + timedelta(seconds=row.uptime))
            self.count += 1
        return row

    def _estimate(self, origin: str, boots: dict[str, _Boot], end: datetime, redoes: bool) -> None:
        def is_open(name: str) -> bool:
            return not boots[name].started or (redoes and boots[name].is_estimated)

        newest_first = list(reversed(boots))
        run = list(takewhile(is_open, dropwhile(lambda name: not is_open(name), newest_first)))
        # The recording cannot have ended after the board's next known start.
        later = takewhile(lambda name: not is_open(name), newest_first)
        end = min([end, *filter(None, (boots[name].started for name in later))])
        for name in run:
            end = self._starts[origin, name] = end - timedelta(seconds=boots[name].last_uptime)
        self.restarts += max(0, len(run) - 1)
        for name, boot in boots.items():
            if boot.started and not boot.is_estimated:  # It may have undated rows too.
                self._starts[origin, name] = boot.started


def _boots_by_origin(rows: Iterable[Row]) -> dict[str, dict[str, _Boot]]:
    origins: dict[str, dict[str, _Boot]] = {}
    for row in rows:
        if row.uptime is not None:
            boot = origins.setdefault(row.origin, {}).setdefault(row.boot, _Boot())
            boot.last_uptime = max(boot.last_uptime, row.uptime)
            if row.time and not boot.started:
                boot.started = row.time - timedelta(seconds=row.uptime)
                boot.is_estimated = row.is_estimated
    return origins


def read_moment(text: str) -> datetime:
    """Read `now`, or a time such as 2027-01-04 16:30, which is local unless it names a zone."""
    now = datetime.now(UTC).replace(microsecond=0)
    if text == "now":
        return now
    try:
        moment = datetime.fromisoformat(text).astimezone(UTC)
    except ValueError, OverflowError:
        raise ValueError('write now, or a time such as "2027-01-04 16:30"') from None
    if not datetime(2020, 1, 1, tzinfo=UTC) <= moment <= now + timedelta(minutes=1):
        raise ValueError("that time is in the future, or before 2020")
    return moment
