"""Decides when a retained value is worth a write.

An unchanged value never is. One published at QoS 0 waits in RAM for a few
seconds, where a newer one replaces it. Beyond the wear budget it waits longer,
in RAM that is borrowed from the node.
"""

from midge.compat import const
from midge.core.registry import Registry
from midge.core.wear import NO_RAM, REPLACING, Wear
from midge.errors import StoreError, StoreFull
from midge.message import Message
from midge.store.records import read_message

_MESSAGE_RAM_BYTES = const(128)  # beyond its topic and payload
_PLAIN_RAM_BYTES = const(64)  # the same, for a value that waits as a bare payload
_BORROWED_MAX = const(64 << 10)
YIELD_SECONDS = const(10)
_WAIT_SECONDS_MAX = const(600)


def ram_bytes(message: Message) -> int:
    return _MESSAGE_RAM_BYTES + len(message.topic) + len(message.properties) + message.size


def _waiting_bytes(topic: bytes, value: Message | bytes) -> int:
    if isinstance(value, bytes):
        return _PLAIN_RAM_BYTES + len(topic) + len(value)
    return ram_bytes(value)


class Retainer:
    def __init__(self, registry: Registry, wear: Wear) -> None:
        self._registry = registry
        self._store = registry.store
        self._wear = wear
        self.waiting: dict[bytes, Message | bytes] = {}  # Read these through waiting_value().
        self._waiting_bytes = self._borrowed = self._flushed_at = 0
        self._has_new_topic = False  # The store may have no value for a topic that waits.

    def get(self, topic: bytes) -> Message | None:
        message = self.waiting_value(topic) if topic in self.waiting else self._stored(topic)
        return message if message and message.size else None

    def waiting_value(self, topic: bytes) -> Message:
        value = self.waiting[topic]
        return Message(topic, value, 0, True) if isinstance(value, bytes) else value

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
            self._has_new_topic = True
            return message.size > 0 or not self._store.knows_every_value()
        return (
            stored.size != message.size
            or stored.qos != message.qos
            or stored.properties != message.properties
            or stored.first_chunk + message.first_chunk > 0
            or max(stored.expiry, message.expiry) >= 0
            or stored.payload != message.payload
        )

    def set_value(self, message: Message, wait: bool) -> bool:
        """Replace the topic's waiting value, with this message or with nothing.

        Return False if neither the RAM nor the wear budget has room, so the old value stays.
        """
        topic, wear = message.topic, self._wear
        if not wait:
            self._forget(topic)
            return True
        is_plain = not (message.properties or message.stamp) and message.expiry < 0
        value = bytes(message.payload) if is_plain else message.own()
        size = self._waiting_bytes + _waiting_bytes(topic, value)
        if topic in self.waiting:
            size -= _waiting_bytes(topic, self.waiting[topic])
        has_ram = size <= self._registry.limits.buffer_bytes + self._borrowed or (
            not wear.allows(REPLACING) and self._borrow(size)
        )
        if has_ram or wear.allows(NO_RAM):
            self.waiting[topic], self._waiting_bytes = value, size
            if not has_ram:
                self.flush(True)
                if topic in self.waiting:  # The flash is failing.
                    self._give_up(topic)
        elif message.size:
            return False
        elif not self._write(message):  # The wear budget never stops a deletion.
            self._give_up(topic)
        return True

    def drop(self, topic: bytes) -> None:
        """Forget a value on this node alone."""
        if self.get(topic):
            self.set_value(Message(topic, b"", 0, True), True)

    def flush(self, at_any_cost: bool = False) -> None:
        """Write the waiting values, as far as the wear budget allows.

        The store then has every topic that has a value, but only get() is sure to have the newest.
        """
        registry, wear = self._registry, self._wear
        is_overdue = registry.clock.uptime - self._flushed_at >= _WAIT_SECONDS_MAX
        is_in_the_way = self._borrowed and registry.memory.spare() < 0 and wear.allows(NO_RAM)
        # So many values would take all of the budget, so they wait for what the spools leave.
        is_allowed = wear.allows(REPLACING, YIELD_SECONDS if self._borrowed else 0)
        is_due = at_any_cost or is_overdue or is_in_the_way or is_allowed
        while is_due and self.waiting:  # After a failed write, the rest wait for the next flush.
            is_due = self._write(self.waiting_value(next(iter(self.waiting))))
        if is_due:
            self._flushed_at = registry.clock.uptime
            if self._borrowed:
                self.waiting = {}  # A table keeps its size when it is emptied.
                registry.memory.repay(self._borrowed)
                self._borrowed = 0
        elif self._has_new_topic:
            for topic in [topic for topic in self.waiting if not self._stored(topic)]:
                if not self._write(self.waiting_value(topic)):
                    self._give_up(topic)
        self._has_new_topic = False

    def _borrow(self, size: int) -> bool:
        """Borrow what the values need to take so many bytes, leaving RAM for packets."""
        memory, buffer_bytes = self._registry.memory, self._registry.limits.buffer_bytes
        lack = size - buffer_bytes - self._borrowed
        if size > _BORROWED_MAX or lack > memory.spare() - max(2 * buffer_bytes, size // 4):
            return False
        self._borrowed += lack
        return memory.lend(lack)

    def _write(self, message: Message) -> bool:
        """Return False if the flash is failing. Otherwise the value waits no longer."""
        try:
            self._store.add(message, {}, True)
            self._wear.note(message)
        except StoreFull:
            self._give_up(message.topic)
        except StoreError:
            return False
        self._forget(message.topic)
        return True

    def _give_up(self, topic: bytes) -> None:
        self._registry.monitor.count("dropped/retained_store_full")
        self._forget(topic)

    def _forget(self, topic: bytes) -> None:
        if topic in self.waiting:
            self._waiting_bytes -= _waiting_bytes(topic, self.waiting[topic])
            del self.waiting[topic]

    def _stored(self, topic: bytes) -> Message | None:
        record = self._store.retained.find(topic)[1]
        return read_message(record, self._registry.clock) if record else None
