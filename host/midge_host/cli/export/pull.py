"""Drains the bridge's waiting spool into a table. A message is released only once it is synced."""

from midge.compat import ticks_diff
from midge.core.agenda import Worker
from midge.core.destination import Destination
from midge.forward import stamp
from midge.mesh.peer import Peer
from midge.message import Message
from midge_host.bridge.app import Bridge, log
from midge_host.cli.export.table import Table
from midge_host.upstream.spools import in_full

_CHECK_MS = 100


class Collector(Worker):
    """A NeighbourConnection that subscribes to nothing and stops the bridge when all is in."""

    merges = False

    def __init__(self, bridge: Bridge, table: Table, boards: int) -> None:
        self.count = 0
        self.finished: set[bytes] = set()  # These boards' backlogs are all in the file.
        self.is_complete = False
        self._bridge = bridge
        self._node = bridge.node
        self._spool = bridge.spools[0]
        self.table = table
        self._boards = boards
        self._batch: list[tuple[Message, bool]] = []
        # Spooled messages are safe meanwhile, so the batch waits for a window of them or a check.
        self._is_due = False
        self._due_at = self._node.clock.now
        self._started_at = self._node.store.last_seq()
        self._drained_at: dict[bytes, int] = {}  # Each board's messages end by this number.
        self._node.hooks.services.append(self)
        self._spool.connect(self)

    def wake(self) -> None:
        self._node.agenda.wake(self)

    def has_room(self, qos: int) -> bool:
        return True

    def forward(self, message: Message, is_spooled: bool) -> None:
        # A live message comes from inside routing, which must not be interrupted by a full disk.
        self._batch.append((in_full(self._node, message), is_spooled))
        self._is_due |= not is_spooled or len(self._batch) >= self._node.store.window
        self.wake()

    def wants(self, compiled: bytes) -> bool:
        return False

    def advertise(self, compiled: bytes, level: int) -> None:
        """Never called, as no filter is wanted."""

    def mark_pass(self, done: bool) -> None:
        """A file holds no filters to withdraw."""

    def ask_again(self, asker: Destination, compiled: bytes) -> None:
        """A file has no retained values to send."""

    def work(self) -> bool:
        more = self._spool.work()
        if not self._is_due:
            return more
        batch, self._batch, self._is_due = self._batch, [], False
        for message, _ in batch:
            self.table.append(message, dict(stamp.describe(message, self._node)))
        if batch:
            self.table.sync()
        for message, is_spooled in batch:
            if is_spooled:
                self._spool.release(message.seq)
        self.count += len(batch)
        return more or bool(batch)

    def tick(self, now: int) -> int:
        if self._batch and ticks_diff(now, self._due_at) >= _CHECK_MS:
            self._due_at, self._is_due = now, True
            self.wake()
        for name, child in self._bridge.downlinks.children.items():
            if isinstance(child.connection, Peer) and child.connection.is_drained:
                last = self._drained_at.setdefault(name, self._node.store.last_seq())
                if name not in self.finished and self._spool.has_delivered(last):
                    self.finished.add(name)
                    log.info(
                        "everything from %s is in the file; it is safe to unplug", name.decode()
                    )
        if len(self.finished) >= self._boards and self._spool.has_delivered(self._started_at):
            self.is_complete = True
            self._bridge.stop()
        return _CHECK_MS
