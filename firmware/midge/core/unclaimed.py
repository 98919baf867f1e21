"""Durable backlogs whose link, upstream broker or feature has left the settings.

An empty backlog is removed. Any other keeps its messages, which were acknowledged, until its owner
is back or an administrator drops it. It takes no new messages, and those it misses are recorded.
"""

from midge.core.destination import Destination
from midge.core.kinds import has_destinations
from midge.core.router import Router
from midge.errors import MidgeError, StoreError
from midge.message import Message
from midge.store.backlog import Backlog

_KEPT = "%d messages wait for %r, which is not in the settings; restore it, or use `midge forget`"


class Unclaimed(Destination):
    router: Router
    spreads = False
    is_claimed = False

    def pick(self, message: Message, options: int, origin: object) -> None:
        if message.qos and options & 3:
            self.router.losses.note(self.backlog.kind, self.backlog.name, 1, True)


def find_unclaimed(router: Router) -> list[Backlog]:
    """Return the recovered backlogs that should have a destination, and have none."""
    backlogs, claimed = router.store.catalog.backlogs.values(), router.destinations
    return [each for each in backlogs if has_destinations(each.kind) and each.id not in claimed]


def adopt(router: Router, backlog: Backlog) -> None:
    unclaimed, name = Unclaimed(router, backlog), backlog.name.decode()
    if backlog.count:
        router.monitor.event("backlog/unclaimed", _KEPT % (backlog.count, name), True)
        return
    try:
        unclaimed.remove()
    except StoreError:
        return  # The store has reported the fault, and the next start tries again.
    text = "removed %r, which was empty and is not in the settings" % name
    router.monitor.event("backlog/removed", text, True)


def forget(router: Router, name: str) -> int:
    """Drop an unclaimed backlog, and return how many messages it had."""
    for destination in router.destinations.values():
        backlog = destination.backlog
        if not destination.is_claimed and backlog.name.decode() in (name, "$queue/" + name):
            dropped = backlog.count
            destination.remove()
            return dropped
    raise MidgeError("there is no unclaimed backlog called %r" % name)
