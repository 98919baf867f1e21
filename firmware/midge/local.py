"""What the application's callbacks are given."""

from midge.core.destination import AS_PUBLISHED
from midge.message import Message


class Publication:
    """A message with its whole payload. It may be kept."""

    def __init__(self, message: Message, payload: bytes, options: int) -> None:
        self.topic = message.topic.decode()
        self.payload = payload
        self.qos = options & 3
        self.retained = message.retain and options & AS_PUBLISHED > 0
        self.properties = message.properties
