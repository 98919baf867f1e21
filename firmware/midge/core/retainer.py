"""Decides when a retained value is worth a write.

An unchanged value never is. One published at QoS 0 waits in RAM for a few
seconds, where a newer one replaces it.
"""

from midge.compat import const
from midge.core.registry import Registry
from midge.errors import StoreError
from midge.message import Message
from midge.store.records import read_message

_MESSAGE_RAM_BYTES = const(128)  # beyond its topic and payload


def ram_bytes(message: Message) -> int:
    return _MESSAGE_RAM_BYTES + len(message.topic) + len(message.properties) + message.size


class Retainer:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._store = registry.store
        self.waiting: dict[bytes, Message] = {}
        self._waiting_bytes = 0

    def get(self, topic: bytes) -> Message | None:
        message = self.waiting.get(topic) or self._stored(topic)
        return message if message and message.size else None

    def has_room(self, message: Message) -> bool:
        """Make room for a value if need be. Copies of other nodes' values give way to our own."""
        store, most = self._store, self._registry.limits.retained
        if not message.size:
            return True
        has_flash = store.has_room_for(message, store.headroom // (1 if message.stamp else 2))
        if has_flash and store.retained.count + len(self.waiting) < most:
            return True
        older = self.get(message.topic)
        if older:  # A value that is there stays current, unless it would eat up the headroom.
            return has_flash or (message.size < 2 * older.size + 64 and store.has_room_for(message))
        self.flush()
        while has_flash and store.retained.count >= most and not message.stamp:
            if not store.drop_copy():
                break
        return has_flash and store.retained.count < most

    def is_news(self, message: Message) -> bool:
        """Tell whether a message differs from what the store holds for its topic."""
        stored = self._stored(message.topic)
        if not stored:
            return message.size > 0 or not self._store.retained.is_whole
        return (
            stored.size != message.size
            or stored.qos != message.qos
            or stored.properties != message.properties
            or stored.first_chunk + message.first_chunk > 0
            or max(stored.expiry, message.expiry) >= 0
            or stored.payload != message.payload
        )

    def set_value(self, message: Message, wait: bool) -> None:
        """Replace the topic's waiting value, with this message or with nothing."""
        older = self.waiting.pop(message.topic, None)
        if older:
            self._waiting_bytes -= ram_bytes(older)
        if wait:
            self.waiting[message.topic] = message.own()
            self._waiting_bytes += ram_bytes(message)
            if self._waiting_bytes > self._registry.limits.buffer_bytes:
                self.flush()

    def drop(self, topic: bytes) -> None:
        """Forget a value on this node alone."""
        if self.get(topic):
            self.set_value(Message(topic, b"", 0, True), True)

    def flush(self) -> None:
        while self.waiting:
            topic = next(iter(self.waiting))
            try:
                self._store.add(self.waiting[topic], {}, True)
            except StoreError:
                self._registry.monitor.count("dropped/retained_store_full")
            del self.waiting[topic]
        self._waiting_bytes = 0

    def _stored(self, topic: bytes) -> Message | None:
        record = self._store.retained.find(topic)[1]
        return read_message(record, self._registry.clock) if record else None
