"""Gives MQTT clients $get and $end on every node. Messaging takes $get over, for callbacks too."""

from midge.compat import const
from midge.core.node import Node
from midge.core.snapshot import Snapshot
from midge.message import Message
from midge.mqtt.prefixes import ClientPrefix
from midge.mqtt.session import END, Session

_IDLE_MS = const(1000)


def install(node: Node, server: object, settings: object) -> None:
    node.hooks.prefixes.add(_End(), END)
    node.hooks.prefixes.add(_Get(node), b"$get")


class _End(ClientPrefix):
    def subscribe(self, session: Session, text: bytes, options: int, tag: int) -> int:
        if text != END:
            raise ValueError
        session.wants_ends = True
        return 0

    def unsubscribe(self, session: Session, text: bytes) -> bool:
        was_wanted = text == END and session.wants_ends
        session.wants_ends &= not was_wanted
        return was_wanted


class _Get(ClientPrefix):
    needs = "messaging"  # Only the application's subscriptions do.

    def __init__(self, node: Node) -> None:
        self._node = node

    def subscribe(self, session: Session, text: bytes, options: int, tag: int) -> int:
        router, fetching = session.router, None
        qos, compiled = min(options & 3, 1), session.grant(text.partition(b"/")[2], True)
        if router.neighbours:
            from midge.mesh.fetch import fetch  # A board without links never loads the mesh.

            fetching = fetch(self._node)
        number, receiver = router.next_id(), _Receiver(session, qos, tag)
        try:
            receiver.snapshot = Snapshot(router, receiver, compiled, fetching)
            router.hooks.services.append(receiver)
        except MemoryError:
            router.abandon(number)
            raise
        return qos


class _Receiver:
    """Passes a snapshot to one connection, and removes the snapshot once either has ended."""

    snapshot: Snapshot
    _is_blocked = False

    def __init__(self, session: Session, qos: int, tag: int) -> None:
        self.owner, self.is_privileged = session.client_id, session.is_privileged
        self._session, self._connection, self._qos, self._tag = (
            session,
            session.connection,
            qos,
            tag,
        )

    def has_room(self) -> bool:
        session = self._session
        self._is_blocked = not (
            session.connection is self._connection and session.has_room(self._qos)
        )
        return not self._is_blocked

    def send(self, message: Message) -> None:
        try:
            self._session.send_external(message, self._qos, self._tag)
        except MemoryError:  # The client would take an answer with a gap for the whole.
            self._session.starve()

    def caught_up(self, count: int, is_last: bool) -> None:
        if self._session.connection is self._connection:
            self._session.send_end(count, self._tag)
        self.snapshot.online = False

    def tick(self, now: int) -> int:
        if not self.snapshot.online or self._session.connection is not self._connection:
            self.snapshot.detach(self)
            self._session.router.hooks.stop_service(self)
        elif self._is_blocked and self.has_room():
            self.snapshot.wake()
        return _IDLE_MS
