"""Mixed traffic with connection churn in a tight heap, to show that nothing grows.

`python -m tools.bench.soak` sends 10 million messages, which takes some minutes.
"""

import sys
from collections.abc import Iterator
from contextlib import closing

from tools.bench.load import Workload, load
from tools.bench.site import Site, heap_in_use, publish_all, receive_all, running, state_topic
from tools.kit.sockets import RawClient

HEAP = 96 << 10
WORKLOADS = [
    (Workload(200, topics=2000), 100),
    (Workload(16, subscribers=2, version=5), 50),
    (Workload(8, qos=1, other_filters=20), 50),
    (Workload(1, qos=1, payload_bytes=1500, version=5), 5),
]


def one_round(port: int, number: int) -> int:
    """Connect afresh for each kind of traffic, and return how many messages were published."""
    for work, writes in WORKLOADS:
        with load(port, work) as traffic:
            traffic.run(writes)
    states = [(state_topic(n), b"%100d" % number) for n in range(20)]
    events = [(b"log/%d" % number, bytes(size)) for size in (64,) * 20 + (5000,)]
    with closing(RawClient(port, f"visitor-{number}", 5)) as visitor:
        visitor.subscribe(b"only/for/%d/#" % number)
        publish_all(visitor, states, retain=True)
        publish_all(visitor, events)
    with closing(RawClient(port, "absent", 4, persistent=True)) as absent:
        if receive_all(absent, len(events)) != events:
            raise ConnectionError(f"round {number}: the queued messages are wrong")
        absent.disconnect()
    return sum(work.per_write * writes for work, writes in WORKLOADS) + len(states + events)


def soak(messages: int, samples: int = 10) -> Iterator[tuple[int, int]]:
    """Yield (messages so far, heap in use) at even intervals."""
    with running(Site(uplink=False, frozen=True), HEAP) as board:
        with closing(RawClient(board.port, "absent", 4, persistent=True)) as absent:
            absent.subscribe(b"log/#", 1)
            absent.disconnect()
        sent = rounds = 0
        for sample in range(1, samples + 1):
            while sent < messages * sample // samples:
                sent += one_round(board.port, rounds)
                rounds += 1
            with closing(RawClient(board.port, "probe", 4)) as probe:
                probe.subscribe(b"probe/answer")
                yield sent, heap_in_use(probe)


if __name__ == "__main__":
    for sent, used in soak(int(sys.argv[1]) if sys.argv[1:] else 10_000_000):
        print(f"{sent:>12,} messages: {used:,} bytes of heap in use", flush=True)
