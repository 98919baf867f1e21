"""Judges a report: what is wrong, and what to do about it.

The command line, the status page and the health check all judge by these rules. A problem
needs somebody now, as does a loss that nobody has seen. A warning is something that Midge is
built to ride out, or that is past.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from midge_host.health import advice, words
from midge_host.health.losses import describe_loss, loser_kinds
from midge_host.health.report import (
    CABLE,
    DOWNLINK,
    LINK_KINDS,
    Backlog,
    Report,
    backlog_kinds,
    fill,
    is_silent,
)

_FILLING = 0.8
_FULL = 0.95
_HEAP_BYTES_LOW = 6 * 1024
_SYSTEM_BYTES_LOW = 8 * 1024
_SLOW_TURN_MS = 2000
_WORN_ERASES = 80_000  # NOR flash is usually rated for 100,000 erases.
_SHORT_YEARS = 2
_STEADY_SECONDS = 3600  # A shorter time may have held one burst.
_FRESH_SECONDS = 300  # An event counts as the present for this long.
_URGENT = ("store/failed", "link/wrong_key", "link/refused", "wifi/failed")  # while they are fresh
# What stands for a loss in the report of a node that keeps no record of them.
_DISCARDS = ("dropped/gave_way", "dropped/oldest", "dropped/backlog_full", "dropped/store_full")

_Verdict = tuple[bool, str, str]  # whether it is a problem, the text and the remedy


@dataclass(frozen=True)
class Finding:
    level: Literal["problem", "warning"]
    subject: str  # a node or a port
    text: str
    remedy: str


def examine(reports: list[Report]) -> list[Finding]:
    """Return the findings, problems first."""
    found = list(_find_absent(reports))
    for report in reports:
        verdicts = list(_judge_losses(report))
        if not is_silent(report):  # Otherwise the rest of the report is out of date.
            verdicts += _judge(report)
        way_there = _way_to(report, reports[0])
        for is_problem, text, remedy in verdicts:
            if "allowed" in report["store"]:
                remedy = advice.on_a_full_disk(remedy)
            remedy = remedy.replace(advice.THERE, way_there)
            found.append(
                Finding("problem" if is_problem else "warning", report["name"], text, remedy)
            )
    return sorted(found, key=lambda finding: finding.level != "problem")


def is_well(findings: list[Finding]) -> bool:
    return all(finding.level != "problem" for finding in findings)


def _find_absent(reports: list[Report]) -> Iterator[Finding]:
    """Blame a board that does not answer, once, and neither its parent nor those behind it."""
    heard = {report["name"]: report for report in reports if not is_silent(report)}
    absent = {
        report["name"]: f"last heard {words.duration(report['age'])} ago"
        for report in reports
        if is_silent(report) and report.get("cut_at", report["name"]) == report["name"]
    }
    for parent, report in heard.items():
        for link in report["links"]:
            name, problem = link["name"], link.get("problem")
            if link["up"] or link["kind"] not in (DOWNLINK, CABLE):
                continue
            if link["kind"] == CABLE:
                text = f"the cable is down: {problem}"
                yield Finding("warning", name, text, advice.RECONNECT["cable"])
            elif name in heard:
                text = f"it still keeps a spool for {name!r}, which has joined elsewhere"
                yield Finding("warning", parent, text, "On a bridge, `midge forget` discards it.")
            else:
                absent[name] = f"its link to {parent!r} is down" + f": {problem}" * bool(problem)
    for name, text in absent.items():
        behind = [each["name"] for each in reports if each.get("cut_at") == name != each["name"]]
        if behind:
            text += f"; out of reach behind it: {words.names(behind)}"
        yield Finding("warning", name, text, advice.RECONNECT["downlink"])


def _way_to(report: Report, asked: Report) -> str:
    """Return the options that take a command from the node that was asked to another."""
    return "" if report is asked else f" --node {shlex.quote(report['name'])}"


def _judge_losses(report: Report) -> Iterator[_Verdict]:
    losses = report.get("losses", [])
    for loss in losses:
        remedy = advice.after_loss(loser_kinds().get(loss["kind"], ""))
        yield True, describe_loss(loss, report), f"{remedy} {advice.SEEN}"
    if (unlisted := report.get("lost", 0) - sum(loss["count"] for loss in losses)) > 0:
        text = f"it has lost {words.messages(unlisted)}, and the part that says whose did not come"
        yield True, text, f"Ask the node itself, with `midge doctor{advice.THERE}`."
    discarded = sum(report["counters"].get(name, 0) for name in _DISCARDS)
    if discarded and "lost" not in report:
        text = f"full backlogs have discarded {words.messages(discarded)} since its start"
        yield False, text, "Its firmware keeps no record of whose. `midge flash` updates it."


def _judge(report: Report) -> Iterator[_Verdict]:
    yield from _judge_room(report)
    yield from _judge_links(report)
    yield from _judge_counters(report)
    if report["delay_ms"] >= _SLOW_TURN_MS:
        yield False, f"one turn took {report['delay_ms']} ms", "Look for a callback that blocks."
    if report["reset"] == "WDT_RESET" and report["platform"] != "rp2":  # A Pico always says so.
        yield False, "the watchdog restarted it", "Look for a callback that blocks."


def _judge_backlog(backlog: Backlog, report: Report) -> Iterator[_Verdict]:
    kind = backlog_kinds().get(backlog["kind"], "backlog")
    name = f"{kind} {backlog['name']!r}"
    if backlog.get("unclaimed"):
        text = f"{name} is not in the settings, and holds {words.messages(backlog['count'])}"
        yield False, text, advice.UNCLAIMED
    elif fill(backlog) >= _FILLING and kind != "replay":  # A replay log is meant to turn over.
        refuses = backlog.get("refuses", not backlog["drops"])
        # Long messages are turned away well short of the quota.
        has_missed = any(
            (loss["kind"], loss["name"]) == (backlog["kind"], backlog["name"])
            for loss in report.get("losses", [])
        )
        has_refused = refuses and "refused/backlog_full" in report["counters"]
        is_full = fill(backlog) >= _FULL or has_missed or has_refused
        if backlog["drops"]:
            effect = "it drops its oldest messages"
        elif backlog.get("direct"):
            effect = "it drops its oldest QoS 0 messages"
        else:
            effect = "it refuses its publishers" if refuses else "it misses new messages"
        text = f"{name} is {fill(backlog):.0%} full; {'' if is_full else 'once full, '}{effect}"
        yield is_full and not backlog["drops"], text, advice.drain(kind)


def _judge_store(report: Report) -> Iterator[_Verdict]:
    store = report["store"]
    used = store["used"] / max(1, store["size"])
    is_short = store.get("short", used >= _FILLING and "refused/store_full" in report["counters"])
    if "allowed" in store and (is_short or used >= _FILLING):
        state = "full, so new messages are missed" if is_short else "nearly full"
        sizes = map(words.size, (store["used"], store["size"], store["allowed"]))
        text = "the store holds {}, and can have only {} of the {} that it is allowed".format(
            *sizes
        )
        yield is_short, f"the disk is {state}; {text}", advice.DISK
    elif is_short:
        yield True, f"the store has no room for new messages, at {used:.0%} full", advice.STORE
    elif used >= _FILLING:
        yield False, f"the store is {used:.0%} full", advice.STORE
    if store.get("over_budget"):
        text = (
            "QoS 0 messages are beyond the flash's wear budget, so retained values are stored "
            "less often and a full backlog keeps fewer new messages"
        )
        yield False, text, advice.BUDGET
    years = store.get("years")
    if (store["wear"] or 0) >= _WORN_ERASES:
        yield False, f"each flash block has had {store['wear']} erases", "Replace the board soon."
    elif years is not None and years < _SHORT_YEARS and report["uptime"] >= _STEADY_SECONDS:
        yield False, f"the flash will last {words.years(years)} at this rate", advice.WEAR


def _judge_room(report: Report) -> Iterator[_Verdict]:
    for backlog in report["backlogs"]:
        yield from _judge_backlog(backlog, report)
    yield from _judge_store(report)
    heap = report["heap"]
    if heap and heap["lowest"] < _HEAP_BYTES_LOW:
        text = f"free heap has been down to {words.size(heap['lowest'])}"
        yield heap["free"] < _HEAP_BYTES_LOW // 2, text, advice.MEMORY
    if heap and (lowest := heap.get("system_lowest", _SYSTEM_BYTES_LOW)) < _SYSTEM_BYTES_LOW:
        text = f"the memory left to Wi-Fi has been down to {words.size(lowest)}"
        yield False, text, "Connect fewer clients to this board, or use one with PSRAM."


def _judge_links(report: Report) -> Iterator[_Verdict]:
    for link in report["links"]:
        kind = LINK_KINDS.get(link["kind"], "link")
        name = f"{kind} {link['name']!r}"
        if not link["up"] and link["kind"] not in (DOWNLINK, CABLE):
            cause = f": {link['problem']}" if link.get("problem") else ""
            yield kind == "upstream", f"{name} is down{cause}", advice.RECONNECT.get(kind, "")
        elif link.get("resent", 0) > 20 + link.get("frames", 0) // 5:
            text = f"{name} had to resend {link['resent']} of {link.get('frames')} frames"
            yield False, text, "Try a shorter cable, a lower baud rate or a stronger signal."


def _judge_counters(report: Report) -> Iterator[_Verdict]:
    latest = {name: (report["uptime"] - at, text) for at, name, text in report["events"]}
    blamed = report.get("blamed", {})
    for name, count in report["counters"].items():
        # Who sent what was skipped matters only until the loss has been seen.
        has_blame = name in blamed and (report.get("lost") or not name.startswith("dropped/"))
        if name in advice.COUNTED or has_blame:
            what, remedy = advice.COUNTED.get(name, (name.replace("/", ": ").replace("_", " "), ""))
            ago, detail = latest.get(name, (_FRESH_SECONDS, ""))
            text = f"{detail or what} ({f'{count} times' if count > 1 else 'once'} since its start)"
            if name in blamed:
                text += _describe_blame(report["uptime"], *blamed[name])
            yield name in _URGENT and ago < _FRESH_SECONDS, text, remedy


def _describe_blame(uptime: int, at: int, client: str, topic: str) -> str:
    parties = [f"from {client!r}"] * bool(client) + [f"on {topic!r}"] * bool(topic)
    return f"; the last {', '.join([f'{words.duration(uptime - at)} ago', *parties])}"
