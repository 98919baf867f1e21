"""Sends dead letters back to where they came from, oldest first.

One record stores a message again and marks its dead letter as moved, so a power cut leaves it in
exactly one place. Only its source gets it, as the other subscribers have had it already.
"""

from midge.compat import TYPE_CHECKING
from midge.core.dead_letters import EXPIRED, take_notes
from midge.core.destination import Destination
from midge.core.router import Router
from midge.errors import StoreFull, quoted
from midge.features.messaging.consumer import PREFIX
from midge.features.messaging.queue import MOVED, Queue
from midge.features.messaging.queues import Queues
from midge.message import Message
from midge.store.copying import with_own_chunks

if TYPE_CHECKING:
    from midge.core.commands import Row


def requeue(queues: Queues, dead: Queue, last: int) -> "Row":
    """Do a turn's worth of the letters up to number last, and count them by their sources."""
    backlog, budget = dead.backlog, dead.router.limits.turn_records
    result: Row = {"last": last, "next": True, "moved": {}, "stayed": {}, "full": None}
    for step in range(budget):
        if dead.router.clock.is_late(step):
            break
        if not backlog.flight and backlog.unread():
            backlog.next(budget, 0, False)
        elif not (backlog.flight and min(backlog.flight) <= last and _move(queues, dead, result)):
            result["next"] = False
            break
    return result


def _move(queues: Queues, dead: Queue, result: "Row") -> bool:
    """Deal with the oldest letter. Return False if there is no room for it."""
    backlog, router, number = dead.backlog, dead.router, min(dead.backlog.flight)
    message = router.store.message_at(number)
    if message is None or number << 8 | MOVED in backlog.marks:
        pass
    elif not router.store.is_intact(message.own()):
        router.monitor.event("store/damaged", "part of %s is lost" % quoted(message.topic), True)
    else:
        with_notes = message.properties
        source, cause = take_notes(message)
        takers = _find_takers(queues, dead, message.topic, source, cause)
        counts, name = result["moved" if takers else "stayed"], source.decode()
        if takers:
            message.qos = 1
        else:  # It goes to the back, because a backlog can pass over only a few messages.
            message.properties, takers = with_notes, {dead: min(message.qos, 1)}
        if not _store_again(dead, message, takers):
            result["full"] = "the store" if dead in takers else name
            return False
        counts[name] = counts.get(name, 0) + 1
    dead.release(number)
    return True


def _find_takers(
    queues: Queues, dead: Queue, topic: bytes, source: bytes, cause: bytes
) -> dict[Destination, int]:
    """Return who gets a letter, and with which options. Its cause tells a queue from a spool."""
    router = dead.router
    if cause in (b"rejected", b"redeliveries", EXPIRED):
        queue = queues.by_address.get(dead.backlog.name.partition(PREFIX)[0] + PREFIX + source)
        return {queue: 1} if queue and queue is not dead else {}
    takers, count = {}, router.match(topic) if source else 0
    for hit in router.trie.hits[: max(count, 0)]:  # What is no longer exported must not leave.
        spool = router.destinations.get(hit >> 8)
        if spool and spool in router.neighbours:
            is_named = source in (spool.backlog.name, getattr(spool, "peer_name", b""))
            if is_named or (cause == b"not_exported" and spool.leads_up):
                takers[spool] = hit & 0xFC | 1
    return takers


def _store_again(dead: Queue, message: Message, takers: dict[Destination, int]) -> bool:
    router, backlog = dead.router, dead.backlog
    for taker in takers:
        is_empty = not taker.backlog.count  # It has held this message before, whatever its quota.
        if not (taker is dead or is_empty or router.admission.admits(taker, message, 1)):
            return False
    targets = {taker.backlog: takers[taker] for taker in takers}
    marks = [mark for mark in backlog.marks if mark >> 8 != message.seq]
    receipt, retain = (backlog, marks + [message.seq << 8 | MOVED]), _is_current(router, message)

    def add(copy: Message) -> None:
        copy.retain = retain
        copy.own()  # Its payload may lie in the store's buffer.
        router.finish_handover()
        router.store.add(copy, targets, False, receipt)

    try:
        with_own_chunks(router.store, message, add)
    except StoreFull:
        return False
    for taker in takers:
        if taker is not dead:
            taker.on_requeued(message.topic)
            taker.wake()
            router.trim(taker.backlog)
    return True


def _is_current(router: Router, message: Message) -> bool:
    """Tell whether a letter is its topic's retained value. An older one must not replace that."""
    value = router.retainer.get(message.topic)
    if not value or value.first_chunk or message.first_chunk:
        return False
    return bytes(value.payload) == message.payload
