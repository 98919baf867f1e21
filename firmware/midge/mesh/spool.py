"""The forwarder of a parent or a child, which can also compare retained values with it."""

from midge.compat import Any, Sequence
from midge.forward.forwarder import LASTING, Forwarder
from midge.forward.stamp import came_from
from midge.mesh.reconciler import Reconciler
from midge.message import Message


class PeerSpool(Forwarder):
    """The backlog's settings are the neighbour's limits, and are empty until the two have met."""

    reconciler: Reconciler | None = None  # It lasts as long as the connection.
    direct_mark: Sequence[int] = ()  # The backlog's marks cover only Guaranteed messages.

    def disconnect(self) -> None:
        self.reconciler = None
        super().disconnect()

    def direct_bytes_max(self) -> int:
        """plan() would send such a message at once, whichever filter it matched."""
        peer: Any = self.connection
        # New filters go first, as a reply may depend on one.
        is_ready = self.interest and self.interest.is_idle() and not peer.link.is_stalled()
        return (
            peer.direct_bytes_max
            if is_ready and self.takes_now(0) and not self.backlog.unread()
            else 0
        )

    def offer_instead(self, repair: Message) -> bool:
        if not (self.backlog.settings and (self.leads_up or came_from(repair, self.hop))):
            return False
        if self.reconciler:  # The neighbour may have a newer value.
            self.reconciler.offer(repair.topic)
            self.wake()
        return True

    def tombstone(self, message: Message) -> int:
        super().tombstone(message)
        return LASTING | 1 if self.backlog.settings and not self.hides(message.topic) else 0
