"""The bridge's spools: one for each upstream broker, or one that waits while there is none."""

import logging
from copy import copy
from typing import Any

from midge.core.kinds import UPSTREAM
from midge.core.node import Node
from midge.errors import StoreError
from midge.forward import stamp
from midge.forward.forwarder import GAP, Forwarder
from midge.message import Message
from midge.store.records import read_message
from midge.upstream.client import Client
from midge.upstream.spool import PrivateSpool, Spool
from midge.upstream.translation import matcher
from midge_host.upstream.history import History
from midge_host.upstream.mirror import Mirror
from midge_host.upstream.translation import BridgeTranslator

WAITING = b"(waiting)"  # No upstream can have this name.

log = logging.getLogger("midge")


class BridgeSpool(Spool):
    """Adds what a board does without: CBOR, the history of state, and the mirror."""

    translator_class = BridgeTranslator
    translator: BridgeTranslator

    def __init__(self, node: Node, settings: dict[str, Any]) -> None:
        super().__init__(node, settings)
        self.translator.is_cbor = matcher(settings["cbor"])
        self._history = History(self) if "preset" in settings else None
        if self._history:
            self.translator.is_history = self._history.takes  # type: ignore[method-assign]
        node.hooks.chores.append(lambda: self._mirror.each_second() if self.online else None)

    def connect(self, connection: Any, delivered_to: int = 0) -> None:
        super().connect(connection, delivered_to)
        assert isinstance(connection, Client)
        self._mirror = Mirror(connection)
        if self._history:
            self._history.start()

    def prepare(self, owed: dict[bytes, None]) -> bool:
        return super().prepare(owed) or bool(self._history and self._history.prepare(owed))

    def state_of(self, topic: bytes) -> Message | None:
        return (self._history and self._history.state_of(topic)) or super().state_of(topic)

    def on_state_sent(self, state: Message) -> None:
        if self._history:
            self._history.on_state_sent(state)

    def on_granted(self, remote: bytes) -> None:
        self._mirror.on_granted(remote)

    def on_heard(self, message: Message) -> None:
        self._mirror.on_heard(message)

    def tell(self, text: str) -> None:
        log.info("%s: %s", self.name, text)

    def drop_copy(self, topic: bytes) -> None:
        """A board that is away, or of the first release, keeps its copy until it is deleted."""
        super().drop_copy(topic)
        boards = [n for n in self.router.neighbours if isinstance(n, Forwarder) and not n.leads_up]
        if any(not board.online or board.unasked is None for board in boards):
            self.notes.table("orphan").put(topic, 1)


def in_full(node: Node, message: Message) -> Message:
    """Return a copy that holds its whole payload, and stays valid whatever the store does."""
    whole = copy(message)
    whole.payload, whole.first_chunk = node.store.payload(message), 0
    return whole


def open_waiting_spool(node: Node, spools: list[Spool]) -> list[PrivateSpool]:
    """Return the spools, having handed them what was waiting for one; with none, the waiting one.

    That of an upstream which has left the settings stays unclaimed: it was meant for one broker.
    """
    if not spools or any(backlog.name == WAITING for backlog in node.backlogs(UPSTREAM)):
        waiting = PrivateSpool(node, WAITING, {"export": ["#"]})
        if not spools:
            return [waiting]
        _hand_over(node, waiting, spools)
        waiting.remove()
    return list(spools)


def _hand_over(node: Node, waiting: PrivateSpool, spools: list[Spool]) -> None:
    backlog = waiting.backlog
    exports = {s.backlog: matcher([*s.settings["export"], GAP.decode() + "+"]) for s in spools}
    if backlog.count:
        log.info("passing on %d messages that were waiting for an upstream", backlog.count)
    node.store.commit()
    backlog.rewind()
    while backlog.unread():
        if record := backlog.next(node.limits.turn_records):
            message, options = in_full(node, read_message(record, node.clock)), backlog.options
            seq, topic = message.seq, message.topic
            if takers := {each: options for each, takes in exports.items() if takes(topic)}:
                # With a stamp, a value of the bridge's own would pass for a copy.
                value = (
                    node.router.retainer.get(topic) if message.retain and message.stamp else None
                )
                message.stamp, message.seq = stamp.make(*stamp.read(message, node.clock)), 0
                node.store.add(message, takers, value is not None and value.seq == seq)
            elif not waiting.give_up(message, "not_exported"):
                raise StoreError("the store has no room to pass messages on; raise store.size")
            backlog.release(seq)
    node.store.commit()
