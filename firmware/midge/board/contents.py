"""The $admin/board/store/... commands: what a store holds, out to a backup and back in.

They move backlogs and messages, and never segments, so the two stores may differ in size and
format, and the board goes on serving. Each command is safe to send again. A restore only adds:
the host decides what, and a receipt beside each message says how far it has got.
"""

from struct import pack

from midge.compat import TYPE_CHECKING, Any, Callable, const
from midge.core.commands import Request
from midge.core.kinds import RESTORE, UPLINK
from midge.core.node import Node
from midge.errors import MidgeError
from midge.mesh import history
from midge.message import Message
from midge.store.backlog import Backlog
from midge.store.records import (
    KEPT,
    MESSAGE,
    RENUMBERED,
    has_payload,
    read_message,
    seq_of,
    topic_of,
)
from midge.store.repeats import FULL_BYTES_MAX

if TYPE_CHECKING:
    from midge.core.commands import Row

_RECORDS_MAX = const(128)  # A request reads at most so many, as the clients wait meanwhile.
_SEGMENTS_MAX = const(16)  # Or it passes over so many that are dead.
_SKIP_MAX = const(64)


def answer(request: Request, node: Node) -> object:
    command = _COMMANDS.get(request.name)
    if command is None:
        raise MidgeError("%s has no command %r" % (node.name, request.name))
    try:
        return command(request, node)
    except (TypeError, LookupError):
        raise MidgeError("the arguments of %s make no sense" % request.name) from None


def _about(request: Request, node: Node) -> "Row":
    node.flush()
    store, limits = node.store, node.limits
    uplinks = node.backlogs(UPLINK)
    return {
        "lineage": history.lineage(store, uplinks[0])[0] if uplinks else 0,
        "last": store.last_seq(),
        "boot_date": node.clock.boot_date,
        "boot": node.clock.boot,
        "is_whole": store.retained.is_whole and not store.catalog.unloaded,
        "room": store.backlog_bytes_max() + store.headroom_bytes() // 2 - store.used_bytes(),
        "limits": {
            name: getattr(limits, name)
            for name in ("sessions", "queues", "retained", "subscriptions")
        },
    }


def _backlog(request: Request, node: Node) -> "Row | None":
    """Return the first durable backlog from an id on, with as many of its filters as fit."""
    backlogs, first = node.store.catalog.backlogs, request.get("first", int)
    ids = [number for number in backlogs if number >= first and backlogs[number].kind]
    if not ids:
        return None
    backlog, skip = backlogs[min(ids)], request.get("skip", int)
    filters, room = [], node.limits.buffer_bytes // 4
    for place, entry in enumerate(node.router.trie.filters(backlog.id)):
        if place >= skip and room > 0:
            filters.append(entry)
            room -= len(entry[0]) + 8
    names = "id", "kind", "name", "settings", "marks", "position", "shed_to"
    row = {name: getattr(backlog, name) for name in names}
    return dict(row, flight=list(backlog.flight), filters=filters, more=room <= 0)


def _messages(request: Request, node: Node) -> "Row":
    """Return the records of live messages and deletions. Beyond "held_to", only retained ones."""
    node.flush()  # A power cut must not give a number that was reported to another message.
    store, held_to = node.store, request.get("held_to", int)
    after, room = request.get("after", int), node.limits.buffer_bytes // 2
    cursor, records = store.cursor(store.skip_dead(after, _SEGMENTS_MAX)), []
    for _ in range(_RECORDS_MAX if cursor.seq == after else 0):
        record = cursor.read(store.last_seq())
        if record and record[2] & MESSAGE and (live := _if_live(node, record, held_to)):
            records.append(live)
            room -= len(live)
        if room <= 0 or not record:
            break
    return {"records": records, "after": cursor.seq, "more": cursor.seq < store.last_seq()}


def _if_live(node: Node, record: memoryview, held_to: int) -> bytearray | None:
    """Return a copy of a record, which is KEPT only if its topic has had no later value."""
    store, seq = node.store, seq_of(record)
    is_queued = seq <= held_to and store.catalog.is_queued(record, seq)
    if not (record[2] & KEPT and has_payload(record)):
        return _shortened(node, record) if is_queued or not has_payload(record) else None
    copy = _shortened(node, record)  # The search overwrites the record.
    value = store.retained.find(topic_of(record))[1]
    if not (value and seq_of(value) == seq):
        copy[2] ^= KEPT
    return copy if is_queued or copy[2] & KEPT else None


def _shortened(node: Node, record: memoryview) -> bytearray:
    """Leave out the checksum, and a long payload, which is fetched in pieces."""
    if len(record) > max(FULL_BYTES_MAX, node.limits.buffer_bytes // 4):
        record = record[: len(record) - len(read_message(record).payload)]
    return bytearray(record[:-4])


def _payload(request: Request, node: Node) -> bytes:
    """Return a piece of a message's payload, or nothing if the message has gone."""
    message, offset = node.store.message_at(request.get("seq", int)), request.get("offset", int)
    if message:
        for piece in node.store.chunks(message) if message.first_chunk else (message.payload,):
            if offset < len(piece):
                return bytes(piece[offset : offset + node.limits.buffer_bytes // 2])
            offset -= len(piece)
    return b""


def _define(request: Request, node: Node) -> int:
    """Make a backlog unless it is there, add filters, and return its id. A start will claim it."""
    store, router = node.store, node.router
    kind, name = request.get("kind", bytes), request.get("name", bytes)
    if len(kind) != 1:
        raise TypeError
    found = [backlog for backlog in node.backlogs(kind) if backlog.name == name]
    backlog = found[0] if found else store.catalog.create(router.new_id())
    if not found:
        backlog.marks = request.get("marks", list)
        store.define(backlog, kind, name, request.get("settings", bytes), kind == RESTORE)
    for compiled, options, tag in request.get("filters", list):
        store.subscribe(backlog, compiled, options, tag)
    return backlog.id


def _doubt(request: Request, node: Node) -> None:
    """Have the retained values count as old, until they have been compared with the parent's."""
    state = history.RESTORED if request.get("is_complete", bool) else history.RESTORING
    for backlog in node.backlogs(UPLINK):
        history.save(node.store, backlog, join=(request.get("lineage", int), state))


def _progress(request: Request, node: Node) -> Backlog:
    return node.store.catalog.backlogs[request.get("progress", int)]


def _add(request: Request, node: Node) -> None:
    progress = _progress(request, node)
    for row in request.get("rows", list):
        if row[0] > progress.marks[0]:
            _store(node, _message(row), row, progress)


def _add_piece(request: Request, node: Node) -> int:
    """Take a piece of a long payload, and return the offset of the next one that is wanted."""
    progress, row = _progress(request, node), request.get("row", list)
    store, offset = node.store, request.get("offset", int)
    if row[0] <= progress.marks[0]:
        return int(row[13])
    if _arriving and _arriving[:2] != [store, row[0]]:
        _arriving[0].end_chunks(_arriving[2])
        _arriving.clear()
    if not _arriving:
        _arriving.extend((store, row[0], _message(row), 0))
    message = _arriving[2]
    if offset == _arriving[3]:
        _arriving[1] = 0  # If this fails halfway, the payload starts again.
        store.add_chunks(message, request.get("data", bytes))
        _arriving[3] += len(request.get("data", bytes))
        if _arriving[3] >= message.size:
            _store(node, message, row, progress)
            store.end_chunks(message)
            _arriving.clear()
            return int(message.size)
        _arriving[1] = row[0]
    return int(_arriving[3])


def _message(row: list[Any]) -> Message:
    message = Message(row[5], row[14], row[6] & 3, row[7])
    message.sent_as, message.boot, message.uptime, message.date = row[1:5]
    message.properties, message.expiry, message.stamp = row[9:12]
    message.size = row[13]
    return message


def _store(node: Node, message: Message, row: list[Any], progress: Backlog) -> None:
    """Add a message under a new number, noting how far that is from its own."""
    store, router = node.store, node.router
    targets = {store.catalog.backlogs[number]: options for number, options in row[12]}
    is_kept = row[8]
    if message.retain and (value := router.retainer.get(message.topic)) and not value.sent_as:
        is_kept = message.retain = False  # The value has come since, and so is newer.
        targets = targets if message.size else {}
    if targets or is_kept:
        properties = message.properties
        message.properties = pack("<Bq", RENUMBERED, 0) + properties
        seq = store.next_seq(message, len(targets), (progress, progress.marks))
        shift = progress.marks[1] - (1 << 47)  # A mark cannot be negative.
        if seq <= message.sent_as + shift <= seq + _SKIP_MAX:  # The same shift packs tighter.
            store.take_seq(message.sent_as + shift - seq)
        else:
            shift = seq - message.sent_as
        message.properties = pack("<Bq", RENUMBERED, shift) + properties
        receipt = progress, (row[0], shift + (1 << 47))
        store.add(message, targets, is_kept, receipt, message)
    for backlog in targets:
        if backlog.id in router.destinations:
            router.destinations[backlog.id].wake()


def _finish(request: Request, node: Node) -> None:
    _progress(request, node).set_marks((request.get("last", int), 0))


_arriving: list[Any] = []  # The store, number, message and offset of a long payload on its way in.

_COMMANDS: "dict[str, Callable[[Request, Node], object]]" = {
    "board/store/about": _about,
    "board/store/backlog": _backlog,
    "board/store/messages": _messages,
    "board/store/payload": _payload,
    "board/store/define": _define,
    "board/store/doubt": _doubt,
    "board/store/add": _add,
    "board/store/add_piece": _add_piece,
    "board/store/finish": _finish,
}
