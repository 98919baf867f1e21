"""Says why a retained value on the bridge may be out of date.

A value is current only if every node that could have a newer one is within reach, and would send
it: because that node exports the topic, or because a subscriber here asks for it.
"""

from midge.core.node import Node
from midge.forward.forwarder import Forwarder
from midge.forward.stamp import PARENT, came_from, hops
from midge.message import Message
from midge.topics.filters import MQTT, compile_filter, matches
from midge_host.health.report import Report, is_silent

_EVERYTHING = compile_filter(b"#", MQTT)


def doubt(node: Node, boards: dict[bytes, Report], message: Message) -> str | None:
    """Return the reason in a few words, or None if the value is current."""
    route = [hop for hop in hops(message) if hop and hop != PARENT]
    for name in reversed(route):
        if board := boards.get(name):
            if is_silent(board):
                return f"{board['name']} is out of reach"
            # An exception may have been added since, which takes a restart.
            if _says(board, "excepts") and message.age > board["uptime"] + board.get("age", 0) + 1:
                return f"{board['name']} may no longer export it"
    for neighbour in node.router.neighbours:
        if isinstance(neighbour, Forwarder):
            is_source = came_from(message, neighbour.hop)
            if why := _beyond(neighbour, route if is_source else [], boards, message):
                return why
    return None


def _beyond(
    neighbour: Forwarder, route: list[bytes], boards: dict[bytes, Report], message: Message
) -> str | None:
    """The route is empty if the value did not come from this neighbour."""
    topic, name = message.topic, neighbour.backlog.name
    interest, connection = neighbour.interest, neighbour.connection
    if not (interest and connection):
        return f"{name.decode()} is out of reach" if route else None
    if neighbour.leads_up:
        is_left = route and not interest.keeps_fresh(message)
        return f"nothing imports it from {name.decode()}" if is_left else None
    if interest.matching(topic) or not connection.wants(topic):  # It is asked, or need not be.
        return None
    if not route and neighbour.is_subscribed_to(topic):  # It got the value, and may replace it.
        route = [name]
    # A board whose export is too long to tell claims "#", so only its report settles that.
    exported = [compiled for compiled in neighbour.unasked or () if compiled != _EVERYTHING]
    for hop in route:
        is_named = hop == name and any(matches(compiled, topic) for compiled in exported)
        if not (is_named or _says(boards.get(hop), "exports_all")):
            return f"{hop.decode()} may not export it"
    return None


def _says(board: Report | None, key: str) -> bool:
    return board is not None and any(link.get(key) for link in board["links"])
