"""Decides who a client is, and whether it may have the session that it asks for.

Passwords are checked one at a time, a few milliseconds in each turn. After a
wrong one, that user's next login waits for a second, however many connections
ask. The client ids that the user is known by have a pause of their own, so a
stranger's guesses do not keep those devices out. Nobody else waits.
"""

from binascii import crc32

from midge.compat import TYPE_CHECKING, Iterator, const, ticks_diff
from midge.core.router import FORBIDDEN
from midge.errors import quoted
from midge.features.access.user import User
from midge.mqtt.client import Client
from midge.mqtt.handshake import Connect
from midge.mqtt.identity import CABLE, Identity
from midge.mqtt.inbox import is_claim
from midge.mqtt.server import Server
from midge.mqtt.session import Session, shared_filter
from midge.mqtt.wire import ProtocolError
from midge.topics.vpn import name_in

if TYPE_CHECKING:
    from midge.settings import Table

    Login = tuple[Client, Connect, User, bool]  # The flag tells whether the client id is known.

_BAD_LOGIN = const(0x86)
_SLICE_MS = const(10)
_PAUSE_MS = const(1000)
_RECENT_IDS = const(8)


class Gate:
    needs_login = False  # An anonymous listener is exempt.
    names_matter = False  # With any user who is no admin, an unknown name is likely a mistake.

    def __init__(self, server: Server) -> None:
        self._server = server
        self.users: dict[bytes, User] = {}
        self.anonymous: dict[str, User] = {}  # Each VPN has one, for clients without a name.
        self.reserved: dict[bytes, User] = {}  # The keys are client ids.
        self._unknown = User(b"")  # All unknown names share a user, so they are slowed too.
        self._owners: list[Identity] = [CABLE]  # These have no name, but can come back.
        self._waiting: list[Login] = []
        self._login: Login | None = None  # This login is being checked.
        self._verdicts: Iterator[bool | None] = iter(())
        self._paused: dict[tuple[User, bool], int] = {}  # The values are times of failure.

    def expect(self, listener: "Table") -> None:
        """Take note of a listener, before it opens."""
        if listener.get("anonymous") or not self.needs_login:
            self._owners.append(self.anonymous[listener.get("vpn", "")])

    def admit(self, client: Client, request: Connect) -> Identity | None:
        """Return who a client is, or None to welcome it in a later turn. Raises ProtocolError."""
        listener = client.listener
        is_open = listener.get("anonymous") or not self.needs_login
        if listener.get("admin") and not (request.user and listener.get("checks_login")):
            return self._check_id(request, CABLE)
        if request.user in self.users or (request.user and (self.names_matter or not is_open)):
            if self not in (services := self._server.node.hooks.services):
                services.append(self)  # It costs every turn a call, so it leaves when it is idle.
            client.early_input = b""
            user = self.users.get(request.user or b"", self._unknown)
            self._waiting.append((client, request, user, self._is_known(user, request.client_id)))
            return None
        if is_open:
            return self._check_id(request, self.anonymous[listener.get("vpn", "")])
        raise ProtocolError(FORBIDDEN, "login", request.client_id)

    def owner_of(self, user_name: bytes, name: bytes) -> Identity | None:
        """Return the user that stored a session or a will, if its VPN still holds that name."""
        if user_name == CABLE.name:
            return CABLE
        users = self.users if user_name else self.anonymous
        for user in users.values():
            is_in_vpn = name_in(name) == (user.vpn.name if user.vpn else "")
            if is_in_vpn and user.name == user_name:
                return user
        return None

    def allows_will(self, user_name: bytes, topic: bytes) -> bool:
        user = self.owner_of(user_name, topic)
        return user is not None and (user.writes is None or user.writes.matches(topic))

    def tick(self, now: int) -> int:
        if not (self._login or self._waiting or self._paused):
            self._server.node.hooks.stop_service(self)
            return _PAUSE_MS
        self._paused = {u: at for u, at in self._paused.items() if ticks_diff(now, at) < _PAUSE_MS}
        self._waiting = [login for login in self._waiting if login[0].is_open]
        ticks = self._server.node.clock.ticks
        started = ticks()
        while self._login or self._start_next():
            assert self._login
            client = self._login[0]
            try:
                verdict = next(self._verdicts)
                if verdict is not None:
                    self._finish(verdict, now)
            except MemoryError:  # The error has ended the generator too.
                self._login = None
                client.starve()
            if ticks_diff(ticks(), started) >= _SLICE_MS:
                return 0
        return _PAUSE_MS // 10

    def _is_known(self, user: User, client_id: bytes) -> bool:
        name = client_id and user.inward(client_id)
        session = self._server.sessions.get(name)
        owner = session.user if session else self.reserved.get(name)
        return owner is user or crc32(client_id) >> 2 in user.recent_ids

    def _start_next(self) -> bool:
        for login in self._waiting:
            _, request, user, is_known = login
            if (user, is_known) not in self._paused:
                password = user.password
                self._verdicts = password.verify(request.password) if password else iter((False,))
                self._waiting.remove(login)
                self._login = login
                return True
        return False

    def _finish(self, is_right: bool, now: int) -> None:
        """Runs even if the client has gone, so that hanging up does not avoid the pause."""
        assert self._login
        (client, request, user, is_known), self._login = self._login, None
        monitor, vpn = self._server.node.monitor, client.listener.get("vpn")
        if not is_right:
            self._paused[user, is_known] = now
            monitor.event(
                "login/failed", "a login as %s failed" % quoted((request.user or b"")[:64])
            )
            client.refuse(_BAD_LOGIN, "login", request.client_id)
        elif vpn and not (user.vpn and user.vpn.name == vpn):
            monitor.event("login/failed", "%s is not a user of VPN %s" % (quoted(user.name), vpn))
            client.refuse(FORBIDDEN, "login", request.client_id)
        elif client.is_open:
            digest = crc32(request.client_id) >> 2  # Thirty bits need no heap on a board.
            if request.client_id and digest not in user.recent_ids:
                user.recent_ids = (digest,) + user.recent_ids[: _RECENT_IDS - 1]
            early, client.early_input = client.early_input or b"", None
            try:
                client.welcome(request, self._check_id(request, user))
            except ProtocolError as error:
                client.refuse(*error.args)
            client.feed(early)

    def _check_id(self, request: Connect, user: Identity) -> Identity:
        """Return the user, unless the client id that it asks for is another's."""
        name = request.client_id and user.inward(request.client_id)
        session = self._server.sessions.get(name)
        is_theirs = self.reserved.get(name, user) is user
        if not is_theirs or (session and not self._may_take(session, user, request.clean)):
            text = "%s asked for client id %s, which is another user's"
            text %= quoted(user.name), quoted(name)
            self._server.node.monitor.event("login/failed", text)
            raise ProtocolError(FORBIDDEN, "client_id", name)
        return user

    def _may_take(self, session: Session, user: Identity, clean: bool) -> bool:
        """A session whose owner can no longer log in may pass on, if that gives nothing away."""
        if session.user is user:
            return True
        owner = session.user
        if session.online or owner in self._owners or self.users.get(owner.name) is owner:
            return False
        if clean or not isinstance(user, User):
            return True
        filters = [compiled for compiled, _, _ in session.router.trie.filters(session.id)]
        filters = [compiled for compiled in filters if not is_claim(compiled)]
        filters += [shared_filter(key) for key in session.shares]
        return all(user.may_read(compiled, True) for compiled in filters)
