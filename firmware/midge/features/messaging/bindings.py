"""The feeds of a node, and the one place where a consumer is bound to the feed that it names."""

from midge.compat import Callable
from midge.core.node import Node
from midge.core.snapshot import Snapshot
from midge.errors import LimitError, MidgeError
from midge.features.messaging.consumer import Consumer
from midge.features.messaging.queues import Queues
from midge.features.messaging.replay import REPLAY, Replay, ReplayLog
from midge.features.messaging.state import Latest
from midge.mesh.fetch import fetch


class Bindings:
    count = 0
    # A node with links sets this. It is given a consumer and the address of a queue elsewhere.
    bind_remote: Callable[[Node, Consumer, bytes], object] | None = None

    def __init__(self, node: Node, queues: Queues) -> None:
        self.node, self.queues = node, queues
        self._replay_log = ReplayLog(node) if node.backlogs(REPLAY) else None

    def replay_log(self) -> ReplayLog:
        self._replay_log = self._replay_log or ReplayLog(self.node)
        return self._replay_log

    def bind(self, consumer: Consumer, text: bytes) -> None:
        """Give a consumer the feed that a prefixed filter names."""
        router = self.node.router
        if self.count >= router.limits.consumers:
            router.monitor.count("refused/consumers")
            raise LimitError("there are %d consumers; raise limits.consumers" % self.count)
        number = router.next_id()
        try:
            self._attach_feed(consumer, text)
        except MemoryError:
            if not (self._replay_log and self._replay_log.id == number):
                router.abandon(number)
            raise
        self.count += 1

    def unbind(self, consumer: Consumer) -> None:
        """End a binding. This is safe to repeat after a MemoryError."""
        consumer.feed.detach(consumer)
        self.count -= 1
        consumer.unacknowledged.clear()

    def _attach_feed(self, consumer: Consumer, text: bytes) -> None:
        prefix, _, rest = text.partition(b"/")
        if prefix == b"$queue":
            if not self.queues.bind(consumer, rest):
                address, trie = consumer.address(rest), self.node.router.trie
                is_expected = consumer.waits_for_queue or trie.match(address, 0, len(address))
                if not (self.bind_remote and is_expected):
                    raise MidgeError("there is no queue at %r" % text.decode())
                self.bind_remote(self.node, consumer, address)
        elif prefix == b"$endpoint":
            self.queues.bind_endpoint(consumer, rest)
        elif prefix == b"$get":
            router, consumer.window = self.node.router, self.node.store.window
            fetching = fetch(self.node) if router.neighbours else None
            consumer.feed = Snapshot(router, consumer, consumer.compile(rest), fetching)
        elif prefix == b"$latest":
            Latest(self.node.router, consumer, consumer.compile(rest))
        elif prefix == b"$replay":
            Replay(self.replay_log(), consumer, rest)
        else:
            raise ValueError("%r does not start with a messaging prefix" % text.decode())
