"""Somebody with rules or a VPN, and usually a password."""

from midge.compat import TYPE_CHECKING
from midge.core.destination import Destination
from midge.errors import LimitError
from midge.mqtt.identity import Identity
from midge.mqtt.wire import Forbidden
from midge.topics.filters import filter_text, is_exception

if TYPE_CHECKING:
    from midge.features.access.password import Password
    from midge.features.access.rules import Rule


class User(Identity):
    password: "Password | None" = None  # An anonymous user has none.
    reads: "Rule | None" = None
    recent_ids: tuple[int, ...] = ()  # These are checksums of the last client ids to log in.

    def may_read(self, compiled: bytes, whole: bool) -> bool:
        return not self.reads or is_exception(compiled) or self.reads.permits(compiled, whole)

    def check(self, session: Destination, compiled: bytes, whole: bool) -> None:
        if not self.may_read(compiled, whole):
            raise Forbidden
        router, vpn = session.router, self.vpn
        is_new = not router.trie.get(compiled, session.id)
        while vpn and is_new and vpn.has_all_subscriptions():
            if not router.reclaim_filters(session):
                router.monitor.blame(
                    "refused/vpn_quota", session.backlog.name, filter_text(compiled)
                )
                raise LimitError("VPN %s has all the subscriptions that it may" % vpn.name)
