"""Lists and searches the retained values."""

import asyncio
import heapq
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from itertools import accumulate
from typing import Any

from midge.core.node import Node
from midge.message import Message
from midge.store.records import read_message
from midge.topics.filters import EITHER, compile_filter, matches
from midge_host.health.report import Report
from midge_host.web.freshness import doubt
from midge_host.web.previews import in_full, preview, read_start

_LISTED_MAX = 2000
_RECORDS_A_TURN = 200
_SEARCHED_BYTES = 16 << 10
_SHOWN_BYTES = 1 << 20


async def listing(node: Node, reports: list[Report], search: str) -> dict[str, Any]:
    """Return the first values outside `$` that a search finds, and counts that cover them all."""
    total, topics = await _find(node, _matcher(node, search))
    boards = {report["name"].encode(): report for report in reports}
    values: list[dict[str, Any]] = []
    async for topic in _in_turns(heapq.nsmallest(_LISTED_MAX, topics)):
        if message := node.router.retainer.get(topic):
            line = preview(message, read_start(node.store, message, _SEARCHED_BYTES))
            values.append(line | {"id": topic.decode(), "doubt": doubt(node, boards, message)})
    counts = {branch: 0 for value in values for branch in _branches(value["id"])}
    async for topic in _in_turns(topics):
        for branch in counts.keys() & _branches(topic.decode()):
            counts[branch] += 1
    return {"values": values, "total": total, "found": len(topics), "counts": counts}


def whole_value(node: Node, topic: bytes) -> str | None:
    message = node.router.retainer.get(topic)
    if not (message and _is_shown(message)):
        return None
    return in_full(message, read_start(node.store, message, _SHOWN_BYTES))


async def _in_turns[T](items: Iterable[T]) -> AsyncIterator[T]:
    """Let the broker run now and then."""
    for count, item in enumerate(items, 1):
        yield item
        if count % _RECORDS_A_TURN == 0:
            await asyncio.sleep(0)


def _branches(topic: str) -> list[str]:
    return list(accumulate(topic.split("/"), "{}/{}".format))


def _is_shown(message: Message) -> bool:
    return message.size > 0 and not (message.topic.startswith(b"$") or message.expired())


async def _find(node: Node, is_wanted: Callable[[Message], bool]) -> tuple[int, list[bytes]]:
    """Return how many values there are, and the topics of those that are wanted."""
    verdicts: dict[bytes, bool] = {}

    def judge(message: Message) -> None:
        verdicts.pop(message.topic, None)
        if _is_shown(message):
            verdicts[message.topic] = is_wanted(message)

    async for record in _in_turns(node.store.retained.scan()):
        judge(read_message(record, node.clock))
    for message in map(node.router.retainer.waiting_value, node.router.retainer.waiting):
        judge(message)
    return len(verdicts), [topic for topic, is_found in verdicts.items() if is_found]


def _matcher(node: Node, search: str) -> Callable[[Message], bool]:
    """A search is a topic filter, or words that must all be in the topic or the value."""
    words, compiled = search.casefold().split(), b""
    with suppress(ValueError):
        compiled = compile_filter(search.strip().encode(), EITHER)

    def is_wanted(message: Message) -> bool:
        if not words or (compiled and matches(compiled, message.topic)):
            return True
        content = message.topic + b" " + read_start(node.store, message, _SEARCHED_BYTES)
        text = content.decode(errors="replace").casefold()
        return all(word in text for word in words)

    return is_wanted
