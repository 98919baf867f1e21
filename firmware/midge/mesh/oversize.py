"""What becomes of a message that is beyond a neighbour's limits. Loaded by the first one.

If it is owed to a durable subscriber, it moves to the queue `dead`, and the link goes on.
If there is no room there either, it is recorded as a gap.
"""

from midge.cbor import dumps
from midge.compat import TYPE_CHECKING
from midge.errors import StoreError
from midge.forward.forwarder import LASTING
from midge.store.backlog import Backlog
from midge.store.copying import with_own_chunks

if TYPE_CHECKING:
    from midge.broker import Broker
    from midge.core.node import Node
    from midge.mesh.peer import Peer
    from midge.message import Message

# As in messaging/, which is too large to load for these.
_QUEUE_KIND = b"Q"
_QUEUE_PREFIX = b"$queue/"


def set_aside(
    broker: "Broker", peer: "Peer", message: "Message", held: bool, is_repair: bool
) -> bool:
    """Return False if the flash is failing, so that the message has to stay in the spool."""
    forwarder, monitor, topic = peer.forwarder, broker.node.monitor, message.topic
    options, seq = forwarder.backlog.options if held else 0, message.seq
    if message.retain and not message.size and not peer.fits(topic):
        pass  # the deletion of a value that the neighbour cannot have
    elif is_repair:  # A gap would have it offered again.
        monitor.blame("dropped/too_large_for_link", forwarder.backlog.name, topic)
    elif options & LASTING and options & 3 and _bury(broker, forwarder.peer_name, message.own()):
        text = "a message on %r is beyond the limits of %r; see `midge queue browse dead`"
        monitor.event("link/dead", text % (topic, forwarder.peer_name), True)
    else:
        forwarder.lose("dropped/too_large_for_link", topic, options & 3 > 0)
    if options & 3:
        try:
            broker.node.store.commit()  # or a later mark could skip this one after a power cut
        except StoreError:
            return False
    forwarder.release(seq if held else 0)
    return True


def _bury(broker: "Broker", neighbour: bytes, message: "Message") -> bool:
    store, levels = broker.node.store, message.topic.split(b"/")
    # A VPN's message stays in that VPN: see access/vpn.py.
    root = b"$vpn/" + levels[1].rstrip(b"$") + b"$/" if levels[0] == b"$vpn" else b""
    if hasattr(broker, "messaging"):
        source = Backlog(store.log, 0, {})  # only its name is read
        source.name = root + _QUEUE_PREFIX + neighbour
        return broker.messaging.queues.bury(message, source, b"dead", b"too_large")
    try:
        return _keep_for_later(broker.node, root + _QUEUE_PREFIX + b"dead", message)
    except StoreError:
        return False


def _keep_for_later(node: "Node", address: bytes, message: "Message") -> bool:
    """Fill the queue that messaging will find once it is on, without the heap for its code."""
    store, quota = node.store, node.store.size // 8
    found = [backlog for backlog in node.backlogs(_QUEUE_KIND) if backlog.name == address]
    dead = found[0] if found else store.catalog.create(node.router.new_id())
    try:
        if not found:
            store.define(dead, _QUEUE_KIND, address, dumps({"for_dead": True, "quota": quota}))
    except StoreError:
        store.delete(dead)
        raise
    if dead.count and dead.size + message.size > quota:
        return False
    message.expiry = -1
    with_own_chunks(store, message, lambda copy: store.add(copy, {dead: 1}))
    return True
