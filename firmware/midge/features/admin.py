"""Answers an administrator's requests on $admin/NAME, whose arguments and results are CBOR.

A request is never routed, and its reply goes to that one connection, so nobody else can see or
forge either.
"""

from midge.cbor import dumps, loads
from midge.compat import TYPE_CHECKING
from midge.core.commands import Request
from midge.core.node import Node
from midge.errors import MidgeError
from midge.message import Message
from midge.mqtt.inbox import is_claim
from midge.mqtt.prefixes import ClientPrefix
from midge.mqtt.server import Server
from midge.mqtt.session import Session
from midge.mqtt.wire import RESPONSE_TOPIC, read_passed
from midge.topics.vpn import inward

if TYPE_CHECKING:
    from midge.core.commands import Row


def install(node: Node, server: Server, settings: object) -> None:
    admin = Admin(node, server)
    node.hooks.prefixes.add(admin, b"$admin")
    node.hooks.commands["session/list"] = admin.list_sessions
    node.hooks.commands["session/remove"] = admin.remove_session


class Admin(ClientPrefix):
    may_publish = may_subscribe = False

    def __init__(self, node: Node, server: Server) -> None:
        self._node, self._server = node, server

    def answer(self, session: Session, message: Message) -> bool:
        _, slash, name = message.topic.decode().partition("/")
        if not (slash and session.user.is_admin):
            return False
        request = self._request_from(session, message)
        try:
            if message.first_chunk:
                raise MidgeError("the request is longer than limits.buffer_bytes")
            request.arguments = loads(message.payload) if message.size else {}
            if not isinstance(request.arguments, dict):
                raise MidgeError("the arguments must be a CBOR map")
            commands, request.name = self._node.hooks.commands, name
            command = commands.get(name) or commands.get(name.split("/")[0])
            if command is None:
                raise MidgeError(self._explain_missing(name))
            request.reply({"result": command(request)})
        except (MidgeError, ValueError) as error:
            request.reply({"error": str(error)})
        except MemoryError:
            request.reply({"error": "%s has too little free RAM for that" % self._node.name})
        return True

    def _request_from(self, session: Session, message: Message) -> Request:
        node, connection, properties = self._node, session.connection, message.properties
        topic = read_passed(properties).get(RESPONSE_TOPIC, message.topic)
        assert connection

        def reply(body: "Row") -> None:
            answer = Message(topic, dumps(body))
            answer.properties = properties  # They hold the correlation data.
            connection.send(b"", True)  # What the handler changed is committed first.
            connection.send_publish(answer, topic, 0, 0)

        return Request(connection, reply, node.router.trie, node.limits.buffer_bytes)

    def _explain_missing(self, name: str) -> str:
        group, node, commands = name.split("/")[0], self._node.name, self._node.hooks.commands
        if group in ("queue", "replay") and "queue/list" not in commands:
            return "%s runs without messaging; put messaging = true in its settings" % node
        if group in ("tunnel", "node") and "tunnel/open" not in commands:
            return "%s is not a bridge, and only a bridge can do that" % node
        if group == "board":
            return "%s is not a board that `midge flash` set up; name one with --node" % node
        return "%s has no command %r" % (node, name)

    def list_sessions(self, request: Request) -> "Row":
        def to_row(session: Session) -> "Row":
            row, uptime = request.describe(session.backlog, is_claim), self._node.clock.uptime
            row["absent_seconds"] = None if session.online else uptime - session.left_at
            return row

        sessions = self._server.sessions
        return request.page({k: v for k, v in sessions.items() if v.backlog.kind}, to_row)

    def remove_session(self, request: Request) -> int:
        name = request.get("name", str)
        session = self._server.sessions.get(inward(request.get("vpn", str, ""), name.encode()))
        if not session or session.online:
            raise MidgeError("%r %s" % (name, "is connected" if session else "has no session"))
        count = session.backlog.count
        self._server.table.remove(session)
        return count
