"""What becomes of a message that is beyond a neighbour's limits. Loaded by the first one.

If it is owed to a durable subscriber, it moves to the queue `dead`, and the link goes on.
If there is no room there either, it is recorded as a gap.
"""

from midge.compat import TYPE_CHECKING
from midge.core.dead_letters import ADDRESS, add_dead_letter
from midge.errors import StoreError
from midge.forward.forwarder import LASTING

if TYPE_CHECKING:
    from midge.forward.forwarder import Forwarder
    from midge.mesh.peer import Peer
    from midge.message import Message


def set_aside(peer: "Peer", message: "Message", held: bool, is_repair: bool) -> bool:
    """Return False if the flash is failing, so that the message has to stay in the spool."""
    forwarder, monitor, topic = peer.forwarder, peer.node.monitor, message.topic
    options, seq = forwarder.backlog.options if held else 0, message.seq
    if message.retain and not message.size and not peer.fits(topic):
        pass  # the deletion of a value that the neighbour cannot have
    elif is_repair:  # A gap would have it offered again.
        monitor.blame("dropped/too_large_for_link", forwarder.backlog.name, topic)
    elif options & LASTING and options & 3 and _keep_as_dead_letter(forwarder, message):
        text = "a message on %r is beyond the limits of %r; see `midge queue browse dead`"
        monitor.event("link/dead", text % (topic, forwarder.peer_name), True)
    else:
        forwarder.lose("dropped/too_large_for_link", topic, options & 3 > 0)
    if options & 3:
        try:
            peer.node.store.commit()  # or a later mark could skip this one after a power cut
        except StoreError:
            return False
    forwarder.release(seq if held else 0)
    return True


def _keep_as_dead_letter(forwarder: "Forwarder", message: "Message") -> bool:
    levels = message.topic.split(b"/")
    # A VPN's message stays in that VPN.
    root = b"$vpn/" + levels[1].rstrip(b"$") + b"$/" if levels[0] == b"$vpn" else b""
    router, source = forwarder.router, forwarder.peer_name
    return add_dead_letter(router, message, source, b"too_large", root + ADDRESS)
