"""A node's MQTT connections: who is heard, who gets a slot, and who takes over."""

from midge.compat import TYPE_CHECKING, const, ticks_diff
from midge.core.node import Node
from midge.core.router import FULL
from midge.errors import quoted
from midge.mqtt.client import Client
from midge.mqtt.handshake import Connect
from midge.mqtt.identity import ANONYMOUS, CABLE, Identity
from midge.mqtt.table import SessionTable
from midge.mqtt.wire import ProtocolError

if TYPE_CHECKING:
    from collections.abc import Container
    from typing import Protocol

    from midge.mqtt.connection import Shortcut
    from midge.mqtt.identity import VpnQuota
    from midge.mqtt.outbox import Stream
    from midge.settings import Table

    class Logins(Protocol):
        needs_login: bool

        def expect(self, listener: Table) -> None: ...
        def admit(self, client: Client, request: Connect) -> Identity | None: ...


_SHUTTING_DOWN = const(0x8B)
_TAKEN_OVER = const(0x8E)
_PROBE_MS = const(2000)  # After this silence, a crowded node asks whether a client is still there.
_ASLEEP_MS = const(5000)  # After this silence, a client that only publishes gives way.
_HELLO_MS = const(2000)  # A CONNECT may take this long to arrive while others are waiting.
_CONNECTION_BYTES = const(1024)  # A connection takes this much heap beyond its buffer.
_COMMAND_LINE = b"midge-cli-"  # The client ids of the midge command start with this.


class Server:
    fast_path: "Shortcut[Client] | None" = None
    gate: "Logins | None" = None  # There is one if the settings have users or VPNs.
    vpns: "Container[str]" = ()
    _crowded = False

    def __init__(self, node: Node) -> None:
        self.node = node
        self.clients: dict[Client, None] = {}
        self.table = SessionTable(node)
        self.sessions, self.on_presence = self.table.sessions, self.table.on_presence
        node.hooks.chores.append(self._check_times)

    @property
    def online(self) -> int:
        return self.table.online

    def accept(self, stream: "Stream", listener: "Table") -> Client:
        """Take a connection. One more than the limit is heard, as it may be a takeover."""
        node, client = self.node, Client(self, stream, listener)
        most = node.limits.clients
        if len(self.clients) > most:
            # Many devices may restart at once, so more are heard for as long as memory allows.
            oldest = self._oldest_pending()
            if oldest is not None and not (
                (oldest.early_input is not None or self._age_ms(oldest) < _HELLO_MS)
                and len(self.clients) < 2 * most + 2
                and client.borrow(_CONNECTION_BYTES + node.limits.send_bytes)
            ):
                oldest.refuse(0, "clients")
        self.clients[client] = None
        return client

    def make_room(self) -> None:
        """Drop a connection that has not got in."""
        oldest = self._oldest_pending()
        if oldest is not None:
            oldest.refuse(0, "clients")

    def _age_ms(self, client: Client) -> int:
        return ticks_diff(self.node.clock.now, client.opened_at)

    def _oldest_pending(self) -> Client | None:
        """Of the connections without a session, any whose password is being checked is last."""
        pending = [client for client in self.clients if client.is_open and not client.session]
        return max(pending, key=lambda c: (c.early_input is None, self._age_ms(c)), default=None)

    def admit(self, client: Client, request: Connect) -> Identity | None:
        """Return who a client is. If that takes a while, the gate welcomes it later."""
        if self.gate:
            return self.gate.admit(client, request)
        return CABLE if client.listener.get("admin") else ANONYMOUS

    def give_slot(self, client: Client, request: Connect, client_id: bytes) -> bool:
        """Make room for a client, or raise ProtocolError. Return whether it is privileged."""
        user, session = client.user, self.sessions.get(client_id)
        if session and session.connection:
            session.connection.close()
            session.connection.closed(_TAKEN_OVER)
        # On the cable, and where there are no users, all are alike but the midge command.
        is_command = request.client_id.startswith(_COMMAND_LINE)
        is_privileged = is_command if user in (CABLE, ANONYMOUS) else user.is_admin
        is_privileged = is_privileged and not request.expiry
        if not self._find_slot(client, is_privileged, is_command):
            self._crowded = True
            raise ProtocolError(FULL, "clients", client_id)
        return is_privileged

    def _find_slot(self, client: Client, is_privileged: bool, is_command: bool) -> bool:
        vpn = client.user.vpn
        is_vpn_full = vpn and vpn.has_all_sessions(self.sessions, False)
        if is_vpn_full and not self._close_quietest(client, vpn):
            raise ProtocolError(FULL, "vpn_quota")
        if self.online < self.node.limits.clients:
            return True
        admins = [other for other in self.clients if other.has_admin_slot and other.session]
        if self.online - len(admins) < self.node.limits.clients:
            return True
        if is_privileged:
            # The cable needs no socket, so it has an administrator's slot of its own.
            holders = [other for other in admins if (other.user is CABLE) == (client.user is CABLE)]
            if holders and self._close_quietest(client, None):
                return True
            if is_command or not holders:
                for holder in holders:
                    holder.give_way()
                client.has_admin_slot = True
                return True
        return self._close_quietest(client, None)

    def _close_quietest(self, newcomer: Client, vpn: "VpnQuota | None") -> bool:
        """Free the slot of a client that only publishes and has gone quiet, if there is one."""
        quiet = [
            client
            for client in self.clients
            if client.session
            and client.silence_ms() > _ASLEEP_MS
            and not (client.has_admin_slot or client.session.is_listening())
            and (vpn is None or client.user.vpn is vpn)
            and (newcomer.user.name or not client.user.name)  # A login outranks anonymity.
        ]
        if quiet:
            client = max(quiet, key=Client.silence_ms)
            assert client.session
            text = "%s had gone quiet, and gave its slot to another client"
            self.node.monitor.event("client/gave_way", text % quoted(client.session.client_id))
            client.give_way()
        return bool(quiet)

    def close(self) -> None:
        self.node.router.finish_handover()
        self.table.wills.is_closing = True
        self.node.agenda.later(self.table.wills.erase_records)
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
                client.send(b"\xd0\0")  # Clients ignore a PINGRESP.
        self._crowded = False
        self.table.check_times()
