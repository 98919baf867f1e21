"""Puts a loss into words: how many messages, whose, and when."""

import time

from midge_host.health import words
from midge_host.health.report import Loss, Moment, Report, backlog_kinds

_WHOSE = {"retained": "the retained table", "others": "other clients"}
_LAST_DATE = 1 << 35  # A node chooses the number, and not every number is a date.


def loser_kinds() -> dict[str, str]:
    """Return the word for each kind of thing that can miss messages."""
    return backlog_kinds() | {"": "subscriber", "T": "retained", "I": "import", "*": "others"}


def describe_loss(loss: Loss, report: Report | None = None) -> str:
    kind = loser_kinds().get(loss["kind"], "backlog")
    count, guaranteed = loss["count"], loss["guaranteed"]
    whose = _WHOSE.get(kind) or f"{kind} {loss['name']!r}"
    if kind == "import":
        whose = f"the way down from upstream {loss['name']!r}"
    which = ""
    if guaranteed < count:
        which = f" ({count - guaranteed:,} at QoS 0)" if guaranteed else " at QoS 0"
    since, until = _when(loss["since"], report), _when(loss["until"], report)
    when = since if since == until else f"from {since} to {until}"
    return f"{whose} missed {words.messages(count)}{which}, {when}"


def _when(moment: Moment, report: Report | None) -> str:
    if 0 < moment.get("date", 0) < _LAST_DATE:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment["date"]))
    uptime = moment.get("uptime", 0)
    if report and moment.get("boot") == report["boot"]:
        return f"{words.duration(report['uptime'] + report.get('age', 0) - uptime)} ago"
    return f"{words.duration(uptime)} after an earlier start"
