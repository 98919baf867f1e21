"""The MQTT clients and sessions of a node: who is let in, who takes over, and when things end."""

from midge.compat import TYPE_CHECKING, const, ticks_diff
from midge.core.prefixes import READ_ONLY
from midge.core.router import FULL
from midge.errors import StoreError, StoreFull
from midge.mqtt.absence import WEEK_SECONDS, Absences
from midge.mqtt.client import Client
from midge.mqtt.guest import CABLE, GUEST
from midge.mqtt.inbox import Inboxes
from midge.mqtt.session import GAP, KIND, SEAT, Session
from midge.mqtt.share import Shares
from midge.mqtt.wills import Wills
from midge.mqtt.wire import ProtocolError

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from midge.core.destination import Destination
    from midge.core.node import Node
    from midge.features.access.gate import Gate
    from midge.features.access.vpn import Vpn
    from midge.mqtt.burst import Burst
    from midge.mqtt.guest import Guest
    from midge.mqtt.handshake import Connect
    from midge.mqtt.outbox import Stream


_SHUTTING_DOWN = const(0x8B)
_TAKEN_OVER = const(0x8E)
_PROBE_MS = const(2000)  # of silence, after which a crowded node asks whether a client is there
_ASLEEP_MS = const(5000)  # of silence, after which one that only publishes gives way
_HELLO_MS = const(2000)  # that a CONNECT may take to arrive while others are waiting
_CONNECTION_BYTES = const(1024)  # of heap, beyond its buffer
_USUAL_ID_BYTES = const(32)  # a session's own memory covers so much
_COMMAND_LINE = b"midge-cli-"  # starts the client ids of the midge command


class Server:
    burst: "Burst | None" = None
    gate: "Gate | None" = None  # where there are users or VPNs
    _crowded = False

    def __init__(self, node: "Node") -> None:
        self.node = node
        self.clients: dict[Client, None] = {}
        self._shares = Shares()
        node.hooks.prefixes.add(self._shares, b"$share")
        node.hooks.prefixes.add(READ_ONLY, GAP)
        Inboxes(node.router)
        # Told once a session has gained or lost its connection, and the reason code of a loss.
        self.on_presence: list[Callable[[Session, int], object]] = []
        self.sessions = {
            backlog.name: Session(node.router, backlog.name, backlog)
            for backlog in node.backlogs(KIND)
        }
        self.online = 0  # sessions
        self._absences = Absences(node, self.sessions)
        self.wills = Wills(node, self.sessions)
        node.hooks.chores.append(self._check_times)
        node.hooks.filter_reclaimers.append(self._free_filters)
        for session in self.sessions.values():
            self._charge(session)  # it stays even if there is too little
            self._seat(session)

    def _seat(self, session: Session) -> None:
        filters = self.node.router.trie.filters(session.id)
        for entry in [each for each in filters if each[0].startswith(SEAT)]:
            self._shares.seat(session, *entry)

    def accept(self, stream: "Stream", listener: "dict[str, Any]") -> Client:
        """Take a connection. One more than the limit is heard, as it may be a takeover."""
        node, client = self.node, Client(self, stream, listener)
        most = node.limits.clients
        if len(self.clients) > most:
            # Many devices may restart at once, so more are heard for as long as memory allows.
            oldest = self._oldest_stranger()
            if oldest is not None and not (
                (oldest.parked is not None or self._age_ms(oldest) < _HELLO_MS)
                and len(self.clients) < 2 * most + 2
                and client.borrow(_CONNECTION_BYTES + node.limits.send_bytes)
            ):
                oldest.refuse(0, "clients")
        self.clients[client] = None
        return client

    def make_room(self) -> None:
        """Drop a connection that has not got in."""
        oldest = self._oldest_stranger()
        if oldest is not None:
            oldest.refuse(0, "clients")

    def _age_ms(self, client: Client) -> int:
        return ticks_diff(self.node.clock.now, client.opened_at)

    def _oldest_stranger(self) -> "Client | None":
        """One whose password is being checked comes last."""
        strangers = [client for client in self.clients if client.is_open and not client.session]
        return max(strangers, key=lambda c: (c.parked is None, self._age_ms(c)), default=None)

    def admit(self, client: Client, request: "Connect") -> "Guest | None":
        """Return who a client is. If that takes a while, the gate welcomes it later."""
        if self.gate:
            return self.gate.admit(client, request)
        return CABLE if client.listener.get("admin") else GUEST

    def open_session(
        self, client: Client, request: "Connect", client_id: bytes
    ) -> "tuple[Session, bool]":
        """Return the session for a CONNECT, and whether it was there before."""
        user, session = client.user, self.sessions.get(client_id)
        if session and session.connection:
            session.connection.close()
            session.connection.closed(_TAKEN_OVER)
        # On the cable, and where there are no users, all are alike but the midge command.
        is_command = request.client_id.startswith(_COMMAND_LINE)
        is_privileged = is_command if user in (CABLE, GUEST) else user.is_admin
        is_privileged = is_privileged and not request.expiry
        if not self._find_slot(client, is_privileged, is_command):
            self._crowded = True
            raise ProtocolError(FULL, "clients", client_id)
        session = self.sessions.get(client_id)
        try:
            if session and (request.clean or not session.expiry):
                self.remove(session)
                session = None
            present = session is not None
            if session is None:
                session = self._create(client, client_id, request.expiry)
            else:
                session.user = user
                session.set_expiry(request.expiry)
                self._absences.forget(session, False)
                self._seat(session)  # A lack of heap or flash may have cost it a seat.
        except StoreError:
            raise ProtocolError(FULL, "store_full", client_id) from None
        if is_privileged or session.is_privileged:
            session.is_privileged = is_privileged
        self.wills.on_return(client_id)
        return session, present

    def _create(self, client: Client, client_id: bytes, expiry: int) -> Session:
        """Make a session. If there is no room to keep it, it lasts only as long as its client."""
        # One that did not fit this heap is still on flash, and must not be replaced.
        is_unloaded = self.node.store.catalog.is_unloaded(KIND, client_id)
        is_lasting = expiry and not is_unloaded and self._find_session_room(client.user.vpn)
        number = self.node.router.next_id()
        try:
            session = self.sessions[client_id] = Session(self.node.router, client_id)
        except MemoryError:
            self.node.router.abandon(number)
            raise
        session.user = client.user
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

    def _find_slot(self, client: Client, is_privileged: bool, is_command: bool) -> bool:
        vpn = client.user.vpn
        is_vpn_full = vpn and vpn.has_all_sessions(self.sessions, False)
        if is_vpn_full and not self._close_quietest(client, vpn):
            raise ProtocolError(FULL, "vpn_quota")
        if self.online < self.node.limits.clients:
            return True
        extras = [other for other in self.clients if other.is_extra and other.session]
        if self.online - len(extras) < self.node.limits.clients:
            return True
        if is_privileged:
            # The cable needs no socket, so it has a slot of its own.
            holders = [other for other in extras if (other.user is CABLE) == (client.user is CABLE)]
            if holders and self._close_quietest(client, None):
                return True
            if is_command or not holders:
                for holder in holders:
                    holder.give_way()
                client.is_extra = True
                return True
        return self._close_quietest(client, None)

    def _close_quietest(self, newcomer: Client, vpn: "Vpn | None") -> bool:
        """Free the slot of a client that only publishes and has gone quiet, if there is one."""
        quiet = [
            client
            for client in self.clients
            if client.session
            and client.silence_ms() > _ASLEEP_MS
            and not (client.is_extra or client.session.is_listening())
            and (vpn is None or client.user.vpn is vpn)
            and (newcomer.user.name or not client.user.name)  # a login outranks a guest
        ]
        if quiet:
            client = max(quiet, key=Client.silence_ms)
            assert client.session
            text = "%r had gone quiet, and gave its slot to another client"
            self.node.monitor.event("client/gave_way", text % client.session.client_id)
            client.give_way()
        return bool(quiet)

    def _find_session_room(self, vpn: "Vpn | None") -> bool:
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

    def _free_filters(self, asker: "Destination") -> bool:
        vpn, trie = getattr(asker, "user", GUEST).vpn, self.node.router.trie
        is_anywhere = not (vpn and vpn.has_all_subscriptions())
        return self._give_way(lambda s: trie.count_of(s.id) and (is_anywhere or s.user.vpn is vpn))

    def _crowds_store(self, session: Session) -> bool:
        vpn = session.user.vpn
        return session.backlog.count > 0 and (
            self.node.store.is_short or bool(vpn and vpn.is_short())
        )

    def _give_way(self, frees_room: "Callable[[Session], object]") -> bool:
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
            node.router.losses.note(KIND, name, count, True)
        hours = (node.clock.uptime - session.left_at) // 3600
        text = "removed the session of %r for room: away for %d h, with %d messages"
        node.monitor.event("session/gave_way", text % (name, hours, count), count > 0)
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
                pass  # the store has reported it; try again in a second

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

    def close(self) -> None:
        self.wills.is_closing = True
        self.node.agenda.later(self.wills.erase_records)
        for client in self.clients:
            client.close(_SHUTTING_DOWN)

    def drop_connections(self) -> None:
        """Close the streams that are left, without another byte."""
        while self.clients:
            self.clients.popitem()[0].outbox.stream.close()

    def _check_times(self) -> None:
        now = self.node.clock.now
        for client in self.clients:
            client.check_silence(now)
            # A device that has restarted answers any packet with a reset, which frees its slot.
            if self._crowded and client.session and client.silence_ms() > _PROBE_MS:
                client.send(b"\xd0\0")  # PINGRESP, which clients ignore
        self._crowded = False
        self.wills.check_times()
        self._absences.check_times()
        week_ago, has_abandoned = self.node.clock.uptime - WEEK_SECONDS, False
        for session in [session for session in self.sessions.values() if not session.online]:
            has_abandoned |= session.left_at <= week_ago
            self.check_expiry(session)
        if has_abandoned:
            self._give_way(self._crowds_store)
