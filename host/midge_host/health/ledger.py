"""What a bridge keeps on disk about its boards' losses, so that a board's silence hides none.

It holds the last report of each board that has any. It also holds what the owner has seen while a
board was out of reach, and takes that off the board's later reports.
"""

import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from pydantic import TypeAdapter

from midge.errors import MidgeError
from midge_host.health.report import Loss, Report

log = logging.getLogger("midge")


class _Entry(TypedDict):
    report: Report
    heard: float  # Unix time
    seen: list[Loss]


REPORT = TypeAdapter(Report)
_FILE = TypeAdapter(dict[str, _Entry])


def _includes(loss: Loss, seen: Loss) -> bool:
    """Once a board has been told that a loss was seen, its next one has a later start."""
    is_same = (loss["kind"], loss["name"]) == (seen["kind"], seen["name"])
    return is_same and loss["since"] == seen["since"] and loss["count"] >= seen["count"]


def _is_whole(report: Report) -> bool:
    return report["lost"] == sum(loss["count"] for loss in report.get("losses", []))


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: dict[str, _Entry] = {}
        try:
            self._entries = _FILE.validate_json(path.read_bytes()) if path.exists() else {}
        except OSError, ValueError:
            log.warning("cannot read %s; each board will report its losses again", path)

    def reports(self) -> Iterator[tuple[Report, float]]:
        """Yield each report with its age in seconds."""
        for entry in self._entries.values():
            yield entry["report"], max(0, time.time() - entry["heard"])

    def note(self, report: Report) -> None:
        name = report["name"]
        if not report.get("lost"):
            return self.forget(name)
        before = self._entries.get(name)
        losses = report.get("losses", [])
        seen = [
            earlier
            for earlier in (before["seen"] if before else [])
            if any(_includes(loss, earlier) for loss in losses) or not _is_whole(report)
        ]
        self._entries[name] = _Entry(report=report, heard=time.time(), seen=seen)
        if not before or before["report"].get("losses") != losses:
            self._save()

    def forget(self, name: str) -> None:
        if self._entries.pop(name, None):
            self._save()

    def mark_seen(self, node: str, kind: str, name: str, count: int) -> None:
        """Take so many off a loss that unseen() shows."""
        if node not in self._entries:
            raise MidgeError(f"the bridge knows of no loss at {node!r}")
        entry = self._entries[node]
        for loss in entry["report"].get("losses", []):
            if (loss["kind"], loss["name"]) == (kind, name) and count > 0:
                seen = loss.copy()
                seen["count"] = min(loss["count"], count + self._seen(node, loss)["count"])
                others = [s for s in entry["seen"] if (s["kind"], s["name"]) != (kind, name)]
                entry["seen"] = [*others, seen]
        self._save()

    def unseen(self, report: Report) -> Report:
        """Return a report less what has been seen here."""
        if report["name"] not in self._entries:
            return report
        report, left = report.copy(), []
        for loss in report.get("losses", []):
            seen, rest = self._seen(report["name"], loss), loss.copy()
            if seen["count"]:
                report["lost"] -= seen["count"]
                rest["count"] -= seen["count"]
                rest["guaranteed"] = min(rest["count"], loss["guaranteed"] - seen["guaranteed"])
                rest["since"] = seen["until"]
            left += [rest] * (rest["count"] > 0)
        report["losses"] = left
        return report

    def _seen(self, node: str, loss: Loss) -> Loss:
        for seen in self._entries[node]["seen"]:
            if _includes(loss, seen):
                return seen
        return {**loss, "count": 0}

    def _save(self) -> None:
        fresh = self._path.with_suffix(".new")
        try:
            with fresh.open("wb") as file:
                file.write(_FILE.dump_json(self._entries))
                file.flush()
                os.fsync(file.fileno())
            fresh.replace(self._path)
        except OSError as error:  # The boards have their own records, so the bridge goes on.
            log.warning("cannot write %s: %s", self._path, error.strerror)
