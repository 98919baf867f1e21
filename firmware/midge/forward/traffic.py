"""What a spool is offered and how fast it grows, so that health can say when it will be full."""

from midge.compat import const
from midge.message import Message

TOPIC_BITS = const(29)
# A span of the spool's growth ends when it has so many bytes and seconds.
_SPAN_BYTES = const(2048)
_SPAN_SECONDS = const(5)


class Traffic:
    def __init__(self) -> None:
        self.count = self.payload_bytes = self.topic_bytes = 0  # These are sums since the start.
        self.topics = 0  # Each topic sets a bit, which shows roughly how many there are.
        # The uptime and the spool's size at the start of the last span, and of the one before.
        self.newer = self.older = (0, 0)

    def note(self, message: Message) -> None:
        self.count += 1
        self.payload_bytes += message.size + len(message.properties) + len(message.stamp)
        self.topic_bytes += len(message.topic)
        self.topics |= 1 << hash(message.topic) % TOPIC_BITS

    def note_size(self, uptime: int, size: int) -> None:
        """Be told the spool's size during an outage."""
        if size - self.newer[1] >= _SPAN_BYTES and uptime - self.newer[0] >= _SPAN_SECONDS:
            self.older, self.newer = self.newer, (uptime, size)
