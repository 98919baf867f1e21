"""Fits the limits to the heap and the sockets that this node finds at its start.

Sizes here are those of a 32-bit board. A 64-bit simulator's heap is scaled to match.
"""

import gc

from midge.board import heap
from midge.compat import TYPE_CHECKING, Any, Callable, const
from midge.store.retained import TOPIC_BYTES

if TYPE_CHECKING:
    from midge.limits import Limits
    from midge.mqtt.server import Server

# What mbedTLS takes for a connection: 22 KiB while it lasts, and the rest during its handshake.
TLS_BYTES = const(36 << 10)

# The heap that one entry takes in use. tests/speed/test_heap.py fills every table at once.
_CONNECTION_BYTES = const(700)  # with a usual will, beyond its send buffer
_SESSION_BYTES = const(530)
_FILTER_BYTES = const(64)  # with a typical filter's text
_SPARE_FILTERS = const(8)  # for the administrator
_OWN_SUBSCRIBERS = const(6)  # such as the application, a spool and the access rules
_REPORT_BYTES = const(5120)  # that a health report takes while it is made
_FILES_BYTES = const(352 << 10)  # Only a heap of this size can hold Midge's code.
_ROOM_FOR_NAMES_BYTES = const(80 << 10)  # With less, the site's tables come first.
_SPARE_NAMES = const(256)
_FEW_CLIENTS = const(4)  # without which a site is no use
_USUAL_CLIENTS = const(24)  # These come first in a small heap,
_USUAL_RETAINED = const(1024)  # and then these topics.
_ROOMY_FILTERS = const(2048)  # A heap that holds more has gaps enough to grow the trie later.
_ROOMY_SUBSCRIBERS = const(256)  # Likewise for the dicts that list subscribers.
# The tenths of the free heap that recovery may fill, in each further try at too large a store.
_RETRY_TENTHS = (4, 2, 0)


def free_bytes() -> int:
    gc.collect()
    return heap.as_on_a_board(heap.free())


def _measure(before: dict[str, int] | None) -> dict[str, int]:
    gc.collect()
    size = before["size"] if before else heap.size()  # Each count of the heap takes a Pico 6 ms.
    free = heap.free(size)
    sizes = {"size": size, "free": free, "lowest": min(free, before["lowest"] if before else free)}
    for name, count in (heap.system() or {}).items():
        sizes["system_" + name] = count
    return sizes


def fit_buffers(limits: "Limits") -> None:
    """Choose the sizes that are needed before the store opens. The settings override them."""
    free = free_bytes()
    if free < 256 << 10:
        limits.send_bytes, limits.window, limits.topic_aliases = 256, 8, 4
    limits.buffer_bytes = 1024 if free < 96 << 10 else 2048 if free < 512 << 10 else 4096
    limits.application_bytes = min(free // 20, 256 << 10)
    limits.retained = min(limits.retained, max(_USUAL_RETAINED, free // 8 // TOPIC_BYTES))


def collecting_seldom(step: Callable[..., object], arguments: tuple[object, ...]) -> object:
    """Run a step that reads the whole store. Frequent collections would double its time."""
    collector: Any = gc  # CPython's gc has no threshold().
    threshold = collector.threshold()
    # With no collection at all, what the step keeps would be strewn over the whole heap.
    collector.threshold(heap.free() // 2)
    try:
        return step(*arguments)
    finally:
        gc.collect()
        collector.threshold(threshold)


def build_to_fit(
    limits: "Limits", build: Callable[[Any], int], dismantle: Callable[[], None]
) -> int:
    """Load all that the store holds, or else as much as leaves room to serve a few clients.

    build() is given the shares that it may load, or None for all. It returns its tables' bytes.
    """
    room = None
    for tenths in _RETRY_TENTHS:
        try:
            table_bytes = build(room)
            clients = min(limits.clients, _FEW_CLIENTS)
            needed = _turn_bytes(limits) + clients * _client_bytes(limits)
            if not free_bytes() < needed < table_bytes:
                return table_bytes
        except MemoryError:
            pass
        dismantle()
        room = shares(free_bytes() * tenths // 10)
    return build(room)


def shares(room: int) -> tuple[int, int, int]:
    """Return the sessions, bytes of filters and retained topics that fit in so much heap."""
    retained = max((room - (16 << 10)) // 7, min(room * 2 // 5, _USUAL_RETAINED * TOPIC_BYTES))
    filters = (room - retained) * 3 // 5
    return (room - retained - filters) // _SESSION_BYTES, filters, retained // TOPIC_BYTES


def fit_tables(server: "Server", sockets: int, table_bytes: int) -> None:
    """What the store's tables hold counts as free, so that the limits do not depend on it."""
    limits, server.node.memory.measure = server.node.limits, _measure
    _make_room_for_names(free_bytes() + table_bytes)
    room = free_bytes() + table_bytes - _turn_bytes(limits) - limits.application_bytes
    share_out(server, sockets, max(0, room - _gap_bytes(room)))


def _make_room_for_names(free: int) -> None:
    """Have MicroPython's table of names double now, while its cost can still be counted.

    As files, Midge all but fills it. The application, or a module that is loaded later, would then
    need 18 kB in one piece.
    """
    if heap.as_on_a_board(heap.size()) >= _FILES_BYTES and free >= _ROOM_FOR_NAMES_BYTES:
        try:
            for number in range(_SPARE_NAMES):
                hasattr(gc, str(number))
        except MemoryError:
            pass  # The store has come from a larger board, and must still open.


def share_out(server: "Server", sockets: int, room: int) -> None:
    """Share out so many bytes. With no sockets, clients come by cable only.

    Clients take their share only once the store is open, so that there is always room to recover
    what was accepted.
    """
    limits, memory = server.node.limits, server.node.memory
    client_bytes, lasting = _client_bytes(limits), room // 32
    most = max(room // 5 // client_bytes, min(room // 2 // client_bytes, _USUAL_CLIENTS))
    most = max(most, min(room // client_bytes, _FEW_CLIENTS))
    most = min(most, (free_bytes() - _turn_bytes(limits)) // client_bytes)
    limits.clients = min(limits.clients, sockets or most, max(2, most))

    sessions, filters, retained = shares(max(0, room - lasting - limits.clients * client_bytes))
    limits.sessions = min(limits.sessions, max(1, sessions))
    limits.retained = min(limits.retained, max(16, retained))
    limits.filter_bytes = min(limits.filter_bytes, max(2048, filters))
    typical = max(0, limits.filter_bytes // _FILTER_BYTES - _SPARE_FILTERS)
    limits.subscriptions = min(limits.subscriptions, typical)
    limits.queues = min(limits.queues, max(4, sessions // 4))
    limits.consumers = min(limits.consumers, max(8, sessions // 2))
    trie = server.node.router.trie  # whose filters may be longer than is typical
    fitting = trie.count + max(0, limits.filter_bytes - trie.heap_bytes()) // _FILTER_BYTES
    try:  # Now, as a heap that has been in use has no gap for these arrays.
        trie.set_aside(min(limits.subscriptions + _SPARE_FILTERS, fitting, _ROOMY_FILTERS))
        _widen_dicts(server, min(limits.clients + limits.sessions, _ROOMY_SUBSCRIBERS))
    except MemoryError:
        pass  # They grow as far as they can.

    # What passes may use the room of the clients and sessions that are not there, half of what
    # the settings have left over, and two packets.
    entries = limits.clients * client_bytes + limits.sessions * _SESSION_BYTES
    left_over = max(0, room - lasting - entries - limits.filter_bytes)
    memory.room, memory.free = room, min(memory.free, lasting)
    clean = limits.clients * _SESSION_BYTES // 2  # the rest of their sessions, if none persists
    memory.lendable = entries + clean + left_over // 2 + 2 * limits.buffer_bytes
    memory.tables = [
        (server.clients, _CONNECTION_BYTES + limits.send_bytes),
        (server.sessions, _SESSION_BYTES),
    ]


def _widen_dicts(server: "Server", sessions: int) -> None:
    """A dict grows by moving to a longer gap, and keeps its size when its entries leave."""
    node = server.node
    router, backlogs = node.router, node.store.catalog.backlogs
    tables: Any = server.sessions, router.destinations, router.trie.keys, backlogs
    for table in tables:
        fillers = range(len(table) - sessions - _OWN_SUBSCRIBERS, 0)  # No real key is negative.
        try:
            for key in fillers:
                table[key] = None
        finally:
            for key in fillers:
                table.pop(key, None)


def _gap_bytes(room: int) -> int:
    """Full tables leave so much of the heap in gaps that are too short to use."""
    return min(room // 5, (5 << 10) + room // 14)


def _turn_bytes(limits: "Limits") -> int:
    """Three copies of a packet, a link's frames, a report, and the gaps between them."""
    return 5 * limits.buffer_bytes + _REPORT_BYTES


def _client_bytes(limits: "Limits") -> int:
    """Half a session, as a persistent client's is counted among the sessions already."""
    return _CONNECTION_BYTES + limits.send_bytes + _SESSION_BYTES // 2
