"""What a spool is offered and how fast it grows, so that health can say when it will be full."""

from midge.compat import const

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

    def note(self, count: int, size: int, topic: bytes) -> None:
        """Take the bytes of some messages, with their topics, and one topic as a sample."""
        self.count += count
        topic_bytes = min(size, count * len(topic))
        self.payload_bytes += size - topic_bytes
        self.topic_bytes += topic_bytes
        self.topics |= 1 << hash(topic) % TOPIC_BITS

    def note_size(self, uptime: int, size: int) -> None:
        """Be told the spool's size during an outage."""
        if size - self.newer[1] >= _SPAN_BYTES and uptime - self.newer[0] >= _SPAN_SECONDS:
            self.older, self.newer = self.newer, (uptime, size)
