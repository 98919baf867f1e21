"""Dead letters: messages that cannot be delivered, and are kept in a queue for a person to see.

This works whether or not messaging is on. If it is off, messaging finds the queue once it is on.
"""

from midge import cbor
from midge.compat import TYPE_CHECKING, const
from midge.core.destination import Destination
from midge.core.kinds import QUEUE
from midge.core.router import Router
from midge.errors import MidgeError
from midge.message import Message, user_property
from midge.store.copying import with_own_chunks

if TYPE_CHECKING:
    from midge.store.store import Receipt

ADDRESS = const(b"$queue/dead")
EXPIRED = const(b"expired")
_CAUSE = const(b"midge-dead-cause")
_FROM = const(b"midge-dead-from")


def add_dead_letter(
    router: Router,
    message: Message,
    source: bytes,
    cause: bytes,
    address: bytes = ADDRESS,
    receipt: "Receipt | None" = None,
) -> bool:
    """Copy a message to the queue at an address, in the same record as the receipt.

    Returns False if there is no room, and the source then has to keep the message. An expired
    message is no longer wanted, so it is kept only as a Direct message would be.
    """
    message, store = message.own(), router.store
    take_notes(message)  # A publisher must not choose where its message is requeued.
    message.properties += user_property(_CAUSE, cause) + user_property(_FROM, source)
    message.expiry = -1
    qos = message.qos = int(cause != EXPIRED)
    try:
        queue = find_queue(router, address)
        if queue.backlog.count and not router.admission.admits(queue, message, qos):
            return not qos
        targets = {queue.backlog: qos}
        with_own_chunks(store, message, lambda copy: store.add(copy, targets, False, receipt))
    except MidgeError:
        router.monitor.count("refused/dead_message" if qos else "dropped/expired")
        return not qos
    router.trim(queue.backlog)
    queue.wake()
    router.monitor.count("dead/" + cause.decode())
    return True


def take_notes(message: Message) -> tuple[bytes, bytes]:
    """Remove a dead letter's source and cause from its properties, and return them."""
    properties, kept, notes, at = message.properties, b"", {}, 0
    while at < len(properties):
        start, key = at, properties[at]
        # The payload format is one byte. The other properties that are stored are strings.
        name, at = (b"", at + 2) if key == 1 else _string_at(properties, at + 1)
        if key == 0x26:
            notes[name], at = _string_at(properties, at)
        if key != 0x26 or name not in (_CAUSE, _FROM):
            kept += properties[start:at]
    message.properties = kept
    return notes.get(_FROM, b""), notes.get(_CAUSE, b"")


def _string_at(data: bytes, at: int) -> tuple[bytes, int]:
    end = at + 2 + int.from_bytes(data[at : at + 2], "big")
    return data[at + 2 : end], end


def find_queue(router: Router, address: bytes) -> Destination:
    """Return the queue at an address, which is created if there is none."""
    quota, makers = router.store.size // 8, router.hooks.queue_makers
    options: dict[str, object] = {"for_dead": True, "quota": quota}
    if makers:
        return makers[0](address, options)
    for backlog in router.store.catalog.backlogs.values():
        if backlog.kind == QUEUE and backlog.name == address:
            queue = router.destinations.get(backlog.id) or Destination(router, backlog)
            break
    else:
        number = router.next_id()
        try:
            queue = Destination(router)
            router.store.define(queue.backlog, QUEUE, address, cbor.dumps(options))
        except Exception:
            router.abandon(number)
            raise
    queue.backlog.quota = quota
    return queue
