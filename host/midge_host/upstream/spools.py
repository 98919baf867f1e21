"""The bridge's spools: one for each upstream broker, or one that waits while there is none."""

import logging
from contextlib import suppress
from copy import copy
from itertools import islice

from midge.core.dead_letters import add_dead_letter
from midge.core.destination import KEEP, Destination
from midge.core.kinds import UPSTREAM
from midge.core.node import Node
from midge.errors import StoreError
from midge.forward import stamp
from midge.forward.forwarder import GAP, LASTING, Forwarder
from midge.message import Message
from midge.mqtt.inbox import inbox_of
from midge.store.records import read_message
from midge.topics.filters import matches
from midge_host.settings.upstreams import Upstream
from midge_host.upstream.memory import Memory
from midge_host.upstream.translation import Filters

WAITING = b"(waiting)"  # No upstream can have this name.
_SET, _DELETED = 1, 2  # what last happened to a retained topic
_CATCH_UP_MAX = 200  # retained values at a time

log = logging.getLogger("midge")


class Spool(Forwarder):
    """An upstream's forwarder. It remembers the retained topics that it may have skipped."""

    memory: Memory | None = None  # The upstream's state supplies it.

    def __init__(self, node: Node, upstream: Upstream | None) -> None:
        """With no upstream, it keeps everything until there is one."""
        keys = {"quota", "when_full"}
        settings = upstream.model_dump(include=keys, exclude_none=True) if upstream else {}
        settings["export"] = [*(upstream.export if upstream else ["#"]), GAP.decode() + "+"]
        name = upstream.name.encode() if upstream else WAITING
        super().__init__(node, UPSTREAM, name, settings)
        self._node = node
        self.hop = stamp.UPSTREAM + name
        self.unasked = Filters(upstream.imports).compiled if upstream else None

    def pick(self, message: Message, options: int, origin: object) -> Destination | None:
        if inbox_of(message.topic) and self._is_read_in_the_mesh(message.topic):
            return None  # Any client of the broker could read it there.
        return super().pick(message, options, origin)

    def plan(self, message: Message, qos: int) -> int:
        plan, backlog = super().plan(message, qos), self.backlog
        if message.retain and self.memory:
            is_tight = (
                2 * (backlog.size + message.size) > backlog.quota or self._node.store.is_short
            )
            is_at_risk = plan == KEEP and (is_tight or not self.online)
            if is_at_risk or self.memory.unsent.get(message.topic):
                self.memory.unsent.put(message.topic, _SET if message.size else _DELETED)
        return plan

    def on_forwarded(self, message: Message) -> None:
        """Note a whole message that is going up."""
        if message.retain and self.memory and self.memory.unsent.get(message.topic):
            local = self.router.retainer.get(message.topic)
            if message.payload == (in_full(self._node, local).payload if local else b""):
                self.memory.unsent.put(message.topic, 0)

    def catch_up(self) -> None:
        """Once all that was there has been sent, spool the retained values that were skipped."""
        unsent, store = self.memory.unsent if self.memory else None, self._node.store
        if not (unsent and unsent.values) or self.backlog.unread():
            return
        seen = []
        with suppress(StoreError):  # The store has reported it, and the notes stay.
            for topic, last in islice(unsent.values.items(), _CATCH_UP_MAX):
                if self.backlog.count and 2 * self.backlog.size > self.backlog.quota:
                    break
                local = self.router.retainer.get(topic)
                if local and not stamp.came_from(local, self.hop):
                    again = keeping_stamp(self._node, in_full(self._node, local))
                    store.add(again, {self.backlog: LASTING | 1})
                elif not local and last == _DELETED:
                    store.add(Message(topic, b"", 1, True), {self.backlog: LASTING | 1})
                seen.append(topic)
            if seen:
                store.commit()
                self.wake()
            for topic in seen:
                unsent.put(topic, 0)

    def drop_copy(self, topic: bytes) -> None:
        """A board that is away, or of the first release, keeps its copy until it is deleted."""
        super().drop_copy(topic)
        boards = [n for n in self.router.neighbours if isinstance(n, Forwarder) and not n.leads_up]
        if self.memory and any(not board.online or board.unasked is None for board in boards):
            self.memory.orphans.put(topic, 1)

    def has_replaced(self, topic: bytes) -> bool:
        return self.memory is not None and self.memory.mirrored.get(topic) > 0

    def _is_read_in_the_mesh(self, topic: bytes) -> bool:
        return any(
            matches(compiled, topic)
            for reader in self.router.destinations.values()
            if not reader.leads_up
            for compiled, _, _ in self.router.trie.filters(reader.id)
        )


def in_full(node: Node, message: Message) -> Message:
    """Return a copy that holds its whole payload, and stays valid whatever the store does."""
    whole = copy(message).own()
    if message.first_chunk:
        whole.payload = node.store.payload(message)
        whole.first_chunk = 0
    return whole


def give_up(node: Node, spool: Forwarder, message: Message, cause: str) -> bool:
    """Make a spooled message a dead letter. Return False if there is no room for it."""
    letter = keeping_stamp(node, message)
    return add_dead_letter(node.router, letter, spool.backlog.name, cause.encode())


def open_spools(node: Node, upstreams: list[Upstream]) -> list[Spool]:
    """Return a spool for each upstream, having handed them whatever was waiting for one.

    That of an upstream which has left the settings stays unclaimed: it was meant for one broker.
    """
    spools = [Spool(node, upstream) for upstream in upstreams]
    if spools and any(backlog.name == WAITING for backlog in node.backlogs(UPSTREAM)):
        waiting = Spool(node, None)
        _hand_over(node, waiting, {spool: Filters.of(spool.export) for spool in spools})
        waiting.remove()
    return spools or [Spool(node, None)]


def _hand_over(node: Node, waiting: Spool, exports: dict[Spool, Filters]) -> None:
    backlog = waiting.backlog
    if backlog.count:
        log.info("passing on %d messages that were waiting for an upstream", backlog.count)
    node.store.commit()
    backlog.rewind()
    while backlog.unread():
        if record := backlog.next(node.limits.turn_records):
            message, options = in_full(node, read_message(record, node.clock)), backlog.options
            takers = {s.backlog: options for s in exports if exports[s].match(message.topic)}
            if takers:
                # With a stamp, a value of the bridge's own would pass for a copy.
                is_copy = message.retain and message.stamp
                retained = node.router.retainer.get(message.topic) if is_copy else None
                is_retained = retained is not None and retained.seq == message.seq
                node.store.add(keeping_stamp(node, message), takers, is_retained)
            elif not give_up(node, waiting, message, "not_exported"):
                raise StoreError("the store has no room to pass messages on; raise store.size")
            backlog.release(message.seq)
    node.store.commit()


def keeping_stamp(node: Node, message: Message) -> Message:
    """Return a copy to store again, which still tells where and when the message began."""
    again = copy(message)
    again.stamp, again.seq = stamp.make(*stamp.read(message, node.clock)), 0
    return again
