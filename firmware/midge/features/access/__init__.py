"""Users, their rules, and Message VPNs. This module reads them from the settings."""

from midge.compat import TYPE_CHECKING
from midge.core.node import Node
from midge.errors import MidgeError
from midge.features.access.gate import Gate
from midge.features.access.password import Password
from midge.features.access.user import User
from midge.mqtt.server import Server
from midge.mqtt.session import shared_filter
from midge.topics.filters import EITHER, compile_filter

if TYPE_CHECKING:
    from midge.features.access.rules import Rule, Screen
    from midge.features.access.vpn import Vpn
    from midge.settings import Settings, Table


def install(node: Node, server: Server, settings: "Settings") -> None:
    server.gate = gate = Gate(server)
    maker = _Maker(node, _make_vpns(node, settings.get("vpns", [])))
    anonymous: Table = {}
    for entry in settings.get("users", ()):
        if entry["name"] == "anonymous":  # This entry has the rules for clients without a name.
            anonymous = entry
            continue
        user = maker.user(entry["name"], entry.get("vpn", ""), entry)
        gate.users[user.name], user.password = user, _read_password(entry)
        for client_id in entry.get("client_ids", ()):
            gate.reserved[user.inward(client_id.encode())] = user
    gate.needs_login = bool(settings.get("users"))
    gate.names_matter = not all(user.is_admin for user in gate.users.values())
    for name in [""] + list(maker.vpns):
        gate.anonymous[name] = maker.user("", name, anonymous)
    for listener in settings.get("listeners", ()):
        gate.expect(listener)
    server.vpns = maker.vpns
    _restore_owners(server, gate)
    server.table.wills.allows = gate.allows_will


def _read_password(entry: "Table") -> Password:
    try:
        return Password(entry["password"])
    except ValueError:
        text = "the password of user %r must be a hash; make one with `midge passwd`"
        raise MidgeError(text % entry["name"]) from None


def _make_vpns(node: Node, entries: "list[Table]") -> "dict[str, Vpn]":
    if not entries:
        return {}
    from midge.features.access.vpn import make_vpns  # Most boards have no VPN.

    return make_vpns(node.router, entries)


class _Maker:
    """Makes users. Those with the same filters share one rule."""

    _screen: "Screen | None" = None

    def __init__(self, node: Node, vpns: "dict[str, Vpn]") -> None:
        self._node = node
        self.vpns = vpns
        self._rules: dict[tuple[bytes, ...], Rule] = {}

    def user(self, name: str, vpn: str, entry: "Table") -> User:
        user = User(name.encode(), entry.get("admin") is True)
        if vpn:
            user.vpn = self.vpns[vpn]
        if "publish" in entry or "subscribe" in entry:
            # Session.grant() keeps a client to its own inbox.
            reads = ["$inbox/#", "$gap/#"] + ["$SYS/#"] * user.is_admin
            user.reads = self._rule(user, entry.get("subscribe", []), reads)
            user.writes = self._rule(user, entry.get("publish", []), [])
        return user

    def _rule(self, user: User, texts: list[str], more: list[str]) -> "Rule":
        filters = tuple(user.inward(compile_filter(t.encode(), EITHER)) for t in list(texts) + more)
        if self._screen is None:
            from midge.features.access import rules  # Most boards have only an administrator.

            self._screen = rules.Screen(self._node.router)
        if filters not in self._rules:
            self._rules[filters] = self._screen.add(self._node.router, filters)
        return self._rules[filters]


def _restore_owners(server: Server, gate: Gate) -> None:
    for client_id, session in server.sessions.items():
        name = session.backlog.settings[4:]
        session.user = owner = gate.owner_of(name, client_id) or User(name)
        for key, member in list(session.shares.items()):
            if isinstance(owner, User) and not owner.may_read(shared_filter(key), True):
                session.unsubscribe(key)  # The rules have changed since it subscribed.
                member.remove()
