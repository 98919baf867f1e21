"""The mesh's reports as Prometheus metrics."""

from collections.abc import Iterator
from typing import cast

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from midge_host.health.findings import examine
from midge_host.health.losses import loser_kinds
from midge_host.health.report import LINK_KINDS, Report, backlog_kinds, is_silent

_Sample = tuple[str, str, float | None]  # name, help and value; None if it is not known
_Labelled = tuple[dict[str, str], list[_Sample]]


def render(reports: list[Report]) -> bytes:
    return generate_latest(_Reports(reports))


class _Reports(Collector):
    def __init__(self, reports: list[Report]) -> None:
        self._reports = reports

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for report in self._reports:
            seen = set()
            for labels, samples in _read(report):
                row = samples[0][0], *labels.values()
                if row in seen:  # Long names are cut short, so two may be alike.
                    continue
                seen.add(row)
                for name, text, value in samples:
                    if name not in families:
                        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                        families[name] = kind(f"midge_{name}", text, labels=["node", *labels])
                    if value is not None:
                        families[name].add_metric([report["name"], *labels.values()], value)
        yield from families.values()


def _read(report: Report) -> Iterator[_Labelled]:
    problems = sum(finding.level == "problem" for finding in examine([report]))
    presence: list[_Sample] = [
        ("up", "Whether the node's reports are arriving", not is_silent(report)),
        ("report_age_seconds", "Since the node was last heard", report.get("age", 0)),
        ("problems", "Findings that need somebody now", problems),
        ("lost_messages", "Over all backlogs, until somebody has seen them", report.get("lost")),
    ]
    yield {}, presence
    for loss in report.get("losses", []):
        labels = {"backlog": loss["name"], "kind": loser_kinds().get(loss["kind"], "")}
        yield labels, [("backlog_lost_messages", "Until somebody has seen them", loss["count"])]
    if is_silent(report):  # Old figures would pass for current ones.
        return
    yield {}, _node_samples(report)
    for name, count in report["counters"].items():
        yield {"name": name}, [("events_total", "Drops, refusals and events, by cause", count)]
    for name, most in report.get("limits", {}).items():
        yield {"name": name}, [("limit", "As measured on the node, or lowered by a setting", most)]
    for backlog in report["backlogs"]:
        samples: list[_Sample] = [
            ("backlog_messages", "Messages waiting", backlog["count"]),
            ("backlog_bytes", "Store used", backlog["size"]),
            ("backlog_direct_bytes", "The part that QoS 0 messages hold", backlog.get("direct")),
            ("backlog_quota_bytes", "The most that it may hold", backlog["quota"]),
            ("backlog_age_seconds", "Of the oldest message, at least", backlog["age"]),
        ]
        yield (
            {"backlog": backlog["name"], "kind": backlog_kinds().get(backlog["kind"], "")},
            samples,
        )
    for link in report["links"]:
        samples = [
            ("link_up", "Whether the link is connected", link["up"]),
            ("link_round_trip_seconds", "Smoothed", link.get("round_trip_ms", 0) / 1000 or None),
            ("link_frames_total", "Frames sent", link.get("frames")),
            ("link_resent_frames_total", "Frames sent again", link.get("resent")),
            ("link_damaged_frames_total", "Frames that came damaged", link.get("damaged")),
        ]
        yield {"link": link["name"], "kind": LINK_KINDS.get(link["kind"], "")}, samples


def _node_samples(report: Report) -> list[_Sample]:
    heap, store, hours = report["heap"], report["store"], report["outage_hours"]
    system = cast(dict[str, int], heap or {})
    return [
        ("uptime_seconds", "Since the node started", report["uptime"]),
        ("clients", "MQTT clients connected", report["clients"]),
        ("sessions", "MQTT sessions, connected or not", report["sessions"]),
        ("persistent_sessions", "Those that outlive a connection", report.get("persistent")),
        ("subscriptions", "Filters subscribed to", report["subscriptions"]),
        ("retained_topics", "Topics with a retained value", report["retained"]),
        ("queued_messages", "Messages waiting, over all backlogs", report["queued"]),
        ("received_messages_total", "Messages published", report["received"]),
        ("received_bytes_total", "Their topics and payloads", report["received_bytes"]),
        ("sent_messages_total", "To clients, boards and upstream brokers", report["sent"]),
        ("longest_turn_seconds", "Of the loop, since the start", report["delay_ms"] / 1000),
        ("heap_bytes", "MicroPython's heap", heap["size"] if heap else None),
        ("heap_free_bytes", "After a collection", heap["free"] if heap else None),
        ("heap_lowest_free_bytes", "Since the start", heap["lowest"] if heap else None),
        ("system_heap_free_bytes", "An ESP32's, for Wi-Fi", system.get("system_free")),
        ("system_heap_largest_bytes", "Its largest free block", system.get("system_largest")),
        ("system_heap_lowest_free_bytes", "Since the start", system.get("system_lowest")),
        ("store_bytes", "The store's size", store["size"]),
        ("store_used_bytes", "Used by live records", store["used"]),
        ("store_erases_per_block", "Wear of raw flash", store["wear"]),
        ("outage_room_seconds", "At the average rate", hours and hours * 3600),
    ]
