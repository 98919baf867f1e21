"""Starts health reporting."""

from midge.compat import TYPE_CHECKING
from midge.features.health.reporter import Reporter

if TYPE_CHECKING:
    from typing import Any

    from midge.broker import Broker


def install(broker: "Broker", settings: "dict[str, Any]") -> None:
    reporter, router = Reporter(broker.server), broker.node.router
    broker.node.hooks.services.append(reporter)
    for destination in router.destinations.values():  # sessions that outlived a restart
        for compiled, _, _ in router.trie.filters(destination.id):
            reporter.notice(destination, compiled)
