"""The replay log, which records chosen topics for replay.py to read.

The log is a drop_oldest backlog that takes every message as Direct. So it gives way to
Guaranteed messages, and never causes one to be refused.
"""

from midge.compat import TYPE_CHECKING, Sequence
from midge.core.destination import KEEP, Destination
from midge.core.kinds import declare
from midge.core.node import Node
from midge.features.messaging.queues import set_filters
from midge.message import Message
from midge.store.backlog import DROP_OLDEST

if TYPE_CHECKING:
    from midge.features.messaging.consumer import Feed

REPLAY = declare(b"R", "replay")


class ReplayLog(Destination):
    def __init__(self, node: Node) -> None:
        found = node.backlogs(REPLAY)
        super().__init__(node.router, found[0] if found else None)
        self.readers: list[Feed] = []
        self._is_guaranteed = False
        self.backlog.when_full, self.backlog.expendable = DROP_OLDEST, True
        self._set_quota()

    def record(self, filters: Sequence[bytes], quota: int) -> None:
        """Choose the topics. No filters empty the log, and a quota of 0 is the default."""
        if quota < 0:
            raise ValueError("the quota is %d bytes" % quota)
        self.router.store.define(self.backlog, REPLAY, b"$replay", b"%d" % quota)
        set_filters(self, filters, 0)
        if not filters:
            self.backlog.clear()
        self._set_quota()

    def _set_quota(self) -> None:
        self.backlog.quota = int(self.backlog.settings or b"0") or self.router.store.size // 4
        self.router.trim(self.backlog)

    def plan(self, message: Message, qos: int) -> int:
        self._is_guaranteed = message.qos > 0
        return KEEP

    def wake(self) -> None:
        # No publisher or reader may learn of a message that a power cut could still undo.
        if self._is_guaranteed or self.readers:
            self.router.store.request_commit()
        super().wake()

    def work(self) -> bool:
        for reader in self.readers:
            reader.wake()
        return False
