"""The page's live messages. Looking never slows a publisher or writes to the store."""

from collections import deque
from copy import copy
from typing import Any

from midge.core.destination import NOW, Destination
from midge.core.node import Node
from midge.message import Message
from midge_host.web.previews import in_full, preview, read_start

_MESSAGE_BYTES = 64 << 10
# A batch has at most so much. The page is told how many messages it missed.
_BATCH_MESSAGES = 100
_BATCH_BYTES = 256 << 10


class Tail(Destination):
    """Keeps the newest few messages until they are taken."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.router)
        self._newest: deque[tuple[Message, bytes]] = deque()
        self._bytes = self._skipped = 0

    def plan(self, message: Message, qos: int) -> int:
        return NOW

    def deliver(self, message: Message, options: int) -> None:
        store, kept = self.router.store, copy(message)
        kept.seq = store.last_seq()  # A large payload's chunks are in the store by now.
        start = read_start(store, kept, _MESSAGE_BYTES)
        kept.payload = b""
        self._newest.append((kept, start))
        self._bytes += len(start)
        while len(self._newest) > _BATCH_MESSAGES or self._bytes > _BATCH_BYTES:
            self._bytes -= len(self._newest.popleft()[1])
            self._skipped += 1

    def take(self) -> dict[str, Any]:
        batch = {"skipped": self._skipped, "messages": [_describe(*one) for one in self._newest]}
        self._newest.clear()
        self._bytes = self._skipped = 0
        return batch


def _describe(message: Message, start: bytes) -> dict[str, Any]:
    line = preview(message, start)
    return line | {"text": in_full(message, start)} if line["is_long"] else line
