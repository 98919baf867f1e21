"""Who a client is, where nobody logs in. The access package adds users, rules and VPNs."""

from midge.compat import TYPE_CHECKING

if TYPE_CHECKING:
    from midge.features.access.rules import Rule
    from midge.features.access.vpn import Vpn
    from midge.mqtt.session import Session


class Guest:
    vpn: "Vpn | None" = None
    reads: "Rule | None" = None  # None for no restriction
    writes: "Rule | None" = None

    def __init__(self, name: bytes, is_admin: bool = False) -> None:
        self.name = name
        self.is_admin = is_admin

    def inward(self, text: bytes) -> bytes:
        """Return a topic, name or compiled filter as the router knows it."""
        return self.vpn.inward(text) if self.vpn is not None else text

    def outward(self, text: bytes) -> bytes:
        return self.vpn.outward(text) if self.vpn is not None else text

    def check(self, session: "Session", compiled: bytes, whole: bool) -> None:
        """Raise unless the session may have this filter: see Session.grant()."""


GUEST = Guest(b"")
CABLE = Guest(b"$cable", True)  # a serial cable is trusted, as it offers the REPL anyway
