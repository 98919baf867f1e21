"""Gives MQTT clients $get and $end on a node that runs without messaging.

Loaded by the first such filter. Messaging has a $get of its own, which callbacks can use too.
"""

from midge.compat import TYPE_CHECKING, const
from midge.core.destination import DROP
from midge.core.subscriber import Subscriber
from midge.errors import MidgeError
from midge.mesh.fetch import Task, fetch
from midge.message import Message
from midge.mqtt.prefixes import ClientPrefix

if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from midge.core.node import Node
    from midge.mqtt.session import Session

_END = b"$end"
_FETCH_SECONDS_MAX = const(30)


def install(node: "Node", server: object, settings: object) -> None:
    node.hooks.prefixes.add(Snapshots(node), b"$get", _END)


class Snapshots(ClientPrefix):
    needs = "messaging"

    def __init__(self, node: "Node") -> None:
        self._node = node
        self._wanting_ends: list[Any] = []  # connections

    def subscribe(self, session: "Session", text: bytes, options: int, tag: int) -> int:
        if text == _END:
            self.unsubscribe(session, text)
            self._wanting_ends.append(session.connection)
            return 0
        qos, compiled = min(options & 3, 1), session.grant(text.partition(b"/")[2], True)
        number = session.router.next_id()
        try:
            Task(self._node, self._serve(_Snapshot(session, compiled, qos, tag), compiled))
        except MemoryError:
            session.router.abandon(number)
            raise
        return qos

    def unsubscribe(self, session: "Session", text: bytes) -> bool:
        if text != _END:
            return False
        before = self._wanting_ends
        self._wanting_ends = [c for c in before if c.is_open and c is not session.connection]
        return session.connection in before

    def _serve(self, snapshot: "_Snapshot", compiled: bytes) -> "Iterator[None]":
        node, session = self._node, snapshot.session
        deadline = node.clock.uptime + _FETCH_SECONDS_MAX
        try:
            snapshot.ask_neighbours(compiled)
            for _ in fetch(node):
                if not snapshot.is_wanted():
                    break
                if node.clock.uptime >= deadline:
                    text = "the uplink is too busy; $get answers with the values that are here"
                    node.monitor.event("retained/incomplete", text, True)
                    break
                yield
            snapshot.scan_for(compiled, 1)
            while (snapshot.scans or snapshot.backlog.unread()) and snapshot.is_wanted():
                for scan in snapshot.scans:  # A value that has changed meanwhile is wanted.
                    scan.seq = node.store.last_seq()
                if snapshot.has_room(1):
                    snapshot.wake()
                yield
            if snapshot.is_wanted() and session.connection in self._wanting_ends:
                count = b"%d" % snapshot.sent
                session.lend(Message(session.user.inward(_END), count), 0, snapshot.tag)
            snapshot.remove()
        except Exception:
            if snapshot.is_wanted():  # Its client would wait for the rest in vain.
                session.starve()
            node.router.abandon(snapshot.id)
            raise


class _Snapshot(Subscriber):
    """Its filter draws in the retained values of other nodes, and it lends them to a session."""

    sent = 0

    def __init__(self, session: "Session", compiled: bytes, qos: int, tag: int) -> None:
        super().__init__(session.router)
        self.session, self.tag = session, tag
        self.is_privileged = session.is_privileged
        self._connection, self._qos = session.connection, qos
        try:
            self.subscribe(compiled, 1)
        except MidgeError:
            self.remove()
            raise

    def is_wanted(self) -> bool:
        return self.session.connection is self._connection

    def plan(self, message: Message, qos: int) -> int:
        # The scan will not find a value that has no copy here.
        return super().plan(message, qos) if message.is_passing else DROP

    def has_room(self, qos: int) -> bool:
        return self.is_wanted() and self.session.has_room(self._qos)

    def send(self, message: Message, options: int, held: bool = False) -> bool:
        self.sent += 1
        self.session.lend(message, self._qos, self.tag)
        return True
