"""Judges a report: what is wrong, and what to do about it.

The command line, the status page and the health check all judge by these rules. A problem
needs somebody now. A warning is something that Midge is built to ride out, or that is past.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from midge_host.health import words
from midge_host.health.report import BACKLOG_KINDS, LINK_KINDS, Report, is_silent

_FILLING = 0.8
_FULL = 0.95
_HEAP_BYTES_LOW = 6 * 1024
_SLOW_TURN_MS = 2000
_WORN_ERASES = 80_000  # of the 100,000 that NOR flash is usually rated for
_FRESH_SECONDS = 300  # for which an event counts as the present

_DRAIN = {
    "S": "Reconnect that client, or remove its session with `midge queue`.",
    "Q": "Start its consumer, or empty it with `midge queue purge`.",
    "U": "Connect the board to its bridge, or collect the messages with `midge pull`.",
    "D": "Bring that board back.",
    "B": 'Bring that broker back, raise its quota or store.size, or set when_full = "drop_oldest".',
}
_RECONNECT = {
    "U": "Messages wait on flash. Check the cable, or network and key, and that the bridge runs.",
    "D": "Check that board's power, and its cable or network.",
    "B": "Messages wait in the store. Check the broker's address, login and certificate.",
    "C": "The bridge keeps trying. `midge ports` lists what is plugged in.",
}
# By counter: what it counts, and the remedy.
_COUNTED = {
    "store/failed": ("failed writes to the store", "Free some disk space, or replace the flash."),
    "store/worn": ("worn-out segments in the store", "Drain it, and replace the flash."),
    "store/damaged": ("damage found in the store", "`midge store` checks a copy of it."),
    "board/crashed": ("a crash before this start", "Read /midge-crash.txt on the board."),
    "link/wrong_key": ("a link's key is wrong", "Give both ends the same key for that name."),
    "link/refused": ("a link was refused", "Give each node its own name, and one parent."),
    "link/stray_spool": ("messages wait for a removed link", "Restore it, or use `midge forget`."),
    "link/dead": ("messages too large for a link", "See `midge queue browse dead`."),
    "link/waiting": ("a link waits for room in `dead`", "Empty it with `midge queue purge dead`."),
    "link/filter_refused": ("no room for a link's filter", "Raise limits.subscriptions."),
    "dropped/misnamed_report": (
        "two nodes report under one name",
        "Give each its own name. If a board has moved, `midge forget NAME` frees its name.",
    ),
    "dropped/too_many_nodes": ("too many nodes behind one board", "`midge forget` retired ones."),
    "wifi/failed": ("cannot join the Wi-Fi network", "Check wifi.ssid and wifi.password."),
    "login/failed": ("failed logins", "Check the clients' user names and passwords."),
    "application/error": ("the application raised", "Run it under `midge sim --app`."),
    "refused/store_full": ("refusals by a full store", "Drain a backlog, or raise store.size."),
    "refused/backlog_full": ("refusals by a full backlog", "Drain it, or raise its quota."),
    "refused/clients": ("clients turned away", "Raise limits.clients, if the board allows."),
    "refused/sessions": ("sessions refused", "Remove old ones with `midge queue`."),
    "refused/subscriptions": ("subscriptions refused", "Raise limits.subscriptions."),
    "refused/retained_limit": ("retained topics refused", "Clear some, or raise limits.retained."),
    "refused/packet_size": ("packets too large", "Send less, or raise limits.packet_bytes."),
    "refused/memory": ("the heap ran out", "Lower the limits, or turn a feature off."),
}
_URGENT = ("store/failed", "link/wrong_key", "link/refused", "wifi/failed")  # while they are fresh


@dataclass(frozen=True)
class Finding:
    level: Literal["problem", "warning"]
    subject: str  # a node or a port
    text: str
    remedy: str


def examine(reports: list[Report]) -> list[Finding]:
    """Return the findings, problems first."""
    # A board whose link is known to be down is not reported a second time, as silent.
    links = [link for report in reports if not is_silent(report) for link in report["links"]]
    cut_off = {link["name"] for link in links if not link["up"]}
    found = [
        Finding("problem" if is_problem else "warning", report["name"], text, remedy)
        for report in reports
        if not (is_silent(report) and report["name"] in cut_off)
        for is_problem, text, remedy in _judge(report)
    ]
    return sorted(found, key=lambda finding: finding.level != "problem")


def is_well(findings: list[Finding]) -> bool:
    return all(finding.level != "problem" for finding in findings)


def _judge(report: Report) -> Iterator[tuple[bool, str, str]]:
    if is_silent(report):  # so the rest is history
        yield False, f"last heard {words.duration(report['age'])} ago", _RECONNECT["D"]
        return
    yield from _judge_room(report)
    yield from _judge_links(report)
    yield from _judge_counters(report)
    if report["delay_ms"] >= _SLOW_TURN_MS:
        yield False, f"one turn took {report['delay_ms']} ms", "Look for a callback that blocks."
    if report["reset"] == "WDT_RESET" and report["platform"] != "rp2":  # there any reset() is one
        yield False, "the watchdog restarted it", "Look for a callback that blocks."


def _judge_room(report: Report) -> Iterator[tuple[bool, str, str]]:
    for backlog in report["backlogs"]:
        fill = backlog["size"] / max(1, backlog["quota"])
        if fill >= _FILLING and not backlog["drops"]:
            name = f"{BACKLOG_KINDS.get(backlog['kind'], 'backlog')} {backlog['name']!r}"
            # Long messages are refused well short of the quota.
            is_full = fill >= _FULL or "refused/backlog_full" in report["counters"]
            when = "are being refused" if is_full else "will be refused once it is full"
            if backlog["kind"] == "B" and sum(b["kind"] == "B" for b in report["backlogs"]) > 1:
                when += ", which holds up the other upstreams too"
            remedy = _DRAIN.get(backlog["kind"], "Its subscriber is not keeping up.")
            yield is_full, f"{name} is {fill:.0%} full; its publishers {when}", remedy
    store, heap = report["store"], report["heap"]
    fill = store["used"] / max(1, store["size"])
    if fill >= _FILLING:
        refusing = "refused/store_full" in report["counters"]
        yield refusing, f"the store is {fill:.0%} full", "Drain a backlog, or raise store.size."
    if (store["wear"] or 0) >= _WORN_ERASES:
        yield False, f"each flash block has had {store['wear']} erases", "Replace the board soon."
    if heap and heap["lowest"] < _HEAP_BYTES_LOW:
        text = f"free heap has been down to {words.size(heap['lowest'])}"
        yield heap["free"] < _HEAP_BYTES_LOW // 2, text, _COUNTED["refused/memory"][1]


def _judge_links(report: Report) -> Iterator[tuple[bool, str, str]]:
    for link in report["links"]:
        name = f"{LINK_KINDS.get(link['kind'], 'link')} {link['name']!r}"
        if not link["up"]:
            cause = f": {link['problem']}" if link.get("problem") else ""
            yield link["kind"] == "B", f"{name} is down{cause}", _RECONNECT.get(link["kind"], "")
        elif link.get("resent", 0) > 20 + link.get("frames", 0) // 5:
            text = f"{name} had to resend {link['resent']} of {link.get('frames')} frames"
            yield False, text, "Try a shorter cable, a lower baud rate or a stronger signal."


def _judge_counters(report: Report) -> Iterator[tuple[bool, str, str]]:
    latest = {name: (report["uptime"] - at, text) for at, name, text in report["events"]}
    for name, count in report["counters"].items():
        if name in _COUNTED:
            what, remedy = _COUNTED[name]
            ago, detail = latest.get(name, (_FRESH_SECONDS, ""))
            text = f"{detail or what} ({f'{count} times' if count > 1 else 'once'} since its start)"
            yield name in _URGENT and ago < _FRESH_SECONDS, text, remedy
