"""Gives each figure of a report its own topic, with Mosquitto's name if Mosquitto has one."""

from midge.compat import Any, Iterator


class Figures:
    def __init__(self, counters: dict[str, int]) -> None:
        self._counters = counters  # One page may not have all the node's counters.
        self._counted = (0, 0, 0)  # The last report had this uptime, received and sent.
        self._loads = [0.0, 0.0]  # These are messages a minute, in and out.

    def _average(self, *counted: int) -> None:
        """Move each load towards its latest rate, with a time constant of a minute."""
        seconds = counted[0] - self._counted[0]
        if seconds:
            weight = min(1, seconds / 60) if self._counted[0] else 1
            for index in (0, 1):
                rate = (counted[index + 1] - self._counted[index + 1]) * 60 / seconds
                self._loads[index] += weight * (rate - self._loads[index])
            self._counted = counted[0], counted[1], counted[2]

    def flatten(self, page: dict[str, Any]) -> Iterator[tuple[str, object]]:
        """Yield the topics and values of one page of a report."""
        tables = [(key, page.get(key) or {}) for key in ("heap", "store", "limits")]
        tables.append(("count", page.get("counters", {})))
        for group, key in (("backlog/", "backlogs"), ("link/", "links")):
            tables += [(group + _level(row["name"]), row) for row in page.get(key, ())]
        if "name" in page:
            yield from self._totals(page)
        for loss in page.get("losses", ()):
            yield "midge/loss/%s/%s" % (loss["kind"], _level(loss["name"])), loss["count"]
        for path, table in tables:
            for key in table:
                if key != "name":
                    yield "midge/%s/%s" % (path, key), table[key]

    def _totals(self, report: dict[str, Any]) -> Iterator[tuple[str, object]]:
        self._average(report["uptime"], report["received"], report["sent"])
        heap, counters = report["heap"], self._counters
        dropped = sum(counters[name] for name in counters if name.startswith("dropped/"))
        yield "broker/version", "midge version " + report["version"]
        yield "broker/uptime", "%d seconds" % report["uptime"]
        yield "broker/clients/connected", report["clients"]
        yield "broker/clients/disconnected", report["sessions"] - report["clients"]
        yield "broker/clients/total", report["sessions"]
        yield "broker/subscriptions/count", report["subscriptions"]
        yield "broker/retained messages/count", report["retained"]
        yield "broker/publish/messages/received", report["received"]
        yield "broker/publish/messages/sent", report["sent"]
        yield "broker/publish/messages/dropped", dropped
        yield "broker/publish/bytes/received", report["received_bytes"]
        yield "broker/load/publish/received/1min", self._loads[0]
        yield "broker/load/publish/sent/1min", self._loads[1]
        yield "broker/store/messages/count", report["queued"] + report["retained"]
        yield "broker/store/messages/bytes", report["store"]["used"]
        if heap:
            yield "broker/heap/current", heap["size"] - heap["free"]
            yield "broker/heap/maximum", heap["size"] - heap["lowest"]
        for key in ("reset", "delay_ms", "outage_hours", "lost"):
            yield "midge/" + key, report[key]


def _level(name: str) -> str:
    return name.replace("/", "_").replace("+", "_").replace("#", "_")
