"""Sets messaging up from the settings. Start-up only."""

from midge.compat import TYPE_CHECKING
from midge.errors import LimitError, MidgeError, StoreError
from midge.features.messaging.clients import Clients
from midge.features.messaging.messaging import Messaging

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from midge.broker import Broker
    from midge.core.node import Node

_COMMANDS = """queue/list queue/declare queue/browse queue/purge queue/delete
session/list session/remove replay/log"""
_PARTS = "messaging.application", "messaging.state", "messaging.replay", "messaging.replay_log"
_LINK_PARTS = "messaging.borrower", "messaging.loans", "mesh.fetch"


def install(broker: "Broker", settings: "dict[str, Any]") -> None:
    node, replay = broker.node, settings.get("replay")
    broker.messaging = messaging = Messaging(broker)
    messaging.has_links = settings["role"] == "bridge" or bool(
        settings.get("uplink") or settings.get("downlinks")
    )
    Clients(messaging, broker.server)
    for name in _COMMANDS.split():
        broker.node.hooks.commands[name] = messaging.command(name)
    if settings.get("messaging"):  # so that a heap too small for them shows at once
        for part in _PARTS + _LINK_PARTS * messaging.has_links:
            __import__("midge." + ("" if part[:4] == "mesh" else "features.") + part)
    if node.backlogs(b"R"):
        messaging.replay_log()
    if messaging.has_links:
        from midge.features.messaging.lender import Lender

        Lender(messaging, node)
    for queue in settings.get("queues", ()):
        options = dict(queue)
        name, filters = options.pop("name", ""), options.pop("filters", ())
        vpn = options.pop("vpn", "")
        _apply(node, "queue %r" % name, messaging.declare, name, filters, vpn, options)
    if replay:
        _apply(node, "replay", messaging.record, replay.get("filters", ()), replay.get("quota", 0))


def _apply(node: "Node", what: str, action: "Callable[..., object]", *arguments: object) -> None:
    try:
        action(*arguments)
    except ValueError as error:
        raise MidgeError("%s: %s" % (what, error)) from None
    except (LimitError, StoreError) as error:  # what filled up can only be cleared once running
        node.monitor.event("queue/not_declared", "%s is not as set: %s" % (what, error), True)
