"""A log of chosen topics. replay.py reads it.

It is a drop_oldest backlog that takes everything as Direct. It therefore gives
way to any Guaranteed message, and is never why one is refused.
"""

from midge.compat import TYPE_CHECKING
from midge.core.destination import KEEP, Destination
from midge.core.kinds import declare
from midge.features.messaging.queues import set_filters
from midge.store.backlog import DROP_OLDEST

if TYPE_CHECKING:
    from collections.abc import Sequence

    from midge.core.node import Node
    from midge.features.messaging.consumer import Feed
    from midge.message import Message

_KIND = declare(b"R", "replay")


class ReplayLog(Destination):
    def __init__(self, node: "Node") -> None:
        found = node.backlogs(_KIND)
        super().__init__(node.router, found[0] if found else None)
        self.readers: list[Feed] = []
        self._is_guaranteed = False
        self.backlog.when_full, self.backlog.expendable = DROP_OLDEST, True
        self._set_quota()

    def record(self, filters: "Sequence[bytes]", quota: int) -> None:
        """Choose the topics. With none, the log is emptied too. A quota of 0 means the usual."""
        if quota < 0:
            raise ValueError("the quota is %d bytes" % quota)
        self.router.store.define(self.backlog, _KIND, b"$replay", b"%d" % quota)
        set_filters(self, filters, 0)
        if not filters:
            self.backlog.clear()
        self._set_quota()

    def _set_quota(self) -> None:
        self.backlog.quota = int(self.backlog.settings or b"0") or self.router.store.size // 4
        self.router.trim(self.backlog)

    def plan(self, message: "Message", qos: int) -> int:
        self._is_guaranteed = message.qos > 0
        return KEEP

    def wake(self) -> None:
        # Stored before it is acknowledged, or before a reader learns a number that a cut undoes.
        if self._is_guaranteed or self.readers:
            self.router.store.request_commit()
        super().wake()

    def work(self) -> bool:
        for reader in self.readers:
            reader.wake()
        return False
