"""The messages that the page shows. Looking never slows a publisher or writes to the store."""

import asyncio
from collections import deque
from typing import Any

from midge.core.destination import NOW, Destination
from midge.core.node import Node
from midge.message import Message
from midge.store.records import read_message
from midge_host.common.errors import printable
from midge_host.common.payloads import render

_PREVIEW_BYTES = 512
_RETAINED_MAX = 2000
_RECORDS_A_TURN = 200
_TAIL_MESSAGES = 100  # A batch has at most so many. The page is told how many it missed.


def preview(message: Message) -> dict[str, Any]:
    if message.first_chunk or message.size > _PREVIEW_BYTES:
        payload = f"({message.size} bytes)"
    else:
        payload = render(bytes(message.payload))
    topic = printable(message.topic.decode(errors="replace"))
    return {"topic": topic, "payload": payload, "qos": message.qos, "retain": message.retain}


async def retained(node: Node) -> dict[str, Any]:
    """Return the retained values outside `$`, and whether there are too many to list."""
    found = {}
    for count, record in enumerate(node.store.retained.scan(), 1):
        message = read_message(record, node.clock)
        if not (message.topic.startswith(b"$") or message.expired()):
            found[message.topic] = preview(message)
        if len(found) >= _RETAINED_MAX:
            break
        if count % _RECORDS_A_TURN == 0:
            await asyncio.sleep(0)
    for topic, message in node.router.retainer.waiting.items():
        if not topic.startswith(b"$"):
            found[topic] = preview(message)
    values = [value for value in found.values() if value["payload"]]
    return {"values": values, "more": len(found) >= _RETAINED_MAX}


class Tail(Destination):
    """Keeps the newest few messages until they are taken."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.router)
        self._newest: deque[Message] = deque(maxlen=_TAIL_MESSAGES)
        self._seen = 0

    def plan(self, message: Message, qos: int) -> int:
        return NOW

    def deliver(self, message: Message, options: int) -> None:
        copy = Message(message.topic, bytes(message.payload[:_PREVIEW_BYTES]))
        copy.size, copy.first_chunk = message.size, message.first_chunk
        copy.qos, copy.retain = message.qos, message.retain
        self._newest.append(copy)
        self._seen += 1

    def take(self) -> dict[str, Any]:
        batch = {
            "skipped": self._seen - len(self._newest),
            "messages": [*map(preview, self._newest)],
        }
        self._newest.clear()
        self._seen = 0
        return batch
