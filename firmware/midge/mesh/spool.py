"""The forwarder of a parent or a child, which can also compare retained values with it."""

from midge.compat import TYPE_CHECKING, Any, Sequence
from midge.errors import StoreError
from midge.forward.forwarder import LASTING, Forwarder
from midge.forward.stamp import came_from
from midge.mesh import history
from midge.mesh.reconciler import Reconciler
from midge.message import Message

if TYPE_CHECKING:
    from midge.mqtt.fast_path import FastPath


class PeerSpool(Forwarder):
    """The backlog's settings are as history.py says, and are empty until the two have met."""

    reconciler: Reconciler | None = None  # It lasts as long as the connection.
    direct_mark: Sequence[int] = ()  # The backlog's marks cover only Guaranteed messages.
    _boot = _taken = -1  # This boot's messages are arriving, and were taken before up to here.

    def meet(self, limits: bytes, said: Sequence[Any]) -> int:
        """Return the age of the child's store. A child has said its lineage, a parent that age."""
        store, backlog, join = self.router.store, self.backlog, None
        self._boot = -1
        if self.leads_up:
            join = history.lineage(store, backlog)
            age = max(said[0] & 3 if said else 0, history.UNKNOWN if join[1] else 0)
            join = join if age else (self.router.clock.boot, history.OWN)
        else:
            age = history.judge(backlog, said[0], said[1]) if said else history.CURRENT
        self.remember((), join or (), limits)  # Only joining can drain a full store.
        return age

    def note_join(self, child_boot: int) -> None:
        """Call this once the child has stored the same, or its next start would seem a copy."""
        if child_boot:
            self.remember((child_boot, 0), (child_boot, history.OWN))

    def has_taken(self, mark: Sequence[int]) -> bool:
        """Tell whether a spooled message has been here before, as an old store may not know."""
        if mark[0] != self._boot:
            for older in self.backlog.marks, self.direct_mark:
                if older and older[0] != mark[0]:
                    self.remember(older)
            taken, direct = history.taken(self.backlog, mark[0]), self.direct_mark
            self._taken = max(taken, direct[1]) if direct and direct[0] == mark[0] else taken
            self._boot = mark[0]
        return mark[1] <= self._taken

    def remember(self, mark: Sequence[int], join: Sequence[int] = (), limits: bytes = b"") -> None:
        try:
            history.save(self.router.store, self.backlog, limits, join, mark)
        except StoreError:
            pass  # The store has reported it.

    def disconnect(self) -> None:
        self.reconciler = None
        super().disconnect()

    def direct_bytes_max(self) -> int:
        """plan() would send such a message at once, whichever filter it matched."""
        peer: Any = self.connection
        # New filters go first, as a reply may depend on one.
        if self.interest is None or not self.interest.is_idle() or self.backlog.unread():
            return 0
        return peer.direct_bytes_max if self.takes_now(0) and not peer.link.is_stalled() else 0

    def may_send_run_ahead(self, count: int, size: int) -> bool:
        """As may_send_ahead(), for a run that direct_bytes_max() allows."""
        peer: Any = self.connection
        has_room = self.backlog.size + size <= self.backlog.quota and not self.router.store.is_short
        return has_room and self.is_caught_up(count) and peer.may_send_run_ahead()

    def note_run(self, run: "FastPath", options: int) -> None:
        if self.leads_up and options & LASTING:
            self.traffic.note(run.count, run.content_bytes, run.first_topic())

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
