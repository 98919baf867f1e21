"""Runs on a Pico: MQTT bytes in, MQTT bytes out, with the board's own flash as the store."""

import gc
import json
import time
from io import BytesIO
from struct import pack

from midge.broker import Broker
from midge.compat import TYPE_CHECKING, ticks_diff
from midge.kernels import copy
from midge.launch import load_settings, open_broker
from midge.mqtt.wire import packet, sized

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

ticks_us: "Callable[[], int]" = time.ticks_us  # type: ignore[attr-defined]
mem_alloc: "Callable[[], int]" = gc.mem_alloc  # type: ignore[attr-defined]

_HALF_A_LAP = 960  # messages, in the store that bench/pico.py sets
_GUARANTEED = (
    ("first lap", 8, False),
    ("committed", 8, False),
    ("committed alone", 1, False),
    ("delivered", 8, True),
    ("delivered alone", 1, True),
)


class Wire:
    """A client's connection. Streams in C stand in for the socket, and copy as it would."""

    def __init__(self, broker: Broker, name: bytes, clean: bool) -> None:
        stream: Any = BytesIO(bytearray(2048))
        self.output = stream
        self.client = broker.server.accept(stream, {})
        connect = packet(0x10, sized(b"MQTT") + pack("BBH", 4, 2 * clean, 0) + sized(name))
        self.send(BytesIO(connect))

    def send(self, data: BytesIO) -> None:
        data.seek(0)
        self.client.receive(data.readinto(self.client.node.inbox))


def trial(
    broker: Broker, qos: int, per_write: int, messages: int, is_present: bool = True
) -> "list[float]":
    """Return messages a second, bytes allocated for each, and the longest turn in ms."""
    Wire(broker, b"sub", True)  # which empties the last trial's session
    publisher, subscriber = Wire(broker, b"publisher", True), Wire(broker, b"sub", not qos)
    subscriber.send(BytesIO(packet(0x82, b"\0\1" + sized(b"site/+/+/value") + pack("B", qos))))
    if not is_present:
        subscriber.client.close()
    broker.poll()
    payload = bytes(64 if qos else 32)
    heads = [sized(b"site/room1/sensor%x/value" % n) + b"\0\1" * qos for n in range(per_write)]
    burst = b"".join([packet(0x30 | qos << 1, head + payload) for head in heads])
    ids = range(len(heads[0]), len(burst), len(burst) // per_write)
    source, received = BytesIO(burst), bytearray(len(burst))
    acknowledgements, answers = bytearray(b"\x40\x02\0\0" * per_write), BytesIO()
    longest = 0
    gc.collect()
    heap: Any = gc
    threshold = heap.threshold()
    if not qos:
        heap.threshold(-1)  # or a collection could hide what was allocated
    before, started = mem_alloc(), ticks_us()
    for _ in range(messages // per_write):
        publisher.output.seek(0)
        if is_present:
            subscriber.output.seek(0)
        began = ticks_us()
        publisher.send(source)
        broker.poll()
        longest = max(longest, ticks_diff(ticks_us(), began))
        if publisher.output.tell() != 4 * qos * per_write:
            raise AssertionError("acknowledgements are missing")
        while is_present and subscriber.output.tell() != len(burst):
            if broker.node.agenda.workers is None:
                raise AssertionError("messages are missing")
            broker.poll()
        if is_present and qos:
            # The subscriber allocates nothing, or the broker would pay for its garbage.
            subscriber.output.seek(0)
            subscriber.output.readinto(received)
            for place in range(per_write):
                copy(acknowledgements, 4 * place + 2, received, ids[place], ids[place] + 2)
            answers.seek(0)
            answers.write(acknowledgements)
            began = ticks_us()
            subscriber.send(answers)
            broker.poll()
            longest = max(longest, ticks_diff(ticks_us(), began))
    seconds = ticks_diff(ticks_us(), started) / 1e6
    heap.threshold(threshold)
    if not is_present and broker.server.sessions[b"sub"].backlog.count != messages:
        raise AssertionError("messages were not stored")
    return [messages / seconds, (mem_alloc() - before) / messages, longest / 1000]


def main() -> None:
    broker = open_broker(load_settings())
    broker.node.log = len  # The backlogs are meant to fill up, so the warning is no news.
    results = {"direct": trial(broker, 0, 16, 1600), "direct alone": trial(broker, 0, 1, 200)}
    # Each figure covers a lap of the log, and so after the first its share of compaction.
    for name, per_write, is_present in _GUARANTEED:
        halves = [trial(broker, 1, per_write, _HALF_A_LAP, is_present) for _ in range(2)]
        rate = 2 / sum(1 / half[0] for half in halves)
        results[name] = [rate, 0, max(half[2] for half in halves)]
    print(json.dumps(results))
