"""The names of queues, and a bridge's [[zeromq]] sockets."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from midge.features.messaging.consumer import address_of
from midge.topics.filters import check_topic
from midge_host.settings.fields import Filter, Section, must
from midge_host.settings.health import is_loopback

_TOPIC_RULE = "write a topic, with no + or #"
QueueName = Annotated[str, must(lambda name: address_of(name.encode()))]
Topic = Annotated[str, must(lambda text: check_topic(text.encode(), 0xFFFF, 0xFFFF), _TOPIC_RULE)]
Filters = Annotated[list[Filter], Field(min_length=1)]

# For each type of socket, the key that says what it carries.
_CARRIES = {
    "pub": "filters",
    "sub": "prefix",
    "push": "queue",
    "pull": "topic",
    "req": "filters",
    "rep": "topic",
}


class ZeroMQ(Section):
    """One socket of the bridge's. Its type is the bridge's own side of the pattern."""

    type: Literal["pub", "sub", "push", "pull", "req", "rep"]
    bind: str | None = None
    connect: str | None = None
    anonymous: bool = False
    filters: Filters | None = None
    prefix: str | None = None
    queue: QueueName | None = None
    topic: Topic | None = None
    timeout: float = Field(5, ge=0.001, le=86400)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.bind) == bool(self.connect):
            raise ValueError("give either bind or connect")
        given = {key for key in _CARRIES.values() if getattr(self, key) is not None}
        if given != {_CARRIES[self.type]}:
            raise ValueError(f"a {self.type} socket takes {_CARRIES[self.type]}, and only that")
        if self.bind and not (self.anonymous or _is_local(self.bind)):
            raise ValueError("ZeroMQ asks for no password; bind to 127.0.0.1, or set anonymous")
        return self


def _is_local(endpoint: str) -> bool:
    parts = urlsplit(endpoint)
    return parts.scheme == "ipc" or is_loopback(parts.hostname or "")
