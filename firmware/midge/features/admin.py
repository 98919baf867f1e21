"""Answers requests on $admin/NAME, whose arguments and results are CBOR.

Loaded by the first request. The caller has checked that the client may administer. A request
is never routed, and its reply goes to that one connection, so nobody else can see or forge either.
"""

from midge.cbor import dumps, loads
from midge.compat import TYPE_CHECKING, const
from midge.errors import MidgeError
from midge.message import Message
from midge.mqtt.session import KIND
from midge.mqtt.wire import read_passed
from midge.topics.filters import filter_text

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeAlias

    from midge.core.destination import Destination
    from midge.mqtt.client import Client
    from midge.mqtt.session import Session

    Row: TypeAlias = dict[str, Any]

_RESPONSE_TOPIC = const(0x08)
_MESSAGING_GROUPS = ("queue", "replay")
_BRIDGE_GROUPS = ("tunnel", "node")


class Request:
    """What a handler in server.commands is given. It returns the result, or raises MidgeError."""

    arguments: "dict[str, Any]"

    def __init__(self, client: "Client", message: Message) -> None:
        self.client = client
        self._properties = message.properties  # sent back, for the correlation data
        self._topic = read_passed(message.properties).get(_RESPONSE_TOPIC, message.topic)

    def get(self, name: str, kind: type, default: "Any" = None) -> "Any":
        """Return an argument of that type. Without a default it is required."""
        value = self.arguments.get(name, default)
        if not isinstance(value, kind):
            raise MidgeError("the argument %r must be of type %s" % (name, kind.__name__))
        return value

    def page(self, table: "dict[bytes, Any]", to_row: "Callable[[Any], Row]") -> "Row":
        """Return the rows that fit the node's buffer, and as "next" where to go on, or None."""
        after, rows = self.get("after", bytes, b""), []
        room = self.client.node.limits.buffer_bytes // 2
        for name in sorted(table):
            if name > after:
                rows.append(to_row(table[name]))
                room -= len(dumps(rows[-1]))
                if room < 0:
                    return {"rows": rows, "next": name}
        return {"rows": rows, "next": None}

    def reply(self, body: "dict[str, Any]") -> None:
        reply = Message(self._topic, dumps(body))
        reply.properties = self._properties
        self.client.send(b"", True)  # what the handler changed is committed first
        self.client.send_publish(reply, self._topic, 0, 0)


def describe(destination: "Destination") -> "Row":
    backlog, router = destination.backlog, destination.router
    filters, room = [], router.limits.buffer_bytes // 4
    for compiled, _, _ in router.trie.filters(destination.id):
        if room < 0:
            filters.append("...")
            break
        if compiled.startswith(b"$owner/"):  # the session's claim to its inbox
            continue
        if compiled != backlog.name or backlog.kind == KIND:
            filters.append(filter_text(compiled).replace(b"!\0", b"").decode())
            room -= len(compiled)
    return {
        "name": backlog.name.decode(),
        "messages": backlog.count,
        "bytes": backlog.size,
        "quota": backlog.quota,
        "filters": filters,
    }


def _describe_session(session: "Session") -> "Row":
    row, uptime = describe(session), session.router.clock.uptime
    row["absent_seconds"] = None if session.online else uptime - session.left_at
    return row


def _list_sessions(request: Request) -> "Row":
    sessions = request.client.server.sessions
    return request.page({k: v for k, v in sessions.items() if v.backlog.kind}, _describe_session)


def _remove_session(request: Request) -> int:
    server, name, vpn = request.client.server, request.get("name", str), request.get("vpn", str, "")
    client_id = name.encode()
    if vpn:
        from midge.features.access.vpn import inward

        client_id = inward(vpn, client_id)
    session = server.sessions.get(client_id)
    if not session or session.online:
        raise MidgeError("%r %s" % (name, "is connected" if session else "has no session"))
    count = session.backlog.count
    server.remove(session)
    return count


_COMMANDS: "dict[str, Callable[[Request], object]]" = {
    "session/list": _list_sessions,
    "session/remove": _remove_session,
}


def _explain_missing(client: "Client", name: str) -> str:
    group, node, commands = name.split("/")[0], client.node.name, client.server.commands
    if group in _MESSAGING_GROUPS and "queue/list" not in commands:
        return "%s runs without messaging; put messaging = true in its settings" % node
    if group in _BRIDGE_GROUPS and "tunnel/open" not in commands:
        return "%s is not a bridge, and only a bridge can do that" % node
    return "%s has no command %r" % (node, name)


def answer(client: "Client", message: Message) -> None:
    request, name = Request(client, message), message.topic[len(b"$admin/") :].decode()
    try:
        if message.first_chunk:
            raise MidgeError("the request is longer than limits.buffer_bytes")
        request.arguments = loads(message.payload) if message.size else {}
        if not isinstance(request.arguments, dict):
            raise MidgeError("the arguments must be a CBOR map")
        command = _COMMANDS.get(name) or client.server.commands.get(name)
        if command is None:
            raise MidgeError(_explain_missing(client, name))
        request.reply({"result": command(request)})
    except (MidgeError, ValueError) as error:
        request.reply({"error": str(error)})
    except MemoryError:
        request.reply({"error": "%s has too little free RAM for that" % client.node.name})
