"""Stores a stored message a second time, as dead-lettering does."""

from midge.compat import TYPE_CHECKING, Callable
from midge.message import Message
from midge.store.store import Store

if TYPE_CHECKING:
    from typing import TypeVar

    _T = TypeVar("_T")


def with_own_chunks(store: Store, message: Message, use: "Callable[[Message], _T]") -> "_T":
    """Call use() to store a message a second time. Chunks have one owner, so they are copied."""
    copy = Message(message.topic, bytes(message.payload), message.qos)
    copy.size, copy.properties, copy.stamp = message.size, message.properties, message.stamp
    copy.expiry, copy.age = message.expiry, message.age
    try:
        for piece in store.chunks(message):
            store.add_chunks(copy, bytes(piece))
        return use(copy)
    finally:
        store.end_chunks(copy)
