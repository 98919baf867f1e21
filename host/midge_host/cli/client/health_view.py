"""Lays reports and findings out for a terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from midge_host.cli.client.display import make_table, plain
from midge_host.health import words
from midge_host.health.findings import Finding, examine
from midge_host.health.report import (
    LINK_KINDS,
    UPLINK,
    UPSTREAM,
    Backlog,
    Link,
    Report,
    backlog_kinds,
    fill,
    is_silent,
    rates,
)

_COLOURS = {"problem": "bold red", "warning": "yellow"}


def status_view(reports: list[Report], earlier: dict[str, Report]) -> Group:
    """The first report in full, and any others a line each."""
    own = reports[0]
    title = Text.assemble(
        plain(own["name"], "bold"),
        plain(f"  Midge {own['version']} on {own['platform']}, up {words.duration(own['uptime'])}"),
        plain(f" after {own['reset']}" if own["reset"] else ""),
    )
    summary = Table.grid(padding=(0, 2))
    for label, text in _summary(own, earlier.get(own["name"])):
        summary.add_row(plain(label, "dim"), plain(text))
    parts: list[RenderableType] = [Group(title, summary)]
    for headings, rows in (
        (["Node", "Heard", "Up", "Clients", "In/s", "Heap free", "Store", "Fullest", "Queued"], [
            _node_row(report, earlier.get(report["name"])) for report in reports[1:]
        ]),
        (["Link", "Kind", "State", "Quality"], [_link_row(link) for link in own["links"]]),
        (["Backlog", "Kind", "Messages", "Fill", "Oldest"], [*map(_backlog_row, own["backlogs"])]),
        (["Ago", "Event"], [
            [words.duration(own["uptime"] - at), text] for at, _, text in own["events"]
        ]),
    ):  # fmt: skip
        if rows:
            parts.append(make_table(headings, rows))
    parts.append(findings_view(examine(reports)))
    return Group(*(Padding(part, (bool(n), 0, 0, 0), expand=False) for n, part in enumerate(parts)))


def findings_view(findings: list[Finding]) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for finding in findings:
        level = plain(finding.level, _COLOURS[finding.level])
        table.add_row(level, plain(f"{finding.subject}: {finding.text}"))
        if finding.remedy:
            table.add_row("", plain(finding.remedy, "dim"))
    return table if findings else plain("All is well.", "green")


def _summary(report: Report, earlier: Report | None) -> Iterator[tuple[str, str]]:
    received, sent = rates(report, earlier)
    store, heap, hours = report["store"], report["heap"], report["outage_hours"]
    away = report["sessions"] - report["clients"]
    limits = report.get("limits", {})

    def use(count: int, limit: str) -> str:
        return f"{count} of {limits[limit]}" if limit in limits else str(count)

    yield "Clients", f"{use(report['clients'], 'clients')} online, {away} away"
    if "persistent" in report:
        yield "Sessions", f"{use(report['persistent'], 'sessions')} persistent"
    subscribed = use(report["subscriptions"], "subscriptions")
    yield "Topics", f"{subscribed} subscribed, {use(report['retained'], 'retained')} retained"
    largest = (
        f", up to {words.size(limits['packet_bytes'])} each" if "packet_bytes" in limits else ""
    )
    yield (
        "Messages",
        f"{report['received']} in ({received:.1f}/s), {report['sent']} out ({sent:.1f}/s){largest}",
    )
    limit = ", which is all that the disk has room for" * ("allowed" in store)
    yield "Store", f"{words.size(store['used'])} of {words.size(store['size'])} used{limit}"
    if hours is not None:
        is_out = any(
            link["kind"] in (UPLINK, UPSTREAM) and not link["up"] for link in report["links"]
        )
        rate = "more at the recent rate" if is_out else "at the average rate"
        yield "Outage", f"room for {words.duration(hours * 3600)} {rate}"
    if store["wear"] is not None:
        years = store.get("years")
        life = "" if years is None else f"; {words.years(years)} left at the average rate"
        yield "Flash", f"{store['wear']} erases a block{life}"
    if heap:
        free, size, lowest = map(words.size, (heap["free"], heap["size"], heap["lowest"]))
        yield "Heap", f"{free} of {size} free, {lowest} at the lowest"
    if heap and "system_free" in heap:
        sizes = heap["system_free"], heap["system_largest"], heap["system_lowest"]
        free, piece, lowest = map(words.size, sizes)
        yield "System heap", f"{free} free, {piece} in one piece, {lowest} at the lowest"
    yield "Loop", f"longest turn {report['delay_ms']} ms"
    for group in ("dropped/", "refused/"):
        counters = sorted(item for item in report["counters"].items() if item[0].startswith(group))
        if counters:
            causes = (f"{count} {name.removeprefix(group)}" for name, count in counters)
            yield group[:-1].title(), ", ".join(causes)


def _node_row(report: Report, earlier: Report | None) -> list[object]:
    store, heap = report["store"], report["heap"]
    return [
        report["name"],
        plain(f"{words.duration(report.get('age', 0))} ago", "yellow" * is_silent(report)),
        words.duration(report["uptime"]),
        report["clients"],
        f"{rates(report, earlier)[0]:.1f}",
        words.size(heap["free"]) if heap else "",
        f"{store['used'] / max(1, store['size']):.0%}",
        f"{max(map(fill, report['backlogs'])):.0%}" if report["backlogs"] else "",
        report["queued"],
    ]


def _link_row(link: Link) -> list[object]:
    quality = link.get("problem") or ""
    if "frames" in link:
        quality = (
            f"{link.get('round_trip_ms')} ms; of {link['frames']} frames, "
            f"{link.get('resent')} resent; {link.get('damaged')} came damaged"
        )
    state = plain("up", "green") if link["up"] else plain("down", "yellow")
    return [link["name"], LINK_KINDS.get(link["kind"], link["kind"]), state, quality]


def _backlog_row(backlog: Backlog) -> list[object]:
    kind = backlog_kinds().get(backlog["kind"], backlog["kind"])
    direct = f", {words.size(backlog['direct'])} of it QoS 0" if backlog.get("direct") else ""
    return [
        backlog["name"],
        kind + ", unclaimed" * backlog.get("unclaimed", False),
        backlog["count"],
        f"{fill(backlog):.0%} of {words.size(backlog['quota'])}{direct}",
        "" if backlog["age"] is None else words.duration(backlog["age"]),
    ]
