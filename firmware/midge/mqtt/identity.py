"""Who a client is. features/access adds users with passwords, rules and VPNs."""

from midge.compat import TYPE_CHECKING, Mapping
from midge.core.destination import Destination
from midge.topics.vpn import inward, outward

if TYPE_CHECKING:
    from typing import Protocol

    class TopicRule(Protocol):
        def matches(self, topic: bytes) -> bool: ...

    class VpnQuota(Protocol):
        name: str

        def has_all_sessions(
            self, sessions: Mapping[bytes, Destination], persistent: bool
        ) -> bool: ...
        def has_all_subscriptions(self) -> bool: ...
        def is_short(self) -> bool: ...


class Identity:
    vpn: "VpnQuota | None" = None
    reads: "TopicRule | None" = None  # Without a rule, every topic is allowed.
    writes: "TopicRule | None" = None

    def __init__(self, name: bytes, is_admin: bool = False) -> None:
        self.name = name
        self.is_admin = is_admin

    def inward(self, text: bytes) -> bytes:
        """Return a topic, name or compiled filter as the router knows it."""
        return text if self.vpn is None else inward(self.vpn.name, text)

    def outward(self, text: bytes) -> bytes:
        return text if self.vpn is None else outward(text)

    def check(self, session: Destination, compiled: bytes, whole: bool) -> None:
        """Raise unless the session may have this filter. Session.grant() explains whole."""


ANONYMOUS = Identity(b"")
CABLE = Identity(b"$cable", True)  # A serial cable is trusted, as it offers the REPL anyway.
