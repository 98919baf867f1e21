"""The $admin commands for queues and the replay log. Loaded by the first of them."""

from midge import cbor
from midge.clock import EPOCH
from midge.compat import TYPE_CHECKING
from midge.errors import MidgeError
from midge.features.messaging.consumer import address_of
from midge.features.messaging.messaging import compile_filters, in_vpn
from midge.store.records import read_message

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeAlias

    from midge.core.commands import Request
    from midge.features.messaging.messaging import Messaging
    from midge.features.messaging.queue import Queue

    Row: TypeAlias = dict[str, Any]

_INTERNAL = ("owner", "endpoint", "for_dead")


def _find(messaging: "Messaging", request: "Request") -> "Queue":
    address = address_of(request.get("name", str).encode())
    return messaging.queues.find(in_vpn(request.get("vpn", str, ""), address))


def _list_queues(messaging: "Messaging", request: "Request") -> "Row":
    def describe_queue(queue: "Queue") -> "Row":
        row = request.describe(queue.backlog)
        row["consumers"] = len(queue.consumers)
        row["unacknowledged"] = sum(len(consumer.held) for consumer in queue.consumers)
        row["options"] = {k: v for k, v in queue.options.items() if k not in _INTERNAL}
        return row

    return request.page(messaging.queues.by_address, describe_queue)


def _declare(messaging: "Messaging", request: "Request") -> None:
    name, vpn = request.get("name", str), request.get("vpn", str, "")
    address = in_vpn(vpn, address_of(name.encode()))
    if address in messaging.queues.by_address and not request.get("replace", bool, False):
        raise MidgeError("there is a queue called %r already" % name)
    messaging.declare(name, request.get("filters", list, []), vpn, request.get("options", dict, {}))


def _browse(messaging: "Messaging", request: "Request") -> "Row":
    """Show messages without taking them, each with as much of its payload as fits."""
    backlog, node = _find(messaging, request).backlog, messaging._router
    first = min(min(backlog.flight) - 1, backlog.position) if backlog.flight else backlog.position
    cursor = node.store.cursor(max(first, request.get("after", int, 0)))
    rows: list[Row] = []
    room = most = node.limits.buffer_bytes // 2
    for _ in range(node.limits.turn_records * 16):
        record = cursor.read(backlog.newest)
        if not record:
            return {"rows": rows, "next": None}
        if backlog.options_in(record, cursor.seq) >= 0:
            message = read_message(record, node.clock)
            for piece in node.store.chunks(message):
                message.payload = piece
                break
            rows.append(
                {
                    "id": message.seq,
                    "topic": message.topic.decode(),
                    "payload": bytes(message.payload[:most]),
                    "size": message.size,
                    "date": EPOCH + message.date if message.date else None,
                    "properties": message.properties if len(message.properties) < most else b"",
                }
            )
            room -= len(cbor.dumps(rows[-1]))
            if room < 0:
                break
    return {"rows": rows, "next": cursor.seq}


def _purge(messaging: "Messaging", request: "Request") -> int:
    backlog = _find(messaging, request).backlog
    count = backlog.count
    backlog.clear()
    return count


def _delete(messaging: "Messaging", request: "Request") -> int:
    queue = _find(messaging, request)
    count = queue.backlog.count
    if count and not request.get("force", bool, False):
        raise MidgeError("the queue holds %d messages; purge it first" % count)
    messaging.queues.delete(queue)
    return count


def _record(messaging: "Messaging", request: "Request") -> "Row":
    log = messaging.replay_log()
    if "filters" in request.arguments:
        log.record(compile_filters(request.get("filters", list)), request.get("quota", int, 0))
    return request.describe(log.backlog)


COMMANDS: "dict[str, Callable[[Messaging, Request], object]]" = {
    "queue/list": _list_queues,
    "queue/declare": _declare,
    "queue/browse": _browse,
    "queue/purge": _purge,
    "queue/delete": _delete,
    "replay/log": _record,
}
