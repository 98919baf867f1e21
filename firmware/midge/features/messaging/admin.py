"""The $admin commands for queues and the replay log."""

from midge import cbor
from midge.clock import EPOCH
from midge.compat import TYPE_CHECKING
from midge.core.commands import Request
from midge.errors import MidgeError
from midge.features.messaging.bindings import Bindings
from midge.features.messaging.consumer import address_of
from midge.features.messaging.queue import Queue
from midge.features.messaging.queues import compile_filters
from midge.features.messaging.requeue import requeue
from midge.store.records import read_message
from midge.topics.vpn import inward

if TYPE_CHECKING:
    from midge.core.commands import Row

_INTERNAL_OPTIONS = ("owner", "endpoint", "for_dead")


def _address(request: Request) -> bytes:
    name = request.get("name", str)
    return inward(request.get("vpn", str, ""), address_of(name.encode()))


class Commands:
    def __init__(self, bindings: Bindings) -> None:
        self._bindings, self._queues = bindings, bindings.queues
        commands = bindings.node.hooks.commands
        commands["queue/list"] = self.list_queues
        commands["queue/declare"] = self.declare
        commands["queue/browse"] = self.browse
        commands["queue/requeue"] = self.requeue
        commands["queue/purge"] = self.purge
        commands["queue/delete"] = self.delete
        commands["replay/log"] = self.record

    def list_queues(self, request: Request) -> "Row":
        def describe(queue: Queue) -> "Row":
            row = request.describe(queue.backlog)
            row["consumers"] = len(queue.consumers)
            row["unacknowledged"] = sum(len(each.unacknowledged) for each in queue.consumers)
            row["options"] = {k: v for k, v in queue.options.items() if k not in _INTERNAL_OPTIONS}
            return row

        return request.page(self._queues.by_address, describe)

    def declare(self, request: Request) -> None:
        name, vpn = request.get("name", str), request.get("vpn", str, "")
        if _address(request) in self._queues.by_address and not request.get("replace", bool, False):
            raise MidgeError("there is a queue called %r already" % name)
        filters, options = request.get("filters", list, []), request.get("options", dict, {})
        self._queues.declare_named(name, filters, vpn, options)

    def browse(self, request: Request) -> "Row":
        """Show messages without taking them, each with as much of its payload as fits."""
        backlog, node = self._queues.find(_address(request)).backlog, self._bindings.node
        before = min([backlog.position] + [number - 1 for number in backlog.flight])
        cursor = node.store.cursor(max(before, request.get("after", int, 0)))
        rows: list[Row] = []
        room = most = node.limits.buffer_bytes // 2
        for _ in range(node.limits.turn_records * 16):
            record = cursor.read(backlog.newest)
            if not record:
                return {"rows": rows, "next": None}
            if backlog.options_in(record, cursor.seq) < 0:
                continue
            message = read_message(record, node.clock)
            for piece in node.store.chunks(message):
                message.payload = piece
                break
            row = {
                "id": message.seq,
                "topic": message.topic.decode(),
                "payload": bytes(message.payload[:most]),
                "size": message.size,
                "date": EPOCH + message.date if message.date else None,
                "properties": message.properties if len(message.properties) < most else b"",
            }
            rows.append(row)
            room -= len(cbor.dumps(row))
            if room < 0:
                break
        return {"rows": rows, "next": cursor.seq}

    def requeue(self, request: Request) -> "Row":
        """Deal with a turn's worth of dead letters. The caller repeats this, passing on "last"."""
        name, queue = request.get("name", str), self._queues.find(_address(request))
        names = [each.options.get("dead", "dead") for each in self._queues.by_address.values()]
        if name not in names and "for_dead" not in queue.options:
            raise MidgeError("%r is not a queue of dead messages" % name)
        if queue.consumers:
            raise MidgeError("%r has consumers; stop them first" % name)
        last = request.get("last", int, queue.backlog.newest)  # Later ones have died again.
        return requeue(self._queues, queue, last)

    def purge(self, request: Request) -> int:
        backlog = self._queues.find(_address(request)).backlog
        count = backlog.count
        backlog.clear()
        return count

    def delete(self, request: Request) -> int:
        queue = self._queues.find(_address(request))
        count = queue.backlog.count
        if count and not request.get("force", bool, False):
            raise MidgeError("the queue holds %d messages; purge it first" % count)
        self._queues.delete(queue)
        return count

    def record(self, request: Request) -> "Row":
        log = self._bindings.replay_log()
        if "filters" in request.arguments:
            log.record(compile_filters(request.get("filters", list)), request.get("quota", int, 0))
        return request.describe(log.backlog)
