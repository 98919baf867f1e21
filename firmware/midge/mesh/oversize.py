"""Sets aside a message that is beyond a neighbour's limits. The first such message loads this.

If a durable subscriber is owed the message, it moves to the queue `dead`, and the link goes on.
If there is no room there either, it is recorded as a gap.
"""

from midge.core.dead_letters import ADDRESS, add_dead_letter
from midge.errors import StoreError, quoted
from midge.forward.forwarder import LASTING, Forwarder
from midge.message import Message
from midge.topics.vpn import inward, name_in


def set_aside(
    forwarder: Forwarder, message: Message, spooled: bool, is_repair: bool, topic_fits: bool
) -> bool:
    """Return False if the flash is failing, so that the message has to stay in the spool."""
    monitor, topic = forwarder.router.monitor, message.topic
    options, seq = forwarder.backlog.options if spooled else 0, message.seq
    if message.retain and not message.size and not topic_fits:
        pass  # It deletes a value that the neighbour cannot have.
    elif is_repair:  # Recording a gap would have the value offered again.
        monitor.blame("dropped/too_large_for_link", forwarder.backlog.name, topic)
    elif options & LASTING and options & 3 and _keep_as_dead_letter(forwarder, message):
        text = "a message on %s is beyond the limits of %s; see `midge queue browse dead`"
        monitor.event("link/dead", text % (quoted(topic), quoted(forwarder.peer_name)), True)
    else:
        forwarder.lose("dropped/too_large_for_link", topic, options & 3 > 0)
    if options & 3:
        try:
            forwarder.router.store.commit()  # Else a later mark could skip it after a power cut.
        except StoreError:
            return False
    forwarder.release(seq if spooled else 0)
    return True


def _keep_as_dead_letter(forwarder: Forwarder, message: Message) -> bool:
    address = inward(name_in(message.topic), ADDRESS)  # A VPN's message stays in that VPN.
    return add_dead_letter(forwarder.router, message, forwarder.peer_name, b"too_large", address)
