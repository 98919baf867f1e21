"""What the board runs beside the broker in test_site.py. It holds heap, and counts seconds."""

import gc
import os

HELD = [bytearray(1000) for _ in range(6)]


def setup(broker):
    boot, seconds = os.urandom(4).hex(), 0
    broker.publish("boat/board/fast_path", str(broker.server.fast_path is not None))
    limits = broker.node.limits
    print("Limits:", limits.clients, limits.sessions, limits.subscriptions, limits.retained)

    def count():
        nonlocal seconds
        seconds += 1
        broker.publish("boat/board/seconds", f"{boot} {seconds}")

    def describe():
        """For whoever has to find out why the test failed."""
        gc.collect()
        print(f"{seconds} s: {gc.mem_free()} B free,", broker.node.monitor.counters)

    broker.every(1, count)
    broker.every(5, describe)
