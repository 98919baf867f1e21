"""A node's MQTT sessions: how they begin, when they end, and which gives way when room is short."""

from midge.compat import TYPE_CHECKING, Callable, const
from midge.core.destination import Destination
from midge.core.kinds import SESSION
from midge.core.node import Node
from midge.core.prefixes import READ_ONLY
from midge.core.router import FULL
from midge.errors import StoreError, StoreFull, quoted
from midge.mqtt.absence import WEEK_SECONDS, Absences
from midge.mqtt.handshake import Connect
from midge.mqtt.identity import ANONYMOUS, Identity
from midge.mqtt.inbox import Inboxes
from midge.mqtt.session import GAP, Session
from midge.mqtt.share import Shares
from midge.mqtt.wills import Wills
from midge.mqtt.wire import ProtocolError

if TYPE_CHECKING:
    from midge.mqtt.identity import VpnQuota

_USUAL_ID_BYTES = const(32)  # A session's own memory covers a client id of this length.


class SessionTable:
    def __init__(self, node: Node) -> None:
        self.node = node
        # Each is told that a session has gained or lost its connection, and the reason for a loss.
        self.on_presence: list[Callable[[Session, int], object]] = []
        self.sessions = {
            backlog.name: Session(node.router, backlog.name, backlog)
            for backlog in node.backlogs(SESSION)
        }
        self.online = 0
        self._absences = Absences(node, self.sessions)
        self.wills = Wills(node, self.sessions)
        self._shares = Shares()
        node.hooks.prefixes.add(self._shares, b"$share")
        node.hooks.prefixes.add(READ_ONLY, GAP)
        Inboxes(node.router)
        node.hooks.filter_reclaimers.append(self._free_filters)
        for session in self.sessions.values():
            self._charge(session)  # A stored session stays even if memory is short.
            self._shares.rejoin(session)

    def open(self, request: Connect, user: Identity, client_id: bytes) -> tuple[Session, bool]:
        """Return the session for a CONNECT, and whether it was there before."""
        session = self.sessions.get(client_id)
        try:
            if session and (request.clean or not session.expiry):
                self.remove(session)
                session = None
            if session is None:
                return self._create(user, client_id, request.expiry), False
            session.user = user
            session.set_expiry(request.expiry)
            self._absences.forget(session, False)
            self._shares.rejoin(session)
        except StoreError:
            raise ProtocolError(FULL, "store_full", client_id) from None
        return session, True

    def _create(self, user: Identity, client_id: bytes, expiry: int) -> Session:
        """Make a session. If there is no room to keep it, it lasts only as long as its client."""
        # A session that did not fit this heap is still on flash, and must not be replaced.
        is_unloaded = self.node.store.catalog.is_unloaded(SESSION, client_id)
        is_lasting = expiry and not is_unloaded and self._find_session_room(user.vpn)
        number = self.node.router.next_id()
        try:
            session = self.sessions[client_id] = Session(self.node.router, client_id)
        except MemoryError:
            self.node.router.abandon(number)
            raise
        session.user = user
        if not self._charge(session):
            self.remove(session)
            raise ProtocolError(FULL, "memory", client_id)
        if is_lasting:
            try:
                session.set_expiry(expiry)
            except StoreFull:
                pass
        if session.expiry != expiry:
            self.node.monitor.blame("refused/sessions", client_id, b"")
        return session

    def _charge(self, session: Session) -> bool:
        size = len(session.client_id) - _USUAL_ID_BYTES
        if size > 0:
            if size > self.node.memory.free:
                return False
            session.borrowed = size
            self.node.memory.take(size)
        return True

    def _find_session_room(self, vpn: "VpnQuota | None") -> bool:
        while vpn and vpn.has_all_sessions(self.sessions, True):
            if not self._give_way(lambda session: session.user.vpn is vpn):
                return False
        sessions, most = self.sessions, self.node.limits.sessions
        while (
            len(sessions) >= most and sum(s.backlog.kind != b"" for s in sessions.values()) >= most
        ):
            if not self._give_way(bool):
                return False
        return True

    def _free_filters(self, asker: Destination) -> bool:
        vpn, trie = getattr(asker, "user", ANONYMOUS).vpn, self.node.router.trie
        is_anywhere = not (vpn and vpn.has_all_subscriptions())
        return self._give_way(lambda s: trie.count_of(s.id) and (is_anywhere or s.user.vpn is vpn))

    def _crowds_store(self, session: Session) -> bool:
        vpn = session.user.vpn
        return session.backlog.count > 0 and (
            self.node.store.is_short or bool(vpn and vpn.is_short())
        )

    def _give_way(self, frees_room: Callable[[Session], object]) -> bool:
        """Remove one absent session that may go, and return whether there was one."""
        node, session = self.node, self._absences.choose(frees_room)
        if session is None:
            return False
        name, count = session.client_id, session.backlog.count
        try:
            self.remove(session)
        except StoreError:
            return False
        if count:
            node.router.losses.note(SESSION, name, count, True)
        hours = (node.clock.uptime - session.left_at) // 3600
        text = "removed the session of %s for room: away for %d h, with %d messages"
        node.monitor.event("session/gave_way", text % (quoted(name), hours, count), count > 0)
        return True

    def announce(self, session: Session, reason: int = 0) -> None:
        for listener in self.on_presence:
            listener(session, reason)

    def leave(self, session: Session, reason: int) -> None:
        self.online -= session.online
        session.detach()
        self.announce(session, reason)

    def check_expiry(self, session: Session) -> None:
        # Uptime counts whole seconds, so only a larger figure proves that a time has passed.
        is_over = not session.expiry or self.node.clock.uptime - session.left_at > session.expiry
        if is_over and not session.online and self.sessions.get(session.client_id) is session:
            try:
                self.remove(session)
            except StoreError:
                pass  # The store has reported the fault, and the next second tries again.

    def remove(self, session: Session) -> None:
        """End a session that has no connection."""
        self.wills.on_session_end(session.client_id)
        self._absences.forget(session, True)
        try:
            session.remove()
        finally:
            if session.id not in self.node.router.destinations:
                del self.sessions[session.client_id]
                self.node.memory.give(session.borrowed)

    def check_times(self) -> None:
        self.wills.check_times()
        self._absences.check_times()
        week_ago, has_abandoned = self.node.clock.uptime - WEEK_SECONDS, False
        for session in [session for session in self.sessions.values() if not session.online]:
            has_abandoned |= session.left_at <= week_ago
            self.check_expiry(session)
        if has_abandoned:
            self._give_way(self._crowds_store)
