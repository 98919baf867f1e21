"""An MQTT load generator on raw sockets, which checks every message that arrives.

It works in lockstep: one write from the publisher, then every subscriber reads all of it
and everything is acknowledged. So a broker sees exactly the stated number of messages at once.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from tools.kit.sockets import RawClient


@dataclass(frozen=True)
class Workload:
    """Four-level topics from one publisher to subscribers with a wildcard filter."""

    per_write: int
    subscribers: int = 1
    qos: int = 0
    payload_bytes: int = 32
    topics: int = 16
    other_filters: int = 0
    version: int = 4
    login: tuple[str, str] | None = None


class Load:
    def __init__(self, work: Workload, publisher: RawClient, subscribers: list[RawClient]) -> None:
        self._work = work
        self._publisher = publisher
        self._subscribers = subscribers
        self._sent = 0

    def run(self, writes: int) -> int:
        """Send that many writes, and return the number of messages delivered."""
        for _ in range(writes):
            self._exchange()
        return writes * self._work.per_write * self._work.subscribers

    def _exchange(self) -> None:
        work, publisher = self._work, self._publisher
        numbers = range(self._sent, self._sent + work.per_write)
        self._sent += work.per_write
        messages = [
            (
                b"site/room%d/sensor%d/value" % divmod(number % work.topics, 50),
                (b"%d " % number).ljust(work.payload_bytes, b"x"),
                work.qos and number % 65535 + 1,
            )
            for number in numbers
        ]
        publisher.send(b"".join(publisher.publication(*message) for message in messages))
        for subscriber in self._subscribers:
            acknowledgements = b""
            for message in messages:
                came = subscriber.receive()
                if (came.topic, came.payload, came.qos) != (*message[:2], work.qos):
                    raise ConnectionError(f"sent {message!r}, received {vars(came)}")
                acknowledgements += came.answer()
            if acknowledgements:
                subscriber.send(acknowledgements)
        for _, _, number in messages if work.qos else ():
            publisher.expect_acknowledgement(number)


@contextmanager
def load(port: int, work: Workload) -> Iterator[Load]:
    """Connect and subscribe a workload's clients."""
    with ExitStack() as stack:

        def connect(name: str) -> RawClient:
            return stack.enter_context(closing(RawClient(port, name, work.version, work.login)))

        subscribers = [connect(f"subscriber{number}") for number in range(work.subscribers)]
        for subscriber in subscribers:
            subscriber.subscribe(b"site/+/+/value", work.qos)
        if work.other_filters:
            # They share the traffic's first levels, so a broker cannot dismiss them at once.
            bystander = connect("bystander")
            for number in range(work.other_filters):
                sensor = b"sensor%d" % (number // 40) if number >= 40 else b"+"
                bystander.subscribe(b"site/room%d/%s/alarm" % (number % 40, sensor))
        yield Load(work, connect("publisher"), subscribers)
