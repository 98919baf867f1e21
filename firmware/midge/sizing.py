"""Fits the limits to the heap and the sockets that this node finds at its start.

Sizes here are those of a 32-bit board. A 64-bit simulator's heap is scaled to match.
"""

import gc
import sys

from midge.board import heap
from midge.compat import TYPE_CHECKING, const
from midge.store.retained import TOPIC_BYTES

if TYPE_CHECKING:
    from midge.limits import Limits
    from midge.mqtt.server import Server

# The heap that one entry takes in use. tests/speed/test_heap.py fills every table at once.
_CONNECTION_BYTES = const(550)  # beyond its send buffer
_SESSION_BYTES = const(530)
_ENTRY_BYTES = const(300)  # of a backlog that has no session
_FILTER_BYTES = const(68)  # with a typical filter's text
_SPARE_CONNECTIONS = const(2)  # for the administrator and a takeover
_SPARE_FILTERS = const(8)  # for the administrator
_REPORT_BYTES = const(3072)  # that a health report takes while it is made
_USUAL_RETAINED = const(1024)  # topics, which come first in a small heap
_ROOMY_FILTERS = const(2048)  # A heap that holds more has gaps enough to grow the trie later.


def free_bytes() -> int:
    gc.collect()
    return _as_on_a_board(heap.free())


def _as_on_a_board(size: int) -> int:
    return size // 7 * 4 if sys.maxsize >> 32 else size


def fit_buffers(limits: "Limits") -> None:
    """Choose the sizes that are needed before the store opens. The settings override them."""
    free = free_bytes()
    if free < 256 << 10:
        limits.send_bytes, limits.window, limits.topic_aliases = 256, 8, 4
    limits.buffer_bytes = 1024 if free < 96 << 10 else 2048 if free < 1 << 20 else 4096
    limits.application_bytes = min(free // 16, 256 << 10)
    limits.retained = min(limits.retained, max(_USUAL_RETAINED, free // 8 // TOPIC_BYTES))


def shares(room: int) -> "tuple[int, int, int]":
    """Return the sessions, bytes of filters and retained topics that fit in so much heap."""
    retained = max(room // 8, min(room // 5, _USUAL_RETAINED * TOPIC_BYTES))
    filters = (room - retained) * 5 // 8
    return (room - retained - filters) // _SESSION_BYTES, filters, retained // TOPIC_BYTES


def is_cramped(server: "Server") -> bool:
    """Tell whether what the store holds leaves too little heap to serve a few clients."""
    limits = server.node.limits
    needed = _turn_bytes(limits) + min(limits.clients, 4) * _client_bytes(limits)
    return free_bytes() < needed < _table_bytes(server)


def fit_tables(server: "Server", sockets: int, set_aside: int) -> None:
    """Share out the heap, less so many bytes. With no sockets, clients come by cable only.

    What the store holds counts as free, so the limits do not depend on it. Clients take their
    share only once the store is open, so there is always room to recover what was accepted.
    """
    node = server.node
    limits, trie = node.limits, node.router.trie
    free = max(0, free_bytes() - _turn_bytes(limits) - set_aside)
    room = free + _table_bytes(server)
    lasting = room // 32

    client_bytes = _client_bytes(limits)
    most = min(room * (2 if sockets else 1) // 5, free) // client_bytes
    limits.clients = min(limits.clients, sockets or most, max(2, most))
    connections = limits.clients + _SPARE_CONNECTIONS
    # The spare ones are short visits, which the room for a turn can bear.
    sessions, filters, retained = shares(room - lasting - limits.clients * client_bytes)
    limits.sessions = min(limits.sessions, max(1, sessions))
    limits.retained = min(limits.retained, max(16, retained))
    limits.filter_bytes = min(limits.filter_bytes, max(2048, filters))
    typical = limits.filter_bytes // _FILTER_BYTES
    limits.subscriptions = min(limits.subscriptions, max(0, typical - _SPARE_FILTERS))
    limits.queues = min(limits.queues, max(4, sessions // 4))
    limits.consumers = min(limits.consumers, max(8, sessions // 2))
    try:  # Now, as a heap that has been in use has no gap for these arrays.
        trie.set_aside(min(limits.subscriptions + _SPARE_FILTERS, _ROOMY_FILTERS))
    except MemoryError:
        pass  # It grows as far as it can.

    memory = node.memory
    memory.free = min(memory.free, lasting)
    memory.lendable = connections * client_bytes + limits.sessions * _SESSION_BYTES
    memory.lendable += max(0, room - lasting - memory.lendable - limits.filter_bytes) // 2
    memory.tables = [
        (server.clients, client_bytes - _SESSION_BYTES),
        (server.sessions, _SESSION_BYTES),
    ]


def _table_bytes(server: "Server") -> int:
    store = server.node.store
    entries = len(store.catalog.backlogs) - len(server.sessions)  # wills and losses, mostly
    size = len(server.sessions) * _SESSION_BYTES + entries * _ENTRY_BYTES
    return (
        size + store.retained.count * TOPIC_BYTES + _as_on_a_board(store.catalog.trie.heap_bytes())
    )


def _turn_bytes(limits: "Limits") -> int:
    return 3 * limits.buffer_bytes + _REPORT_BYTES


def _client_bytes(limits: "Limits") -> int:
    return _CONNECTION_BYTES + limits.send_bytes + _SESSION_BYTES
